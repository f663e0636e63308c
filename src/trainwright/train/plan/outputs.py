"""What would keep a run from writing to its folder, or from resuming."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainwright.findings import Finding, Fix, TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.train.checkpoint.folder import CHECKPOINTS, list_checkpoints
from trainwright.train.checkpoint.state import corrected, judge_resume
from trainwright.train.config import Config
from trainwright.train.config.locations import saved_state
from trainwright.train.record.trackers import require_trackers

if TYPE_CHECKING:
    from trainwright.train.batches.identity import Identity


def obstacles(config: Config) -> Iterator[Finding]:
    for folder in filter(None, (config.out, config.export.path if config.export else None)):
        yield from _unwritable(folder)
    for require in (require_trackers, _require_free_export):
        try:
            require(config)
        except TrainwrightError as error:
            yield error.finding
        except OSError as error:
            yield from_os_error(error, "read").finding


def judge_saved(
    config: Config, identity: Identity | None, steps: int | None, is_dry: bool
) -> Iterator[Finding]:
    """The ranks judge again, with every checksum, and give the warnings of a real run."""
    if not (identity and (saved := saved_state(config.out or ""))):
        return
    checkpoint, state = saved
    try:
        change = judge_resume(state, config, checkpoint)
        correction = identity.check(state.data)
    except TrainwrightError as error:
        yield error.finding
        return
    if is_dry and change:
        yield change
    if is_dry and correction:
        yield corrected(correction, state.step, steps)


def latest_save(config: Config) -> Path | None:
    with suppress(OSError, IndexError):
        return list_checkpoints(Path(config.out or "", CHECKPOINTS))[-1]
    return None


def _unwritable(folder: str) -> Iterator[Finding]:
    path = Path(folder).absolute()
    nearest = next(filter(os.path.lexists, (path, *path.parents)))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        fault = "is not writable" if os.path.isdir(nearest) else "is not a folder"
        fix = Fix("choose another folder with --out, or grant access")
        summary = f"cannot write to {folder}: {nearest} {fault}"
        yield Finding("permission-denied", summary, fixes=(fix,))


def _require_free_export(config: Config) -> None:
    if config.export is None:
        return
    folder = config.export.folder(out := Path(config.out or ""))
    if out.resolve().is_relative_to(folder.resolve()):
        summary = f"the export needs a folder of its own, and {folder} will hold the run's files"
        raise TrainwrightError(summary, cause="config-invalid", fix="export to another folder")
    if folder.exists():
        from trainwright.train.export import replaceable_files

        replaceable_files(folder, out / CHECKPOINTS)
