"""CSV and TSV as spreadsheets save them: any separator, title rows, blank rows and columns."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, TextIO

from trainwright.sources.left_out import LeftOut
from trainwright.sources.records.model import (
    LONGEST_RECORD,
    BadRecord,
    Reading,
    Record,
    empty_record,
    overridden_values,
    undecodable,
)
from trainwright.sources.records.text import lines

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"
_MOST_TITLE_LINES = 30
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)

SAMPLE_CHARACTERS = 1 << 20

_AMBIGUOUS = (
    "has a quote that may be text. If it opens a cell, put the header's names in quotes too; "
    "the row then holds tabs"
)

_Quoting = Literal["quoted", "bare", "unknown"]


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


def read_csv(text: TextIO, file: str, reading: Reading) -> Iterator[Record | BadRecord | LeftOut]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    source = lines(text, file)
    head = sample_of(source)
    if (header := _find_header(head, reading.columns)) is None:
        return
    names = header.names
    if bad := undecodable(head[header.line - 1], file, header.line):
        raise bad.error()
    if repeated := [name for name in reading.columns if names.count(name) > 1]:
        problem = f"the header has the column {repeated[0]} twice"
        raise BadRecord(file, header.line, problem, "rename one of them").error()
    for line, title in enumerate(head[: header.line - 1], 1):
        if title.strip(_SEPARATORS + ' "\n') and not _EXCEL_HINT.fullmatch(title):
            yield LeftOut("lines", 1, "they stand above a table's header", f"{file}:{line}")
    kept = {name: column for column, name in enumerate(names) if name}
    unread = sorted({*range(len(names))} - {*kept.values()})
    end = header.line
    for row in _rows(head[header.line - 1], chain(head[header.line :], source), header, file):
        cells, line, end = row.cells, end + 1, end + row.lines
        if row.problem:
            yield from _unparsed(row, file, line)
        elif not any(map(str.strip, cells)) or cells == ["```"]:
            continue
        elif _is_header(cells, names):
            yield LeftOut("rows", 1, "they repeat the table's header", f"{file}:{line}")
        elif isinstance(record := _record(cells, header, file, line), BadRecord):
            yield record
        elif _is_blank(record, reading):
            yield empty_record(file, line)
        else:
            yield from _unread(cells, unread, names, f"{file}:{line}") if unread else ()
            yield record


def _rows(header_line: str, body: Iterator[str], header: _Header, file: str) -> Iterator[Row]:
    separator = header.separator
    dialect = {"delimiter": separator, "skipinitialspace": f"{separator} " in header_line}
    is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and ".tsv" in file[-9:].lower())
    if is_tsv and not header_line.startswith('"'):
        return tsv_rows(body, len(header.names), **dialect)
    return rows_of(body, **dialect)


def _is_header(cells: list[str], names: list[str]) -> bool:
    """Tables that were joined keep their headers, and their byte-order marks."""
    if len(names) == 1:
        return cells == names
    return len(cells) == len(names) and all(
        cell.strip('\ufeff" ').casefold() == name.casefold()
        for cell, name in zip(cells, names, strict=True)
    )


def _unread(cells: list[str], columns: list[int], names: list[str], at: str) -> Iterator[LeftOut]:
    for column in columns:
        if column < len(cells) and cells[column].strip():
            unnamed = LeftOut("cells", 1, "their column has no name", at)
            yield overridden_values(1, at) if names[column] else unnamed


def _is_blank(record: Record, reading: Reading) -> bool:
    """A row of totals or units has nothing in the column of the text."""
    cells = (record.fields.get(name, "absent") for name in reading.columns)
    return reading.only_these_columns and not any(map(str.strip, cells))


def _unparsed(row: Row, file: str, line: int) -> Iterator[BadRecord | LeftOut]:
    extent = f" and runs on to line {line + row.lines - 1}" if row.lines > 1 else ""
    fix = 'put the cell in quotes, and double each quote inside it: "a ""word"" here"'
    yield BadRecord(file, line, f"the row {row.problem}{extent}", fix)
    if row.lines > 1:
        yield LeftOut("lines", row.lines - 1, "a bad row runs over them", f"{file}:{line + 1}")


def _record(row: list[str], header: _Header, file: str, line: int) -> Record | BadRecord:
    if bad := undecodable("".join(row), file, line):
        return bad
    width = len(header.names)
    if any(map(str.strip, row[width:])):
        problem = f"the row has {len(row)} cells, and the header {width}"
        return BadRecord(file, line, problem, f"quote the cells that hold {header.separator!r}")
    return Record(
        {name: cell for name, cell in zip(header.names, row, strict=False) if name}, file, line
    )


def _find_header(head: list[str], wanted: Sequence[str]) -> _Header | None:
    """The first line that names a wanted column, or else the first with several cells."""
    filled = ((number, line) for number, line in enumerate(head, 1) if line.strip())
    numbered = list(islice(filled, 1 + _MOST_TITLE_LINES))
    separators = _SEPARATORS
    if numbered and (hint := _EXCEL_HINT.fullmatch(numbered[0][1])):
        separators, numbered = hint.group(1), numbered[1:]
    candidates = [
        _as_header(number, line[:SAMPLE_CHARACTERS], separators, wanted)
        for number, line in numbered[:_MOST_TITLE_LINES]
    ]
    naming = (header for header in candidates if set(header.names) & set(wanted))
    wide = (header for header in candidates if sum(map(bool, header.names)) > 1)
    if candidates and _is_one_column(candidates):
        return next(naming, candidates[0])
    return next(chain(naming, wide, candidates), None)


def _is_one_column(candidates: list[_Header]) -> bool:
    """One word above rows of prose, rather than a title above a table."""
    first, *others = candidates
    shapes = {(header.separator, len(header.names)) for header in others[:5]}
    return first.separator == _NO_SEPARATOR and first.names[0].isidentifier() and len(shapes) > 1


def _as_header(number: int, line: str, separators: str, wanted: Sequence[str]) -> _Header:
    spellings = {name.casefold(): name for name in wanted}
    readings = []
    for separator in (_NO_SEPARATOR, *separators):
        cells = [line]
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = [cell.strip().strip("\ufeff") for cell in cells]
        names = [name if name in wanted else spellings.get(name.casefold(), name) for name in names]
        readings.append(_Header(number, separator, names))
    return max(readings, key=lambda header: (len({*header.names} & {*wanted}), len(header.names)))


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
