"""Pass over a log's routine lines at the speed of splitting them.

A line's shape is the line without its numbers. A long log has few shapes, so each is looked up
once, and one that keeps recurring is read only where it last occurs in each block. Where
no two lines are alike, as in generated text, most are only searched for the words of an error.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import compress, count, filterfalse, zip_longest

from trainwright.explain.patterns import WordIndex, lack, lazy, words_of

_NUMBERS = b"0123456789abcdef"
_NOT_LINE_ENDS = bytes(set(range(256)) - set(b"\r\n"))
_COLOUR = lazy(rb"\[[0-9;]*m")
_EXCEPTION = lazy(rb"E(?:rror|xception)\S{0,80}(?:[:(]| *$)|\.[A-Z]\w{2,60}: ", re.MULTILINE)
_LOG_LEVEL = lazy(rb"WARNING|INFO")

_PRECEDING_LINES = 2  # They tell a logged traceback from a fatal one.
_FOLLOWING_LINES = 5  # After a frame come its source, its carets or context, and the exception.
_LAST_LINES = 5  # Of each block, which may be the last: any words may end a job.
_ROUTINE_AT_FIRST, _ROUTINE_A_BLOCK = 3000, 30
_REMEMBERED_BYTES = 4 * 2**20
_REMEMBERED_COUNTS = 40_000
_LOOKED_UP_AT_FIRST, _LOOKED_UP_A_BLOCK = 50_000, 300
_LONG_LINE = 2**16
_SLICE, _SLICE_OVERLAP, _SLICES_AT_EACH_END = 2**13, 2**8, 4


class Priority(IntEnum):
    NONE = 0
    ROUTINE = 1  # A sample is enough.
    ERROR = 2  # Read with the lines around it.
    ESSENTIAL = 3  # Also, leaving one out could make its rank seem silent.


_REPEATS = {Priority.ROUTINE: 100, Priority.ERROR: 2000, Priority.ESSENTIAL: 5000}


class Prefilter:
    """Keeps the lines to which the index gives a priority."""

    def __init__(self, index: WordIndex[Priority]) -> None:
        self._index = index
        self._error_words = index.keys(lambda priority: priority > Priority.ROUTINE)
        self._lookups_left = _LOOKED_UP_AT_FIRST
        self._priorities: dict[bytes, Priority] = {}  # By shape.
        self._remembered_bytes = 0
        self._times_read: Counter[int] = Counter()  # By the hash of a shape.
        self._routine_left = _ROUTINE_AT_FIRST
        self.last_number = 0  # Of the last line that is not blank.
        self.is_sampled = False  # Whether an essential line was left out.

    def select(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """The lines worth reading, with their numbers. A lone CR ends a line but not its number."""
        number, carried = 1, 0
        for block in blocks:
            ends = None
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n")
                ends = block.translate(None, _NOT_LINE_ENDS)
                block = block.replace(b"\r", b"\n")
            shapes = block.translate(None, _NUMBERS).split(b"\n")
            last = len(shapes) - 1  # What follows the block's last line end.
            end = last + 1 - block.count(b"\n", len(block.rstrip()))
            tail = range(max(end - _LAST_LINES, 0), end)
            chosen = sorted(self._choose(block, shapes).union(range(carried), tail))
            carried = max(chosen[-1] + 1 - last, 0) if chosen else 0
            lines = block.rsplit(b"\n", last - chosen[0] + 1) if chosen else []
            previous = 0
            for index in (index for index in chosen if index <= last):
                number += ends.count(b"\n", previous, index) if ends else index - previous
                previous = index
                for piece in self._slices(lines[index - last - 1]):
                    yield number, piece
            number += ends.count(b"\n", previous) if ends else last - previous
            if text := block.rstrip():
                self.last_number = number - block.count(b"\n", len(text))

    def _choose(self, block: bytes, shapes: list[bytes]) -> set[int]:
        last_seen = dict(zip(shapes, count()))
        self._classify(block, last_seen)
        errors: set[int] = set()
        routine: set[int] = set()
        unsampled = set()
        for shape in filter(self._priorities.get, last_seen):
            priority = self._priorities[shape]
            (errors if priority > Priority.ROUTINE else routine).add(last_seen[shape])
            if self._times_read[hash(shape)] >= _REPEATS[priority]:
                self.is_sampled |= priority is Priority.ESSENTIAL
            elif priority > Priority.ROUTINE or self._routine_left > 0:
                unsampled.add(shape)
        for index in compress(count(), map(unsampled.__contains__, shapes)) if unsampled else ():
            priority, key = self._priorities[shapes[index]], hash(shapes[index])
            self._times_read[key] += 1
            if priority > Priority.ROUTINE:
                errors.update(range(max(index - _PRECEDING_LINES, 0), index + 1 + _FOLLOWING_LINES))
            elif self._times_read[key] <= _REPEATS[priority]:
                routine.add(index)
        sample = sorted(routine)
        del sample[max(self._routine_left, 0) : -_ROUTINE_A_BLOCK]
        self._routine_left -= len(sample)
        return errors.union(sample)

    def _classify(self, block: bytes, last_seen: dict[bytes, int]) -> None:
        """Learn the priority of the shapes that are new, and forget enough to bound the memory."""
        if self._remembered_bytes > _REMEMBERED_BYTES:
            self._priorities.clear()
            self._remembered_bytes = 0
        if len(self._times_read) > _REMEMBERED_COUNTS:
            self._times_read = Counter(dict(self._times_read.most_common(1000)))
        if not (new := list(filterfalse(self._priorities.__contains__, last_seen))):
            return
        all_lines = _without_codes(block).split(b"\n")
        lines = [all_lines[last_seen[shape]] for shape in new]
        skimmed = max(len(new) - max(self._lookups_left, _LOOKED_UP_A_BLOCK), 0)
        self._lookups_left -= len(new)
        is_quiet = lack(self._error_words, lines[:skimmed])
        has_exception = _EXCEPTION.search(block)
        for shape, line, quiet in zip_longest(new, lines, is_quiet):
            if not quiet or (has_exception and _EXCEPTION.search(line)):
                self._priorities[shape] = self._priority_of(line)
                self._remembered_bytes += len(shape) + 100

    def _priority_of(self, line: bytes) -> Priority:
        if len(line) > _LONG_LINE:
            return Priority.ROUTINE
        found = self._index.find(words_of(line))
        if _EXCEPTION.search(line):
            return max([Priority.ERROR, *found])
        if not found:
            return Priority.NONE
        is_only_logged = max(found) is Priority.ERROR and _LOG_LEVEL.search(line)
        return Priority.ROUTINE if is_only_logged else max(found)

    def _slices(self, line: bytes) -> list[bytes]:
        """The line or, of a very long one, the first and last parts that hold an error."""
        if len(line) <= _LONG_LINE:
            return [line]
        starts = range(0, len(line), _SLICE)
        slices = (line[start : start + _SLICE + _SLICE_OVERLAP] for start in starts)
        errors = [
            piece for piece in slices if self._priority_of(_without_codes(piece)) > Priority.ROUTINE
        ]
        del errors[_SLICES_AT_EACH_END:-_SLICES_AT_EACH_END]
        return errors


def _without_codes(text: bytes) -> bytes:
    """Colour codes and escaped line ends hold letters, which would join the next word."""
    return _COLOUR.sub(b" ", text).replace(b"\\n", b" ")
