"""sluice._data runs without the engine, so it has an InputError of its own."""

import contextlib
from collections.abc import Iterator

from sluice._data import errors
from sluice._engine import InputError


@contextlib.contextmanager
def passing_on_refusals(prefix: str = "") -> Iterator[None]:
    """Raises that one as the engine's, which programs catch and the commands report."""
    try:
        yield
    except errors.InputError as problem:
        raise InputError(f"{prefix}{problem}") from None
