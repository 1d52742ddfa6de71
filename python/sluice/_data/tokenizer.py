"""Loads a tokenizer as transformers does, which will serve the model."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer, models

from sluice._data import library
from sluice._data.errors import InputError, summary
from sluice._data.text import cannot_tokenize


@dataclasses.dataclass(frozen=True)
class TextTokenizer:
    """A tokenizer, and the special tokens that go around a text."""

    backend: Tokenizer
    end_id: int | None
    prefix: list[int]
    suffix: list[int]  # ends with end_id, if there is one
    special_tokens: dict[str, str]  # by the names that chat templates use, such as bos_token
    chat_templates: dict[str, str]  # by name

    @functools.cached_property
    def added(self) -> dict[int, str]:
        """The tokens that stand apart from the vocabulary, such as a chat's markers."""
        tokens = self.backend.get_added_tokens_decoder().items()
        return {number: token.content for number, token in tokens if token.content.strip()}

    @functools.cached_property
    def special_texts(self) -> tuple[str, ...]:
        """Those of them that are never part of a text."""
        tokens = self.backend.get_added_tokens_decoder().values()
        return tuple(token.content for token in tokens if token.special)

    def encode(self, text: str) -> Encoding:
        """With no special tokens but those that the text spells out."""
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except Exception as problem:  # tokenizers raises nothing more specific
            raise cannot_tokenize(text, problem) from problem

    def leading_token(self, text: str) -> str:
        """The added token that the text starts with, or nothing."""
        return max(filter(text.startswith, self.added.values()), key=len, default="")

    def trailing_id(self, text: str) -> int | None:
        """The added token that the text ends with."""
        ending = [number for number, token in self.added.items() if text.endswith(token)]
        return max(ending, key=lambda number: len(self.added[number]), default=None)

    def prefix_for(self, ids: Sequence[int]) -> list[int]:
        """The prefix, unless a template has put it in already."""
        return [] if list(ids[: len(self.prefix)]) == self.prefix else self.prefix

    def suffix_for(self, text: str) -> list[int]:
        """Likewise. A template may put a line end after the end token."""
        end_token = self.special_tokens.get("eos_token")
        return [] if end_token and text.rstrip().endswith(end_token) else self.suffix


def for_bytes(vocabulary: int) -> TextTokenizer:
    """The tokenizer whose ids are the text's bytes."""
    if vocabulary < 256:
        raise InputError(
            f"model.tokenizer is bytes, which needs a vocabulary of 256, and the model's has "
            f"{vocabulary}. Raise vocab_size in its config"
        )
    model = models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    return TextTokenizer(Tokenizer(model), None, [], [], {}, {})


def open_pretrained(path: Path) -> Any:
    """The tokenizer.json at `path` as transformers' own object."""
    try:
        return _from_pretrained(path)
    except ModuleNotFoundError:
        raise
    except Exception as problem:  # tokenizers raises nothing more specific
        raise InputError(
            f'cannot load the tokenizer "{path}": {summary(problem)}. Expected a whole '
            "tokenizer.json, and valid JSON in any tokenizer_config.json beside it; if they came "
            "from Git, run `git lfs pull`"
        ) from problem


def load(path: Path, vocabulary: int) -> TextTokenizer:
    """Loads the tokenizer.json at `path`, for a model with `vocabulary` embeddings."""
    loaded = open_pretrained(path)
    backend = loaded.backend_tokenizer
    # A saved tokenizer remembers these from its last use, and transformers overrides both.
    backend.no_truncation()
    backend.no_padding()

    # A class adds its usual special tokens to a tokenizer that lacks them.
    named = {
        name: token
        for name, token in loaded.special_tokens_map.items()
        if name == "eos_token" or backend.token_to_id(token) < vocabulary
    }
    end_id = loaded.eos_token_id if "eos_token" in named else _models_end_id(backend, path)
    prefix, suffix = _special_tokens(backend)
    backend.post_processor = None  # all that is left for it to do is to trim blanks off offsets
    if end_id is not None:
        named["eos_token"] = backend.id_to_token(end_id)
        suffix += [end_id] if suffix[-1:] != [end_id] else []

    # An added token may lie beyond the model's vocabulary, as long as the data does not use it.
    largest = max([*backend.get_vocab(with_added_tokens=False).values(), *prefix, *suffix])
    if largest >= vocabulary:
        raise InputError(
            f'the tokenizer "{path}" has ids up to {largest}, and the model\'s vocabulary ends at '
            f"{vocabulary - 1}. Set model.tokenizer to the model's own tokenizer"
        )
    templates = loaded.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else templates
    templates = {name: source.removeprefix("\ufeff") for name, source in templates.items()}
    return TextTokenizer(backend, end_id, prefix, suffix, named, templates)


def _from_pretrained(path: Path) -> Any:
    transformers = library.transformers()
    if path.name != "tokenizer.json":  # then the files beside it are not its own
        return transformers.TokenizersBackend(tokenizer_object=Tokenizer.from_file(str(path)))
    options = {"local_files_only": True, "trust_remote_code": False}
    with contextlib.suppress(ValueError, ImportError):
        loaded = transformers.AutoTokenizer.from_pretrained(path.parent, **options)
        if isinstance(loaded, transformers.TokenizersBackend) and _suits(loaded, path):
            return loaded
    # Its class is the model's own code, say. The file says enough.
    return transformers.TokenizersBackend.from_pretrained(path.parent, **options)


def _suits(loaded: Any, path: Path) -> bool:
    """A tokenizer that names no class gets its model's, which a home-made one may not fit."""
    auto = library.transformers(".models.auto.tokenization_auto")
    if auto.get_tokenizer_config(path.parent, local_files_only=True).get("tokenizer_class"):
        return True
    own = Tokenizer.from_file(str(path))
    has_end_token = loaded.eos_token is None or own.token_to_id(loaded.eos_token) is not None
    return has_end_token and type(own.model) is type(loaded.backend_tokenizer.model)


def _models_end_id(backend: Tokenizer, path: Path) -> int | None:
    """Some tokenizers leave it to the model's config to name their end token."""
    config = path.with_name("config.json")
    if path.name != "tokenizer.json" or not config.is_file():
        return None
    try:
        listed = json.loads(config.read_bytes()).get("eos_token_id")
    except (OSError, ValueError, AttributeError) as problem:
        raise InputError(f'cannot read "{config}" as JSON: {summary(problem)}') from problem
    # A library's default can be a number that means nothing to this tokenizer.
    added = backend.get_added_tokens_decoder()
    candidates = listed if isinstance(listed, list) else [listed]
    return next((each for each in candidates if isinstance(each, int) and each in added), None)


def _special_tokens(backend: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer itself puts before a text, and after it."""
    # Any token serves as the text, since the post-processor's additions belong to no sequence.
    probe = backend.encode(backend.id_to_token(0) or "a")
    own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not own:
        return probe.ids, []
    return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
