"""From a recipe to published datasets: plan, resume or start, write, publish."""

from __future__ import annotations

import json
import os
import re
import uuid
from pathlib import Path

from trainwright.findings import TrainwrightError
from trainwright.findings.notices import note
from trainwright.findings.text import format_duration, format_list
from trainwright.prepare.destination import Destination
from trainwright.prepare.encoder import Encoder, make_encoder
from trainwright.prepare.recipe import Recipe
from trainwright.prepare.sinks import shard_format
from trainwright.prepare.splits import outputs_of, plan_passes
from trainwright.prepare.summary import Summary
from trainwright.prepare.workspace import CannotResumeError, Workspace, open_workspace
from trainwright.prepare.writing import State, Writing
from trainwright.sources.splits import TRAIN
from trainwright.storage.files import scratch_folder
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import is_url

_FORMAT = "0.1.0"  # Of unfinished work. Change it only when the bytes that are written change.
# Less unfinished work than this gives way to a run with other settings without asking.
_SECONDS_WORTH_KEEPING = 60
_CANNOT_CHANGE_THE_BYTES = ("out", "overwrite", "workers", "skip_bad")


def run(recipe: Recipe, show_progress: bool) -> Summary:
    _note_unused_settings(recipe)
    shard_format(recipe)  # A wrong compression or size is refused before any work.
    out, stem = os.path.expanduser(recipe.out).removeprefix("file://"), _megatron_stem(recipe)
    folders = [output.folder for output in outputs_of(recipe)]
    destinations = [Destination(os.path.join(out, f) if f else out, stem) for f in folders]
    home = scratch_folder("prepare", fingerprint(out)) if is_url(out) else Path(out)
    with open_workspace(home, fingerprint(folders, stem)[:8]) as workspace:
        saved = workspace.load()
        state = State(**saved) if saved else None
        if not (state and state.files):  # Before the slow steps, unless the files there are ours.
            _require_free(recipe, destinations)
        if TRAIN in folders and not stem and Destination(out).has_shards():
            note(
                f"{out} holds a dataset of its own, which stays, and is what reading {out} gives: "
                f"name {os.path.join(out, TRAIN)} to train on the new one"
            )
        (passes, _unread), encoder = plan_passes(recipe), make_encoder(recipe)
        settings = _settings(recipe, encoder)
        state = _resumable(state, settings, recipe)
        if not (state and state.files):
            _require_free(recipe, destinations)
            writing = Writing(recipe, passes, encoder, workspace, stem, show_progress)
            state = _write(writing, workspace, state, settings)
        for number, destination in enumerate(destinations):
            destination.publish(workspace.folder(number), state.files[number])
        workspace.clear()
    splits_by_path = dict(zip(map(str, destinations), folders, strict=True))
    return state.summary(splits_by_path, recipe.is_tokenized)


def _write(writing: Writing, workspace: Workspace, saved: State | None, settings: str) -> State:
    if saved:
        try:
            return writing.run(saved)
        except CannotResumeError as reason:
            note(f"starting over: since the interrupted run, {reason}")
    workspace.clear()
    return writing.run(State(settings))


def _require_free(recipe: Recipe, destinations: list[Destination]) -> None:
    if not recipe.overwrite:
        for destination in destinations:
            destination.require_free()


def _resumable(state: State | None, settings: str, recipe: Recipe) -> State | None:
    if state is None:
        return None
    if state.settings == settings:
        note(f"resuming an interrupted run after {format_duration(state.seconds)} of work")
        return state
    if state.seconds > _SECONDS_WORTH_KEEPING and not recipe.overwrite:
        raise TrainwrightError(
            f"{recipe.out} holds {format_duration(state.seconds)} of unfinished work by a run "
            "with other settings",
            cause="output-exists",
            fix="finish it by repeating that command, or add --overwrite to start over",
        )
    note("an interrupted run had other settings: starting over")
    return None


def _settings(recipe: Recipe, encoder: Encoder) -> str:
    fields = {k: v for k, v in vars(recipe).items() if k not in _CANNOT_CHANGE_THE_BYTES}
    paths = map(Path, recipe.sources)
    if any(path.is_fifo() or path.is_char_device() for path in paths):
        fields["pipe"] = uuid.uuid4()  # It cannot be read again, so this run equals no other.
    return fingerprint(_FORMAT, json.dumps([fields, encoder.provenance], default=str))


def _megatron_stem(recipe: Recipe) -> str | None:
    """As GPT-NeoX names its files: `enwik8.zip` gives `enwik8_text_document`."""
    if recipe.format != "megatron":
        return None
    source = os.path.basename(os.path.abspath(recipe.sources[0]))
    name = recipe.name or re.split(r"[^\w-]", source)[0].strip("-_") or "data"
    return f"{name}_{recipe.text_key.replace(os.sep, '_')}_document"


def _note_unused_settings(recipe: Recipe) -> None:
    if recipe.format == "megatron":
        reason = "a Megatron pair holds whole documents, uncompressed"
        unused = ["concat_tokens", "no_wrap", "compression"]
        unused += ["shard_size"] * (recipe.shard_size != Recipe.shard_size)
    else:
        reason = "without --concat-tokens the samples are text"
        for_tokens = ["tokenizer", "tokenizer_kwargs", "bos_text", "eos_text", "no_wrap"]
        unused = [] if recipe.concat_tokens else for_tokens
    if flags := [f"--{name.replace('_', '-')}" for name in unused if getattr(recipe, name)]:
        note(f"{reason}, so {format_list(flags)} cannot apply")
