"""Parquet and Arrow files, a few rows at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from trainwright.sources.left_out import LeftOut
from trainwright.sources.records.model import (
    Reading,
    Record,
    overridden_values,
    unreadable,
    unused_column,
)

_MOST_ROWS, _MOST_BYTES = 256, 1 << 24
_JSON = "extension<arrow.json>"  # What `datasets` stores a field as, if its shape varies.


class JsonMap(dict[str, Any]):
    """Its nulls are its own, and not Arrow's padding."""


def read_parquet(stream: IO[bytes], file: str, reading: Reading) -> Iterator[Record | LeftOut]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    step = min((_step(group.num_rows, group.total_byte_size) for group in groups), default=1)
    batches = table.iter_batches(step, columns=_columns(names, file, reading), use_threads=False)
    return _rows(batches, names, file, reading)


def read_arrow(
    stream: IO[bytes], file: str, reading: Reading, head: bytes
) -> Iterator[Record | LeftOut]:
    import pyarrow.ipc

    if head.startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        table = batches = pyarrow.ipc.open_stream(stream)
    return _rows(batches, table.schema.names, file, reading)


def _step(rows: int, size: int) -> int:
    """How many of these rows to hold at once."""
    return min(_MOST_ROWS, 1 + _MOST_BYTES * rows // (size or 1)) if rows else _MOST_ROWS


def _columns(names: list[str], file: str, reading: Reading) -> list[str]:
    if repeated := [name for name in reading.columns if names.count(name) > 1]:
        raise unreadable(file, f"has the column {repeated[0]} twice", "rename one of them")
    return reading.needed(names)


def _rows(
    batches: Iterable[Any], names: list[str], file: str, reading: Reading
) -> Iterator[Record | LeftOut]:
    columns, number = _columns(names, file, reading), 0
    unread = [name for name in names if name not in columns]
    repeats = len(names) - len(unread) - len(columns)
    for batch in batches:
        positions = {name: position for position, name in enumerate(batch.schema.names)}
        narrow = batch.select([positions[name] for name in columns])
        step = _step(len(narrow), narrow.nbytes)
        encoded = [field for field in narrow.schema if _JSON in str(field.type)]
        for start in range(0, len(narrow), step):
            rows, place = narrow[start : start + step].to_pylist(), f"{file}:{number + 1}"
            yield from (unused_column(name, len(rows), place) for name in unread)
            if repeats:
                yield overridden_values(repeats * len(rows), place)
            for row in rows:
                number += 1
                for field in encoded:
                    row[field.name] = _decoded(row[field.name], field.type)
                yield Record(row, file, number)


def _decoded(value: Any, kind: Any) -> Any:
    """With the JSON in it parsed, at any depth."""
    if str(kind) == _JSON and value is not None:
        with suppress(ValueError, RecursionError):
            return json.loads(value, object_hook=JsonMap)
    elif isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value
