"""A rank's run from end to end: resume or start, train, and export."""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trainwright.checkpoints.bucket import RECORDS, bucket_of, home_of, upload_files
from trainwright.checkpoints.folder import (
    CHECKPOINTS,
    find_damage,
    refuse_damaged,
)
from trainwright.checkpoints.state import RunState, corrected
from trainwright.config import Config
from trainwright.config.stored import forget_secrets, without_secrets
from trainwright.findings import Finding, Fix, TrainwrightError
from trainwright.findings.text import format_ranks, printable
from trainwright.launch import report_finding
from trainwright.models.architecture import DTYPES, embedding_rows, model_config
from trainwright.models.build import has_given_weights, hash_of_weights
from trainwright.models.export import inherit_files
from trainwright.models.pretrained import with_local_model
from trainwright.storage.files import replace_file
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote
from trainwright.tokens.tokenizer import open_tokenizer
from trainwright.train.batches.feed import Feed
from trainwright.train.call import ENDING
from trainwright.train.choices import describe_choices
from trainwright.train.dpo import DPO, REFERENCE, Reference
from trainwright.train.export import export_bytes, export_run
from trainwright.train.extensions import Callback, constructor
from trainwright.train.flops import Peak
from trainwright.train.loop import Loop
from trainwright.train.mesh import Mesh, World
from trainwright.train.microbatch import keep_freed_memory
from trainwright.train.objective import Objective
from trainwright.train.record import LeadRecorder, Recorder
from trainwright.train.resume import (
    Resume,
    find_resume,
    require_shared,
    require_space,
)
from trainwright.train.schedule import Timeline
from trainwright.train.signals import Requests
from trainwright.train.trainer import Trainer


@dataclass(frozen=True)
class Ending:
    step: int
    total: int
    checkpoint: Path
    bucket: Remote | None
    stop_signal: int
    signalled: tuple[int, ...]
    is_finished: bool

    @property
    def saved_as(self) -> Path | Remote:
        return _shown(home_of(self.checkpoint, self.bucket))


def train_rank(
    config: Config, out: Path, world: World, requests: Requests, objective: Objective | None = None
) -> Ending:
    """Every rank calls this, with the same `config` and `out`."""
    warn: Callable[[Finding], None] = report_finding if world.leads else lambda finding: None

    def must_stop() -> bool:
        return any(world.share(requests.stop)[0])

    if (bucket := bucket_of(config.out)) is None:
        require_shared(out / CHECKPOINTS, world)
    resume = find_resume(out / CHECKPOINTS, config, world, warn)
    local = with_local_model(_once_begun(config, resume))
    if (tokenizer := open_tokenizer(local)) is not None:
        forget_secrets(tokenizer.init_kwargs, config.tokenizer.options)  # It saves its arguments.
    mesh = Mesh.of(config.parallel, world)
    feed = Feed(
        config,
        tokenizer,
        rank=mesh.data_rank,
        world_size=mesh.data_size,
        vocab_size=embedding_rows(config.model, model_config(local, tokenizer), tokenizer),
        saved=resume.state if resume else None,
    )
    objective = objective or _objective(config, feed, resume)
    feed.collate = objective.collate
    timeline = Timeline(config, feed.pace)
    step = resume.state.step if resume else 0
    if resume and resume.state.config.checkpoints.weights_only and step < timeline.total:
        raise _cannot_resume(home_of(resume.checkpoint, bucket))
    if resume and feed.correction:
        warn(corrected(feed.correction, step, timeline.total))
    timeline.total = max(timeline.total, step)  # A run that is past its end ends where it is.
    reference = objective.reference if isinstance(objective, DPO) else None
    unscored = reference.lacking(feed.upcoming(step, timeline.total)) if reference else []
    if resume and unscored:  # The run's first weights are the reference, and have to score them.
        local = with_local_model(config)
    trainer = Trainer(local, tokenizer, world, wants_packing=feed.packable, objective=objective)
    _make_ready(trainer, local, feed, world, None if unscored else resume)
    if world.leads:
        _require_room(config, out, trainer, saves=timeline.saves_after(step))
    if reference and unscored:
        folder = config.model.weights or config.model.name or ""
        is_hashed = world.leads and os.path.isdir(folder)
        files = world.gather(hash_of_weights(folder) if is_hashed else "")[0]
        requests.defer_stops()  # The loop then saves at once, with the scores so far.
        reference.add(unscored, trainer, files, must_stop, is_shown=world.leads)
        if resume:
            trainer.restore(resume.checkpoint, resume.state)

    recorder = Recorder()
    if world.leads:
        resumed = step if resume else None
        peak = Peak.of(world.device, DTYPES[trainer.dtype])
        flops = peak.flops * world.size
        recorder = LeadRecorder(
            config, out, total=timeline.total, resumed=resumed, peak=flops, warn=warn
        )
        for line in describe_choices(trainer, world, peak, feed.longest_sample):
            recorder.say(line)
        if resume:
            recorder.say(f"resuming from {_shown(home_of(resume.checkpoint, bucket))}")
    with recorder:
        loop = Loop(
            config=config,
            out=out,
            world=world,
            tokenizer=tokenizer,
            feed=feed,
            timeline=timeline,
            trainer=trainer,
            recorder=recorder,
            requests=requests,
            callbacks=[constructor(named, Callback, config)() for named in config.callbacks],
            step=step,
            tokens=resume.state.tokens if resume else 0,
            checkpoint=resume.checkpoint if resume else None,
            changes=resume.state.changes_with(config) if resume else (),
            files={REFERENCE: reference.encode()} if reference and world.leads else {},
        )
        checkpoint = loop.run()
    stop = loop.stop_signal, loop.signalled
    return Ending(loop.step, timeline.total, checkpoint, bucket, *stop, loop.is_finished)


