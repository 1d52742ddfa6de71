"""The trainer's table of spellings gives the text that the tokenizer decodes."""

import struct

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from sluice._data import spelling

TEXT = "a sluice, and water: déjà vu 水門 🌊\n\tthe end"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_spellings_join_into_the_text(make):
    tokenizer = make()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.add_tokens(["<think>"])
    table, entries = spelling.table(tokenizer), []
    while table:
        (size,) = struct.unpack_from("<I", table)
        entries.append(table[4 : 4 + size])
        table = table[4 + size :]

    ids = tokenizer.encode(f"<think>{TEXT}<end>").ids
    assert b"".join(entries[token] for token in ids).decode() == tokenizer.decode(ids)
    assert tokenizer.decode(ids) == f"<think>{TEXT}"
