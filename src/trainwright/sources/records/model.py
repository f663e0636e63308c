"""What the reader of each format is told, and what it yields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from trainwright.findings import TrainwrightError
from trainwright.findings.text import excerpt
from trainwright.sources.left_out import LeftOut

LONGEST_RECORD = 1 << 28  # In characters. Only a text file's document is read in parts.

#: The columns that can mark a document as not to be trained on. Its `label` is its class.
TEXT_FLAGS = ("train", "training")

SampleBy = Literal["document", "paragraph", "line"]


@dataclass(frozen=True)
class Reading:
    """`columns` are the names looked for: they find a table's header among its title rows."""

    columns: tuple[str, ...] = ("text", "prompt", "response", "completion", "messages")
    only_these_columns: bool = False
    encoding: str | None = None
    sample_by: SampleBy = "document"
    wants: Callable[[str], bool] = bool
    """Asked of each data file in an archive, by its name `ARCHIVE/MEMBER`. It keeps the account."""
    counts_members: bool = True
    """Those that are no data files. Of several readings of an archive, one counts them."""

    def needed(self, names: Sequence[str]) -> list[str]:
        """All of them if a wanted one is missing, so that the error can say what there is."""
        is_narrow = self.only_these_columns and set(self.columns) <= set(names)
        wanted = (*self.columns, *TEXT_FLAGS) if is_narrow else names
        return [name for name in dict.fromkeys(wanted) if name in names]


class Record(NamedTuple):
    """`line` counts from 1. In a Parquet or Arrow file it is the row."""

    fields: dict[str, Any]
    file: str
    line: int


class Passage(NamedTuple):
    """A document, or a part of one that is too long to hold or to tokenize at once."""

    text: str
    first: bool = True
    last: bool = True


class BadRecord(NamedTuple):
    """A record that cannot be used, in a file that can be read on."""

    file: str
    line: int
    problem: str
    fix: str = "mend or remove that record"

    def error(self, further_fix: str = "") -> TrainwrightError:
        message = f"{self.file}:{self.line}: {self.problem}"
        return TrainwrightError(message, cause="input-invalid", fix=self.fix + further_fix)


def unused_column(name: str, count: int, example: str) -> LeftOut:
    return LeftOut(_values_of(name), count, "the text is in another column", example)


@lru_cache(1024)
def _values_of(column: str) -> str:
    return f"values of the column {excerpt(column, 60)!r}"


def empty_record(file: str, line: int) -> LeftOut:
    return LeftOut("records", 1, "their text is empty", f"{file}:{line}")


def overridden_values(count: int, example: str) -> LeftOut:
    return LeftOut("values", count, "a later column or key has the same name", example)


def unreadable(file: str, problem: str, fix: str) -> TrainwrightError:
    return TrainwrightError(f"{file} {problem}", cause="input-invalid", fix=fix)


def too_long(file: str, line: int) -> TrainwrightError:
    problem = f"the record has more than {LONGEST_RECORD:,} characters"
    return BadRecord(file, line, problem, "split it, or check the file's format").error()


def find_surrogate(text: str) -> int | None:
    """Where `text` stops being Unicode: at a byte that did not decode, or half a pair."""
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def undecodable(text: str, file: str, line: int) -> BadRecord | None:
    """The complaint, if `text` (which begins on `line`) had bytes outside its encoding."""
    if (position := find_surrogate(text)) is None:
        return None
    return BadRecord(
        file,
        line + text.count("\n", 0, position),
        "the line has bytes that are not text in the encoding of the file",
        "mend the line, or save the file as UTF-8 (`iconv -f cp1252 -t utf-8` converts from one)",
    )
