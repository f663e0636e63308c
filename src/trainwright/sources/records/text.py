"""Plain text, and the cutting of any long document into passages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TextIO

from trainwright.sources.records.model import (
    LONGEST_RECORD,
    BadRecord,
    Passage,
    Reading,
    Record,
    too_long,
    undecodable,
)

PASSAGE = 1 << 14
_LONGEST_PASSAGE = 1 << 20
# No usual tokenizer joins a word with the space after it, so a cut there changes no token.
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_]) (?=[^\W_])")


def passages(chunks: Iterable[str]) -> Iterator[Passage]:
    """The text of `chunks`, cut before a space about every `PASSAGE` characters."""
    text, first = "", True
    for chunk in chunks:
        text, start = text + chunk, 0
        while cut := _next_cut(text, start):
            yield Passage(text[start:cut], first, last=False)
            start, first = cut, False
        text = text[start:]
    yield Passage(text, first, last=True)


def _next_cut(text: str, start: int) -> int | None:
    earliest, latest = start + PASSAGE, start + _LONGEST_PASSAGE
    if space := _BETWEEN_WORDS.search(text, earliest, latest):
        return space.start()
    if len(text) <= latest:
        return None
    return text.rfind("\n", earliest, latest) + 1 or latest


def read_text(text: TextIO, file: str, reading: Reading) -> Iterator[Record | Passage | BadRecord]:
    if reading.sample_by == "document":
        yield from _whole(text, file)
        return
    numbered = enumerate(lines(text, file), 1)
    units = _paragraphs(numbered, file) if reading.sample_by == "paragraph" else numbered
    for line, unit in units:
        if unit.strip():
            fields = {reading.columns[0]: unit.removesuffix("\n")}
            yield undecodable(unit, file, line) or Record(fields, file, line)


def _whole(text: TextIO, file: str) -> Iterator[Passage | BadRecord]:
    line = 1
    for passage in passages(iter(partial(text.read, _LONGEST_PASSAGE), "")):
        if bad := undecodable(passage.text, file, line):
            yield bad
        kept = passage._replace(text="") if bad else passage
        if kept != Passage(""):
            yield kept
        line += passage.text.count("\n")


def _paragraphs(numbered: Iterable[tuple[int, str]], file: str) -> Iterator[tuple[int, str]]:
    first, paragraph = 0, ""
    for number, line in numbered:
        if line.isspace():
            yield first, paragraph
            paragraph = ""
            continue
        first = first if paragraph else number
        paragraph += line
        if len(paragraph) > LONGEST_RECORD:
            raise too_long(file, first)
    yield first, paragraph


def lines(text: TextIO, file: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), first):
        if len(line) > LONGEST_RECORD:
            raise too_long(file, number)
        yield line
