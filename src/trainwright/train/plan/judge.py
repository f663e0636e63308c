"""What is wrong with a plan whose keys are each sound, or worth a word. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainwright.config.keys import notice
from trainwright.findings import Finding, Fix
from trainwright.findings.text import format_bytes
from trainwright.train.plan.types import Plan

_SHORTER_WARMUP = {"llm-foundry": "scheduler.t_warmup=0.1dur", "trainwright": "schedule.warmup=10%"}
_MOSTLY_IDLE = 0.5
_HIGHEST_RATE = 0.1  # Adam and Lion move every weight by about the rate in a step.


def judge(plan: Plan) -> Iterator[Finding]:
    of_size = (_no_vocabulary, _too_long, _too_large, _untraced, _precision)
    of_schedule = (_too_fast, _ends_in_warmup)
    for rule in (*of_size, *of_schedule, _idle_ranks, _data):
        yield from rule(plan)


def _no_vocabulary(plan: Plan) -> Iterator[Finding]:
    """A guess at the tokenizer serves a plan, and a run that has begun with it."""
    is_guessed = plan.format == "GPT-NeoX" and "tokenizer" in plan.unsound
    if is_guessed and plan.shape and not plan.resumes_from:
        summary = (
            "the config names no vocab_file, and the data does not record its tokenizer; "
            f"the plan counts with a vocabulary of {plan.shape.vocabulary:,}"
        )
        fix = "add the data's tokenizer_type and vocab_file, or padded_vocab_size=N to do without"
        yield Finding("file-not-found", summary, fixes=(Fix(fix),))


def _too_long(plan: Plan) -> Iterator[Finding]:
    shape, seq_len = plan.shape, plan.figures.seq_len
    if shape and shape.positions and seq_len and seq_len > shape.positions:
        summary = f"sequences have {seq_len:,} tokens, and the model {shape.positions:,} positions"
        fix = "shorten the sequences, or give the model more positions"
        if shape.has_position_table:
            yield Finding("config-invalid", summary, fixes=(Fix(fix),))
        else:
            yield notice(summary, fix)


def _too_large(plan: Plan) -> Iterator[Finding]:
    memory, machine, config = plan.memory, plan.machine, plan.config
    if not (memory and config and machine.memory and memory.total > machine.memory):
        return
    # Uneven examples may never fill a pass as the trace did, and a compiler keeps less.
    is_reached = not plan.data or not plan.data.is_uneven or memory.tokens == plan.data.longest
    # A real run is let try, since the model may have kernels for a GPU that the trace lacks.
    is_exact = is_reached and machine.is_elsewhere and not (memory.untraced or config.compile)
    is_sure = (memory.tensors if is_exact else memory.state) > machine.memory
    yield Finding(
        "gpu-oom" if machine.gpu else "host-oom",
        f"each rank needs about {format_bytes(memory.total)}, of which "
        f"{format_bytes(memory.state)} is for weights, gradients and the optimizer, "
        f"and has {format_bytes(machine.memory)}",
        severity="error" if is_sure else "warning",
        confidence="likely",
        fixes=plan.remedies,
        notes=("--no-check starts regardless",) if is_sure and not machine.is_elsewhere else (),
    )


def _untraced(plan: Plan) -> Iterator[Finding]:
    if plan.memory and (reason := plan.memory.untraced):
        summary = f"the memory is a formula's estimate, since tracing a step failed with {reason}"
        yield notice(summary, severity="note")


def _precision(plan: Plan) -> Iterator[Finding]:
    assert plan.config
    precision, machine = plan.config.precision, plan.machine
    if precision.dtype in ("bf16", "fp16") and not machine.gpu:
        summary = f"most CPUs emulate {precision.dtype}, many times slower than fp32"
        yield notice(summary, "use precision=auto")
    asking = [name for name in ("dtype", "gather", "reduce") if getattr(precision, name) == "bf16"]
    if asking and precision.dtype != "auto" and machine.gpu_without_bf16:
        overrides = " ".join(f"precision.{name}=fp16" for name in asking)
        yield Finding(
            "bf16-unsupported",
            f"the config asks for bf16, which the {machine.gpu_without_bf16} lacks",
            fixes=(Fix(f"add {overrides}; fp16 is as fast, and gets a loss scale"),),
        )


def _too_fast(plan: Plan) -> Iterator[Finding]:
    if (lr := plan.figures.lr) and lr > _HIGHEST_RATE:
        summary = f"a learning rate of {lr:g} will almost surely diverge"
        yield notice(summary, "check the sign of its exponent: 1e-5 to 1e-3 is usual")


def _ends_in_warmup(plan: Plan) -> Iterator[Finding]:
    steps, warmup = plan.figures.steps, plan.figures.warmup_steps
    if steps and warmup and warmup > steps:
        summary = (
            f"the run ends after {steps:,} of its {warmup:,g} warm-up steps, "
            f"at {steps / warmup:.1%} of the learning rate"
        )
        if override := _SHORTER_WARMUP.get(plan.format or ""):
            yield notice(summary, f"shorten the warm-up, as with {override}")
        else:
            yield notice(summary, f"fit the schedule to the run with lr_decay_iters={steps}")


def _idle_ranks(plan: Plan) -> Iterator[Finding]:
    samples = plan.data.pace.samples_per_step if plan.data else plan.figures.global_batch_size
    if samples and math.ceil(samples) < plan.mesh["data"]:
        summary = f"a step takes {samples:,.0f} samples, too few for {plan.machine.ranks} ranks"
        yield notice(summary, "raise the batch size, or start fewer ranks")
    elif plan.pipeline and (idle := plan.pipeline.idle_share) >= _MOSTLY_IDLE:
        summary = f"the pipeline's stages will be idle for {idle:.0%} of each step"
        yield notice(summary, "raise the batch size, lower batch.micro, or use fewer stages")


def _data(plan: Plan) -> Iterator[Finding]:
    yield from (notice(note, severity="note") for note in (plan.data.notes if plan.data else ()))
