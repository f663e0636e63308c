"""Join the parts that several writers made into one dataset."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from trainwright.data.formats.index import (
    INDEX,
    Entry,
    files_of,
    parse_entries,
    parse_index,
    write_index,
)
from trainwright.storage.errors import invalid
from trainwright.storage.location import Location, is_web, normalize
from trainwright.storage.remote import Remote, local_and_remote

Place = Location | tuple[Location, Location]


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
        if file.match("*/shard.*.*") and folders.isdisjoint(file.parents):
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
    if not is_web(place):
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
        for file in files_of(entry):
            file["basename"] = prefix + file["basename"]
        yield entry