def conclude(config: Config, out: Path, ending: Ending) -> None:
    """Rank 0's last words, and the export. It needs no other rank."""
    if ending.bucket:
        upload_files(out, ending.bucket, *RECORDS, "tensorboard/*")
    if not ending.is_finished:
        print(f"paused at step {ending.step} and saved; the same command goes on from there")
        _write_ending(out, ending, None)
        return
    print(printable(f"finished at step {ending.step}: {ending.saved_as}"))
    if path := export_run(config, out, ending.checkpoint):
        print(
            printable(
                f"exported the model to {_shown(Remote(path) if is_url(path) else Path(path))}"
            )
        )
    _write_ending(out, ending, path)
    if ending.bucket:
        shutil.rmtree(ending.checkpoint, ignore_errors=True)


def _write_ending(out: Path, ending: Ending, model: str | None) -> None:
    """An export that is there may be an earlier command's."""
    model = without_secrets(model) if not model or is_url(model) else str(Path(model).absolute())
    replace_file(out / ENDING, json.dumps({"step": ending.step, "model": model}).encode())


def stopped(ending: Ending, world: World) -> Finding:
    name = signal.Signals(ending.stop_signal).name
    name += f" to {format_ranks(ending.signalled)}" * (len(ending.signalled) < world.size)
    return Finding(
        "terminated-externally",
        f"{name} stopped the run at step {ending.step} of {ending.total}, "
        f"which is saved as {ending.saved_as}",
        ranks=ending.signalled,
        fixes=(Fix("run the same command again to go on from there"),),
    )


def _objective(config: Config, feed: Feed, resume: Resume | None) -> Objective:
    if config.objective.is_users:
        return constructor(config.objective, Objective, config)()
    if not feed.has_pairs:
        return Objective()
    reference = Reference(resume.checkpoint if resume else None, config.precision.gather)
    return DPO(reference, config.objective.beta, dropout=config.objective.dropout)


def _once_begun(config: Config, resume: Resume | None) -> Config:
    """The weights that a run started from need not be there any more."""
    if resume and config.model.weights:
        return replace(config, model=replace(config.model, weights=str(resume.checkpoint)))
    return config


def _make_ready(
    trainer: Trainer, config: Config, feed: Feed, world: World, resume: Resume | None
) -> None:
    if config.batch.micro != "auto":
        trainer.microbatch_tokens = config.batch.micro * feed.seq_len
    else:  # On a resume too, which may be on another card.
        samples = (feed.pace.samples_per_step or config.batch.size) * (1 + feed.has_pairs)
        trainer.fit_microbatch(feed.longest, most_rows=math.ceil(samples / trainer.mesh.data_size))
    if resume:
        trainer.restore(resume.checkpoint, resume.state)
    if config.model.weights and not has_given_weights(config.model):
        if not resume:
            _start_from(Path(config.model.weights), trainer, world)
        inherit_files(trainer.built.model, Path(config.model.weights))
    if world.device.type == "cpu":
        keep_freed_memory()


def _start_from(checkpoint: Path, trainer: Trainer, world: World) -> None:
    own = find_damage(checkpoint, lambda names: names[world.local_rank :: world.node_size])
    refuse_damaged(checkpoint, sorted({fault for faults in world.gather(own) for fault in faults}))
    trainer.load_weights(checkpoint, RunState.read(checkpoint))


def _require_room(config: Config, out: Path, trainer: Trainer, *, saves: int) -> None:
    """What would make a save or the export fail is better known now."""
    require_space(
        out / CHECKPOINTS,
        checkpoint_bytes=trainer.checkpoint_bytes(),
        saves=saves,
        keep=1 if bucket_of(config.out) else config.checkpoints.keep,
        export_bytes=export_bytes(config, trainer),
    )


def _shown(path: Path | Remote) -> Path | Remote:
    """Ranks are given absolute paths, which seldom fit a line."""
    with suppress(ValueError, OSError):
        return path.relative_to(Path.cwd()) if isinstance(path, Path) else path
    return path


def _cannot_resume(checkpoint: Path | Remote) -> TrainwrightError:
    return TrainwrightError(
        f"{checkpoint} holds weights only, so the run cannot resume from it",
        cause="checkpoint-mismatch",
        fix=f"start a run with another --out from these weights: model.weights={checkpoint}",
    )
