"""Streams the rows of a Parquet file."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow
from pyarrow import parquet

from sluice._data.errors import InputError, summary
from sluice._data.source import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record, Source

BATCH_BYTES = 1 << 20
# A file gives only its rows' mean size, and that after repeated values are left out.
MAX_BATCH_ROWS = 16


def read(
    source: Source, file: io.BufferedReader, choose: Callable[[Sequence[str]], Sequence[str]]
) -> Iterator[Record | BadRecord]:
    """The rows, with only the columns that `choose` picks, since others may be large."""
    try:
        # By default a whole row group is read at once, and that may be the whole file.
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        row = 0
        for batch in _batches(table, choose(table.schema_arrow.names)):
            size = batch.nbytes // max(len(batch), 1)
            if size > MAX_RECORD_BYTES:
                row += 1
                yield BadRecord(row, TOO_LARGE)
                continue
            for values in batch.to_pylist():
                row += 1
                yield Record(row, size, values)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as problem:
        raise InputError(
            f'cannot read "{source.path}" as Parquet: {summary(problem)} '
            "If it is cut short, download or copy it again"
        ) from problem


def unpadded(value: Any, *, is_outermost: bool = True) -> Any:
    """Without the nulls that give each object every key of its column.

    A message keeps its own, since a null content is not a missing one.
    """
    if isinstance(value, list) and isinstance(next(iter(value), None), dict | list):
        return [unpadded(item, is_outermost=is_outermost) for item in value]
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if is_outermost or item is not None)
        return {key: unpadded(item, is_outermost=False) for key, item in kept}
    return value


def _batches(table: parquet.ParquetFile, columns: Sequence[str]) -> Iterator[pyarrow.RecordBatch]:
    """Each is within BATCH_BYTES, or is a single row."""
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        rows = min(max(rows, 1), MAX_BATCH_ROWS)
        for batch in table.iter_batches(rows, [number], columns, use_threads=False):
            if batch.get_total_buffer_size() <= BATCH_BYTES:
                yield batch
            else:
                yield from (batch.slice(at, 1) for at in range(len(batch)))
