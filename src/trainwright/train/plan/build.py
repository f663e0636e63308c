"""Read a config, look at what it names, fit it to this machine and judge the result."""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from trainwright.checkpoints.folder import is_checkpoint, latest_checkpoint
from trainwright.checkpoints.state import saved_state
from trainwright.config import Config
from trainwright.config.documents import Document, read_override
from trainwright.config.keys import notice
from trainwright.config.locations import Site, misplaced_urls
from trainwright.config.read import Format, Reading, Unreadable, interpret, read_config
from trainwright.config.schema import Batch, Precision, Tokenizer
from trainwright.config.trees import Tree
from trainwright.findings import Finding, TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.host.shm import SHM, read_room
from trainwright.storage.location import expanded
from trainwright.train.plan.defaults import choose_settings
from trainwright.train.plan.folder import (
    default_out,
    judge_saved,
    latest_save,
    obstacles,
    related_runs,
)
from trainwright.train.plan.judge import judge
from trainwright.train.plan.machine import Machine
from trainwright.train.plan.memory import Sizer
from trainwright.train.plan.survey import Survey, go_offline_unless_hub_answers
from trainwright.train.plan.types import Figures, Memory, Pipeline, Plan, Request
from trainwright.train.schedule import Pace, total_steps, warmup_steps

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A dry run is often made away from the machine that has the data, the login and the memory.
_OF_THIS_MACHINE = (
    *("file-not-found", "permission-denied", "hub-access", "remote-unreachable"),
    *("missing-module", "gpu-oom", "host-oom", "bf16-unsupported"),
    *("output-exists", "checkpoint-mismatch"),
)


def make_plan(request: Request, machine: Machine) -> Plan:
    """Never raises for a user's problem: each is among the plan's findings."""
    try:
        reading = _read(request, machine, {})
    except TrainwrightError as error:
        findings = error.findings if isinstance(error, Unreadable) else (error.finding,)
        return Plan(machine=machine, findings=findings)
    except OSError as error:
        return Plan(machine=machine, findings=(from_os_error(error).finding,))
    if urls := tuple(misplaced_urls(reading.config)):
        return Plan(machine=machine, findings=(*urls, *reading.findings))
    is_offline = go_offline_unless_hub_answers(reading.config)
    if request.model and not reading.unsound:
        survey = Survey(reading.config, reading.unsound)
        chosen = choose_settings(partial(_read, request, machine), request, survey, machine)
        reading = chosen or reading
    out = reading.config.out or default_out(request, reading.config)
    config, survey = _as_begun(replace(reading.config, out=out), reading.unsound)
    plan = _fitted(request, machine, reading, config, survey)
    return replace(plan, is_offline=is_offline)


def _as_begun(config: Config, unsound: frozenset[str]) -> tuple[Config, Survey]:
    """A run keeps its length, unless that was automatic and its corrected examples need more."""
    if begun := saved_state(config.out or ""):
        saved, given = begun[1].config.data, config.data
        config = replace(config, data=replace(given, seq_len=given.seq_len or saved.seq_len))
        if (saved.overlong, given.overlong) == ("cut", "auto"):  # Format 1 always cut.
            cutting = replace(config, data=replace(config.data, overlong="cut"))
            if begun[1].data["format"] == 1 and not given.seq_len:
                anew = Survey(free := replace(config, data=replace(given, overlong="cut")), unsound)
                data, length = anew.data, saved.seq_len or 0
                is_corrected = data and data.identity and data.identity.is_corrected
                if data and is_corrected and _finetunes(anew) and data.seq_len > length:
                    return free, anew
            if _finetunes(survey := Survey(cutting, unsound)):
                return cutting, survey
    return config, Survey(config, unsound)


def _finetunes(survey: Survey) -> bool:
    return survey.data is not None and survey.data.task == "finetune"


