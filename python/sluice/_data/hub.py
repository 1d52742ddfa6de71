"""Fetches the files of a hub model that Sluice reads, and no others."""

import glob
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from sluice._data import channel
from sluice._data.errors import InputError, summary

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"


class Progress(tqdm):  # type: ignore[misc]
    """Takes the place of the client's bars, and tells the trainer of the bytes that have come."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._is_shown = kwargs.get("desc") == "Downloading bytes"
        super().__init__(*args, **kwargs | {"file": io.StringIO()})

    def display(self, *_: Any, **__: Any) -> None:
        if self._is_shown and self.total:
            channel.progress("Downloading", int(self.n), int(self.total))


def fetch(
    name: str, patterns: Sequence[str], *, weights: bool, bars: type[tqdm] | None = None
) -> Path:
    """The model's folder in the cache, with the files that match and perhaps the weights."""
    if not weights:
        return _download(name, patterns, bars)
    folder = _download(name, [*patterns, WEIGHTS, INDEX, ADAPTER], bars)
    if (folder / WEIGHTS).exists():
        return folder
    if (folder / INDEX).exists():
        # By name, because a repository may hold other copies of the weights as safetensors too.
        return _download(name, [*patterns, INDEX, *map(glob.escape, shards(folder / INDEX))], bars)
    if (folder / "adapter_config.json").exists():
        return folder
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise InputError("its weights are not in the cache, and HF_HUB_OFFLINE is set")
    raise InputError(
        f"it has no {WEIGHTS}. Sluice never opens pytorch_model.bin, a pickle, which can run code "
        "when read. If you trust it, convert it with transformers: "
        f'AutoModelForCausalLM.from_pretrained("{name}").save_pretrained(FOLDER)'
    )


def shards(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as problem:
        raise InputError(f'its index "{index}" has no valid weight_map') from problem


def _download(name: str, patterns: Sequence[str], bars: type[tqdm] | None) -> Path:
    try:
        return _cached(name, patterns) or Path(
            huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=bars)
        )
    except Exception as problem:  # the client lets its HTTP library's errors through
        raise InputError(_explain(name, problem)) from problem


def _cached(name: str, patterns: Sequence[str]) -> Path | None:
    """The client would ask the hub first, and where a firewall drops that, wait for minutes."""
    try:
        huggingface_hub.get_cached_repo_tree(name)  # without it, a part would pass for the whole
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=list(patterns), local_files_only=True
        )
    except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
        return None
    return Path(folder)


def _explain(name: str, problem: Exception) -> str:
    if isinstance(problem, errors.GatedRepoError):
        return (
            f"the model is gated. Accept its terms at https://huggingface.co/{name}, and set "
            "HF_TOKEN to a token of that account"
        )
    if isinstance(problem, errors.RepositoryNotFoundError):
        return "there is no such model. If it is private, set HF_TOKEN"
    if isinstance(problem, errors.LocalEntryNotFoundError):
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            return "it is not in the cache, or not all of it, and HF_HUB_OFFLINE is set"
        cause = summary(problem.__cause__ or problem)
        return f"it is not in the cache, and the hub did not provide it ({cause})"
    return f"the download failed ({summary(problem)})"
