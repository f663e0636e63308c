"""JSON in every layout that holds records: lines, an array, or objects one after another.

The name does not tell which: C4's `.json.gz` files are lines, and many a `.jsonl` is an array.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from trainwright.findings.text import excerpt
from trainwright.sources.left_out import LeftOut
from trainwright.sources.records.model import (
    LONGEST_RECORD,
    BadRecord,
    Reading,
    Record,
    overridden_values,
    too_long,
    undecodable,
)
from trainwright.sources.records.text import lines

_BLOCK = 1 << 20
# Joined files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
_BLANK = " \t\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_ARRAY = re.compile(r"\[\s*(?:[{\"\]]|$)")
_WRAPPERS = ("data", "records", "rows", "items", "examples", "documents", "instances", "train")
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class _Value(NamedTuple):
    content: Any
    line: int
    overridden: int = 0


class _Decoder(json.JSONDecoder):
    """Counts the values that a repeated key overrides."""

    def __init__(self) -> None:
        super().__init__(strict=False, object_pairs_hook=self._object)
        self.overridden = 0

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        self.overridden += len(pairs) - len(fields)
        return fields


def read_json(text: TextIO, file: str, reading: Reading) -> Iterator[Record | BadRecord | LeftOut]:
    head = text.read(_BLOCK)
    content = head.lstrip(_BLANK)
    if is_array := _ARRAY.match(content):
        values = _Scanner(head, text, file).array()
    elif _is_spread_over_lines(content):
        values = _Scanner(head, text, file).sequence()
    else:
        whole_lines = (head + text.readline(LONGEST_RECORD)).removesuffix("\n").split("\n")
        values = _lines(chain(whole_lines, lines(text, file, len(whole_lines) + 1)), file)
    leading = list(islice(values, 1 if is_array else 2))
    first = leading[0] if leading and isinstance(leading[0], _Value) else None
    if first and len(leading) == 1 and not is_array and isinstance(first.content, dict):
        rows, beside = _unwrapped(first.content, reading.columns)
        leading = [_Value(row, first.line) for row in rows]
        leading[0] = _Value(rows[0], first.line, first.overridden)
        for key, other in beside.items():
            count = len(other) if isinstance(other, list) else 1
            what = f"values under the key {excerpt(key, 60)!r}"
            yield LeftOut(what, count, "the file's records are under another key", file)
    # A file that begins with a string is a list of texts. Elsewhere a string is a mistake.
    text_key = reading.columns[0] if first and isinstance(first.content, str) else None
    for value in chain(leading, values):
        if isinstance(value, BadRecord):
            yield value
            continue
        if value.overridden:
            yield overridden_values(value.overridden, f"{file}:{value.line}")
        yield _record(value, file, text_key)


def kind_of(value: object) -> str:
    """What JSON calls this value."""
    if isinstance(value, dict):
        return "an object"
    number = "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}"
    return _KINDS.get(type(value), number)


def _is_spread_over_lines(content: str) -> bool:
    first, _, rest = content.partition("\n")
    second = rest.lstrip(_BLANK).partition("\n")[0].rstrip()
    is_followed_by_record = second.startswith("{") and second.endswith("}")
    return first.rstrip().endswith(("{", "[", ",")) and not is_followed_by_record


def _lines(texts: Iterator[str], file: str) -> Iterator[_Value | BadRecord]:
    decoder = _Decoder()
    for number, line in enumerate(texts, 1):
        if not (line := line.strip(_BLANK)):
            continue
        if len(line) > LONGEST_RECORD:
            raise too_long(file, number)
        try:
            decoder.overridden = 0
            value = decoder.decode(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield undecodable(line, file, number) or _invalid(error, file, number)
        else:
            yield undecodable(line, file, number) or _Value(value, number, decoder.overridden)


def _record(value: _Value, file: str, text_key: str | None) -> Record | BadRecord:
    content, line, _ = value
    if isinstance(content, dict):
        return Record(content, file, line)
    if text_key and isinstance(content, str):
        return Record({text_key: content}, file, line)
    problem = f"the record is {kind_of(content)}, not an object"
    return BadRecord(file, line, problem, 'write each record as an object, like {"text": "..."}')


def _invalid(error: Exception, file: str, line: int) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord(file, line, "the record is nested too deeply")
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return BadRecord(file, line, f"the line is not valid JSON: {reason}")
    return BadRecord(file, line, f"the line cannot be read: {error}")


def _unwrapped(fields: dict[str, Any], wanted: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The records of a file's only object, and what lies beside them.

    It may be a whole table: `{"data": [...]}`, or one entry a column.
    """
    if fields.keys().isdisjoint(wanted):
        for wrapper in _WRAPPERS:
            if isinstance(rows := fields.get(wrapper), list) and rows and isinstance(rows[0], dict):
                return rows, {key: value for key, value in fields.items() if key != wrapper}
    columns = [_column(value) for value in fields.values()]
    has_text = any(column and isinstance(column[0], str) for column in columns)
    if has_text and len(set(map(len, columns))) == 1:
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)], {}
    return [fields], {}


def _column(value: Any) -> list[Any]:
    """pandas writes a column as an object whose keys are the row numbers."""
    if isinstance(value, dict) and all(map(str.isdecimal, value)):
        return list(value.values())
    return value if isinstance(value, list) else []


class _Scanner:
    """Values that may span lines, read with one of them in memory. A syntax error ends the file."""

    def __init__(self, head: str, text: TextIO, file: str) -> None:
        self._buffer, self._text, self._file = head, text, file
        self._position, self._line, self._decoder = 0, 1, _Decoder()

    def array(self) -> Iterator[_Value | BadRecord]:
        while self._take("["):
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise self._expected("a comma or the ] that ends the array")
        if self._peek():
            raise self._expected("nothing after the array")

    def sequence(self) -> Iterator[_Value | BadRecord]:
        while self._peek():
            yield self._value()
            self._take(",")

    def _value(self) -> _Value | BadRecord:
        if not self._peek():
            raise self._expected("a record or the ] that ends the array")
        while True:
            try:
                self._decoder.overridden = 0
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterm") or len(self._buffer) - error.pos < 16
                if may_go_on and self._read_more():
                    continue
                self._advance(error.pos)
                problem = f"the file is not valid JSON: {error.msg.removesuffix(' at')} here"
                raise BadRecord(self._file, self._line, problem).error() from error
            except (ValueError, RecursionError) as error:
                raise _invalid(error, self._file, self._line).error() from error
            if end < len(self._buffer) or not self._read_more():
                source, line = self._buffer[self._position : end], self._line
                self._advance(end)
                bad = undecodable(source, self._file, line)
                return bad or _Value(value, line, self._decoder.overridden)

    def _peek(self) -> str:
        """The next character that is not blank; nothing at the end."""
        while not (found := _NOT_BLANK.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def _take(self, character: str) -> bool:
        if is_next := self._peek() == character:
            self._position += 1
        return is_next

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        unread = self._buffer[self._position :]
        if len(unread) > LONGEST_RECORD:
            raise too_long(self._file, self._line)
        if more := self._text.read(max(_BLOCK, len(unread))):
            self._buffer, self._position = unread + more, 0
        return bool(more)

    def _expected(self, what: str) -> Exception:
        problem = f"the file is not valid JSON: expected {what}"
        return BadRecord(self._file, self._line, problem, "mend the file; is it cut short?").error()
