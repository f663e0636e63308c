"""Write an MDS dataset, or join the parts that several writers made."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from trainwright.data.formats.index import (
    INDEX,
    Entry,
    dump_index,
    index_bytes,
    parse_entries,
    parse_index,
    write_index,
)
from trainwright.data.formats.mds import DEFAULT_SIZE_LIMIT, ShardFormat, ShardSeries
from trainwright.storage.errors import OutputExistsError, invalid
from trainwright.storage.files import explained, locked, scratch_folder, sync
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import Location, normalize
from trainwright.storage.remote import Remote, local_and_remote
from trainwright.storage.sizes import whole_number

_UNFINISHED = ".unfinished"  # Locked by the writer.
_SHARD = r"shard\.\d+(?:\.\w+)+"
_DEFAULT_HASHES = ("xxh3_64",)
_DEFAULT_WORKERS = 2

Place = Location | tuple[Location, Location]


class MDSWriter:
    """Writes MDS shards to a folder, a URL, or `(folder, URL)`.

    Full shards are compressed, hashed and uploaded on `max_workers` threads while the next one
    fills. The index comes last, so a writer that is killed, or left by an exception, leaves no
    new dataset, and the next writer of that folder starts over. A dataset that is being replaced
    stays whole until then, since the new shards get other names than it has.
    """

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
        layout = ShardFormat(columns, compression, hashes, size_limit)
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

    def __enter__(self) -> MDSWriter:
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
            raise _exists(f"{self._folder} is not empty")
        self._old_there: set[str] = set()
        if self._remote and (self._remote / INDEX).exists():
            if not exist_ok:
                raise _exists(f"{self._remote} already holds a dataset")
            self._old_there = _shards_named((self._remote / INDEX).read(b"".join))
        try:
            resources.enter_context(locked(self._folder / _UNFINISHED, wait=False))
        except BlockingIOError:
            raise _exists(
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
            for file in (entry[form] for entry in entries for form in ("raw_data", "zip_data")):
                if file:
                    tagged = self._folder / file["basename"]
                    file["basename"] = tagged.name.replace(f"{self._shards.tag}.mds", ".mds")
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


def _shards_named(index: bytes) -> set[str]:
    """Without parsing it, so that a damaged dataset, or one of another format, can be replaced."""
    return set(re.findall(f'"({_SHARD})"', index.decode(errors="replace")))


def _unused_tag(names: set[str]) -> str:
    """What goes between a shard's number and `.mds`, for it to have none of these names."""
    used = {re.sub(r"^shard\.\d+|\.mds.*", "", name) for name in names}
    return next(tag for tag in (f".{n}" if n else "" for n in count()) if tag not in used)


def _exists(
    message: str, fix: str = "choose another place, or pass exist_ok=True to replace its dataset"
) -> OutputExistsError:
    return OutputExistsError(message, cause="output-exists", fix=fix)


def merge_index(*args: Any, **kwargs: Any) -> None:
    """Write `out/index.json` over the datasets in folders below `out`, at any depth.

    merge_index(out, keep_local=True, download_timeout=60) takes all of them, and
    merge_index(index_file_urls, out, keep_local=True, download_timeout=60) those named.
    """
    if "index_file_urls" in kwargs or (args and isinstance(args[0], list)):
        _merge(*args, **kwargs)
    else:
        _merge(None, *args, **kwargs)


def _merge(
    index_file_urls: Sequence[Place] | None,
    out: Place,
    keep_local: bool = True,
    download_timeout: float = 60,
) -> None:
    local, url = local_and_remote(out)
    roots = [str(root) for root in (url, local) if root]
    if index_file_urls is None:
        indexes = _find_indexes(Remote(roots[0], timeout=download_timeout))
    else:
        indexes = list(dict.fromkeys(map(_nearest_copy, index_file_urls)))
    if not indexes:
        raise invalid(f"there is no {INDEX} below {Remote(roots[0])}", "write the parts first")
    parts: dict[str, str] = {}
    for index in indexes:
        if (other := parts.setdefault(folder := _path_below(roots, index), index)) != index:
            raise invalid(
                f"{Remote(other)} and {Remote(index)} would both be {folder} in the merged dataset",
                "put the parts below `out`, or in folders of different names",
            )
    entries = [
        entry
        for folder, index in parts.items()
        for entry in _entries(Remote(index, timeout=download_timeout), folder)
    ]
    if local and (keep_local or not url):
        write_index(local, entries)
    if url:
        with tempfile.TemporaryDirectory() as staging:
            write_index(Path(staging), entries)
            (Remote(url, timeout=download_timeout) / INDEX).upload(Path(staging, INDEX))


def _find_indexes(root: Remote) -> list[str]:
    """The topmost indexes, since one that is merged already lists those below it."""
    files = [Path(name) for name in root.below()]
    folders = {file.parent for file in files if file.name == INDEX} - {Path()}
    for file in files:
        if file.match("*/shard.*.mds*") and folders.isdisjoint(file.parents):
            raise invalid(
                f"{root / str(file.parent)} has shards and no {INDEX}: its writer has not finished",
                "wait for it, run it again, or move that folder away",
            )
    topmost = [str(folder) for folder in folders if folders.isdisjoint(folder.parents)]
    return [(root / folder / INDEX).url for folder in sorted(topmost, key=_numbers_in_order)]


def _numbers_in_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _nearest_copy(index: Place) -> str:
    if isinstance(index, tuple):
        index = index[0] if os.path.exists(index[0]) else index[1]
    place = Remote(normalize(index))
    return (place if ".json" in os.path.basename(_bare(place.url)) else place / INDEX).url


def _bare(place: str) -> str:
    """Without a web address's login and query, which are no part of any folder's name."""
    if not place.startswith(("http://", "https://")):
        return place
    parts = urlsplit(place)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}"


def _path_below(roots: Sequence[str], index: str) -> str:
    """Where the index's folder lies in the dataset; one from elsewhere is to be copied there."""
    folder = os.path.dirname(_bare(index)) + "/"
    for root in roots:
        if folder.startswith(f"{root}/"):
            return folder.removeprefix(f"{root}/")
    return f"{Path(folder).name}/"


def _entries(index: Remote, prefix: str) -> Iterator[Entry]:
    def parse(pieces: Iterator[bytes]) -> list[Entry]:
        parse_index(data := b"".join(pieces), index)
        return parse_entries(data, index)

    for entry in index.read(parse):
        for file in filter(None, (entry["raw_data"], entry.get("zip_data"))):
            file["basename"] = prefix + file["basename"]
        yield entry
