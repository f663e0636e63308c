"""A run's folder: its default name, and what would keep the run from writing or resuming there."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwright.checkpoints.bucket import RUNS, bucket_of, working_folder
from trainwright.checkpoints.folder import CHECKPOINTS, checkpoint_name, list_checkpoints
from trainwright.checkpoints.state import (
    RunState,
    changed_keys,
    corrected,
    is_free,
    is_reread,
    judge_resume,
    saved_state,
)
from trainwright.config import Config
from trainwright.config.codec import encode
from trainwright.config.keys import notice
from trainwright.config.stored import without_secrets
from trainwright.findings import Finding, Fix, TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.storage.errors import invalid
from trainwright.storage.location import is_url, require_writable
from trainwright.storage.remote import Remote
from trainwright.train.plan.types import Request
from trainwright.train.trackers import require_trackers

if TYPE_CHECKING:
    from trainwright.train.batches.identity import Identity


_WHAT_IS_LEARNED = ("model", "tokenizer", "data", "duration", "optimizer", "schedule", "seed")
_SOURCE = "path format remote split options part weight repeat choose preprocess label"
# The keys of the config's format 1, which users' folders are named after. Never add to them.
_FIRST_KEYS = {
    "": "model tokenizer data batch duration optimizer schedule precision seed",
    "model": "name type settings vocab_multiple pretrained revision trust_remote_code"
    " resize_embeddings init weights lora freeze",
    "model.init": "distribution std fan output_scale embedding_std",
    "model.lora": "rank alpha dropout targets options adapter",
    "tokenizer": "name options",
    "data": "train eval holdout task seq_len shuffle seed drop_last epoch_size epoch_batches"
    " cache_limit token_dtype mask_eos_loss mask_pad_loss document_weighting train_on_responses"
    " train_on_prompts prompt_style overlong packing_ratio",
    "data.train": _SOURCE,
    "data.eval": _SOURCE,
    "data.isolate_documents": "after before",
    "objective": "",
    "optimizer": "name lr betas eps weight_decay decay clip groups",
    "optimizer.groups": "match lr weight_decay",
    "schedule": "name warmup warmup_from until start final floor timescale limit cooldown",
}
# Format 1's value for each of those whose default has changed.
_FIRST_DEFAULTS = {"data.overlong": "cut"}


def default_out(request: Request, config: Config) -> str:
    """That of the run which this command began, even if it was then resolved to another name."""
    own = RUNS / f"{_label(request, config)}-{digest(config)}"
    others = {} if saved_state(own) else runs_beside(request, config)
    return str(next((out for out in others if began(config, out, others[out])), own))


def runs_beside(request: Request, config: Config) -> dict[Path, RunState]:
    """The runs that have begun, of those that this command might name."""
    pattern = f"{_label(request, config)}-{'[0-9a-f]' * 6}"
    folders = [config.out] if config.out else sorted(RUNS.glob(pattern))
    return {Path(folder): saved[1] for folder in folders if (saved := saved_state(folder))}


def related_runs(request: Request, config: Config, may_differ: set[str]) -> Iterator[Finding]:
    """The runs beside a new default folder that `config` could continue, if it were told to."""
    for folder, state in runs_beside(request, replace(config, out=None)).items():
        differences = _differences(saved := state.config, config)
        if {key.rstrip(".0123456789") for key in differences} <= may_differ:  # A list is one key.
            summary = (
                f"this run starts afresh, and {folder} holds the same for {saved.duration} "
                f"with a batch of {saved.batch.size}"
            )
            fix = f"to go on with that one, add --out {shlex.quote(str(folder))}"
            yield notice(summary, fix, "note")


def digest(config: Config) -> str:
    tree = _hashed(*(without_secrets(encode(config, brief=brief)) for brief in (False, True)))
    first = [tree["batch"]["size"], *(tree[name] for name in _WHAT_IS_LEARNED)]
    later = [{name: tree[name]} for name in sorted(tree) if name not in _FIRST_KEYS[""].split()]
    return hashlib.sha256(json.dumps(first + later, sort_keys=True).encode()).hexdigest()[:6]


def _label(request: Request, config: Config) -> str:
    name = config.name or (Path(request.files[0]).stem if request.files else request.model) or ""
    return re.sub(r"[^\w.-]+", "-", Path(name).name)[:60].lstrip(".-") or "run"


def began(config: Config, folder: Path, state: RunState) -> bool:
    """A saved config always has a length. Its folder is named after it only if it was given."""
    if not (differences := _differences(saved := state.config, config)):
        return True
    is_by_data = config.data.seq_len is None and not folder.name.endswith(digest(saved))
    return is_by_data and differences == {"data.seq_len"}


def _differences(saved: Config, config: Config) -> set[str]:
    changed = changed_keys(replace(saved, precision=config.precision), config)
    return {key for key in changed if not is_reread(*changed[key])}


def _hashed(value: Any, given: Any, path: str = "") -> Any:
    """Format 1's keys, and later ones only where they are `given` and bear on what is learned."""
    if path not in _FIRST_KEYS or not isinstance(value, dict | list):
        return _FIRST_DEFAULTS.get(path, value) if given is None else value
    if isinstance(value, list):
        return [_hashed(item, given[index], path) for index, item in enumerate(value)]
    keys = {name: f"{path}.{name}".lstrip(".") for name in value}
    return {
        name: _hashed(value[name], (given or {}).get(name), key)
        for name, key in keys.items()
        if name in _FIRST_KEYS[path].split() or (name in (given or {}) and not is_free(key))
    }


def obstacles(config: Config) -> Iterator[Finding]:
    export = config.export.path if config.export else None
    for folder in filter(None, (config.out, None if is_url(export or "") else export)):
        yield from _unwritable(str(working_folder(folder)))
    for require in (require_trackers, _require_free_places):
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
        change = judge_resume(state, config, checkpoint, is_corrected=identity.is_corrected)
        correction = identity.check(state.data)
    except TrainwrightError as error:
        yield error.finding
        return
    if is_dry and change:
        yield change
    if is_dry and correction:
        yield corrected(correction, state.step, steps)


def latest_save(config: Config) -> str | None:
    """Its name."""
    if bucket_of(config.out):
        saved = saved_state(config.out or "")
        return saved and checkpoint_name(saved[1].step)
    with suppress(OSError, IndexError):
        return list_checkpoints(Path(config.out or "", CHECKPOINTS))[-1].name
    return None


def _unwritable(folder: str) -> Iterator[Finding]:
    path = Path(folder).absolute()
    nearest = next(filter(os.path.lexists, (path, *path.parents)))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        fault = "is not writable" if os.path.isdir(nearest) else "is not a folder"
        fix = Fix("choose another folder with --out, or grant access")
        summary = f"cannot write to {folder}: {nearest} {fault}"
        yield Finding("permission-denied", summary, fixes=(fix,))


def _require_free_places(config: Config) -> None:
    out = config.out or ""
    folder = config.export.folder(out) if config.export else None
    require_writable(out)
    if bucket := bucket_of(out):
        (bucket / CHECKPOINTS).below()
    if not folder:
        return
    inner, outer = (place if is_url(place) else os.path.realpath(place) for place in (out, folder))
    if Path(inner).is_relative_to(outer):
        summary = (
            f"the export needs a folder of its own, and {Remote(folder)} will hold the run's files"
        )
        raise invalid(summary, "export to another folder")
    from trainwright.models.destination import replaceable_files

    replaceable_files(folder, f"{out.rstrip('/')}/{CHECKPOINTS}/{checkpoint_name(0)}")
