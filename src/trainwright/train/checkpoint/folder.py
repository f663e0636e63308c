"""Find checkpoints and judge them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

from trainwright.findings import Evidence, Finding, Fix, TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.train.checkpoint.manifest import find_damage

CHECKPOINTS = "checkpoints"

_NAME = re.compile(r"step-(0|[1-9][0-9]*)")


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


def damaged(checkpoint: Path, faults: Sequence[str]) -> Finding:
    run = list_checkpoints(checkpoint.parent)
    earlier = run[: run.index(checkpoint)] if checkpoint in run else []
    instead = f", or use {earlier[-1]}" if earlier else ""
    return Finding(
        "checkpoint-corrupt",
        f"the checkpoint {checkpoint} is damaged: {faults[0]}",
        evidence=tuple(map(Evidence, faults[1:])),
        fixes=(Fix(f"copy it again from where it came{instead}"),),
    )


def refuse_damaged(checkpoint: Path, faults: Sequence[str]) -> None:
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
