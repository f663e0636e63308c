"""From recipes to published datasets: plan, resume or start, write, publish."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from trainwright.findings import Evidence, Finding, Report
from trainwright.findings.notices import note
from trainwright.findings.text import counted, format_duration, mask_secrets, printable
from trainwright.prepare.encoder import Encoder, make_encoder
from trainwright.prepare.recipe import Recipe
from trainwright.prepare.sinks import shard_format
from trainwright.prepare.splits import outputs_of, plan_passes
from trainwright.prepare.workspace import (
    FILES_LOST,
    CannotResumeError,
    Destination,
    Workspace,
    held,
    open_workspace,
    superseded,
)
from trainwright.prepare.writing import State, Writing
from trainwright.sources.left_out import Account, LeftOut, as_json
from trainwright.sources.parts import without_query
from trainwright.sources.records.model import unused_column
from trainwright.storage.errors import occupied
from trainwright.storage.files import scratch_folder
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import expanded, is_url

# Less unfinished work than this gives way to a run with other settings without asking.
_SECONDS_WORTH_KEEPING = 60
_CANNOT_CHANGE_THE_BYTES = ("out", "overwrite", "workers", "skip_bad")


@dataclass
class _Job:
    """One recipe's datasets, and the workspace in which they are made."""

    recipe: Recipe
    destinations: list[Destination]
    workspace: Workspace
    state: State | None

    def moved(self) -> dict[Destination, set[str]]:
        """The files that an interrupted run had published."""
        files = zip(self.destinations, self.state.files if self.state else (), strict=False)
        return {
            destination: gone
            for number, (destination, names) in enumerate(files)
            if (gone := set(names).difference(os.listdir(self.workspace.folder(number))))
        }

    def require_free(self) -> None:
        if not self.recipe.overwrite:
            for destination in sorted(set(self.destinations) - set(self.moved()), key=str):
                destination.require_free()


def run(recipes: Sequence[Recipe], show_progress: bool) -> Summary:
    """The recipes differ only in their text key. Nothing is published until all are written."""
    recipe, out = recipes[0], expanded(recipes[0].out)
    shard_format(recipe)  # A wrong compression or size is refused before any work.
    with ExitStack() as stack:
        jobs = [stack.enter_context(_opened(each, out)) for each in recipes]
        new = [destination for job in jobs for destination in job.destinations]

        def older() -> list[Destination]:
            return [] if recipe.name else superseded(out, new)  # A named pair opens by its name.

        stamps = {each: each.stamp() for each in (*new, *older())}
        for job in jobs:
            job.require_free()
        for destination in () if recipe.overwrite else older():
            destination.require_free()
        written = [_write(job, show_progress) for job in jobs]
        with held([out, *(each.folder for each in (*new, *older()))]):
            outdated = older()
            for destination in (*new, *outdated):
                _require_unchanged(destination, stamps.get(destination))
            for job, (state, _) in zip(jobs, written, strict=True):
                for number, destination in enumerate(job.destinations):
                    destination.publish(job.workspace.folder(number), state.files[number])
            for destination in outdated:
                destination.remove(out)
        for job in jobs:
            job.workspace.clear()
    return _summary(jobs, written)


@contextmanager
def _opened(recipe: Recipe, out: str) -> Iterator[_Job]:
    folders, stem = [output.folder for output in outputs_of(recipe)], _megatron_stem(recipe)
    is_labelled = recipe.task == "finetune"
    destinations = [
        Destination(os.path.join(out, f) if f else out, stem, is_labelled) for f in folders
    ]
    home = scratch_folder("prepare", fingerprint(out)) if is_url(out) else Path(out)
    with open_workspace(home, fingerprint(folders, stem)[:8]) as workspace:
        saved = workspace.load()
        yield _Job(recipe, destinations, workspace, State(**saved) if saved else None)


def _write(job: _Job, show_progress: bool) -> tuple[State, Account]:
    """And the account of the files that are not read."""
    recipe, stem = job.recipe, job.destinations[0].stem
    passes, unread = plan_passes(recipe)
    if recipe.task == "finetune":
        from trainwright.prepare.examples import write_examples

        job.workspace.clear()
        return write_examples(recipe, passes, job.workspace, stem), unread
    encoder = make_encoder(recipe)
    settings = _settings(recipe, encoder)
    writing = Writing(recipe, passes, encoder, job.workspace, stem, show_progress)
    if job.state and _is_resumable(job.state, settings, recipe):
        try:
            if not all(place.still_holds(files) for place, files in job.moved().items()):
                raise CannotResumeError(FILES_LOST)
            return writing.run(job.state), unread
        except CannotResumeError as reason:
            note(f"starting over: since the interrupted run, {reason}")
    job.state = None
    job.require_free()
    job.workspace.clear()
    return writing.run(State(settings)), unread


