"""Writes a table of the datasets library as a file that Sluice's readers take."""

import base64
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from pyarrow import compute, parquet

from sluice._data import channel
from sluice._data.columns import LABELS
from sluice._data.errors import InputError, summary
from sluice._data.values import as_flag

PART_BYTES = 16 << 20
ANSWERS = {"completion", "answer", "response", "output", "messages", "conversations"}


def write(table: pyarrow.Table, stem: Path) -> Path:
    """Its path is `stem` and an extension. It appears whole, and only its owner may read it."""
    if len(table) == 0:
        raise InputError("it has no rows")
    features = datasets.Features.from_arrow_schema(table.schema)
    for name, feature in features.items():
        if isinstance(feature, datasets.ClassLabel) and not _is_verdict(name, features):
            names = _class_names(table[name], feature)
            table = table.set_column(table.column_names.index(name), name, names)

    # From Parquet, a value of the type Json would come back as text.
    as_lines = any(_has_json(field.type) for field in table.schema)
    path = stem.with_name(stem.name + (".jsonl" if as_lines else ".parquet"))
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # By this suffix, the cache clears away what a killed job has left.
        with tempfile.TemporaryDirectory(".sluice-partial", dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.touch(0o600)
            (_write_lines if as_lines else _write_parquet)(table, partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as problem:
        raise InputError(
            f'it cannot be written to the data cache "{path.parent}": {summary(problem)}. '
            "Set data.cache to another folder"
        ) from problem
    return path


def _is_verdict(name: str, features: Any) -> bool:
    """Whether its 0 and 1 may be KTO's bad and good, which the readers must see to decide."""
    classes = features[name].names
    return (
        name in LABELS
        and len(classes) == 2
        and not ANSWERS.isdisjoint(features)
        and any(as_flag(each) is None for each in classes)
    )


def _class_names(numbers: pyarrow.ChunkedArray, feature: Any) -> pyarrow.Array:
    """A record without a class has -1."""
    known = compute.if_else(compute.less(numbers, 0), None, numbers)
    return pyarrow.array(feature.names, pyarrow.string()).take(known)


def _has_json(kind: pyarrow.DataType) -> bool:
    members = (kind.field(at).type for at in range(kind.num_fields))
    return kind == pyarrow.json_() or any(map(_has_json, members))


def _parts(table: pyarrow.Table) -> Iterator[pyarrow.Table]:
    total = table.nbytes
    rows = max(1, PART_BYTES * len(table) // max(total, 1))
    for first in range(0, len(table), rows):
        channel.progress("Storing the data set", total * first // len(table), total)
        yield table.slice(first, rows)


def _write_parquet(table: pyarrow.Table, path: Path) -> None:
    with parquet.ParquetWriter(path, table.schema) as writer:
        for part in _parts(table):
            writer.write_table(part)


def _write_lines(table: pyarrow.Table, path: Path) -> None:
    with path.open("w") as file:
        for part in _parts(table):
            for row in part.to_pylist():
                record = {it.name: _as_json(row[it.name], it.type) for it in table.schema}
                file.write(json.dumps(record, default=str) + "\n")


def _as_json(value: Any, kind: pyarrow.DataType, *, is_outermost: bool = True) -> Any:
    """It drops the nulls that pad objects, as parquet_file.unpadded does, but none inside Json."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()  # as the readers take an image's
    if value is not None and kind == pyarrow.json_():
        return json.loads(value)
    if isinstance(value, list) and kind.num_fields == 1:
        return [_as_json(item, kind.field(0).type, is_outermost=is_outermost) for item in value]
    if isinstance(value, dict):
        kept = (it for it in kind if is_outermost or value[it.name] is not None)
        return {it.name: _as_json(value[it.name], it.type, is_outermost=False) for it in kept}
    return value
