"""Write a dataset: MDS, or one of streaming's formats of text."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from trainwright.data.formats.index import (
    INDEX,
    Entry,
    dump_index,
    files_of,
    index_bytes,
    write_index,
)
from trainwright.data.formats.mds import DEFAULT_SIZE_LIMIT, MDS, ShardFormat, ShardSeries
from trainwright.storage.errors import invalid, occupied
from trainwright.storage.files import explained, locked, scratch_folder, sync
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import Location
from trainwright.storage.remote import Remote, local_and_remote
from trainwright.storage.sizes import whole_number

_UNFINISHED = ".unfinished"  # Locked by the writer.
_SHARD = r"shard\.\d+(?:\.\w+)+"
_TAG = r"(?<=\d)\.\d+(?=\.[a-z])"
_DEFAULT_HASHES = ("xxh3_64",)
_DEFAULT_WORKERS = 2
_REPLACE = "choose another place, or pass exist_ok=True to replace its dataset"

W = TypeVar("W")


class MDSWriter:
    """Writes MDS shards to a folder, a URL, or `(folder, URL)`.

    Full shards are compressed, hashed and uploaded on `max_workers` threads while the next one
    fills. The index comes last, so a writer that is killed, or left by an exception, leaves no
    new dataset, and the next writer of that folder starts over. A dataset that is being replaced
    stays whole until then, since the new shards get other names than it has.
    """

    _kind: Mapping[str, str] = MDS

    def __init__(
        self,
        *,
        columns: Mapping[str, str],
        out: Location | tuple[Location, Location],
        keep_local: bool = False,
        compression: str | None = None,
        hashes: Iterable[str] | None = None,
        size_limit: int | str | None = DEFAULT_SIZE_LIMIT,
        progress_bar: bool = False,
        max_workers: int | None = None,
        retry: int = 2,
        exist_ok: bool = False,
    ) -> None:
        hashes = _DEFAULT_HASHES if hashes is None else hashes
        layout = ShardFormat(columns, compression, hashes, size_limit, self._kind)
        workers = whole_number("max_workers", max_workers or _DEFAULT_WORKERS)
        local, url = local_and_remote(out)
        self._remote = Remote(url, whole_number("retry", retry, least=0)) if url else None
        self._folder = local or scratch_folder("uploads", fingerprint(url))
        self._keep_local = not url or (keep_local and local is not None)
        self._progress_bar = progress_bar
        self._is_open = True
        with ExitStack() as resources, explained("write to", self._folder):
            self._claim(resources, exist_ok)
            pool = resources.enter_context(ThreadPoolExecutor(workers))
            tag = _unused_tag(self._old_here | self._old_there)
            self._shards = ShardSeries(layout, self._folder, pool, workers, self._deliver, tag=tag)
            self._resources = resources.pop_all()

    def write(self, sample: Mapping[str, Any]) -> None:
        if not self._is_open:
            raise invalid(f"the writer of {self._folder} is closed", "write before `finish()`")
        self._shards.add(sample)

    def finish(self) -> None:
        """Write what is left, and then the index."""
        if not self._is_open:
            return
        try:
            entries = self._shards.finish()
            with explained("write to", self._folder):
                self._publish(entries)
        finally:
            self._close()
        if not self._keep_local:
            with suppress(OSError):
                self._folder.rmdir()

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.finish()
        self._close()

    def _close(self) -> None:
        self._is_open = False
        self._resources.close()

    def _claim(self, resources: ExitStack, exist_ok: bool) -> None:
        """Become the folder's one writer, and clear away the attempt before."""
        self._folder.mkdir(parents=True, exist_ok=True)
        names = set(os.listdir(self._folder))
        was_cut_short = _UNFINISHED in names and INDEX not in names
        if names and not was_cut_short and not exist_ok:
            raise occupied(f"{self._folder} is not empty", _REPLACE)
        self._old_there: set[str] = set()
        if self._remote and (self._remote / INDEX).exists():
            if not exist_ok:
                raise occupied(f"{self._remote} already holds a dataset", _REPLACE)
            self._old_there = _shards_named((self._remote / INDEX).read(b"".join))
        try:
            resources.enter_context(locked(self._folder / _UNFINISHED, wait=False))
        except BlockingIOError:
            raise occupied(
                f"{self._folder} has another writer", "give each its own folder"
            ) from None
        self._old_here: set[str] = set()
        if (self._folder / INDEX).exists():
            self._old_here = _shards_named(index_bytes(self._folder))
        self._delete_shards_but(self._old_here)

    def _deliver(self, shard: Path) -> None:
        self._upload(shard, shard.name)
        if not self._keep_local:
            shard.unlink()
        elif self._old_here:
            with explained("write", shard), shard.open("rb") as file:
                sync(file)  # Or else a power cut could leave neither dataset.

    def _upload(self, path: Path, name: str) -> None:
        if self._remote:
            (self._remote / name).upload(path)
            if self._progress_bar:
                print(f"uploaded {self._remote / name}", file=sys.stderr)

    def _publish(self, entries: list[Entry]) -> None:
        (marker := self._folder / _UNFINISHED).write_bytes(dump_index(entries))
        self._upload(marker, INDEX)
        if self._keep_local:
            self._switch_to(entries)
        else:
            (self._folder / INDEX).unlink(missing_ok=True)
            self._delete_shards_but(set())
        if self._remote:
            self._delete_remote_shards_but(self._remote, _shards_named(dump_index(entries)))
        elif self._shards.tag:
            self._drop_tag(entries)
        marker.unlink()

    def _switch_to(self, entries: list[Entry]) -> None:
        write_index(self._folder, entries)
        self._delete_shards_but(_shards_named(dump_index(entries)))

    def _drop_tag(self, entries: list[Entry]) -> None:
        """Give the shards their usual names, through links, so that an index is always right."""
        try:
            for file in (file for entry in entries for file in files_of(entry)):
                tagged = self._folder / file["basename"]
                file["basename"] = re.sub(_TAG, "", tagged.name)
                if tagged.exists():
                    os.link(tagged, self._folder / file["basename"])
        except OSError:
            return  # The file system has no links, and any name will do.
        self._switch_to(entries)

    def _delete_remote_shards_but(self, remote: Remote, kept: set[str]) -> None:
        if self._old_there:
            for name in remote.below():
                if re.fullmatch(_SHARD, name) and name not in kept:
                    (remote / name).delete()

    def _delete_shards_but(self, kept: set[str]) -> None:
        for name in set(os.listdir(self._folder)) - kept:
            if re.fullmatch(_SHARD, name):
                (self._folder / name).unlink()


