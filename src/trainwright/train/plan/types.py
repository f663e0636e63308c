"""What is asked for, and the plan that comes of it. All of it is plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from trainwright.config import Config
from trainwright.config.keys import KeyReport
from trainwright.config.read import Format
from trainwright.findings import Finding, Fix, Report
from trainwright.sources.left_out import LeftOut, as_json
from trainwright.train.plan.machine import Machine
from trainwright.train.schedule import Pace

if TYPE_CHECKING:
    from trainwright.train.batches.identity import Identity

_DATA_IN_REPORT = ("samples", "held_out", "truncated", "fully_masked", "example")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Either `files`, or `model` and `data`."""

    files: tuple[str, ...] = ()
    folder: str | None = None
    model: str | None = None
    data: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    out: str | None = None
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A model as far as the plan needs it."""

    architecture: str
    parameters: int
    trainable: int
    quantizable: int  # Counted only for QLoRA.
    layers: int
    width: int
    vocabulary: int
    positions: int | None
    has_position_table: bool  # So that it cannot take a longer sequence at all.


@dataclass(frozen=True, kw_only=True)
class Load:
    """What a step gives one rank, at most."""

    samples: int
    length: int
    is_uneven: bool

    def tokens_a_pass(self, config: Config, automatic: int) -> int:
        """On a GPU, `automatic` is 0: one sequence is the least that a microbatch shrinks to."""
        micro = config.batch.micro
        automatic = config.parallel.pass_tokens(automatic, self.samples * self.length)
        most = automatic if micro == "auto" else micro * (config.data.seq_len or self.length)
        most -= 0 if self.is_uneven else most % self.length
        return min(max(most, self.length), self.samples * self.length)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    layers: tuple[int, ...]  # Of each stage.
    memory: tuple[int, ...]
    passes: int  # In a step.
    idle_share: float


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on one device, at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int = 0  # With all else that comes and goes, such as weights that FSDP gathers.
    allowance: int = 0  # For what is not a tensor.
    saving: int = 0  # Of a node's own memory, for the copy that a save is written from.
    tokens: int = 0  # In a pass.
    untraced: str | None = None  # Why these figures are only a formula's.
    stages: tuple[int, ...] = ()  # Each one's total. The figures above are the largest's.

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def tensors(self) -> int:
        return self.state + self.activations

    @property
    def total(self) -> int:
        return self.tensors + self.allowance


@dataclass(frozen=True, kw_only=True)
class Figures:
    """None is unknown. The batch is in sequences, and the decay as torch's AdamW counts it."""

    parameters: int | None = None
    global_batch_size: int | None = None
    seq_len: int | None = None
    steps: int | None = None
    lr: float | None = None
    warmup_steps: float | None = None
    weight_decay: float | None = None


@dataclass(frozen=True, kw_only=True)
class Description:
    """Of the data's one epoch. For pretraining, tokens are judged by each source's first rows."""

    task: Literal["pretrain", "finetune", "preference"]
    layout: str
    seq_len: int
    longest: int  # The tokens of the longest example, or pair.
    is_uneven: bool
    samples: int
    held_out: int
    pace: Pace
    tokens: int
    trained_tokens: int
    truncated: int  # Records that are cut to `seq_len`, and still trained on.
    fully_masked: int  # Records that are left out, since they have no token to train on.
    example: tuple[tuple[str, bool], ...]  # Spans of the user's text, each trained or not.
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]
    identity: Identity | None  # None in a plan, which the launcher reads without numpy.


@dataclass(frozen=True, kw_only=True)
class Plan:
    machine: Machine
    findings: tuple[Finding, ...]
    format: Format | None = None
    keys: KeyReport = field(default_factory=KeyReport)
    written: Config | None = None  # What the input says, for any machine.
    config: Config | None = None  # What the ranks get.
    unsound: frozenset[str] = frozenset()  # Fields of the config that only hold stand-ins.
    figures: Figures = Figures()
    shape: Shape | None = None
    data: Description | None = None
    memory: Memory | None = None
    pipeline: Pipeline | None = None
    remedies: tuple[Fix, ...] = ()  # If that is more than the machine has.
    resumes_from: str | None = None
    is_offline: bool = False

    @property
    def left_out(self) -> list[dict[str, Any]]:
        return as_json(self.data.left_out if self.data else ())

    @property
    def mesh(self) -> dict[str, int]:
        if self.config is None:
            return {}
        parallel = self.config.parallel
        ways = {way: getattr(parallel, way) for way in ("pipeline", "context", "tensor")}
        return {"data": max(1, self.machine.ranks // parallel.ways), **ways}

    @property
    def report(self) -> Report:
        memory = {"estimated": self.memory and self.memory.total, "available": self.machine.memory}
        extra: dict[str, Any] = {
            "plan": asdict(self.figures),
            "keys": asdict(self.keys),
            "data": self.data and {name: getattr(self.data, name) for name in _DATA_IN_REPORT},
            "left_out": self.left_out,
            "mesh": self.mesh,
            "pipeline": self.pipeline and asdict(self.pipeline),
            "memory": memory | (asdict(self.memory) if self.memory else {}),
        }
        return Report.of(self.findings, **extra)
