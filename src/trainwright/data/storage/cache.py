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


class _Cached(NamedTuple):
    last_used: int
    size: int
    path: str
    shard: Shard


class CacheLimit:
    """The folders themselves are the account, so a killed process cannot leave it wrong."""

    def __init__(self, size: int, shards: Sequence[Shard]) -> None:
        self._shards = shards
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
            with locked(scratch_folder("locks") / fingerprint(min(self._folders))):
                kept = self._evict_down_to(self._room - needed, spare)
                fits = sum(file.size for file in kept) + needed <= self._room
                if spare and not fits:
                    return False
                if fits or not any(file.size and file.path.endswith(PARTIAL) for file in kept):
                    draft.truncate(needed)
                    break
            time.sleep(_POLL_SECONDS)  # Downloads under way can be evicted once they have ended.
        if not fits:
            message = f"{shard.home.cache} exceeds cache_limit: the rest of it has no other copy"
            warnings.warn(message, stacklevel=1)
        return True

    def _evict_down_to(self, size: int, spare: Collection[Shard]) -> list[_Cached]:
        """Returns the files that are left."""
        files = sorted(self._scan(), key=lambda file: file.last_used)
        excess, kept = sum(file.size for file in files) - size, []
        for file in files:
            if excess > 0 and file.shard not in spare and _evict(file):
                excess -= file.size
            else:
                kept.append(file)
        return kept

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

    def _scan(self) -> Iterator[_Cached]:
        for folder in filter(os.path.isdir, self._folders):
            for name in {name.removesuffix(PARTIAL) for name in os.listdir(folder)}:
                if (final := f"{folder}/{name}") not in self._owners:
                    continue
                # In this order, a draft that is published meanwhile is still counted.
                for path in (final + PARTIAL, final):
                    with suppress(FileNotFoundError):
                        status = os.stat(path)
                        yield _Cached(status.st_atime_ns, status.st_size, path, self._owners[final])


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
