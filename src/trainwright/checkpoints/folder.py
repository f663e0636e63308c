"""Find checkpoints, and check their files against the manifest. None of it needs torch."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from trainwright.findings import Evidence, Finding, Fix, TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.storage.errors import require_known
from trainwright.storage.hashing import digest, pieces_at
from trainwright.storage.remote import Remote

CHECKPOINTS = "checkpoints"

_NAME = re.compile(r"step-(0|[1-9][0-9]*)")

MANIFEST = "manifest.json"
FORMAT = "trainwright-checkpoint"
VERSION = 2


def checkpoint_name(step: int) -> str:
    return f"step-{step}"


def list_checkpoints(folder: Path) -> list[Path]:
    """The `step-N` folders in `folder`, oldest first."""
    matches = [_NAME.fullmatch(path.name) for path in folder.glob("step-*") if path.is_dir()]
    steps = sorted(int(match[1]) for match in matches if match)
    return [folder / checkpoint_name(step) for step in steps]


def bytes_being_saved(folder: Path) -> int:
    """How much of a checkpoint that is not yet whole the ranks of all nodes have written."""
    total = 0
    with suppress(OSError):  # It may be published at any moment.
        for path in folder.glob(".step-*/checkpoint/*.distcp"):
            with path.open("rb") as file:  # On NFS, only opening it gives another node's size.
                total += os.fstat(file.fileno()).st_size
    return total


def is_checkpoint(path: str | PathLike[str]) -> bool:
    """Whether `path` is a checkpoint, whole or not, or a run's folder that holds some."""
    return bool(_checkpoints_at(Path(path)))


def verify_checkpoint(path: str | PathLike[str]) -> list[Finding]:
    """Read every file of the checkpoint, or of each in a run's folder. Empty if all is well."""
    damage = {checkpoint: find_damage(checkpoint) for checkpoint in _require_checkpoints(path)}
    return [damaged(checkpoint, faults) for checkpoint, faults in damage.items() if faults]


def latest_checkpoint(path: str | PathLike[str]) -> Path:
    """`path` if it is a checkpoint, else the latest one of that run."""
    return _require_checkpoints(path)[-1]


def damaged(checkpoint: Path | Remote, faults: Sequence[str]) -> Finding:
    run = list_checkpoints(checkpoint.parent) if isinstance(checkpoint, Path) else []
    earlier = list(takewhile(lambda other: other != checkpoint, run)) * (checkpoint in run)
    instead = f", or use {earlier[-1]}" if earlier else ""
    return Finding(
        "checkpoint-corrupt",
        f"the checkpoint {checkpoint} is damaged: {faults[0]}",
        evidence=tuple(map(Evidence, faults[1:])),
        fixes=(Fix(f"copy it again from where it came{instead}"),),
    )


def refuse_damaged(checkpoint: Path | Remote, faults: Sequence[str]) -> None:
    if faults:
        finding = damaged(checkpoint, faults)
        raise TrainwrightError(finding.summary, cause=finding.cause, fix=finding.fixes[0].text)


def _checkpoints_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return []
    if _NAME.fullmatch(path.name) or (path / ".metadata").exists() or any(path.glob("*.distcp")):
        return [path]
    return list_checkpoints(path / CHECKPOINTS) or list_checkpoints(path)


def _require_checkpoints(path: str | PathLike[str]) -> list[Path]:
    if not Path(path).exists():
        raise missing_file(path, "the checkpoint")
    if checkpoints := _checkpoints_at(Path(path)):
        return checkpoints
    raise TrainwrightError(
        f"{path} is not a trainwright checkpoint, and holds none",
        cause="file-not-found",
        fix="name a folder such as OUT/checkpoints/step-100, or OUT for its latest",
    )


@dataclass(frozen=True)
class Checksum:
    bytes: int
    xxh3_128: str

    @classmethod
    def of(cls, path: Path) -> Checksum:
        return cls(path.stat().st_size, digest("xxh3_128", pieces_at(path)))

    def fault(self, size: int, measure: Callable[[], Checksum]) -> str | None:
        """Of a file of that size, which should have this checksum."""
        if size != self.bytes:
            return f"has {size:,} bytes instead of {self.bytes:,}"
        return None if measure() == self else "does not match its checksum"


def encode_manifest(checksums: Mapping[str, Checksum]) -> bytes:
    files = {name: asdict(checksum) for name, checksum in sorted(checksums.items())}
    return json.dumps({"format": FORMAT, "version": VERSION, "files": files}, indent=2).encode()


def find_damage(checkpoint: Path, choose: Callable[[list[str]], Iterable[str]] = list) -> list[str]:
    """What is wrong with the files, or with those that `choose` picks by name: a sentence each."""

    def fault(name: str, checksum: Checksum) -> str | None:
        if not (path := checkpoint / name).is_file():
            return "is missing"
        return checksum.fault(path.stat().st_size, lambda: Checksum.of(path))

    return judge_files(checkpoint, (checkpoint / MANIFEST).read_bytes, fault, choose)


def judge_files(
    checkpoint: Path | Remote,
    read_manifest: Callable[[], bytes],
    fault: Callable[[str, Checksum], str | None],
    choose: Callable[[list[str]], Iterable[str]],
) -> list[str]:
    try:
        content = read_manifest()
    except FileNotFoundError:
        return [f"{MANIFEST} is missing"]
    try:
        checksums = _decode_manifest(checkpoint, json.loads(content))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return [f"{MANIFEST} is not a valid manifest"]
    faults = {name: fault(name, checksums[name]) for name in choose(sorted(checksums))}
    return [f"{name} {fault}" for name, fault in faults.items() if fault]


def _decode_manifest(checkpoint: Path | Remote, manifest: Any) -> dict[str, Checksum]:
    require_known(
        f"the checkpoint {checkpoint}", manifest["version"], VERSION, "checkpoint-mismatch"
    )
    checksums = {name: Checksum(**checksum) for name, checksum in manifest["files"].items()}
    leaves_folder = any(name.startswith("/") or ".." in name.split("/") for name in checksums)
    if manifest["format"] != FORMAT or not checksums or leaves_folder:
        raise ValueError
    return checksums
