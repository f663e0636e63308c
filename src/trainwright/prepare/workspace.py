"""The hidden folder in which a dataset is made, and the folder or bucket to which it then moves.

Until then the destination is untouched, even under `--overwrite`. Every step can be repeated, so
a run that is killed at any point is finished by running it again.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.data.formats.index import INDEX
from trainwright.data.formats.megatron import labels_beside
from trainwright.findings.notices import note
from trainwright.prepare.splits import CUT_OFFS
from trainwright.sources.files import has_shards
from trainwright.sources.splits import SPLITS, canonical
from trainwright.sources.stored import MDS_SIDE_FILE, UNFINISHED
from trainwright.storage.errors import occupied, require_known
from trainwright.storage.files import explained, locked, replace_file
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote

_VERSION = 2  # Raise it when what is saved, or what is written for the same command, changes.

SOURCE_CHANGED = "the source has changed"
FILES_LOST = "some of its files are gone or cut short"

_SHARD = re.compile(r"shard\.\d+\.mds(\.\w+)?")


class CannotResumeError(Exception):
    """Saved progress no longer holds, for one of the reasons above."""


class Workspace:
    def __init__(self, root: Path) -> None:
        self._journal, self._files = root / "progress", root / "files"

    def folder(self, name: object) -> Path:
        (folder := self._files / str(name)).mkdir(parents=True, exist_ok=True)
        return folder

    def save(self, state: dict[str, Any]) -> None:
        """A line of JSON, then the `bytes` values that it refers to by their size."""
        blobs: list[bytes] = []

        def set_aside(value: bytes) -> dict[str, int]:
            blobs.append(value)
            return {"$bytes": len(value)}

        line = json.dumps({"version": _VERSION, **state}, default=set_aside).encode() + b"\n"
        replace_file(self._journal, b"".join([line, *blobs]), durable=True)

    def load(self) -> dict[str, Any] | None:
        if not self.has_progress():
            return None
        with self._journal.open("rb") as file:

            def fetch(fields: dict[str, Any]) -> Any:
                return file.read(fields["$bytes"]) if "$bytes" in fields else fields

            state: dict[str, Any] = json.loads(file.readline(), object_hook=fetch)
        require_known(self._journal, version := state.pop("version"), _VERSION, "output-exists")
        if version < _VERSION:
            note("starting over: the interrupted run was of a version that read sources otherwise")
            return None
        return state

    def has_progress(self) -> bool:
        return self._journal.exists()

    def clear(self) -> None:
        self._journal.unlink(missing_ok=True)
        shutil.rmtree(self._files, ignore_errors=True)


@contextmanager
def open_workspace(out: Path, name: str) -> Iterator[Workspace]:
    """Held by this process alone. Without saved progress, nothing of it is left behind."""
    root = out / f"{UNFINISHED}{name}"
    created = [folder for folder in (root, *root.parents) if not os.path.lexists(folder)]
    with explained("write", out), ExitStack() as stack:
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            error.filename = out
            raise
        try:
            stack.enter_context(locked(root / "lock", wait=False))
        except BlockingIOError:
            raise occupied(
                f"another `trainwright prepare` is writing to {out}",
                "wait for it, or choose another --out",
            ) from None
        workspace = Workspace(root)
        try:
            yield workspace
        finally:
            if not workspace.has_progress():
                shutil.rmtree(root, ignore_errors=True)
                for folder in created:
                    with suppress(OSError):
                        folder.rmdir()


@dataclass(frozen=True)
class Destination:
    """A folder of MDS shards, or with `stem` the Megatron pair of that name in the folder."""

    folder: str
    stem: str | None = None
    has_labels: bool = False

    def __str__(self) -> str:
        return os.path.join(self.folder, self.stem) if self.stem else self.folder

    def stamp(self) -> object:
        """Changes when another dataset is put here. None while there is no whole one."""
        if self._index not in _names(self.folder):
            return None
        index = Remote(self.folder) / self._index
        return index.stamp() or index.read(b"".join)

    def require_free(self) -> None:
        names = _names(self.folder)
        if any(map(self._is_of_dataset, names)):
            problem = "already holds a dataset"
        elif not self.stem and any(map(_is_visible, names)):
            problem = "is not empty"
        else:
            return
        raise occupied(
            f"{self} {problem}",
            "choose another --out, or add --overwrite, which replaces a dataset's files only",
        )

    def still_holds(self, moved: set[str]) -> bool:
        """Whether it is as `publish` left it, when that had moved these files."""
        there = set(_names(self.folder))
        return moved <= there and (self._index in moved) == (self._index in there)

    def publish(self, staged: Path, names: Sequence[str]) -> None:
        """The last name is the index: the old one goes first, and the new one comes last."""
        if (staged / self._index).exists():
            self._delete(but=set(names) - {self._index})
            for name in names:
                if (staged / name).exists():
                    self._take(staged / name)

    def remove(self, out: str) -> None:
        """A split that is a link loses the link, and what it led to stays."""
        if self.folder != out and os.path.islink(self.folder):
            os.unlink(self.folder)
        else:
            self._delete(but=set())

    @property
    def _index(self) -> str:
        return f"{self.stem}.idx" if self.stem else INDEX

    def _delete(self, but: set[str]) -> None:
        """The first shard goes last, so that an interrupted removal is found again."""
        names = set(filter(self._is_of_dataset, _names(self.folder))) - but
        for name in sorted(names, key=lambda name: (name == self._index, name), reverse=True):
            (Remote(self.folder) / name).delete()

    def _take(self, file: Path) -> None:
        if is_url(self.folder):
            (Remote(self.folder) / file.name).upload(file)
            file.unlink()
        else:
            shutil.move(file, os.path.join(self.folder, file.name))

    def _is_of_dataset(self, name: str) -> bool:
        if self.stem:
            stems = [self.stem, labels_beside(self.stem)][: 1 + self.has_labels]
            return any(name == stem + end for stem in stems for end in (".bin", ".idx", ".meta"))
        return name in (INDEX, MDS_SIDE_FILE) or _SHARD.fullmatch(name) is not None


def superseded(out: str, new: Sequence[Destination]) -> list[Destination]:
    """The datasets of another layout or format that reading `out` would give, or mix with `new`."""
    folders, stems = {each.folder for each in new}, {each.stem for each in new}
    if out in folders:
        splits = {*SPLITS, *CUT_OFFS}
    else:
        splits = {canonical(os.path.basename(folder)) for folder in folders}
    below = sorted({name.split("/")[0] for name in _names(out)})
    found = []
    for folder in [out, *(os.path.join(out, name) for name in below if canonical(name) in splits)]:
        is_ours = os.path.realpath(folder) in map(os.path.realpath, folders)
        names = _names(folder) if is_url(folder) or os.path.isdir(folder) else []
        is_mds = any(map(_SHARD.fullmatch, names)) or has_shards(folder)
        if is_mds and not (is_ours and None in stems):
            found.append(Destination(folder))
        # Pairs may share a folder. Only a pair that is alone there is the folder's dataset.
        pairs = [name[:-4] for name in names if re.fullmatch(r"[^/]*_document\.bin", name)]
        if not is_ours or None in stems:
            found += (Destination(folder, s) for s in pairs if s in stems or len(pairs) == 1)
    return found


@contextmanager
def held(folders: Iterable[str]) -> Iterator[None]:
    """One `prepare` at a time publishes in a folder, however each has named it."""
    with ExitStack() as stack:
        for folder in sorted({Path(each).resolve() for each in folders if not is_url(each)}):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, folder)
            stack.enter_context(locked(lock := folder / f"{UNFINISHED}lock"))
            stack.callback(lock.unlink)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _names(folder: str) -> list[str]:
    if is_url(folder):
        return Remote(folder).below()
    return os.listdir(folder) if os.path.lexists(folder) else []


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "lost+found"
