"""Runs the encoder in process, with small tokenizers that transformers can load too."""

import itertools
import re
import struct
from array import array
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, TokenizersBackend

from sluice._data import tokenizer
from sluice._data.batch import Batch
from sluice._data.columns import FORMATS_BY_USE, Columns
from sluice._data.encoder import Encoder
from sluice._data.records import Example

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
VOCABULARY = 100_000
BEGIN, END = "<s>", "</s>"
MARKER = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>")


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def save_tokenizer(folder, sources):
    """It splits as Qwen's does, and has the markers in `sources` as its special tokens."""
    backend = Tokenizer(models.BPE())
    words = Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["The price is the same\n\nuser assistant |>\n"], trainer)
    backend.add_special_tokens(sorted({*MARKER.findall("\n".join(sources))}))
    backend.add_tokens(["<think>", "</think>"])
    saved = TokenizersBackend(tokenizer_object=backend, bos_token=BEGIN, eos_token=END)
    saved.save_pretrained(folder)


class Model:
    """The tokenizer in a folder, which is made first if there are `sources` for it."""

    def __init__(self, folder, sources=None):
        if sources:
            save_tokenizer(folder, sources)
        self.path = folder / "tokenizer.json"
        self.reference = AutoTokenizer.from_pretrained(folder)
        self._tokenizer = tokenizer.load(self.path, VOCABULARY)

    def encoder(self, source, *, arguments=None, leave_out=(), train_on="assistant", **others):
        settings = source, arguments or {}, list(leave_out), train_on
        encoder = Encoder(str(self.path), VOCABULARY, *settings, **others)
        encoder.tokenizer = self._tokenizer
        return encoder

    def records(self, source, record, **settings):
        """The ids and the labels of each token record."""
        return records_of(encode(self.encoder(source, **settings), record))

    def turns(self, source, record, **settings):
        """For each token record, the texts that are trained."""
        return [
            [self.decode(ids[start:end]) for start, end in trained_spans(labels)]
            for ids, labels in self.records(source, record, **settings)
        ]

    def texts(self, source, record, **settings):
        return [self.decode(ids) for ids, _ in self.records(source, record, **settings)]

    def decode(self, ids):
        return self.reference.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def render(self, source, messages, tools=None, **arguments):
        options = {"chat_template": source, "tokenize": False} | arguments
        return self.reference.apply_chat_template(messages, tools, **options)


def encode(encoder, record):
    columns = Columns(None, {}, FORMATS_BY_USE[encoder.use])
    name = columns.detect(list(record))
    values = {role: record[it] for role, it in columns.bind(name, list(record)).items()}
    batch = Batch()
    encoder.add(batch, Example(1, 0, name, values), Path())
    return batch


def parts_of(batch):
    content, header = bytes(batch.content), struct.Struct("<4xIq")
    while content:
        end = header.size + header.unpack_from(content)[0]
        yield array("i", content[header.size : end]).tolist()
        content = content[end:]


def records_of(batch):
    return [(part[: len(part) // 2], part[len(part) // 2 :]) for part in parts_of(batch)]


def trained_spans(labels):
    is_trained = [False, *(label != -100 for label in labels), False]
    edges = [at for at, (one, other) in enumerate(itertools.pairwise(is_trained)) if one != other]
    return list(zip(edges[::2], edges[1::2], strict=True))
