"""A shard: fetched, unpacked, checked and read, within `cache_limit` and a bound on open files."""

from __future__ import annotations

import io
import os
import struct
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import pread
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainwright.data.formats.compression import Compression
from trainwright.data.formats.encodings import Sample, foreign
from trainwright.data.formats.index import INDEX, FileInfo, ShardInfo
from trainwright.data.formats.lines import Lines
from trainwright.data.formats.mds import (
    check_hash,
    check_header,
    check_size,
    header_size,
    read_pieces,
    undecodable,
)
from trainwright.findings import TrainwrightError
from trainwright.findings.text import format_bytes
from trainwright.storage.errors import CorruptDataError, corrupt, invalid, missing
from trainwright.storage.files import (
    PARTIAL,
    draft_of,
    explained,
    locked,
    pieces_of,
    publish,
    scratch_folder,
    write_atomically,
)
from trainwright.storage.hashing import fastest, fingerprint
from trainwright.storage.remote import Remote, UnreachableError

_unpack_span = struct.Struct("<II").unpack
_WORTH_REMEMBERING = 1 << 20  # A smaller shard is hashed faster than a note of it is kept.
_CLOCK_TICK_NS = 2 * 10**9  # Of the coarsest file systems.

_POLL_SECONDS = 0.02
_SCANS_A_TURNOVER = 8  # So each fetch pays for a look at this many files, however many there are.

_MOST_OPEN_SHARDS = 64


@dataclass(eq=False)
class Home:
    """Where a stream's shards are. `cache` is `local`, unless that cannot be written."""

    local: Path
    cache: Path
    remote: Remote | None
    keep_zip: bool
    validate_hash: str | None
    limit: CacheLimit | None = None


