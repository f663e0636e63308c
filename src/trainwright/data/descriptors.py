"""A bound on the shards that a process holds open."""

from __future__ import annotations

import os
import weakref
from collections import deque
from contextlib import suppress
from typing import Protocol

MOST_OPEN_SHARDS = 64


class Descriptor:
    """A file open for reading until its last user lets go, so no thread closes it under another."""

    number = -1

    def __init__(self, path: str) -> None:
        self.path = path
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __del__(self, close: object = os.close) -> None:
        if self.number >= 0:
            close(self.number)  # type: ignore[operator]  # Bound early: `os` may be gone at exit.


class Holder(Protocol):
    def close(self) -> None: ...


_holders: deque[weakref.ref[Holder]] = deque()


def count_as_open(holder: Holder) -> None:
    """Note that `holder` has opened a file, and close the oldest if the process holds too many."""
    _holders.append(weakref.ref(holder))
    with suppress(IndexError):
        while len(_holders) > MOST_OPEN_SHARDS:
            if (oldest := _holders.popleft()()) is not None:
                oldest.close()
