"""`cache_limit`: all of a node's processes keep the shards they fetch within one size."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from trainwright.data.formats.index import INDEX
from trainwright.findings.text import format_bytes
from trainwright.storage.errors import invalid
from trainwright.storage.files import PARTIAL, locked, scratch_folder
from trainwright.storage.hashing import fingerprint

if TYPE_CHECKING:
    from trainwright.data.storage.shard import Shard

_POLL_SECONDS = 0.02
_SCANS_A_TURNOVER = 8  # So each fetch pays for a look at this many files, however many there are.


class _Cached(NamedTuple):
    last_used: int
    size: int
    path: str
    shard: Shard


class CacheLimit:
    """The processes keep a running total in their lock's file, and now and then count afresh.

    Room is added to the total before it is taken, so a killed process can only leave it too high.
    """

    def __init__(self, size: int, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._oldest_last: list[_Cached] = []
        self._fetches_until_scan = 0
        footprints = [sum(file.size for file in shard.cached_files) for shard in shards]
        self._largest, self._total = max(footprints, default=0), sum(footprints)
        caches = {shard.home.cache for shard in shards if shard.home.remote}
        indexes = sum(os.path.getsize(cache / INDEX) for cache in caches)
        self._room = size - indexes
        if self._room < self._largest:
            raise invalid(
                f"cache_limit is {format_bytes(size)}, and the index and one shard take"
                f" {format_bytes(indexes + self._largest)}",
                f"raise it to {indexes + 4 * self._largest} (four shards) or more",
            )

    def share_for_a_block(self, lanes: int, streams: int) -> float:
        """How much of the data a shuffle block may span, for three to fit in each lane.

        While one is read, the next is fetched and a slower worker is still in the last. Each
        stream's part of the three begins and ends inside a shard.
        """
        if self._total <= self._room:
            return 1.0
        shards = self._room // self._largest / lanes
        return max((shards - streams) / 3, 0.25) * self._largest / self._total

    def reserve(self, shard: Shard, draft: BinaryIO, spare: Collection[Shard]) -> bool:
        """Evict the shards least recently used until this one fits, and take its room.

        Returns False rather than evict one of `spare`.
        """
        needed = sum(file.size for file in shard.cached_files)
        draft.truncate(0)
        while True:
            with locked(scratch_folder("locks") / self._name) as total:
                used, is_busy = self._evict_down_to(self._room - needed, total.read(), spare)
                fits = used + needed <= self._room
                goes_ahead = fits or not (spare or is_busy)
                total.seek(0)
                total.write(max(used + needed * goes_ahead, 0).to_bytes(8, "little"))
                total.flush()
                if goes_ahead:
                    draft.truncate(needed)
                    break
            if spare:
                return False
            time.sleep(_POLL_SECONDS)  # Downloads under way can be evicted once they have ended.
        if not fits:
            message = f"{shard.home.cache} exceeds cache_limit: the rest of it has no other copy"
            warnings.warn(message, stacklevel=1)
        return True

    def _evict_down_to(self, size: int, total: bytes, spare: Collection[Shard]) -> tuple[int, bool]:
        """Returns the bytes left, and whether, if they are too many, some are still coming in."""
        self._fetches_until_scan -= 1
        if total and self._fetches_until_scan > 0:
            used = self._evict_oldest(int.from_bytes(total, "little"), size, spare, is_stale=True)
            if used <= size:
                return used, False
        files = sorted(self._scan(), key=lambda file: -file.last_used)
        self._oldest_last, self._fetches_until_scan = list(files), len(files) // _SCANS_A_TURNOVER
        used = self._evict_oldest(sum(file.size for file in files), size, spare, is_stale=False)
        return used, any(file.size and file.path.endswith(PARTIAL) for file in files)

    def _evict_oldest(self, used: int, size: int, spare: Collection[Shard], is_stale: bool) -> int:
        while used > size and self._oldest_last:
            file = self._oldest_last.pop()
            if is_stale and file != self._look_at(file.path):
                continue  # It has been used, or evicted, since the scan.
            if file.shard not in spare and _evict(file):
                used -= file.size
        return used

    @cached_property
    def _owners(self) -> dict[str, Shard]:
        """The files that count: what was fetched or unpacked, and not the user's own."""
        owners: dict[str, Shard] = {}
        for shard in self._shards:
            packed = shard.info.packed if shard.home.remote else None
            for file in filter(None, [*shard.cached_files, packed]):
                owners[f"{shard.home.cache}/{file.name}"] = shard
        return owners

    @cached_property
    def _folders(self) -> set[str]:
        return set(map(os.path.dirname, self._owners))

    @cached_property
    def _name(self) -> str:
        return fingerprint(sorted(self._folders))

    def _scan(self) -> Iterator[_Cached]:
        for folder in filter(os.path.isdir, self._folders):
            for name in {name.removesuffix(PARTIAL) for name in os.listdir(folder)}:
                if (final := f"{folder}/{name}") in self._owners:
                    # In this order, a draft that is published meanwhile is still counted.
                    yield from filter(None, map(self._look_at, (final + PARTIAL, final)))

    def _look_at(self, path: str) -> _Cached | None:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        owner = self._owners[path.removesuffix(PARTIAL)]
        return _Cached(status.st_atime_ns, status.st_size, path, owner)


def _evict(file: _Cached) -> bool:
    if file.path.endswith(PARTIAL):
        # A draft that nobody holds is a killed process's.
        with suppress(BlockingIOError), locked(Path(file.path), wait=False) as draft:
            os.unlink(file.path)
            return bool(draft.read(1))  # If it was published meanwhile, this is a new, empty one.
        return False
    if not file.shard.is_replaceable():
        return False
    Path(file.path).unlink(missing_ok=True)
    return True
