"""A source is local files, a URL or a hub dataset. Each is read as a list of parts."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from trainwright.findings import TrainwrightError
from trainwright.findings.notices import note
from trainwright.findings.text import format_list
from trainwright.sources.files import find_files, format_of, is_clutter
from trainwright.sources.records.model import Reading
from trainwright.sources.records.reader import Item, reported, scan
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote

TRAIN, VALIDATION = "train", "validation"

#: Before a source, it rules out that a path is meant.
HUB_PREFIX = "hf:"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT_WORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


class Part(Protocol):
    """The unit that a resumed run skips without reading it."""

    name: str
    #: Changes when the content does, as far as that can be told without reading it.
    stamp: str
    #: In bytes, or 0 when unknown.
    size: int

    def read(self, reading: Reading, scratch: Path) -> Iterator[Item]: ...

    def bytes_read(self) -> int: ...


class Source(Protocol):
    def splits(self) -> Sequence[str]: ...

    def parts(self, split: str | None) -> Sequence[Part]:
        """Those of one split (none if it lacks that split), or by default the training data."""


def open_source(source: str | os.PathLike[str], subset: str | None) -> Source:
    name = os.path.expanduser(source).removeprefix("file://")
    if is_url(name):
        return Files(_remote_files(name))
    if _is_on_hub(name) or (subset and _declares_subsets(name, subset)):
        from trainwright.sources.hub import HubSource

        return HubSource(name.removeprefix(HUB_PREFIX), subset)
    if subset:
        name = _subset_folder(name, subset)
    root = name if os.path.isdir(name) else os.path.dirname(re.split(r"[*?[]", name)[0])
    files = find_files(name)
    return Files({os.path.relpath(file, root or os.curdir): _File(file) for file in files})


def canonical(split: str) -> str:
    """`val`, `valid` and `dev` all mean `validation`."""
    return next((name for name, words in _SPLIT_WORDS.items() if split in words), split)


class Files:
    """A file belongs to the split in its name, as `en/c4-train.00000-of-01024.json.gz` does."""

    def __init__(self, parts: dict[str, Part]) -> None:
        self._parts = parts

    def splits(self) -> Sequence[str]:
        return [split for split in _SPLIT_WORDS if self.parts(split)]

    def parts(self, split: str | None) -> Sequence[Part]:
        if split is None:
            return list(self._parts.values())
        if split not in _SPLIT_WORDS:
            word = re.compile(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])")
            return [part for name, part in self._parts.items() if word.search(name)]
        return [part for name, part in self._parts.items() if _split_of(name) == split]


def _split_of(relative_path: str) -> str:
    """The outermost name that tells decides. A file with no split in its name is training data."""
    for component in relative_path.lower().split(os.sep):
        named = set(map(canonical, re.findall("[a-z]+", component)))
        if splits := [split for split in _SPLIT_WORDS if split in named]:
            return splits[0]
    return TRAIN


class _File:
    def __init__(self, path: str) -> None:
        with reported(path):
            status = os.stat(path)
        self.name, self.size = path, status.st_size
        self.stamp = f"{os.path.abspath(path)} {self.size} {status.st_mtime_ns}"
        self._stream: BinaryIO | None = None

    def read(self, reading: Reading, scratch: Path) -> Iterator[Item]:
        try:
            with reported(self.name), open(self.name, "rb") as self._stream:
                yield from scan(self._stream, self.name, reading)
        finally:
            self._stream = None

    def bytes_read(self) -> int:
        return self._stream.tell() if self._stream and self.size else self.size


class _Download:
    """One file at a time is on the disk, and a resumed run finds it there."""

    size = 0

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.name = self.stamp = remote.url.partition("?")[0]

    def read(self, reading: Reading, scratch: Path) -> Iterator[Item]:
        if not (copy := scratch / fingerprint(self.name)).exists():
            self._remote.download(copy)
        with reported(self.name), copy.open("rb") as stream:
            yield from scan(stream, self.name, reading)
        copy.unlink()

    def bytes_read(self) -> int:
        return 0


def _remote_files(url: str) -> dict[str, Part]:
    """A bucket can be listed, so there a URL may name a folder."""
    remote, name = Remote(url), os.path.basename(url.partition("?")[0])
    names = [] if format_of(name) or url.startswith("http") else remote.below()
    parts: dict[str, Part] = {
        name: _Download(remote / name) for name in names if format_of(name) and not is_clutter(name)
    }
    return parts or {name: _Download(remote)}


def _is_on_hub(name: str) -> bool:
    if os.path.exists(name):
        return False
    is_like_path = glob.has_magic(name) or format_of(name) or os.path.isdir(os.path.dirname(name))
    return name.startswith(HUB_PREFIX) or (bool(_HUB_NAME.fullmatch(name)) and not is_like_path)


def _declares_subsets(folder: str, subset: str) -> bool:
    """A copy of a hub dataset may map its subsets to files in the header of its README."""
    card = Path(folder, "README.md")
    has_header = card.is_file() and b"\nconfigs:" in card.read_bytes()
    return has_header and not Path(folder, subset).is_dir()


def _subset_folder(source: str, subset: str) -> str:
    if os.path.isdir(folder := os.path.join(source, subset)):
        return folder
    folders = [path.name for path in Path(source).glob("[!.]*") if path.is_dir()]
    if others := sorted(name for name in folders if canonical(name) not in {*_SPLIT_WORDS, "data"}):
        raise TrainwrightError(
            f"{source} has no subset {subset}",
            cause="file-not-found",
            fix=f"choose {format_list(others[:10], 'or')}",
        )
    note(f"{source} has no subsets, so all of it counts as {subset}")
    return source
