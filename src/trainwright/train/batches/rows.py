"""A source's records, preprocessed and recognised, with every fault traced to its file and line."""

from __future__ import annotations

import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np

from trainwright.findings import TrainwrightError
from trainwright.findings.text import did_you_mean, excerpt
from trainwright.sources.files import format_of
from trainwright.sources.left_out import Account, LeftOut
from trainwright.tokens.chat import allowing
from trainwright.tokens.conventions import flag_against, honour
from trainwright.tokens.layouts import (
    IN_CELLS,
    BadRecord,
    Columns,
    Record,
    Row,
    columns_of,
    document,
    is_empty,
    recognise,
)
from trainwright.tokens.preprocess import BUILT_IN, Watched, load_preprocess
from trainwright.train.batches.sources import source_records
from trainwright.train.config.schema import Config, Source

_FREE_MAPS = ("tool_calls", "function_call", "tools", "functions", "chat_template_kwargs")
_format_of = lru_cache(maxsize=1)(format_of)


class Rows:
    """Each iteration reads the source again, and gives `(row, file, line)`."""

    def __init__(self, source: Source, config: Config, *, as_text: bool = False) -> None:
        self.source, self._as_text = source, as_text
        is_plain = config.data.prompt_style == "plain"
        built_in = source.path if is_plain and source.path in BUILT_IN else None
        self._spec = source.preprocess or built_in
        self._preprocess = load_preprocess(self._spec, config.import_paths)
        self._dtype, self._leave_out = config.data.token_dtype or "int64", config.data.leave_out
        self.left_out = Account()  # By the latest iteration.
        self.is_corrected = False
        """Whether a row that was read is other than `bare` gives it."""

    def __iter__(self) -> Iterator[tuple[Row, str, int]]:
        self.left_out = Account()
        for fields, unread, file, line in self._records(self.left_out):
            left_out: list[LeftOut] = []
            row = None
            with self.checking(file, line, left_out.append):
                row = self._row(fields, unread, file, left_out)
            for entry in left_out:
                self.left_out.add(entry._replace(example=f"{file}:{line}"))
            if row is not None:
                yield row, file, line

    @contextmanager
    def checking(self, file: str, line: int, leave: Callable[[LeftOut], None]) -> Iterator[None]:
        """Refuse a record that cannot be trained on, or `leave` it out if the config says so."""
        try:
            yield
        except BadRecord as problem:
            if "records" not in self._leave_out:
                raise TrainwrightError(
                    f"the record at {file}:{line} {problem}",
                    cause="input-invalid",
                    fix=f"{problem.fix}; or skip such records with "
                    + allowing("records", self._leave_out),
                ) from None
            leave(LeftOut("records", 1, f"each {excerpt(str(problem), 200)}", f"{file}:{line}"))

    def bare(self) -> Iterator[Row]:
        """Each record's layout alone, by which a data state of format 1 knows it."""
        for fields, _, file, _ in self._records(Account()):
            with suppress(BadRecord):
                yield self._bare(Columns(fields), in_cells=_format_of(file) == "csv")

    def _records(self, account: Account) -> Iterator[tuple[Record, list[str], str, int]]:
        """Preprocessed, each with the columns that preprocessing did not read."""
        with _same_random_numbers():
            for item in source_records(self.source):
                if isinstance(item, LeftOut):
                    account.add(item)
                    continue
                record, file, line = item
                if self._spec is None:
                    yield record, [], file, line
                    continue
                with self.checking(file, line, account.add):
                    fields = self._preprocessed(watched := Watched(record))
                    unread = {} if fields is watched else watched.unread
                    yield fields, [k for k, v in unread.items() if not is_empty(v)], file, line

    def _row(
        self, fields: Record, unread: list[str], file: str, left_out: list[LeftOut]
    ) -> Row | None:
        kind = _format_of(file)
        if self.source.format == "datasets" or kind in ("parquet", "arrow"):
            fields = self._unpadded(fields)
        columns = Columns(fields)
        if key := flag_against(columns, as_text=self._as_text):
            self.is_corrected = True
            left_out.append(LeftOut("records", 1, f"their `{key}` is false or 0", ""))
            return None
        bare = self._bare(columns)
        row = honour(bare, columns, self._dtype, left_out)
        self.is_corrected |= row != bare or (row.layout == IN_CELLS and kind != "csv")
        for names, why in (
            (unread, "preprocessing does not read it"),
            (columns.unused(), f"the layout `{row.layout}` has no use for it"),
        ):
            for name in names:
                left_out.append(LeftOut(f"values of the column {str(name)[:40]!r}", 1, why, ""))
        return row

    def _bare(self, columns: Columns, in_cells: bool = True) -> Row:
        if self._as_text:
            return document(columns)
        return recognise(columns, self._dtype, in_cells=in_cells)

    def _unpadded(self, value: Any, is_free: bool = False) -> Any:
        """In a column of maps, Arrow gives each the keys of all the others, as nulls."""
        if isinstance(value, list) and value and isinstance(value[0], tuple) and is_free:
            value, self.is_corrected = dict(value), True  # Its own type for maps.
        if isinstance(value, list) and value and isinstance(value[0], Mapping | list):
            return [self._unpadded(item, is_free) for item in value]
        if not isinstance(value, Mapping):
            return value
        kept = {key: item for key, item in value.items() if item is not None or not is_free}
        self.is_corrected |= len(kept) < len(value)
        return {k: self._unpadded(v, is_free or k in _FREE_MAPS) for k, v in kept.items()}

    def _preprocessed(self, record: Record) -> Record:
        try:
            result = self._preprocess(record)
        except Exception as error:
            if isinstance(error, KeyError) and error.args and error.args[0] not in record:
                raise BadRecord(
                    f"has no {error}, which preprocessing asks for: {columns_of(record)}"
                    + did_you_mean(str(error.args[0]), map(str, record)),
                    fix="mend the record, or the preprocessing",
                ) from None
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise BadRecord(
                f"made preprocessing raise {type(error).__name__}: {error} "
                f"(at {place.filename}:{place.lineno})",
                fix="mend the record, or the preprocessing",
            ) from None
        if not isinstance(result, Mapping):
            raise BadRecord(
                f"made preprocessing return {type(result).__name__}",
                fix="have the function return a dict with `prompt` and `response`, or `messages`",
            )
        return result


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """A function that picks a wording at random must give all ranks and passes the same data."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
