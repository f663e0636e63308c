"""This machine's cache, and in it the models that were fetched or converted."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainwright.storage.files import PARTIAL, explained, locked, scratch_folder
from trainwright.storage.hashing import fingerprint

_UNUSED_SECONDS = 7 * 24 * 3600


def cached(name: object, version: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, once. It replaces those of other versions of `name`."""
    root, key = cache_folder("models"), fingerprint(name)
    entry = root / f"{key}-{fingerprint(version)}"
    with explained("write to", root), locked(root / f"{key}.lock"):
        if not entry.is_dir():
            for old in root.glob("*-*"):
                with suppress(OSError):
                    is_unused = time.time() - old.stat().st_mtime > _UNUSED_SECONDS
                    if is_unused or old.name.startswith(f"{key}-"):
                        shutil.rmtree(old)
            (draft := entry.with_suffix(PARTIAL)).mkdir()
            try:
                make(draft)
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        entry.touch()
    return entry


@contextmanager
def room() -> Iterator[Path]:
    """A temporary folder for a model. The system's own is often small, or in memory."""
    with tempfile.TemporaryDirectory(
        prefix="tmp-", dir=cache_folder("models"), ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def cache_folder(kind: str, mode: int = 0o777) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("TRAINWRIGHT_CACHE") or Path(home, "trainwright"), kind)
    with suppress(OSError):
        root.mkdir(mode=mode, parents=True, exist_ok=True)
    return root.absolute() if os.access(root, os.W_OK) else scratch_folder(kind)
