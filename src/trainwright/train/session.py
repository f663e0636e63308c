"""A rank's run from end to end: resume or start, train, and export."""

from __future__ import annotations

import gc
import json
import math
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trainwright.checkpoints.bucket import RECORDS, bucket_of, check_files, home_of, upload_files
from trainwright.checkpoints.find import Weights
from trainwright.checkpoints.folder import (
    CHECKPOINTS,
    find_damage,
    refuse_damaged,
)
from trainwright.checkpoints.state import RunState, corrected
from trainwright.config import Config
from trainwright.config.stored import forget_secrets, without_secrets
from trainwright.findings import Finding, Fix, TrainwrightError
from trainwright.findings.text import format_list, format_ranks, printable
from trainwright.launch import report_finding
from trainwright.models.architecture import DTYPES, embedding_rows, head_of, model_config
from trainwright.models.build import has_given_weights, hash_of_weights
from trainwright.models.convert import Options
from trainwright.models.destination import publishing
from trainwright.models.export import inherit_files, require_standalone, write_model
from trainwright.models.pretrained import with_local_model
from trainwright.models.tensor_parallel import SPLIT
from trainwright.storage.files import replace_file
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote
from trainwright.tokens.tokenizer import open_tokenizer
from trainwright.train.batches.feed import Feed
from trainwright.train.call import ENDING
from trainwright.train.dpo import DPO, REFERENCE, Reference
from trainwright.train.extensions import constructor
from trainwright.train.flops import Peak
from trainwright.train.layout import WAYS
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
    trainer = Trainer(local, tokenizer, world, wants_packing=feed.is_uneven, objective=objective)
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


def export_bytes(config: Config, trainer: Trainer) -> int:
    """What it will take on the checkpoints' disk. Refuses an adapter that cannot stand alone."""
    wanted = config.export
    if wanted and not wanted.merge_lora and trainer.built.adapter:
        require_standalone(trainer.built.base_model)
    elif wanted and wanted.path is None:
        elements = sum(tensor.numel() for tensor in trainer.weights.values())
        dtype = DTYPES[wanted.dtype] if wanted.dtype else trainer.built.model.config.dtype
        return elements * (dtype if isinstance(dtype, torch.dtype) else torch.float32).itemsize
    return 0


def export_run(config: Config, out: Path, checkpoint: Path) -> str | None:
    """Returns the model's folder or URL, if the config asks for one."""
    if (wanted := config.export) is None:
        return None
    gc.collect()  # The trainer's memory is needed to merge an adapter.
    source, folder = str(checkpoint), wanted.folder(str(out))
    if bucket := bucket_of(config.out):
        stored = bucket / CHECKPOINTS / checkpoint.name
        refuse_damaged(stored, check_files(stored, copy=checkpoint))  # Other nodes' shares.
        source, folder = stored.url, wanted.folder(bucket.url)
    options = Options(
        dtype=DTYPES[wanted.dtype] if wanted.dtype else None,
        merge_lora=wanted.merge_lora,
        trusted=config.model.trust_remote_code,
    )
    with publishing(folder, source) as draft:
        write_model(Weights("trainwright", source), str(checkpoint), draft, options)
    return folder


def describe_choices(trainer: Trainer, world: World, peak: Peak, longest: int) -> Iterator[str]:
    mesh, ranks = trainer.mesh, "one process"
    if world.size > 1:
        ways = [f"{way} {size}" for way in WAYS if (size := getattr(mesh, way)) > 1]
        groups = f", {mesh.replicate} groups of {mesh.shard}" * (mesh.replicate > 1)
        ways += [f"FSDP2{groups}"] if mesh.shard > 1 else ["DDP"] * (mesh.replicate > 1)
        ranks = f"{' x '.join(ways)} on {world.size} ranks"
    tokens = max(trainer.microbatch_tokens, longest)
    where = f"in {trainer.dtype} on {world.device.type}"
    yield f"training {where}: {ranks}, at most {tokens:,} tokens a pass"
    if trainer.reference:
        yield "split, the model gives about the loss and the gradient norm that it gives whole"
    elif mesh.ways > 1:
        yield "the model is too large for one rank, so it was not compared with the split one"
    head = head_of(trainer.built.model)
    if mesh.tensor > 1 and not hasattr(head, SPLIT):
        yield "the embedding and the head are not split, since the adapter trains a part of them"
    attention, fused = trainer.paths.attention, trainer.fused
    means = "a document at a time" if attention else "as the model has it"
    means = f"by {attention.kernel.name}" if attention and attention.kernel else means
    layers = (f"; {_listed(kinds)} fused by {name}" for name, kinds in fused.used.items())
    yield f"attention {means}{''.join(layers)}"
    yield from trainer.paths.fallbacks
    for name, kinds in fused.failed.items():
        yield f"{_listed(kinds)} by {name} failed the self-test, so PyTorch stands in"
    source = "the card's published peak" if peak.is_published else "a measured matrix product"
    rate, unit = (peak.flops / 1e12, "T") if peak.flops >= 1e13 else (peak.flops / 1e9, "G")
    yield f"MFU is against {source}, {rate:,.0f} {unit}FLOP/s a rank"


def _listed(kinds: set[str]) -> str:
    return format_list(sorted(kinds))
