"""Copies a tokenizer into the cache, with more special tokens."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from sluice._data import tokenizer
from sluice._data.errors import InputError

IDS = "added_ids.json"
FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def add(
    tokens: Sequence[str], cache: Path, tokenizer_json: Path, files: Mapping[str, Path]
) -> tuple[Path, list[int]]:
    """The copy's folder and the tokens' ids. `files` are the tokenizer's, by their usual names."""
    contents = {name: path.read_bytes() for name, path in files.items()}
    digests = {name: hashlib.sha256(it).hexdigest() for name, it in contents.items()}
    key = hashlib.sha256(json.dumps([tokens, digests]).encode()).hexdigest()[:32]
    folder = cache / "tokenizers" / key
    if not (folder / IDS).exists():
        backend = tokenizer.open_pretrained(tokenizer_json).backend_tokenizer
        ids = _add_to(backend, tokens)
        changed = _listing_added_tokens(backend, contents) | {IDS: ids}
        contents |= {
            name: json.dumps(it, ensure_ascii=False).encode() for name, it in changed.items()
        }
        _publish(folder, contents)
    return folder, json.loads((folder / IDS).read_bytes())


def _add_to(backend: Tokenizer, tokens: Sequence[str]) -> list[int]:
    known = {it.content for it in backend.get_added_tokens_decoder().values()}
    for token in tokens:
        if not token.strip():
            raise InputError(f"model.add_tokens has {json.dumps(token)}, which is blank. Remove it")
        if token not in known:
            backend.add_special_tokens([AddedToken(token, special=True, normalized=False)])
    ids = {it.content: number for number, it in backend.get_added_tokens_decoder().items()}
    return [ids[token] for token in tokens]


def _listing_added_tokens(backend: Tokenizer, contents: Mapping[str, bytes]) -> dict[str, Any]:
    """The files that list them. save_pretrained() would write what transformers 4 cannot read."""
    added = {
        number: {flag: getattr(token, flag) for flag in FLAGS}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
    }
    files = {"tokenizer.json": json.loads(contents["tokenizer.json"])}
    files["tokenizer.json"]["added_tokens"] = [{"id": at, **it} for at, it in added.items()]
    config = json.loads(contents.get("tokenizer_config.json", "{}"))
    if "added_tokens_decoder" in config:
        files["tokenizer_config.json"] = config | {"added_tokens_decoder": added}
    if "added_tokens.json" in contents:
        files["added_tokens.json"] = {it["content"]: at for at, it in added.items()}
    return files


def _publish(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Whole or not at all. Another job may do the same meanwhile."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "tokenizer")
            for name, content in contents.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
            staged.rename(folder)
    except OSError as problem:
        if not (folder / IDS).exists():
            raise InputError(
                f'cannot write the tokenizer to "{folder}": {problem.strerror}. Set data.cache to '
                "another folder"
            ) from problem