def _fitted(
    request: Request, machine: Machine, reading: Reading, config: Config, survey: Survey
) -> Plan:
    config, adaptations = _adapted(config, reading.format, machine)
    data = survey.data
    config = replace(config, data=replace(config.data, seq_len=survey.seq_len(config)))
    figures, shape = _figures(config, reading.unsound, survey), survey.shape
    sizer = survey.sizer(config)
    config, misfit = fit_split(config, sizer, machine, is_imported=reading.format != "trainwright")
    if misfit:
        adaptations.append(misfit)
        sizer = None if misfit.severity == "error" else sizer
    memory = sizer.memory(config, machine) if sizer else None
    is_short = memory and machine.memory and memory.total > machine.memory
    plan = Plan(
        machine=machine,
        findings=(),
        format=reading.format,
        keys=reading.keys,
        written=replace(reading.config, parallel=config.parallel),
        config=config,
        unsound=reading.unsound,
        figures=figures,
        shape=shape,
        data=data and replace(data, identity=None),
        memory=memory,
        pipeline=describe_pipeline(config, sizer, machine, memory) if sizer and memory else None,
        remedies=tuple(sizer.remedies(config, machine)) if sizer and is_short else (),
        resumes_from=latest_save(config),
    )
    in_the_way = [] if machine.is_elsewhere else list(obstacles(config))
    if not (machine.is_elsewhere or reading.unsound or survey.problems):  # No stand-in compares.
        in_the_way += judge_saved(
            config, data.identity if data else None, figures.steps, request.dry_run
        )
    found = [*survey.problems, *in_the_way, *adaptations, *judge(plan)]
    if not reading.config.out and not plan.resumes_from:
        follows_ranks = request.model or reading.format == "GPT-NeoX"
        may_differ = {"duration", "data.skip"} | ({"batch.size"} if follows_ranks else set())
        found += related_runs(request, config, may_differ)
    if request.dry_run:
        excused = {*_OF_THIS_MACHINE} - ({"gpu-oom"} if machine.is_elsewhere else set())
        found = [replace(f, severity="warning") if f.cause in excused else f for f in found]
    return replace(plan, findings=(*reading.findings, *found))


def _read(request: Request, machine: Machine, settings: Tree) -> Reading:
    site = Disk(machine.ranks, request.out, os.getenv("RUN_NAME") or os.getenv("COMPOSER_RUN_NAME"))
    if request.model is None:
        return read_config(request.files, request.overrides, folder=request.folder, site=site)
    data = list(request.data) if len(request.data) > 1 else request.data[0]
    documents = [Document("", {"model": request.model, "data": data}), Document("", settings)]
    overrides = [read_override(word) for word in request.overrides]
    reading = interpret(documents, overrides, site)
    if reading.config.model.quantize and not reading.config.model.lora:  # It implies an adapter.
        return interpret([*documents, Document("", {"model": {"lora": 16}})], overrides, site)
    return reading


def _adapted(config: Config, format: Format, machine: Machine) -> tuple[Config, list[Finding]]:
    """An imported config was written for other machines. Ours means what it says."""
    findings = []
    if format == "trainwright" or machine.is_elsewhere:
        return config, []
    if config.precision.dtype in ("bf16", "fp16") and not machine.gpu:
        summary = f"there is no GPU, so fp32 stands in for {config.precision.dtype}"
        findings.append(notice(f"{summary}, which most CPUs only emulate", severity="note"))
        config = replace(config, precision=Precision(dtype="fp32"))
    trackers = {name: options for name, options in config.log.trackers.items() if find_spec(name)}
    for name in sorted(config.log.trackers.keys() - trackers.keys()):
        summary = f"{name} is not installed, so the metrics go to metrics.jsonl alone"
        findings.append(notice(summary, f"pip install {name}"))
    return replace(config, log=replace(config.log, trackers=trackers)), findings


def _figures(config: Config, unsound: frozenset[str], survey: Survey) -> Figures:
    size = None if "batch" in unsound else config.batch.size
    seq_len = None if "data" in unsound else config.data.seq_len
    samples = size if config.data.packing_ratio == 1 else None
    has_full_rows = config.data.task == "pretrain"
    tokens = samples * seq_len if samples and seq_len and has_full_rows else None
    pace = survey.data.pace if size and survey.data else Pace(None, samples, tokens)
    is_timed = "duration" not in unsound
    warmup = warmup_steps(config, pace) if is_timed and "schedule" not in unsound else None
    optimizer = None if "optimizer" in unsound else config.optimizer
    return Figures(
        parameters=survey.shape.parameters if survey.shape else None,
        global_batch_size=size,
        seq_len=seq_len,
        steps=total_steps(config, pace) if is_timed else None,
        lr=optimizer.lr if optimizer else None,
        warmup_steps=int(warmup) if warmup is not None and warmup == int(warmup) else warmup,
        weight_decay=optimizer.weight_decay if optimizer else None,
    )


def make_plan_in_child(request: Request, machine: Machine) -> Plan:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_plan, args=(request, machine, receiver, sender))
    child.start()
    sender.close()
    try:
        with receiver, suppress(EOFError):
            plan: Plan = receiver.recv()
            return plan
    finally:
        child.kill()  # It has nothing to tidy up, and a user's code may have left it threads.
        child.join()
    raise _death(child.exitcode)