def _require_unchanged(destination: Destination, stamp: object) -> None:
    if destination.stamp() not in (None, stamp):
        raise occupied(
            f"another dataset was written to {destination} while this one was being made",
            "to replace it, repeat this command with --overwrite; its work is kept",
        )


def _is_resumable(state: State, settings: str, recipe: Recipe) -> bool:
    if state.settings == settings:
        note(f"resuming an interrupted run after {format_duration(state.seconds)} of work")
        return True
    if state.seconds > _SECONDS_WORTH_KEEPING and not recipe.overwrite:
        raise occupied(
            f"{recipe.out} holds {format_duration(state.seconds)} of unfinished work by a run "
            "with other settings",
            "finish it by repeating that command, or add --overwrite to start over",
        )
    note("an interrupted run had other settings: starting over")
    return False


def _settings(recipe: Recipe, encoder: Encoder) -> str:
    fields = {k: v for k, v in vars(recipe).items() if k not in _CANNOT_CHANGE_THE_BYTES}
    paths = map(Path, recipe.sources)
    if any(path.is_fifo() or path.is_char_device() for path in paths):
        fields["pipe"] = uuid.uuid4()  # It cannot be read again, so this run equals no other.
    return fingerprint(json.dumps([fields, encoder.provenance], default=str))


def _megatron_stem(recipe: Recipe) -> str | None:
    """As GPT-NeoX names its files: `enwik8.zip` gives `enwik8_text_document`."""
    if recipe.format != "megatron":
        return None
    source = mask_secrets(without_query(os.fspath(recipe.sources[0])))
    first_word = re.split(r"[^\w-]", os.path.basename(os.path.abspath(source)))[0]
    name = recipe.name or first_word.strip("-_") or "data"
    return f"{name}_{recipe.text_key.replace(os.sep, '_')}_document"


def _summary(jobs: Sequence[_Job], written: Sequence[tuple[State, Account]]) -> Summary:
    outputs: list[Written] = []
    left_out: list[LeftOut] = []
    for job, (state, unread) in zip(jobs, written, strict=True):
        no_tokens = {} if job.recipe.is_tokenized else {"tokens": None}
        places = zip(job.destinations, outputs_of(job.recipe), state.sinks, strict=True)
        outputs += (
            Written(str(place), output.folder, **(sink["counts"] | no_tokens))
            for place, output, sink in places
        )
        left_out += Account([*unread, *state.account()])
    # What each text key leaves out alike is told once, and one key's text is no loss to another.
    used = {unused_column(job.recipe.text_key, 0, "").what for job in jobs}
    return Summary(
        tuple(outputs),
        tuple(entry for entry in dict.fromkeys(left_out) if entry.what not in used),
        sum(state.skipped for state, _ in written),
        tuple(Evidence(**each) for state, _ in written for each in state.first_skipped),
    )


@dataclass(frozen=True)
class Written:
    """`path` is a folder of shards or a Megatron prefix. `tokens` is None for text samples."""

    path: str
    split: str | None
    documents: int
    samples: int
    tokens: int | None

    def __str__(self) -> str:
        tokens = "" if self.tokens is None else f", {counted(self.tokens, 'token')}"
        return (
            f"wrote {mask_secrets(printable(self.path))}: {counted(self.samples, 'sample')}{tokens}"
            f" from {counted(self.documents, 'document')}"
        )


@dataclass(frozen=True)
class Summary:
    outputs: tuple[Written, ...]
    left_out: tuple[LeftOut, ...]
    skipped: int
    first_skipped: tuple[Evidence, ...]

    def report(self) -> Report:
        summary = f"skipped {counted(self.skipped, 'bad record')}"
        warning = Finding("input-invalid", summary, "warning", evidence=self.first_skipped)
        return Report.of(
            [warning] if self.skipped else [],
            outputs=list(map(asdict, self.outputs)),
            left_out=as_json(self.left_out),
            skipped=self.skipped,
        )

    def __str__(self) -> str:
        return "\n".join(map(str, self.outputs))
