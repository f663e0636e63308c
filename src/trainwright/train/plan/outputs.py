"""A run's folder, and what would keep the run from writing there or from resuming."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainwright.findings import Finding, Fix, TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.train.checkpoint.folder import CHECKPOINTS, list_checkpoints
from trainwright.train.checkpoint.manifest import find_damage
from trainwright.train.checkpoint.state import STATE, RunState, judge_resume
from trainwright.train.config import Config
from trainwright.train.config.keys import notice
from trainwright.train.config.locations import saved_config
from trainwright.train.plan.folder import digest
from trainwright.train.record.trackers import require_trackers


def related_runs(config: Config, *, batch_follows_ranks: bool) -> Iterator[Finding]:
    """The runs beside a new default folder that `config` could continue, if it were told to."""
    out = Path(config.out or "")
    for folder in sorted(out.parent.glob(f"{out.name.rpartition('-')[0]}-*")):
        if (saved := saved_config(str(folder))) is None:
            continue
        batch = saved.batch if batch_follows_ranks else config.batch
        if digest(replace(config, duration=saved.duration, batch=batch)) == digest(saved):
            summary = (
                f"this run starts afresh, and {folder} holds the same for {saved.duration} "
                f"with a batch of {saved.batch.size}"
            )
            fix = f"to go on with that one, add --out {shlex.quote(str(folder))}"
            yield notice(summary, fix, "note")


def obstacles(config: Config, *, is_complete: bool) -> Iterator[Finding]:
    """Only a config that `is_complete`, with no stand-in, can be compared with a checkpoint's."""
    for folder in filter(None, (config.out, config.export.path if config.export else None)):
        yield from _unwritable(folder)
    requirements = [require_trackers, _require_free_export]
    for require in [*requirements, _require_same_run] if is_complete else requirements:
        try:
            require(config)
        except TrainwrightError as error:
            yield error.finding
        except OSError as error:
            yield from_os_error(error, "read").finding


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


def _require_same_run(config: Config) -> None:
    """The ranks judge again, with every checksum."""
    checkpoint = latest_save(config)
    if checkpoint and not find_damage(checkpoint, lambda names: {STATE}.intersection(names)):
        judge_resume(RunState.read(checkpoint), config, checkpoint)
