"""CSV and TSV as spreadsheets save them: any separator, title rows, blank rows and columns."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, TextIO

from trainwright.sources.records.model import (
    LONGEST_RECORD,
    BadRecord,
    Reading,
    Record,
    undecodable,
)
from trainwright.sources.records.streams import lines

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"
_MOST_TITLE_LINES = 30
_SAMPLE_LINES = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


def read_csv(text: TextIO, file: str, reading: Reading) -> Iterator[Record | BadRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    source = lines(text, file)
    head = list(islice(source, _SAMPLE_LINES))
    if (header := _find_header(head, reading.columns)) is None:
        return
    named = [name for name in header.names if name]
    if repeated := [name for name in reading.columns if named.count(name) > 1]:
        problem = f"the header has the column {repeated[0]} twice"
        raise BadRecord(file, header.line, problem, "rename one of them").error()
    body = head[header.line :]
    rows = csv.reader(
        chain(body, source),
        delimiter=header.separator,
        quoting=_quoting(body, header.separator),
        skipinitialspace=f"{header.separator} " in head[header.line - 1],
        strict=True,
    )
    while True:
        line = header.line + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield _unparsed(error, file, line, header.line + rows.line_num)
            continue
        if not any(map(str.strip, row)) or row in (header.names, ["```"]):
            continue
        record = undecodable("".join(row), file, line) or _record(row, header, file, line)
        if isinstance(record, BadRecord) or not _is_blank(record, reading):
            yield record


def _is_blank(record: Record, reading: Reading) -> bool:
    """A row of totals or units has nothing in the column of the text."""
    cells = (record.fields.get(name, "absent") for name in reading.columns)
    return reading.only_these_columns and not any(map(str.strip, cells))


def _unparsed(error: csv.Error, file: str, line: int, last_line: int) -> BadRecord:
    extent = f" and runs on to line {last_line}" if last_line > line else ""
    fix = 'put the cell in quotes, and double each quote inside it: "a ""word"" here"'
    return BadRecord(file, line, f"the row is not valid CSV ({error}){extent}", fix)


def _record(row: list[str], header: _Header, file: str, line: int) -> Record | BadRecord:
    width = len(header.names)
    if any(map(str.strip, row[width:])):
        problem = f"the row has {len(row)} cells, and the header {width}"
        return BadRecord(file, line, problem, f"quote the cells that hold {header.separator!r}")
    return Record(
        {name: cell for name, cell in zip(header.names, row, strict=False) if name}, file, line
    )


def _find_header(head: list[str], wanted: Sequence[str]) -> _Header | None:
    """The first line that names a wanted column, or else the first with several cells."""
    numbered = [(number, line) for number, line in enumerate(head, 1) if line.strip()]
    separators = _SEPARATORS
    if numbered and (hint := _EXCEL_HINT.fullmatch(numbered[0][1])):
        separators, numbered = hint.group(1), numbered[1:]
    candidates = [
        _as_header(number, line, separators, wanted)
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


def _quoting(body: list[str], separator: str) -> Literal[0, 3]:
    """Spreadsheets quote the cells of a TSV; scripts do not, and a cell may begin with a quote."""
    if separator != "\t":
        return csv.QUOTE_MINIMAL
    try:
        list(csv.reader(body, delimiter=separator, strict=True))
    except csv.Error as error:
        is_cut_by_sample = "end of data" in str(error) and len(body) > _SAMPLE_LINES // 2
        return csv.QUOTE_MINIMAL if is_cut_by_sample else csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL
