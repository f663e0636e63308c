"""What training takes on one device, and what to change if that is too much."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from trainwright.config import Config
from trainwright.config.schema import Batch, Lora
from trainwright.findings import Fix, TrainwrightError
from trainwright.findings.text import format_bytes
from trainwright.train.plan.machine import Machine
from trainwright.train.plan.types import Load, Memory, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# What a GPU needs besides tensors: CUDA's context and workspaces, NCCL's buffers, and the gaps
# that the allocator leaves, as a share of the tensors.
_CONTEXT, _NCCL, _FRAGMENTATION = 1 << 30, 1 << 30, 0.05
# For the formula: the values that a layer keeps for its backward pass, a token and unit of width.
_KEPT_BY_A_LAYER = 22
_LOGITS_ON_GPU, _LOGITS_ON_CPU = 3 << 29, 128 << 20  # The loss takes them in chunks.
_CPU_TOKENS = 1024
_NF4 = 4.5 / 8  # Bytes a weight, with its share of the scales.
_ADAPTER = 0.02  # The size of a LoRA adapter, at most, as a share of the model.
_TRACED: dict[str, Memory] = {}  # A trace takes seconds, and a plan asks for some twice.


@dataclass(frozen=True)
class Sizer:
    """Knows a run's model and data, and so its memory under any settings on any machine."""

    shape: Shape
    tokenizer: PreTrainedTokenizerBase | None
    seq_len: int | None
    length: int  # Of the longest sequence.
    packed: float  # The examples that a step takes for each of `batch.size`.
    is_uneven: bool
    local_name: str | None = None
    """Where transformers finds the config of `model.name`."""

    def load(self, config: Config, machine: Machine) -> Load:
        samples = math.ceil(config.batch.size * self.packed * config.parallel.ways / machine.ranks)
        return Load(length=self.length, samples=samples, is_uneven=self.is_uneven)

    def outline(self, config: Config) -> PreTrainedModel:
        from trainwright.models.architecture import outline

        return outline(self._step(config), self.tokenizer)

    def memory(self, config: Config, machine: Machine) -> Memory:
        """That of the pipeline's largest stage."""
        stages = [self._of_stage(config, machine, at) for at in range(config.parallel.pipeline)]
        largest = max(stages, key=lambda memory: memory.total)
        return replace(largest, stages=tuple(memory.total for memory in stages))

    def _step(self, config: Config) -> Config:
        """Only what decides a step's tensors, so that configs that share it share a trace."""
        return Config(
            model=replace(config.model, name=self.local_name or config.model.name),
            tokenizer=config.tokenizer,
            data=replace(config.data, train=(), eval=(), seq_len=self.seq_len),
            batch=Batch(micro=config.batch.micro),
            optimizer=replace(config.optimizer, lr=1.0),
            precision=config.precision,
            parallel=config.parallel,
        )

    def _of_stage(self, config: Config, machine: Machine, stage: int) -> Memory:
        step = self._step(config), self.load(config, machine), replace(machine, memory=None), stage
        if (key := repr((self.shape, step))) not in _TRACED:
            _TRACED[key] = self._trace(*step)
        memory = _TRACED[key]
        allowance = _CONTEXT + _NCCL * (machine.ranks > 1) + int(memory.tensors * _FRAGMENTATION)
        return replace(
            memory,
            allowance=allowance if machine.gpu else 0,
            saving=_saving(memory, config, machine),
        )

    def _trace(self, config: Config, load: Load, machine: Machine, stage: int) -> Memory:
        try:
            from trainwright.train.plan.trace import trace_memory

            with _silence():
                return trace_memory(config, self.tokenizer, load, machine, stage)
        except Exception as error:  # It rests on private parts of torch, and on the model's code.
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            return replace(self._formula(config, load, machine), untraced=reason[:200])

    def fits(self, config: Config, machine: Machine, share: float = 1.0) -> Memory | None:
        """Its memory, if that is within `share` of the device's."""
        room = share * (machine.memory or math.inf)
        if self._state(config, machine, least=True).state > room:
            return None
        return memory if (memory := self.memory(config, machine)).total <= room else None

    def remedies(self, config: Config, machine: Machine) -> Iterator[Fix]:
        """The cheapest overrides that fit; or else, the two ways that cost more than time."""
        changes = chain(_savings(config, machine), self._splits(config, machine))
        if found := self._cheapest(changes, machine):
            yield _fix("add", *found)
            return
        for words, how, changed in _adapters(config):
            if found := self._cheapest([(changed, []), *_savings(changed, machine)], machine):
                yield _fix(f"to {how}, add", [*words, *found[0]], found[1])
                break
        yield self._more_ranks(config, machine) or Fix(
            "shorten the sequences, or use a device with more memory"
        )

    def _cheapest(
        self, changes: Iterable[tuple[Config, list[str]]], machine: Machine
    ) -> tuple[list[str], Memory] | None:
        fitting = ((words, self.fits(config, machine)) for config, words in changes)
        return next(((words, memory) for words, memory in fitting if memory), None)

    def _splits(self, config: Config, machine: Machine) -> Iterator[tuple[Config, list[str]]]:
        """FSDP does nothing for one sequence's activations, and splitting the sequence does."""
        from trainwright.train.layout import refusal

        config, words = [(config, []), *_savings(config, machine)][-1]
        room = (machine.memory or 0) - self._state(config, machine).state
        if machine.ranks == config.parallel.ways or room <= 0:
            return
        model, activations = self.outline(config), self.memory(config, machine).activations
        for times in (2**power for power in range(1, machine.ranks.bit_length())):
            size = config.parallel.context * times
            split = replace(config, parallel=replace(config.parallel, context=size))
            if activations / times < room and not refusal(
                split, model, machine.ranks, machine.local_ranks
            ):
                yield split, [*words, f"parallel.context={size}"]

    def _more_ranks(self, config: Config, machine: Machine) -> Fix | None:
        """Only the state shrinks with more ranks, so one trace says how many it takes."""
        if not (machine.gpu and machine.memory):
            return None
        doubled = replace(machine, ranks=2 * machine.ranks)
        config, words = [(config, []), *_savings(config, doubled)][-1]
        memory = self.memory(config, doubled)
        for times in (2**power for power in range(10)):
            shrunk = int(memory.state * (1 + _FRAGMENTATION) * (1 - 1 / times))
            larger = replace(machine, ranks=doubled.ranks * times)
            if memory.total - shrunk <= machine.memory and (found := self.fits(config, larger)):
                return _fix(f"use {larger.ranks} such GPUs" + " with" * bool(words), words, found)
        return None

    def _state(self, config: Config, machine: Machine, *, least: bool = False) -> Memory:
        shape, parallel = self.shape, config.parallel
        shards = _shards(config, machine) * parallel.tensor * parallel.pipeline
        trained, frozen, frozen_bytes = shape.trainable, shape.parameters - shape.trainable, 4
        if config.model.lora:
            if shape.trainable == shape.parameters:  # It was surveyed without the adapter.
                trained = 0 if least else int(shape.parameters * _ADAPTER)
            frozen = shape.parameters
            frozen_bytes = 2 if machine.dtype(config.precision) == "bf16" else 4
        if config.model.quantize:
            from trainwright.models import count_parameters

            small = shape.quantizable or count_parameters(self._step(config), self.tokenizer)[2]
            frozen, frozen_bytes = (frozen - small) * frozen_bytes + int(small * _NF4), 1
        gradients = 4 * trained // shards
        return Memory(
            weights=gradients + frozen * frozen_bytes // shards,
            gradients=gradients,
            optimizer=int(gradients * config.optimizer.moments),
        )

    def _formula(self, config: Config, load: Load, machine: Machine) -> Memory:
        shape, parallel = self.shape, config.parallel
        value_bytes = 4 if machine.dtype(config.precision) == "fp32" else 2
        tokens = load.tokens_a_pass(config, 0 if machine.gpu else _CPU_TOKENS)
        layers_kept = 1 if parallel.activation_checkpointing else shape.layers
        kept = tokens * shape.width * (_KEPT_BY_A_LAYER * layers_kept + 2 * shape.layers)
        kept //= parallel.tensor * parallel.context  # A first stage has a pass for each stage.
        head, layer = shape.vocabulary * shape.width, shape.parameters // max(shape.layers, 1)
        # Weights that FSDP has gathered and gradients that it reduces, or else autocast's copies.
        if _shards(config, machine) > 1:
            copies = 2 * head + layer * (6 + shape.layers * (not parallel.reshard_after_forward))
        else:
            copies = layer * layers_kept * (value_bytes == 2 and not config.model.lora)
        most_logits = _LOGITS_ON_GPU if machine.gpu else _LOGITS_ON_CPU
        loss = min(tokens * shape.vocabulary * 6, most_logits) + 6 * head * (not config.model.lora)
        activations = (kept + copies) * value_bytes + loss
        return replace(self._state(config, machine), activations=activations, tokens=tokens)


@contextmanager
def _silence() -> Iterator[None]:
    """What the libraries have to say of the real step, they say in the ranks."""
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _savings(config: Config, machine: Machine) -> Iterator[tuple[Config, list[str]]]:
    """Ever more of the changes that leave what is learned alone, with their overrides."""
    words: list[str] = []
    if config.batch.micro not in ("auto", 1):
        micro = "auto" if machine.gpu else 1
        config = replace(config, batch=replace(config.batch, micro=micro))  # type: ignore[arg-type]
        yield config, (words := [*words, f"batch.micro={micro}"])
    changes: dict[str, Any] = {"activation_checkpointing": True}
    if machine.ranks > config.parallel.tensor * config.parallel.pipeline:
        changes = {"strategy": "fsdp", "reshard_after_forward": True, **changes}
    for key, value in changes.items():
        if getattr(config.parallel, key) != value:
            config = replace(config, parallel=replace(config.parallel, **{key: value}))
            yield config, (words := [*words, f"parallel.{key}={str(value).lower()}"])


def _adapters(config: Config) -> Iterator[tuple[list[str], str, Config]]:
    model, words = config.model, []
    if model.is_pretrained and not model.lora:
        model, words = replace(model, lora=Lora()), ["model.lora=16"]
        yield words, "train a LoRA adapter instead of the weights", replace(config, model=model)
    in_4_bits = replace(config, model=replace(model, quantize="nf4"))
    if not model.quantize and may_quantize(in_4_bits):
        yield [*words, "model.quantize=nf4"], "train an adapter on 4-bit weights", in_4_bits


def _fix(how: str, overrides: list[str], memory: Memory) -> Fix:
    needs = f"it then needs about {format_bytes(memory.total)}"
    return Fix(f"{' '.join([how, *overrides])} ({needs})")


def _saving(memory: Memory, config: Config, machine: Machine) -> int:
    """What the ranks of a node copy to its memory. Replicas share the writing out among them."""
    weights = (
        memory.gradients if config.model.lora and config.model.is_pretrained else memory.weights
    )
    own = weights + memory.optimizer * (not config.checkpoints.weights_only)
    parts = _shards(config, machine) * config.parallel.tensor * config.parallel.pipeline
    return own * parts * machine.local_ranks // machine.ranks


def _shards(config: Config, machine: Machine) -> int:
    return config.parallel.shards(machine.ranks, machine.local_ranks)


def may_quantize(config: Config) -> bool:
    from trainwright.models.quantize import require_quantizable

    try:
        require_quantizable(config)
    except TrainwrightError:
        return False
    return True
