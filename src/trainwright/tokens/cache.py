"""Tokens on disk, made once and shared by the dry run, the ranks and resumes.

An entry is named after all that decides its content, so it cannot go stale, and is checked against
its hash whenever it is opened.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from trainwright import __version__
from trainwright.storage.cache import cache_folder
from trainwright.storage.files import explained, locked
from trainwright.storage.hashing import digest, pieces_at

_HASH = "xxh3_128"
_KEPT_UNUSED_S = 14 * 24 * 3600


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` has filled for `key`, now or earlier."""
    folder = cache_folder("tokens", 0o700) / digest(_HASH, [f"{__version__} {key}".encode()])
    with explained("write", folder), locked(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            _remove_unused(folder.parent)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                build(folder)
                (folder / _HASH).write_bytes(_hash(folder))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        os.utime(folder)
    return folder


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _HASH).read_bytes() == _hash(folder)
    return False


def _hash(folder: Path) -> bytes:
    files = sorted(path for path in folder.iterdir() if path.name != _HASH)
    return digest(_HASH, chain.from_iterable(map(pieces_at, files))).encode()


def _remove_unused(cache: Path) -> None:
    """Entries alone: the user may keep tokens of their own in the same folder."""
    for folder in (lock.with_suffix("") for lock in cache.glob("[0-9a-f]" * 32 + ".lock")):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_UNUSED_S:
                shutil.rmtree(folder)
                folder.with_suffix(".lock").unlink()
