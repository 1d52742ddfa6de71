"""Reads any file of records, and names their values by role."""

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sluice._data import csv_file, json_file
from sluice._data.columns import Columns
from sluice._data.errors import RecordError
from sluice._data.source import BadRecord, Record, Source
from sluice._data.text_file import TextFile


class Example(NamedTuple):
    """A record whose format is known."""

    line: int
    size: int
    format: str
    values: dict[str, Any]  # by role
    columns: Mapping[str, Any] = {}  # by name, if all are kept


Examples = Iterator[Example | BadRecord]


def has_records(file: TextFile, columns: Columns) -> bool:
    """Whether a file whose name does not tell is JSON or a table, rather than prose."""
    return json_file.starts(file.head) or csv_file.starts(file.head, columns.fitting)


def read_text(file: TextFile, columns: Columns) -> Examples:
    """The examples of a file of JSON, CSV or TSV."""
    if file.source.layout == "json" or json_file.starts(file.head):
        return _examples(json_file.read(file), columns)
    choose = functools.partial(_columns_of_table, file.source, columns)
    return _examples(csv_file.read(file, columns.fitting, choose), columns)


def read_parquet(source: Source, file: io.BufferedReader, columns: Columns) -> Examples:
    """The examples of a Parquet file."""
    from sluice._data import parquet_file

    choose = functools.partial(_columns_of_table, source, columns, 1)
    return _examples(parquet_file.read(source, file, choose), columns, parquet_file.unpadded)


def _columns_of_table(
    source: Source, columns: Columns, line: int, names: Sequence[str]
) -> list[str]:
    """Those that play a role. A header that fits no format is the file's fault, not a row's."""
    try:
        columns.require_named(names)
        bound = columns.bind(columns.detect(names), names)
        return list(names if columns.keeps_all else bound.values())
    except RecordError as problem:
        raise source.error(line, str(problem)) from problem


def _examples(
    records: Iterator[Record | BadRecord],
    columns: Columns,
    cleaned: Callable[[Any], Any] = lambda value: value,
) -> Examples:
    """The first sound record decides the format of all, so that a stray one is noticed."""
    bind = functools.lru_cache(maxsize=64)(columns.bind)
    format_name = None
    for record in records:
        if isinstance(record, BadRecord):
            yield record
            continue
        line, size, values = record
        names = tuple(values)
        try:
            if format_name is None:
                columns.require_named(names)
                format_name = columns.detect(names)
            roles = bind(format_name, names)
        except RecordError as problem:
            yield BadRecord(line, str(problem))
            continue
        by_role = {role: cleaned(values[name]) for role, name in roles.items()}
        yield Example(line, size, format_name, by_role, dict(values) if columns.keeps_all else {})
