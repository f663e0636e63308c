"""The one account of what a user gave and is not used. The plan and the report show it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainwright.findings.text import excerpt, mask_secrets, printable

_MOST_KINDS = 200  # Users name the columns, so there could be as many kinds as records.
_MOST_EXAMPLES = 3


class LeftOut(NamedTuple):
    """It reads `{what}: {count}, since {why}`. Readers yield it among the records."""

    what: str
    """What is counted, in the plural: `files`, `tokens`, `values of the column 'id'`."""
    count: int  # type: ignore[assignment]
    why: str
    """The same for all of its kind, so without a number or a place that varies."""
    example: str
    """Where one is, such as `chat.jsonl:41`."""

    def __str__(self) -> str:
        line = f"{self.what}: {self.count:,}, since {self.why} ({self.example})"
        return mask_secrets(printable(line))


class Account:
    """Sums the entries of the same kind, and keeps their first examples."""

    def __init__(self, entries: Iterable[LeftOut] = ()) -> None:
        self._counts: dict[tuple[str, str], int] = {}
        self._examples: dict[tuple[str, str], dict[str, None]] = {}
        for entry in entries:
            self.add(entry)

    def add(self, entry: LeftOut) -> None:
        if entry.count <= 0:
            return
        kind = entry.what, entry.why
        if kind not in self._counts and len(self._counts) >= _MOST_KINDS:
            kind = "things of further kinds", "of the same reasons as those above"
        self._counts[kind] = self._counts.get(kind, 0) + entry.count
        if len(examples := self._examples.setdefault(kind, {})) < _MOST_EXAMPLES:
            examples.update(dict.fromkeys(entry.example.split(", ")))

    def __iter__(self) -> Iterator[LeftOut]:
        for (what, why), count in self._counts.items():
            examples = list(self._examples[what, why])[:_MOST_EXAMPLES]
            yield LeftOut(what, count, why, excerpt(", ".join(examples), 1000))


def as_json(entries: Iterable[LeftOut]) -> list[dict[str, Any]]:
    return [entry._replace(what=mask_secrets(entry.what))._asdict() for entry in entries]
