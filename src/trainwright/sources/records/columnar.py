"""Parquet and Arrow files, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any

from trainwright.sources.records.model import Reading, Record

_ROWS = 256


def read_parquet(stream: IO[bytes], file: str, reading: Reading) -> Iterator[Record]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    columns = _columns(table.schema_arrow.names, reading)
    return _rows(table.iter_batches(_ROWS, columns=columns, use_threads=False), file, reading)


def read_arrow(stream: IO[bytes], file: str, reading: Reading, head: bytes) -> Iterator[Record]:
    import pyarrow.ipc

    if not head.startswith(b"ARROW1"):
        return _rows(pyarrow.ipc.open_stream(stream), file, reading)
    table = pyarrow.ipc.open_file(stream)
    return _rows(map(table.get_batch, range(table.num_record_batches)), file, reading)


def _columns(names: list[str], reading: Reading) -> list[str]:
    """All of them if a wanted one is missing, so that the error can say what there is."""
    is_narrow = reading.only_these_columns and set(reading.columns) <= set(names)
    return list(reading.columns) if is_narrow else names


def _rows(batches: Iterable[Any], file: str, reading: Reading) -> Iterator[Record]:
    numbers = count(1)
    for batch in batches:
        narrow = batch.select(_columns(batch.schema.names, reading))
        for start in range(0, len(batch), _ROWS):
            for row in narrow[start : start + _ROWS].to_pylist():
                yield Record(row, file, next(numbers))
