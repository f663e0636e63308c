"""Sort ranks into sides, and say which are to blame when the sides disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def minority(sides: Collection[Sequence[T]]) -> list[T]:
    """All but the largest side; everyone, if there is a tie for that."""
    most = max(map(len, sides), default=0)
    is_tie = sum(len(side) == most for side in sides) > 1
    return [voter for side in sides if is_tie or len(side) < most for voter in side]
