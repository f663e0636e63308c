"""A run's folder in a store. None of it needs torch.

A store cannot rename, so a checkpoint counts from the moment that its manifest is there: that file
is written last, and removed first.
"""

from __future__ import annotations

import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from trainwright.checkpoints.folder import CHECKPOINTS, MANIFEST, Checksum, judge_files
from trainwright.config.stored import without_secrets
from trainwright.storage.errors import CorruptDataError, MissingDataError
from trainwright.storage.files import write_atomically
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import is_url, is_web
from trainwright.storage.remote import Remote

RUNS = Path("trainwright-runs")
# What a resume goes on with, besides a checkpoint.
RECORDS = ("metrics.jsonl", "samples.json", ".wandb-run", ".mlflow-run")

_FILE = re.compile(r"step-(0|[1-9][0-9]*)/(.+)")


def working_folder(out: str) -> Path:
    """Where a run keeps its files on this machine."""
    if not is_url(out):
        return Path(out)
    url = str(without_secrets(out)).rstrip("/")
    label = re.sub(r"[^\w.-]+", "-", url.replace("://", "-"))[:80]
    return RUNS / f"{label}-{fingerprint(url)[:8]}"


def bucket_of(out: str | None) -> Remote | None:
    return Remote(out) if out and is_url(out) else None


def home_of(checkpoint: Path, bucket: Remote | None) -> Path | Remote:
    """Where the checkpoint at that path of the working folder is kept."""
    return bucket / CHECKPOINTS / checkpoint.name if bucket else checkpoint


def whole_checkpoints(folder: Remote) -> list[str]:
    """The names of those in `folder`, oldest first."""
    return [f"step-{step}" for step in _whole_steps(folder.below())]


def listed(remote: Remote) -> list[str]:
    """The files below it. A file has none, and neither has a web address, which cannot say."""
    return [] if is_web(remote.url) else [name for name in remote.below() if name != "."]


def checkpoints_at(url: str) -> list[Remote]:
    """The checkpoint at `url`, whole or not, or the whole ones of that run."""
    names = listed(remote := Remote(url.rstrip("/")))
    if ".metadata" in names or (names and re.search(r"/step-\d+$", remote.url)):
        return [remote]
    inner = [name.removeprefix(f"{CHECKPOINTS}/") for name in names]
    folder = remote if inner == names else remote / CHECKPOINTS
    return [folder / f"step-{step}" for step in _whole_steps(inner)]


def check_files(
    checkpoint: Remote,
    choose: Callable[[list[str]], Iterable[str]] = list,
    copy: Path | None = None,
) -> list[str]:
    """As `find_damage`. The files that are whole end up in `copy`, which may have some already."""

    def manifest() -> bytes:
        content = (checkpoint / MANIFEST).read(b"".join)
        if copy:
            write_atomically(copy / MANIFEST, [content])
        return content

    def fault(name: str, checksum: Checksum) -> str | None:
        path = copy and copy / name
        if path and path.is_file() and Checksum.of(path) == checksum:
            return None
        try:
            (checkpoint / name).read(partial(_consume, checksum, path))
        except MissingDataError:
            return "is missing"
        except CorruptDataError as error:
            return str(error)
        return None

    return judge_files(checkpoint, manifest, fault, choose)


def prune(folder: Remote, step: int, keep: int | None) -> None:
    """Once `step` is whole: the checkpoints beyond `keep`, and what broken uploads have left."""
    names = folder.below()[::-1]  # Where a store lists folders too, they come after their files.
    kept = [whole for whole in _whole_steps(names) if whole <= step][-keep if keep else 0 :]
    files = filter(None, map(_FILE.fullmatch, names))
    old = [file for file in files if int(file[1]) < step and int(file[1]) not in kept]
    manifests_first = [file[0] for file in sorted(old, key=lambda file: file[2] != MANIFEST)]
    for name in (*manifests_first, *(name for name in names if name.startswith(".step-"))):
        with suppress(MissingDataError):
            (folder / name).delete()


def fetch_records(bucket: Remote, out: Path) -> None:
    for name in RECORDS:
        if (bucket / name).exists():
            (bucket / name).download(out / name)


def upload_files(out: Path, bucket: Remote, *patterns: str) -> None:
    """Each from a copy, since it may be growing."""
    for path in (path for pattern in patterns for path in out.glob(pattern) if path.is_file()):
        with tempfile.NamedTemporaryFile(dir=out, prefix=".upload-") as copy:
            shutil.copyfile(path, copy.name)
            (bucket / str(path.relative_to(out))).upload(Path(copy.name))


def _whole_steps(names: list[str]) -> list[int]:
    files = filter(None, map(_FILE.fullmatch, names))
    return sorted(int(file[1]) for file in files if file[2] == MANIFEST)


def _consume(checksum: Checksum, path: Path | None, pieces: Iterator[bytes]) -> None:
    def checked() -> Iterator[bytes]:
        hashed, size = xxhash.xxh3_128(), 0
        for piece in pieces:
            hashed.update(piece)
            size += len(piece)
            yield piece
        if fault := checksum.fault(size, lambda: Checksum(size, hashed.hexdigest())):
            raise CorruptDataError(fault, cause="checkpoint-corrupt")  # It is fetched again.

    if path:
        write_atomically(path, checked())
    else:
        deque(checked(), maxlen=0)