class Shard:
    """Read with `pread`, so that a file that shrinks is an error and never a SIGBUS."""

    def __init__(self, info: ShardInfo, home: Home) -> None:
        self.info = info
        self.samples, self.columns = info.samples, info.columns
        self.home = home
        self._file: Descriptor | None = None
        self._even_offsets: range | None = None
        self._line_offsets: Sequence[int] = ()
        self._checked: tuple[int, int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_file": None}

    def read(self, number: int, may_fetch_again: bool = True) -> Sample:
        file = self._file or self._open()
        try:
            if self._even_offsets:
                start, size = self._even_offsets[number], self._even_offsets.step
            elif self._line_offsets:
                start = self._line_offsets[number]
                size = self._line_offsets[number + 1] - start
            else:
                start, end = _unpack_span(pread(file.number, 8, 4 + 4 * number))
                size = min(end, self.info.raw.size) - start
            if len(data := pread(file.number, size, start)) != size:  # It gives 2 GiB at most.
                data = b"".join(read_pieces(file.number, start, start + size))
            return self.columns.decode(data)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders fail on damaged bytes in many ways.
            if self._is_as_written(file):
                raise foreign(file.path, number, error) from None
            damage = corrupt(file.path, undecodable(number, error))
        if not may_fetch_again:
            raise damage
        self._replace(file, damage)
        return self.read(number, may_fetch_again=False)

    def close(self) -> None:
        self._file = None

    @property
    def is_at_hand(self) -> bool:
        return self._file is not None or self._find(self.info.raw) is not None

    @property
    def cached_files(self) -> list[FileInfo]:
        """What reading the shard adds to the cache."""
        if self.home.remote and self.info.packed and self.home.keep_zip:
            return [self.info.raw, self.info.packed]
        return [self.info.raw] if self.home.remote or self.info.packed else []

    def mark_as_used(self) -> None:
        """Eviction goes by access time, which most mounts do not keep up by themselves."""
        with suppress(OSError):
            path = self.home.cache / self.info.raw.name
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))

    def is_replaceable(self) -> bool:
        """Whether another copy is really there, and not only named."""
        stored = self.info.stored
        try:
            if self.home.remote:
                return (self.home.remote / stored.name).exists(stored.size)
            with open(self.home.local / stored.name, "rb") as file:
                self._check_packed(file)
        except UnreachableError:
            raise  # Or else the outage would be waited out once for each shard in the cache.
        except (TrainwrightError, OSError, ValueError):
            return False
        return True

    def fetch(self, unless_evicting: Collection[Shard] = ()) -> None:
        """Have the shard in the cache, unless that would evict one of those named."""
        self._fetch(lambda: self._find(self.info.raw) is not None, unless_evicting)

    def _open(self) -> Descriptor:
        while True:
            if (path := self._find(self.info.raw)) is None:
                self.fetch()
                continue
            with explained("read", path):
                try:
                    self._check_once(file := Descriptor(path))
                except FileNotFoundError:
                    continue  # Another process has just evicted it.
                except ValueError as problem:
                    self._replace(file, corrupt(path, problem))
                    continue
            self._file = file
            _count_as_open(self)
            return file

    def _find(self, file: FileInfo) -> str | None:
        for folder in (self.home.cache, self.home.local):
            if os.access(path := f"{folder}/{file.name}", os.F_OK):
                return path
        return None

    def _has_another_copy(self) -> bool:
        return bool(self.home.remote or (self.info.packed and self._find(self.info.packed)))

    def _replace(self, damaged: Descriptor, damage: CorruptDataError) -> None:
        """Put a good copy in its place. Until there is one, the damaged file is left alone."""

        def is_replaced() -> bool:
            with suppress(FileNotFoundError):
                current = os.stat(self.home.cache / self.info.raw.name)
                return not os.path.samestat(current, os.fstat(damaged.number))
            return False

        if not self._has_another_copy():
            raise damage from None
        self.close()
        self._fetch(is_replaced)

    def _fetch(self, is_done: Callable[[], bool], spare: Collection[Shard] = ()) -> None:
        if not self._has_another_copy() and not is_done():
            raise missing(self.home.local / self.info.stored.name)
        with draft_of(self.home.cache / self.info.raw.name) as draft:
            if is_done():
                return  # Another process got there first.
            if self.home.limit and not self.home.limit.reserve(self, draft, spare):
                return
            if not self._unpack_local_copy(draft) and self.home.remote:
                remote = self.home.remote / self.info.stored.name
                remote.read(lambda pieces: self._fill(draft, remote, self._receive(pieces)))

    def _unpack_local_copy(self, draft: BinaryIO) -> bool:
        """False if there is none, or only a bad one that the remote can stand in for."""
        if not (self.info.packed and (path := self._find(self.info.packed))):
            return False
        try:
            with open(path, "rb") as packed:
                self._fill(draft, path, self._unpack(packed))
        except (CorruptDataError, FileNotFoundError):
            if self.home.remote is None:
                raise
            return False
        return True

    def _receive(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        if self.info.packed is None:
            yield from _at_most(self.info.raw.size, pieces)
            return
        packed = io.BytesIO()
        packed.writelines(_at_most(self.info.packed.size, pieces))
        yield from self._unpack(packed)
        if self.home.keep_zip:
            write_atomically(self.home.cache / self.info.packed.name, [packed.getvalue()])

    def _unpack(self, packed: BinaryIO) -> Iterator[bytes]:
        self._check_packed(packed)
        yield from Compression(str(self.info.compression)).unpack(packed, self.info.raw.size)

    def _fill(self, draft: BinaryIO, source: object, pieces: Iterable[bytes]) -> None:
        try:
            draft.seek(0)
            draft.writelines(pieces)
            draft.truncate()
            self._check(draft.fileno())
        except TrainwrightError:
            raise
        except ValueError as problem:
            raise corrupt(source, problem) from None
        self._checked = _identity(os.fstat(draft.fileno()))
        publish(self.home.cache / self.info.raw.name)
        self.mark_as_used()

    def _check_packed(self, file: BinaryIO) -> None:
        packed = self.info.stored
        check_size(file.seek(0, os.SEEK_END), packed)
        if name := self._hash_for(packed):
            file.seek(0)
            check_hash(name, pieces_of(file), packed)
        file.seek(0)

    def _hash_for(self, file: FileInfo) -> str | None:
        return self.home.validate_hash or fastest(file.hashes)

    def _check(self, descriptor: int, hashed: bool = False) -> None:
        raw = self.info.raw
        check_size(os.fstat(descriptor).st_size, raw)
        if isinstance(self.columns, Lines):
            data = b"".join(read_pieces(descriptor, 0, raw.size))
            self._line_offsets = self.columns.offsets(data, self.samples)
        else:
            header = b"".join(read_pieces(descriptor, 0, header_size(self.info)))
            self._even_offsets = check_header(header, self.info)
        if not hashed and (name := self._hash_for(raw)):
            check_hash(name, read_pieces(descriptor, 0, raw.size), raw)

    def _is_as_written(self, file: Descriptor) -> bool:
        try:
            self._check(file.number)
        except (OSError, ValueError):
            return False
        return self._hash_for(self.info.raw) is not None

    def _check_once(self, file: Descriptor) -> None:
        """Each process checks a file's shape once, and they share the work of hashing it."""
        status, raw = os.fstat(file.number), self.info.raw
        if _identity(status) == self._checked:
            return
        # A file that changed within the clock's last tick could change again unseen.
        is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
        if (name := self._hash_for(raw)) and raw.size >= _WORTH_REMEMBERING and is_settled:
            note = scratch_folder("hashed") / fingerprint(file.path)
            proof = fingerprint(_identity(status), status.st_ctime_ns, raw.hashes[name])
            self._check(file.number, hashed=note.exists() and note.read_text() == proof)
            with suppress(OSError):
                note.write_text(proof)
        else:
            self._check(file.number)
        self._checked = _identity(status)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _at_most(size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    left = size
    for piece in pieces:
        if (left := left - len(piece)) < 0:
            raise ValueError(f"it has more than the {size} bytes that the index states")
        yield piece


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


class Descriptor:
    """A file open for reading until its last user lets go, so no thread closes it under another."""

    number = -1

    def __init__(self, path: str) -> None:
        self.path = path
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __del__(self, close: object = os.close) -> None:
        if self.number >= 0:
            close(self.number)  # type: ignore[operator]  # Bound early: `os` may be gone at exit.


_holders: deque[weakref.ref[Shard]] = deque()


def _count_as_open(holder: Shard) -> None:
    """Note that `holder` has opened a file, and close the oldest if the process holds too many."""
    _holders.append(weakref.ref(holder))
    with suppress(IndexError):
        while len(_holders) > _MOST_OPEN_SHARDS:
            if (oldest := _holders.popleft()()) is not None:
                oldest.close()
