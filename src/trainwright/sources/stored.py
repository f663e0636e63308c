"""Find the finished datasets that a path means, whichever tool wrote them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from trainwright.data.formats.index import INDEX
from trainwright.data.formats.megatron import megatron_prefix
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file, wrong_usage
from trainwright.findings.text import did_you_mean, format_list
from trainwright.sources.files import MDS_INDEX, has_shards
from trainwright.sources.parts import first_bytes
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote

MDS_SIDE_FILE = "trainwright.meta"
UNFINISHED = ".trainwright-"  # Begins the name of a folder in which `prepare` works.

_USUAL_SPLITS = ("train", "val", "validation", "test")
_SHARDS, _TOKENS = "shard.*.mds*", "*_document.bin"


@dataclass(frozen=True)
class Stored:
    """`path` is a folder or URL of MDS shards, or a Megatron prefix."""

    path: str
    format: Literal["mds", "megatron"]


def stored_format(location: str, split: str | None) -> Literal["mds", "megatron"] | None:
    """Of the prepared dataset there, or in its splits' folders, whole or not."""
    if is_url(location):
        places = [split] if split else ["", "train"]
        return "mds" if any(_has_index(Remote(location), place) for place in places) else None
    if (path := Path(location)).is_dir():
        if has_shards(location) or any(has_shards(str(each)) for each in path.glob("[!.]*/")):
            return "mds"
        if any(path.glob(f"{UNFINISHED}*")) and not any(path.glob("[!.]*")):
            raise _not_found(path, split, [])
        if any(path.glob(f"[!.]*/{_TOKENS}")):
            return "megatron"
    return "megatron" if megatron_prefix(location) else None


def stored_splits(location: str) -> dict[str, str]:
    """The datasets there by the names of their folders, which is empty for its own."""
    if is_url(location):
        remote = Remote(location)
        if _has_index(remote, ""):
            return {"": location}
        return {name: (remote / name).url for name in _USUAL_SPLITS if _has_index(remote, name)}
    if not os.path.isdir(location):
        return {"": location}
    found = {}
    with suppress(TrainwrightError):  # Its reader says what is missing.
        for each in _below(Path(location), None):
            folder = each.path if each.format == "mds" else os.path.dirname(each.path)
            name = "" if os.path.samefile(folder, location) else os.path.basename(folder)
            found[name] = folder if name in found else each.path  # Several pairs are no dataset.
    return found


def _has_index(remote: Remote, folder: str) -> bool:
    """By its content, since some servers answer for any path."""
    return MDS_INDEX.match(first_bytes(remote / os.path.join(folder, INDEX)) or b"") is not None


def find_datasets(location: str, split: str | None = None) -> list[Stored]:
    """The dataset there, and those in its splits' folders."""
    if is_url(location):
        places = [(Remote(location) / split).url] if split else stored_splits(location).values()
        return [Stored(place, "mds") for place in places or [location]]
    path = Path(location).expanduser()
    if path.name == INDEX:
        path = path.parent
    if not path.is_dir() and (prefix := megatron_prefix(path)):
        if split:
            raise wrong_usage(f"the Megatron pair {prefix} has no splits", "leave out --split")
        return [Stored(prefix, "megatron")]
    if not path.exists():
        raise missing_file(path, "the dataset")
    return _below(path, split)


@contextmanager
def described(path: str) -> Iterator[tuple[Path, Remote | None]]:
    """A folder with the MDS dataset's index and side file: its own, or for a URL a passing one."""
    if not is_url(path):
        yield Path(path), None
        return
    with TemporaryDirectory() as scratch:
        folder, remote = Path(scratch), Remote(path)
        (remote / INDEX).download(folder / INDEX)
        fetch_side_file(remote, folder)
        yield folder, remote


def fetch_side_file(dataset: Remote, folder: Path) -> None:
    """Other tools write none, and a bucket may answer for a missing file with a refusal."""
    try:
        (dataset / MDS_SIDE_FILE).download(folder / MDS_SIDE_FILE)
    except TrainwrightError as error:
        is_absent = error.finding.cause in ("file-not-found", "permission-denied")
        if dataset.has_answered and not is_absent:  # Offline, a cache's index has stood in.
            raise


def _below(path: Path, split: str | None) -> list[Stored]:
    if found := _in_folder(path / split if split else path):
        is_merged = found[0].format == "mds" and not any(path.glob(_SHARDS))
        if split or is_merged:  # A merged index lists the shards of the folders below it.
            return found
    folders = sorted(path.glob("[!.]*/"))
    if found:  # Beside a dataset may lie lost+found, or another program's index.
        folders = [each for each in folders if any(chain(each.glob(_SHARDS), each.glob(_TOKENS)))]
    splits = {folder.name: inside for folder in folders if (inside := _in_folder(folder))}
    if split or not (found or splits):
        raise _not_found(path, split, list(splits))
    return list(chain(found, *splits.values()))


def _in_folder(folder: Path) -> list[Stored]:
    if not folder.is_dir():
        return []
    if (folder / INDEX).exists() or any(folder.glob(_SHARDS)):
        return [Stored(str(folder), "mds")]
    files = [*folder.glob("*.idx"), *folder.glob(_TOKENS)]
    prefixes = {os.path.splitext(file)[0] for file in files}
    return [Stored(prefix, "megatron") for prefix in sorted(prefixes)]


def _not_found(path: Path, split: str | None, splits: list[str]) -> TrainwrightError:
    if any(path.glob(f"{UNFINISHED}*")):
        message = f"`trainwright prepare` has not finished writing {path}"
        fix = "wait for it; if it was interrupted, run the same command again"
    elif split and (splits or _in_folder(path)):
        message = f"{path} has no split {split}{did_you_mean(split, splits)}"
        fix = f"choose {format_list(splits, 'or')}" if splits else "leave out --split"
    else:
        message = f"{path} is not a dataset: it has no {INDEX} and no Megatron .idx file"
        fix = "name a folder of shards; `trainwright prepare` makes one from documents"
    return TrainwrightError(message, cause="file-not-found", fix=fix)
