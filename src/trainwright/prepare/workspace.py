"""The hidden folder in which a dataset is made, and from which it is moved into place.

Until then the destination is untouched, even under `--overwrite`. Every step can be repeated, so
a run that is killed at any point is finished by running it again.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.findings.notices import note
from trainwright.sources.stored import UNFINISHED
from trainwright.storage.errors import require_known
from trainwright.storage.files import explained, locked, replace_file

_VERSION = 2  # Raise it when what is saved, or what is written for the same command, changes.

SOURCE_CHANGED = "the source has changed"
FILES_LOST = "some of its files are gone or cut short"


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
            raise TrainwrightError(
                f"another `trainwright prepare` is writing to {out}",
                cause="output-exists",
                fix="wait for it, or choose another --out",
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
