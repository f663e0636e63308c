"""One shard of a dataset: found, fetched or unpacked, checked, and read."""

from __future__ import annotations

import io
import os
import struct
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from os import pread
from pathlib import Path
from typing import BinaryIO

from trainwright.data.descriptors import Descriptor, count_as_open
from trainwright.data.formats.columns import Sample, foreign
from trainwright.data.formats.compression import Compression
from trainwright.data.formats.index import FileInfo, ShardInfo
from trainwright.data.formats.mds import (
    check_hash,
    check_header,
    check_size,
    header_size,
    read_pieces,
    undecodable,
)
from trainwright.data.storage.cache import CacheLimit
from trainwright.findings import TrainwrightError
from trainwright.storage.errors import CorruptDataError, corrupt, missing
from trainwright.storage.files import (
    draft_of,
    explained,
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
        self._checked: tuple[int, int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_file": None}

    def read(self, number: int, may_fetch_again: bool = True) -> Sample:
        file = self._file or self._open()
        try:
            if self._even_offsets:
                start, size = self._even_offsets[number], self._even_offsets.step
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
            count_as_open(self)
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