class JSONWriter(MDSWriter):
    """Takes MDSWriter's arguments, and writes a JSON object a line: of `str`, `int` and `float`."""

    def __init__(self, *, newline: str = "\n", **arguments: Any) -> None:
        self._kind = {"format": "json", "newline": newline}
        super().__init__(**arguments)


class XSVWriter(MDSWriter):
    """The same as a table, in which no value may hold the separator or a line end."""

    def __init__(self, *, separator: str, newline: str = "\n", **arguments: Any) -> None:
        self._kind = {"format": "xsv", "separator": separator, "newline": newline}
        super().__init__(**arguments)


class CSVWriter(MDSWriter):
    def __init__(self, *, newline: str = "\n", **arguments: Any) -> None:
        self._kind = {"format": "csv", "newline": newline}
        super().__init__(**arguments)


class TSVWriter(MDSWriter):
    def __init__(self, *, newline: str = "\n", **arguments: Any) -> None:
        self._kind = {"format": "tsv", "newline": newline}
        super().__init__(**arguments)


def _shards_named(index: bytes) -> set[str]:
    """Without parsing it, so that a damaged dataset, or one of another format, can be replaced."""
    return set(re.findall(f'"({_SHARD})"', index.decode(errors="replace")))


def _unused_tag(names: set[str]) -> str:
    """What goes between a shard's number and its format, for it to have none of these names."""
    used = {re.sub(r"^shard\.\d+|\.[a-z].*", "", name) for name in names}
    return next(tag for tag in (f".{n}" if n else "" for n in count()) if tag not in used)
