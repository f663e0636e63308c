"""A source's records, preprocessed and recognised, with every fault traced to its file and line."""

from __future__ import annotations

import random
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from trainwright.findings import TrainwrightError
from trainwright.findings.text import did_you_mean
from trainwright.sources.files import format_of
from trainwright.sources.left_out import Account, LeftOut
from trainwright.tokens.layouts import (
    BadRecord,
    Doubt,
    Record,
    Row,
    columns_of,
    document,
    doubt_about,
    recognise,
)
from trainwright.tokens.preprocess import BUILT_IN, load_preprocess
from trainwright.train.batches.sources import source_records
from trainwright.train.config.schema import Config, Source


class Rows:
    """Each iteration reads the source again, and gives `(row, file, line)`."""

    def __init__(self, source: Source, config: Config, *, as_text: bool = False) -> None:
        self.source, self._data, self._as_text = source, config.data, as_text
        is_plain = config.data.prompt_style == "plain"
        built_in = source.path if is_plain and source.path in BUILT_IN else None
        self._preprocess = load_preprocess(source.preprocess or built_in, config.import_paths)
        self.left_out = Account()  # By the latest iteration.
        self.doubts: dict[Doubt, str] = {}  # Each with the first record read that raised it.

    def __iter__(self) -> Iterator[tuple[Row, str, int]]:
        self.left_out = Account()
        with _same_random_numbers():
            for item in source_records(self.source):
                if isinstance(item, LeftOut):
                    self.left_out.add(item)
                    continue
                record, file, line = item
                with blame(file, line):
                    row = self._row(fields := self._preprocessed(record), file)
                if not self._as_text and (doubt := doubt_about(fields, row)):
                    self.doubts.setdefault(doubt, f"{file}:{line}")
                yield row, file, line

    def _row(self, record: Record, file: str) -> Row:
        if self._as_text:
            return document(record)
        return recognise(record, self._data.token_dtype or "int64", is_csv=_is_csv(file))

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


@lru_cache(maxsize=1)
def _is_csv(file: str) -> bool:
    return format_of(file) == "csv"


@contextmanager
def blame(file: str, line: int) -> Iterator[None]:
    try:
        yield
    except BadRecord as problem:
        raise TrainwrightError(
            f"the record at {file}:{line} {problem}", cause="input-invalid", fix=problem.fix
        ) from None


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