def _death(status: int | None) -> TrainwrightError:
    who = "the process that checks the config"
    if status == -signal.SIGBUS and SHM.is_dir() and not read_room().free:
        return TrainwrightError(
            f"{who} died of SIGBUS while {SHM} was full; conda's torch needs room there to load",
            cause="shm-exhausted",
            fix="see what fills it, and how to enlarge it:",
            command="trainwright check",
        )
    return TrainwrightError(
        f"{who} ended with status {status}",
        fix="see what it printed above; `--dry-run` makes the same checks in this process",
    )


def _send_plan(
    request: Request, machine: Machine, receiver: Connection, sender: Connection
) -> None:
    receiver.close()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        sender.send(make_plan(request, machine))


def fit_split(
    config: Config, sizer: Sizer | None, machine: Machine, *, is_imported: bool
) -> tuple[Config, Finding | None]:
    """An imported config was written for other ranks, so FSDP may stand in for what it asks."""
    uneven = config.parallel.uneven_groups(machine.ranks, machine.local_ranks)
    if config.parallel.ways == 1:
        return config, uneven.finding if uneven else None
    from trainwright.train.layout import refusal

    model = sizer.outline(config) if sizer else None
    if not (error := refusal(config, model, machine.ranks, machine.local_ranks)):
        return config, uneven.finding if uneven else _hardly_split(config, model)
    if not is_imported:
        return config, error.finding
    whole = replace(config.parallel, tensor=1, pipeline=1, context=1)
    sharded = replace(whole, strategy="fsdp", reshard_after_forward=True)
    stand_in = "FSDP stands in" if machine.ranks > 1 else "One process has the whole model"
    summary = f"{error.finding.summary}. {stand_in}, with the same batch"
    return replace(config, parallel=sharded), notice(summary, severity="note")


def _hardly_split(config: Config, model: PreTrainedModel | None) -> Finding | None:
    """Such as a mixture whose plan leaves the experts out."""
    from trainwright.models.tensor_parallel import share_split

    if model is None or config.parallel.tensor == 1 or (share := share_split(model)) > 0.5:
        return None
    summary = f"parallel.tensor splits only {share:.0%} of the weights in this model's layers"
    return notice(f"{summary}, and each rank repeats the rest", "use parallel=fsdp in its place")


def describe_pipeline(
    config: Config, sizer: Sizer, machine: Machine, memory: Memory
) -> Pipeline | None:
    if config.parallel.pipeline == 1:
        return None
    from trainwright.train.layout import stages_of

    stages = stages_of(sizer.outline(config), config.parallel.pipeline, config.data.seq_len)
    load, costs = sizer.load(config, machine), [cost for _, cost in stages]
    passes = math.ceil(load.samples * load.length / memory.tokens)
    # The first pass goes through every stage, and each later one adds the slowest stage's time.
    step = sum(costs) + (passes - 1) * max(costs)
    return Pipeline(
        layers=tuple(len(own) for own, _ in stages),
        memory=memory.stages,
        passes=passes,
        idle_share=1 - passes * sum(costs) / len(costs) / step,
    )


class Disk(Site):
    def has(self, path: str, pattern: str = "") -> bool:
        path = expanded(path)
        return any(Path(path).glob(pattern)) if pattern else os.path.exists(path)

    def is_same(self, path: str, other: str) -> bool:
        return os.path.realpath(expanded(path)) == os.path.realpath(expanded(other))

    def checkpoint(self, path: str) -> str | None:
        if not is_checkpoint(path := expanded(path)):
            return None
        latest = latest_checkpoint(path)
        is_composers = not latest.name.startswith("step-")  # Its sharded checkpoints are DCP too.
        return None if is_composers else str(latest)

    def batch_of_run(self, out: str) -> Batch | None:
        saved = saved_state(out)
        return saved[1].config.batch if saved else None

    def tokenizer_of(self, megatron: str) -> tuple[Tokenizer, int] | None:
        from trainwright.data.formats.megatron import megatron_prefix
        from trainwright.tokens.provenance import read_provenance

        with suppress(TrainwrightError):  # Opening the data reports it.
            if (prefix := megatron_prefix(megatron)) and (made := read_provenance(prefix)):
                tokenizer = Tokenizer(name=made.tokenizer, options=made.tokenizer_kwargs)
                return tokenizer, made.vocab_size
        return None
