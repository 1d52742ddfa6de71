"""Imports transformers when it is first needed, and without torch."""

import functools
import importlib
import os
import sys
from types import ModuleType


@functools.cache
def transformers(module: str = "") -> ModuleType:
    """The package, or one of its modules, such as ".utils"."""
    if not sys.modules.keys() & {"torch", "transformers"}:
        # Tokenizers and templates need none of these, which would triple the time to start.
        sys.modules.update(dict.fromkeys(("torch", "PIL")))  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return importlib.import_module("transformers" + module)
