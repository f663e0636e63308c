"""A source's records as tokens on disk, made once and shared by the dry run, ranks and resumes.

An entry of the cache is named after the preprocessed records themselves, not after files or code,
so it cannot go stale. Its tokens are a Megatron pair, which is read in pieces and never held.
"""

from __future__ import annotations

import sys
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from trainwright.data.formats.megatron import MegatronDataset, MegatronWriter
from trainwright.findings.text import printable
from trainwright.tokens.cache import cached
from trainwright.tokens.encode import Encoder, Script
from trainwright.tokens.example import Tokens
from trainwright.tokens.layouts import Chat, Row
from trainwright.train.batches.reader import source_name
from trainwright.train.batches.rows import Rows, blame

T = TypeVar("T")

_FORMAT = 2
_PROGRESS_EVERY_S = 10
_CHARACTERS_AT_ONCE = 1 << 19
_MANY_MESSAGES = 2000  # Finding each answer renders all that comes before it.
_MANY_CHARACTERS = 10_000_000  # A tokenizer takes some 350 bytes of memory a token.


class Corpus:
    """Sequences of marked tokens. A record gives one, or several, or none."""

    def __init__(self, rows: Rows, encoder: Encoder) -> None:
        self.rows, self.encoder = rows, encoder
        self.layouts: dict[str, None] = {}
        self.uses_template = self.calls_tools = False
        self._files: list[tuple[int, str]] = []  # Each with the number of its first record.
        self._lines = array("q")
        self.digest = self._survey()
        self._open(cached(f"{_FORMAT} {self.digest} {encoder.fingerprint}", self._build))

    @property
    def num_records(self) -> int:
        return len(self._lines)

    def name(self, sequence: int) -> str:
        record = int(self.records[sequence])
        _, file = self._files[bisect_right(self._files, record, key=itemgetter(0)) - 1]
        return f"{file}:{self._lines[record]}"

    def marked(self, sequence: int) -> Tokens:
        return self.dataset.tokens(int(self._starts[sequence]), int(self.lengths[sequence]))

    def pick(self, records: Sequence[int]) -> list[Row]:
        """These records, read again."""
        head = islice(self.rows, max(records, default=-1) + 1)
        return [row for number, (row, _, _) in enumerate(head) if number in records]

    def _survey(self) -> str:
        """Check every record, note where it is, and return a hash of what they all say."""
        digest = xxhash.xxh3_128()
        for row, file, line in self.rows:
            if not self._files or file != self._files[-1][1]:
                self._files.append((len(self._lines), file))
            self._lines.append(line)
            self.layouts[row.layout] = None
            self.uses_template = self.uses_template or isinstance(self.encoder.styled(row), Chat)
            self.calls_tools = self.calls_tools or (isinstance(row, Chat) and row.calls_tools)
            digest.update(repr(row).encode())
        return digest.hexdigest()

    def _open(self, folder: Path) -> None:
        with np.load(folder / "sequences.npz") as sequences:
            self.records, self.loss_tokens = sequences["records"], sequences["loss_tokens"]
        self.dataset = MegatronDataset(folder / "tokens")
        self.lengths = self.dataset.lengths(0, len(self.dataset))
        self._starts = self.dataset.starts(0, len(self.dataset))

    def _build(self, folder: Path) -> None:
        records, loss_tokens = array("q"), array("q")
        writer = MegatronWriter(folder / "tokens", np.int32)
        try:
            for record, sequences in self._with_progress(self._encoded()):
                for marked in sequences:
                    writer.write(marked)
                    records.append(record)
                    loss_tokens.append(count_trained(marked))
            writer.finish()
            np.savez(folder / "sequences.npz", records=records, loss_tokens=loss_tokens)
        finally:
            writer.close()

    def _with_progress(self, records: Iterator[T]) -> Iterator[tuple[int, T]]:
        name, due = printable(source_name(self.rows.source)), time.monotonic() + _PROGRESS_EVERY_S
        for number, record in enumerate(records):
            if time.monotonic() > due:
                due = time.monotonic() + _PROGRESS_EVERY_S
                print(f"tokenizing {name}: {number:,} of {self.num_records:,}", file=sys.stderr)
            yield number, record

    def _encoded(self) -> Iterator[list[Tokens]]:
        pending: list[tuple[Row, list[Script]]] = []
        characters = 0
        for row, file, line in self.rows:
            row = self.encoder.styled(row)
            if isinstance(row, Chat) and len(row.messages) > _MANY_MESSAGES:
                _warn_of_size(file, line, f"{len(row.messages):,} messages, and may take minutes")
            with blame(file, line):
                scripts = self.encoder.scripts(row)
            sizes = [sum(map(len, script)) for script in scripts]
            if (most := max(sizes, default=0)) > _MANY_CHARACTERS:
                _warn_of_size(file, line, f"{most:,} characters, and may take gigabytes")
            pending.append((row, scripts))
            # A record costs something even when it has no text.
            characters += 256 + sum(sizes)
            if characters > _CHARACTERS_AT_ONCE:
                yield from self.encoder.encode(pending)
                pending, characters = [], 0
        yield from self.encoder.encode(pending)


def count_trained(marked: Tokens) -> int:
    """Nothing predicts the first token, so it does not count."""
    return int(np.count_nonzero(marked[1:] >= 0))


def _warn_of_size(file: str, line: int, problem: str) -> None:
    """At once: the plan is shown only after the wait, if the memory lasts."""
    message = f"warning: the record at {file}:{line} has {problem} to tokenize; split it"
    print(printable(message), file=sys.stderr)
