"""A plan in words."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping

from trainwright.config import Config, Duration
from trainwright.config.schema import Schedule, Source
from trainwright.config.stored import without_secrets
from trainwright.findings.text import format_bytes, format_list, mask_secrets, printable
from trainwright.train.plan.types import Plan

_MARGIN = 11
_LONGEST_SPAN = 400


def summary(plan: Plan, width: int) -> str:
    """A line for each part of the run that is known."""
    if (config := plan.config) is None:
        return ""
    parts = {
        "format": _format,
        "model": _model,
        "data": _data,
        "objective": _objective,
        "batch": _batch,
        "duration": _duration,
        "optimizer": _optimizer,
        "schedule": _schedule,
        "ranks": _ranks,
        "pipeline": _pipeline,
        "memory": _memory,
        "saves": _saves,
        "out": _out,
    }
    rows = {name: say(plan, config) for name, say in parts.items() if name not in plan.unsound}
    lines = [_row(name, text, width) for name, text in rows.items() if text]
    for number, entry in enumerate(plan.data.left_out if plan.data else ()):
        lines.append(_row("" if number else "left out", str(entry), width))
    return "\n".join(lines)


def details(plan: Plan, width: int) -> str:
    """The marked example, and the account of every key."""
    keys = plan.keys
    blocks = [
        _example(plan, width),
        _row("used", ", ".join(keys.used), width),
        _by_reason("ignored", keys.ignored, width),
        _by_reason("refused", keys.refused, width),
    ]
    return "\n\n".join(filter(None, blocks))


def count_of_ignored(plan: Plan, width: int) -> str:
    if not (count := len(plan.keys.ignored)):
        return ""
    text = f"{_counted(count, 'key')} that cannot change what is learned; --dry-run lists each"
    return _row("ignored", text, width)


def _format(plan: Plan, config: Config) -> str:
    return "" if plan.format == "trainwright" else f"{plan.format}, by the names of its keys"


def _model(plan: Plan, config: Config) -> str:
    model, shape = config.model, plan.shape
    origin = "pretrained" if model.is_pretrained else "fresh weights"
    name, weights = without_secrets([model.name or model.type, model.weights])
    text = f"{name}, {f'from {weights}' if weights else origin}"
    if shape:
        text += f": {shape.architecture}, {shape.parameters:,} parameters"
        in_4_bits = (
            f" (QLoRA: {shape.quantizable / shape.parameters:.0%} of the model is in 4 bits)"
        )
        adapter = in_4_bits if model.quantize else " (LoRA)" * bool(model.lora)
        if shape.trainable != shape.parameters:
            text += f", {shape.trainable:,} trained" + adapter
    return text


def _data(plan: Plan, config: Config) -> str:
    places = dict.fromkeys(map(_place, config.data.train))
    if (data := plan.data) is None:
        return format_list(places)
    text = (
        f"{format_list(places)} ({data.layout}): {_counted(data.samples, 'sample')} and "
        f"{data.tokens:,} tokens an epoch, {data.held_out:,} held out"
    )
    if data.task != "pretrain":
        text += (
            f"; {data.trained_tokens:,} tokens trained, "
            f"{_counted(data.truncated, 'row')} truncated, {data.fully_masked:,} fully masked"
        )
    return text


def _objective(plan: Plan, config: Config) -> str:
    objective = config.objective
    if objective.name not in ("auto", "dpo"):
        return objective.name
    if (plan.data or config.data).task != "preference":
        return ""
    dropout = "" if objective.dropout else ", without dropout"
    return f"DPO with beta {objective.beta:g}{dropout}; the first weights are the reference"


def _place(source: Source) -> str:
    files = source.options.get("data_files") or source.options.get("data_dir")
    return files if isinstance(files, str) else source.remote or source.path or ""


def _batch(plan: Plan, config: Config) -> str:
    size, micro, ranks = config.batch.size, config.batch.micro, plan.mesh["data"]
    takers = _counted(ranks, "rank" if config.parallel.ways == 1 else "replica")
    has_pairs = (plan.data or config.data).task == "preference"
    text = _counted(size, "pair") + " of sequences" if has_pairs else _counted(size, "sequence")
    if seq_len := plan.figures.seq_len:
        text += f" of {'' if config.data.task == 'pretrain' else 'up to '}{seq_len:,} tokens"
    share = math.ceil(size / ranks)
    if micro == "auto":
        text += f" = {takers} x {share:,}, in microbatches as large as fit"
    else:
        rows = min(micro, share)
        passes = math.ceil(share / rows)
        sign = "=" if ranks * rows * passes == size else "in"
        text += f" {sign} {takers} x {rows} at once x {passes:,} accumulated"
    if config.data.packing_ratio != 1 and plan.data:
        text += f"; packed, they hold {plan.data.pace.samples_per_step:,.0f} examples"
    return text


def _duration(plan: Plan, config: Config) -> str:
    steps = plan.figures.steps
    if steps is None:
        return f"{_length(config.duration)}; the steps depend on the data"
    text = _counted(steps, "step")
    if config.duration.unit != "steps":
        return f"{_length(config.duration)} = {text}"
    per_epoch = plan.data and plan.data.pace.steps_per_epoch
    return f"{text} = {_counted(float(f'{steps / per_epoch:.3g}'), 'epoch')}" if per_epoch else text


def _optimizer(plan: Plan, config: Config) -> str:
    optimizer = config.optimizer
    decay = f"weight decay {optimizer.weight_decay:g} as torch counts it"
    clip = f"gradients clipped at {optimizer.clip:g}" if optimizer.clip else "no clipping"
    betas = "/".join(f"{beta:g}" for beta in optimizer.betas)
    return f"{optimizer.name}, lr {optimizer.lr:g}, betas {betas}, {decay}, {clip}"


def _schedule(plan: Plan, config: Config) -> str:
    schedule, warmup, lr = config.schedule, plan.figures.warmup_steps, plan.figures.lr
    length = _length(schedule.warmup) if warmup is None else _counted(round(warmup, 1), "step")
    text = ("no warm-up" if warmup == 0 else f"warm-up over {length}") + f", then {schedule.name}"
    if lr and schedule.name in ("cosine", "linear", "wsd"):
        text += f" to {max(schedule.final, schedule.floor) * lr:g}"
    if schedule.name == "wsd":
        text += " over the last " + (_length(cool) if (cool := schedule.cooldown).amount else "20%")
    if schedule.name != "constant" and schedule.until not in (Schedule().until, config.duration):
        text += f" at {_length(schedule.until)}"
    return text


def _ranks(plan: Plan, config: Config) -> str:
    machine, parallel = plan.machine, config.parallel
    words = [f"{machine.ranks} on {machine.gpu or 'CPU'}"]
    if parallel.ways > 1:
        words[0] += " = " + " x ".join(f"{n} {axis}" for axis, n in plan.mesh.items() if n > 1)
    if machine.ranks > parallel.tensor * parallel.pipeline:
        words.append({"ddp": "DDP", "fsdp": "FSDP2", "hybrid": "hybrid FSDP2"}[parallel.strategy])
    words.append(machine.dtype(config.precision))
    words += ["activation checkpointing"] * parallel.activation_checkpointing
    return ", ".join(words + ["compiled"] * config.compile)


def _pipeline(plan: Plan, config: Config) -> str:
    if (pipeline := plan.pipeline) is None:
        return ""
    layers, sizes = format_list(map(str, pipeline.layers)), map(format_bytes, pipeline.memory)
    return (
        f"stages of {layers} layers, which take {format_list(sizes)} a rank; idle for "
        f"{pipeline.idle_share:.0%} of a step of {_counted(pipeline.passes, 'microbatch')}"
    )


def _memory(plan: Plan, config: Config) -> str:
    if (memory := plan.memory) is None:
        return ""
    available = f" of {format_bytes(plan.machine.memory)}" if plan.machine.memory else ""
    parts = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer,
        f"activations ({memory.tokens:,} tokens a pass)": memory.activations,
        "allowance for CUDA and fragmentation": memory.allowance,
    }
    listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    return f"about {format_bytes(memory.total)}{available} a rank: {listed}"


def _saves(plan: Plan, config: Config) -> str:
    if plan.memory is None:
        return ""
    size = format_bytes(plan.memory.saving)
    return f"{size} of host memory a node, to write in the background; with less, they stream"


def _out(plan: Plan, config: Config) -> str:
    every, last = config.checkpoints.every, plan.figures.steps or math.inf
    times = [f"every {_length(every)}"] if every else []
    if listed := sum(step < last for step in config.checkpoints.at):
        times.append(f"at {_counted(listed, 'listed step')}")
    text = f"{without_secrets(config.out)}, with a checkpoint {format_list([*times, 'at the end'])}"
    return text + (f"; it holds {plan.resumes_from} to resume" if plan.resumes_from else "")


def _example(plan: Plan, width: int) -> str:
    if plan.data is None or not plan.data.example:
        return ""
    spans = (
        f"[[{_shortened(text)}]]" if trained else _shortened(text)
        for text, trained in plan.data.example
    )
    lines = [
        f"{'':{_MARGIN}}| {part}".rstrip()
        for line in _safe("".join(spans)).splitlines()
        for part in textwrap.wrap(line, width - _MARGIN - 2, break_on_hyphens=False) or [""]
    ]
    return "\n".join([_row("example", "the loss is on the tokens within [[ ]]", width), *lines])


def _shortened(text: str) -> str:
    half = _LONGEST_SPAN // 2
    return text if len(text) <= _LONGEST_SPAN else f"{text[:half]} ... {text[-half:]}"


def _by_reason(label: str, reasons: Mapping[str, str], width: int) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for key, reason in reasons.items():
        groups[reason].append(key)
    rows: list[str] = []
    for reason, keys in groups.items():
        rows.append(_row("" if rows else label, ", ".join(keys), width))
        rows.append(_row("", reason, width, margin=_MARGIN + 4))
    return "\n".join(rows)


def _row(label: str, text: str, width: int, margin: int = _MARGIN) -> str:
    return textwrap.fill(
        _safe(text),
        width,
        initial_indent=f"{label:{margin}}",
        subsequent_indent=" " * margin,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _length(duration: Duration) -> str:
    is_share = duration.unit == "fraction"
    return str(duration) if is_share else _counted(duration.amount, duration.unit.removesuffix("s"))


def _counted(count: float, noun: str) -> str:
    return f"{count:,.15g} {noun}{'' if count == 1 else 'es' if noun.endswith('tch') else 's'}"


def _safe(text: str) -> str:
    return mask_secrets(printable(text))
