"""An export is written as a hidden draft, which takes its folder's place once it is whole."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.storage.files import locked, sync

_PREFIX, _DRAFT, _LOCK = ".export-", "model", "lock"


@contextmanager
def draft_for(out: Path) -> Iterator[Path]:
    """An empty folder on the file system of `out`. What killed exports left there goes first."""
    parent = out.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    for staging in filter(is_staging, [*out.glob(f"{_PREFIX}*"), *parent.glob(f"{_PREFIX}*")]):
        with suppress(OSError, TrainwrightError), locked(staging / _LOCK, wait=False):
            shutil.rmtree(staging)
    staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=out if out.is_dir() else parent))
    try:
        with suppress(OSError):  # It stays within `out` only if that is a mount of its own.
            staging = staging.rename(parent / staging.name)
        with ExitStack() as held:
            with suppress(TrainwrightError):  # Without locks, no draft is taken for a leftover.
                held.enter_context(locked(staging / _LOCK))
            (staging / _DRAFT).mkdir()
            yield staging / _DRAFT
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def is_staging(path: Path) -> bool:
    """Whether it is the hidden folder of a draft, and not a user's of a like name."""
    if not path.name.startswith(_PREFIX) or not os.access(path, os.R_OK) or not path.is_dir():
        return False
    return all(name in (_DRAFT, _LOCK) or name.startswith("old-") for name in os.listdir(path))


def publish(draft: Path, out: Path, *, earlier: list[str], record: str) -> None:
    """Of the files in `out`, only the `earlier` ones go. `record` is the file that lists them."""
    for path in filter(Path.is_file, draft.iterdir()):
        with path.open("rb") as file:
            sync(file)
    if not out.exists():
        draft.rename(out)
        return
    for name in earlier:
        (out / name).rename(draft.with_name(f"old-{name}"))
    (draft / record).replace(out / record)  # First, so that a rerun can finish the rest.
    for path in draft.iterdir():
        path.replace(out / path.name)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """safetensors and tokenizers give the system's error only in the text of their own."""
    try:
        yield
    except TrainwrightError:
        raise
    except Exception as error:
        if (quoted := re.search(r"(?:os error|Errno) (\d+)", str(error))) is None:
            raise
        number = int(quoted[1])
        raise from_os_error(OSError(number, os.strerror(number), out), "write to") from error
