"""A table's lines as rows of cells, and whether the quotes of a TSV are syntax or text."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

SAMPLE_CHARACTERS = 1 << 20

_AMBIGUOUS = (
    "has a quote that may be text. If it opens a cell, put the header's names in quotes too; "
    "the row then holds tabs"
)

_Quoting = Literal["quoted", "bare", "unknown"]


class Row(NamedTuple):
    """`lines` is how many it takes. With a `problem`, it has no cells."""

    cells: list[str]
    lines: int
    problem: str = ""


def sample_of(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    while size < SAMPLE_CHARACTERS and (line := next(lines, "")):
        sample.append(line)
        size += len(line)
    return sample


def rows_of(lines: Iterable[str], **dialect: Any) -> Iterator[Row]:
    reader, read = csv.reader(lines, strict=True, **dialect), 0
    while True:
        try:
            for cells in reader:
                yield Row(cells, reader.line_num - read)
                read = reader.line_num
        except csv.Error as error:
            yield Row([], reader.line_num - read, f"is not valid CSV ({error})")
            read = reader.line_num
        else:
            return


def tsv_rows(lines: Iterator[str], width: int, **dialect: Any) -> Iterator[Row]:
    """Spreadsheets quote the cells of a TSV; scripts do not, and a cell may begin with a quote.

    Up to the first quote both readings agree. The lines from there on decide, and a later row that
    contradicts them has a problem.
    """
    sample: list[str] = []

    def before_any_quote() -> Iterator[str]:
        for line in lines:
            if '"' in line:
                sample.extend(sample_of(chain([line], lines)))
                return
            yield line

    yield from rows_of(before_any_quote(), **dialect)
    quoting = _quoting(sample, width, dialect)
    style = csv.QUOTE_NONE if quoting == "bare" else csv.QUOTE_MINIMAL
    for row in rows_of(chain(sample, lines), quoting=style, **dialect):
        if quoting == "bare" and len(row.cells) < width and any(map(_is_left_open, row.cells)):
            yield Row([], 1, "opens a quote, in a file whose other quotes are text")
        elif quoting == "unknown" and width > 1 and _holds_rows(row, width):
            yield Row([], row.lines, _AMBIGUOUS)
        else:
            yield row


def _quoting(sample: list[str], width: int, dialect: dict[str, Any]) -> _Quoting:
    """By the rows that only a spreadsheet would write, against those that it never would."""
    is_cut = sum(map(len, sample)) >= SAMPLE_CHARACTERS
    score = end = 0
    for row in rows_of(sample, **dialect):
        first, end = sample[end], end + row.lines
        if row.problem:
            may_go_on = is_cut and end == len(sample)
            score -= not may_go_on or 0 < sample[-1].count("\t") == first.count("\t") == width - 1
        elif '"' not in first or _holds_rows(row, width):
            continue
        elif len(row.cells) == width and any("\n" in cell or "\t" in cell for cell in row.cells):
            return "quoted"
        elif not (first.startswith('"') or '\t"' in first) or len(row.cells) < width:
            score -= 1
        else:
            score += any('"' in cell and cell.replace('"', '""') in first for cell in row.cells)
    return "quoted" if score > 0 else "bare" if score < 0 else "unknown"


def _holds_rows(row: Row, width: int) -> bool:
    """Whether the first and the last of its lines would each be a whole row."""
    if row.lines == 1:
        return False
    lines = "\t".join(row.cells).split("\n")
    return min(lines[0].count("\t"), lines[-1].count("\t")) >= width - 1


def _is_left_open(cell: str) -> bool:
    return cell.startswith('"') and cell.count('"') % 2 == 1
