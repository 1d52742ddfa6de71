"""Sluice, a ZeRO-3 trainer. docs/python.md describes this package."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluice._api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Imports the API on first use: the command and its tokenizers start without torch."""
    if name != "__all__" and name.startswith("_"):
        raise AttributeError(name)
    api = importlib.import_module("sluice._api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'sluice' has no attribute {name!r}")
    return getattr(api, name)
