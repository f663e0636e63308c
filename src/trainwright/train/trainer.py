"""A model, its optimizer and its place among the ranks: one step or one evaluation at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from trainwright.agent import declare_stage
from trainwright.checkpoints.load import MODEL, held, load_weights, model_tensors, stored_shapes
from trainwright.checkpoints.state import RunState
from trainwright.config import Config
from trainwright.models.architecture import DTYPES, blocks
from trainwright.models.build import Built, build_model, require_same_base
from trainwright.models.kernels.functions import functions_for
from trainwright.models.kernels.layers import Fused, follow_autocast, fuse_gelu, fuse_layers
from trainwright.models.kernels.vocabulary import CPU_CHUNK, GPU_CHUNK
from trainwright.models.lora import ROWS, TOKENS, vocabulary_layers
from trainwright.train.answers import generate
from trainwright.train.batches.batch import Batch
from trainwright.train.batches.questions import Question
from trainwright.train.flops import Flops
from trainwright.train.layout import refusal, stages_of
from trainwright.train.mesh import Links, Mesh, World
from trainwright.train.microbatch import cpu_microbatch_tokens, fit_gpu_rows
from trainwright.train.objective import Forward, Objective
from trainwright.train.optimizer import LossScale, Optimizer, choose_dtype
from trainwright.train.parallelize import Parallel, Work, parallelize
from trainwright.train.pipeline import Pass
from trainwright.train.selftest import (
    Outcome,
    Paths,
    SelfTest,
    Test,
    blaming_split,
    examine,
    has_sound_gradients,
    plain_outcome,
    require_finite,
    require_same,
    sample_batch,
    split_sample,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
Loss = Callable[[Forward, Batch], torch.Tensor]


@dataclass(frozen=True)
class Step:
    """Over all ranks."""

    loss: float
    gradient_norm: float
    tokens: int
    flops: float
    has_bad_gradient: bool
    """It is not finite, and no lower loss scale can mend that."""


class Trainer:
    """Every method is a collective."""

    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        world: World,
        *,
        wants_packing: bool,
        objective: Objective | None = None,
    ) -> None:
        self._config = config
        self._world = world
        self.objective = objective or Objective()
        # H100s and later prefer cuDNN's attention, which builds a plan for every new shape.
        torch.backends.cuda.enable_cudnn_sdp(not wants_packing)
        self.dtype = choose_dtype(config.precision, world.device)
        self._chunk = CPU_CHUNK if world.device.type == "cpu" else GPU_CHUNK
        build = partial(self._build, tokenizer, DTYPES["bf16" if self.dtype == "bf16" else "fp32"])
        self.built = build()
        model = self.built.model
        if error := refusal(config, model, world.size, world.size):
            raise error
        self.mesh = mesh = Mesh.of(config.parallel, world)
        self._is_sharded = mesh.shard > 1
        self.is_spread = self._is_sharded or mesh.splits_weights  # Every pass is a collective.
        self._own = self._own_blocks()
        self._flops = Flops(model)
        vocabulary, width = next(model.get_input_embeddings().parameters()).shape
        self.reference = self._reference(build)
        require_finite(self.reference, self.dtype)
        follow_autocast(model)
        fuse_gelu(model)
        self.fused = self._fuse()
        shapes = {key: _shape_of(tensor) for key, tensor in model_tensors(model).items()}
        self._saved_keys = _saved_keys(self.built)
        self._links = self._connect()
        with blaming_split(config.parallel, model, self.dtype):
            self.parallel = self._parallelize(shapes_vary=wants_packing)
            self.weights = shapes | self._held_weights()
            embedding = [
                weight for layer in vocabulary_layers(model) for weight in layer.parameters()
            ]
            self.optimizer = Optimizer(config.optimizer, self.weights, embedding)
            self._zero_gradients()
            self._balance = self._examine()
            self.paths = self._choose_paths(wants_packing=wants_packing)
            self._test_split()
        self.loss_scale = LossScale(config.precision.loss_scale) if self.dtype == "fp16" else None
        values = width * len(blocks(model)) + (0 if self.paths.chunks_loss else vocabulary)
        self.microbatch_tokens = cpu_microbatch_tokens(values)

    @cached_property
    def peers(self) -> World:
        """The ranks that have this one's part of the work, on other samples."""
        return self._world.among(self.mesh.groups("data"))

    @cached_property
    def _stages(self) -> World:
        return self._world.among(self.mesh.groups("pipeline"))

    def fit_microbatch(self, length: int, most_rows: int) -> None:
        """On a GPU, take as many sequences of `length` at a time as its memory allows."""

        def try_rows(rows: int) -> None:
            batch = sample_batch(
                self.built.model, rows=rows, length=length, packed=self.paths.packs
            )
            with torch.compiler.set_stance("force_eager"):
                self.add_gradients([batch] * self.mesh.pipeline, 0.0)

        if self._world.device.type != "cuda":
            return
        self.microbatch_tokens = length
        if most_rows > 1:
            reserve = self.optimizer.state_bytes(local=True)
            self.microbatch_tokens *= fit_gpu_rows(
                try_rows, self._world, reserve=reserve, most=most_rows, length=length
            )
            self._zero_gradients()

    def step(self, batch: Batch, number: int, lr_factor: float) -> Step:
        """Each unit of the objective's weight counts the same, on any microbatch and rank.

        Nothing is updated unless the loss and the gradient are finite. Reading those two is the
        one time that the host waits for the device.
        """
        world, mesh = self._world, self.mesh
        # Dropout depends on nothing that a checkpoint would have to hold. A tensor group shares it.
        entropy = [self._config.seed, number, world.rank // mesh.tensor]
        seed = np.random.SeedSequence(entropy).generate_state(1)
        torch.default_generator.manual_seed(seed.item())
        if world.device.type == "cuda":
            torch.cuda.manual_seed(seed.item())
        most = self.microbatch_tokens
        if self._config.batch.micro == "auto":
            most = self._config.parallel.pass_tokens(most, batch.input_ids.numel())
        parts = self.objective.split(batch, most)
        counts, *sums = world.share(
            len(parts), batch.tokens, self.objective.weight(batch), self._flops.of(batch)
        )
        parts = self._in_step(parts, counts)
        tokens, total, flops = (sum(each) / mesh.ways for each in sums)
        scale = self.loss_scale.value if self.loss_scale else 1.0
        weight = scale * mesh.replicate * mesh.shard / (total or 1)
        loss, norm = self._outcome(self.add_gradients(parts, weight))
        loss, norm = loss / (total or 1), norm / scale
        if math.isfinite(loss) and math.isfinite(norm):
            self.optimizer.step(lr_factor=lr_factor, norm=norm, loss_scale=scale)
        self._zero_gradients()
        return Step(loss, norm, int(tokens), flops, has_bad_gradient=not self._accepts(norm))

    def add_gradients(self, parts: Sequence[Batch], weight: float) -> list[torch.Tensor]:
        """Those of `weight` times the summed losses, which the last stage returns."""
        factor = None if self._is_sharded else weight
        passes = [self._pass(self.objective.loss, part, factor) for part in parts]
        return self.parallel.accumulate(passes, weight)

    def measure(self, parts: Sequence[Batch]) -> list[float]:
        """The summed loss of each of this rank's `parts`."""
        return [loss for (loss,) in self.read(self.objective.loss, parts)]

    def read(self, of: Loss, parts: Sequence[Batch]) -> list[list[float]]:
        """The numbers that `of` gives for each of `parts`, with no dropout and no gradients."""
        counts = self._world.share(len(parts))[0] if self._is_sharded else []
        results = self.parallel.measure(
            [self._pass(of, part) for part in self._in_step(parts, counts)]
        )
        numbers = [self._read(result.flatten()) for result in results[: len(parts)]]
        return self._stages.gather(numbers)[-1] if self.parallel.stage else numbers

    def take_logged(self) -> dict[str, float]:
        """The objective's own metrics. Ranks that share samples, or log nothing, change no mean."""
        if type(self.objective) is Objective:
            return {}
        sums: dict[str, np.ndarray] = {}
        for logged in self._world.gather(self.objective.take_logged()):
            for name, *sum_and_count in logged:
                sums[name] = sums.get(name, 0) + np.array(sum_and_count)
        return {name: float(total / count) for name, (total, count) in sums.items() if count}

    def answer(self, tokenizer: PreTrainedTokenizerBase, questions: list[Question]) -> list[str]:
        """Meaningful on rank 0 alone."""
        if not self.is_spread and not self._world.leads:
            return []
        return self.infer(
            lambda model: generate(model, tokenizer, questions, in_step=self.is_spread)
        )

    def infer(self, work: Work[T]) -> T:
        """Do `work` on the model as transformers would run it."""
        attention = self.paths.attention
        own_attention = attention.removed(self.built.model) if attention else nullcontext()
        relaying = self.parallel.stage.relaying() if self.parallel.stage else nullcontext()
        with own_attention, relaying, self.parallel.inference() as run:
            result: T = run(work)
        return result

    def tensors_to_save(self) -> dict[str, torch.Tensor]:
        weights = held({key: self.weights[key] for key in self._saved_keys})
        return weights | ({} if self._config.checkpoints.weights_only else self.optimizer.tensors())

    def checkpoint_bytes(self) -> int:
        saved = (self.weights[key] for key in self._saved_keys)
        weights = sum(tensor.numel() * tensor.element_size() for tensor in saved)
        if self._config.checkpoints.weights_only:
            return weights
        return weights + self.optimizer.state_bytes(local=False)

    def load_weights(self, checkpoint: Path, state: RunState) -> None:
        """An adapter, or its new tokens' rows, start afresh where the checkpoint has none."""
        base, own_base = state.base_model, self.built.base_model
        if base and own_base and base["name"] == own_base["name"]:
            require_same_base(base)
        stored = stored_shapes(checkpoint, MODEL)
        fresh = (f".{ROWS}", f".{TOKENS}") if state.config.model.lora else (".lora_",)
        weights = {
            key: tensor
            for key, tensor in self.weights.items()
            if key in stored or not any(mark in key for mark in fresh)
        }
        load_weights(checkpoint, weights, partial=state.base_model is not None)

    def restore(self, checkpoint: Path, state: RunState) -> None:
        self.load_weights(checkpoint, state)
        self.optimizer.load(checkpoint)
        if self.loss_scale and state.loss_scale:
            self.loss_scale = LossScale(**state.loss_scale)

    def _build(self, tokenizer: PreTrainedTokenizerBase | None, frozen: torch.dtype) -> Built:
        return build_model(self._config, tokenizer, device=self._world.device, frozen_dtype=frozen)

    def _own_blocks(self) -> range:
        config, model = self._config, self.built.model
        if self.mesh.pipeline == 1:
            return range(len(blocks(model)))
        own, cost = stages_of(model, self.mesh.pipeline, config.data.seq_len)[self.mesh.stage]
        declare_stage(self.mesh.stage, cost)
        return own

    def _reference(self, build: Callable[[], Built]) -> Outcome | None:
        if self.mesh.ways == 1:
            return None
        return self._world.gather(
            plain_outcome(build, self._like()) if self._world.leads else None
        )[0]

    def _parallelize(self, *, shapes_vary: bool, with_ddp: bool = True) -> Parallel:
        sample = sample_batch(self.built.model, rows=1, length=2).to(self._world.device)
        return parallelize(
            self.built,
            self.mesh,
            self._config,
            self._like(),
            links=self._links,
            own=self._own,
            sample_loss=(lambda model: Forward(model).cross_entropy(sample)) if with_ddp else None,
            shapes_vary=shapes_vary,
        )

    def _connect(self) -> Links:
        return self.mesh.connect(self._world.device.type)

    def _held_weights(self) -> dict[str, torch.Tensor]:
        model, foreign = self.built.model, set[torch.Tensor]()
        sample = sample_batch(model, rows=1, length=2).to(self._world.device)

        def run_alone() -> None:
            with self.parallel.inference() as run:
                run(lambda model: Forward(model)(sample).logits)

        if self.parallel.stage:
            foreign = self.parallel.stage.find_foreign(run_alone)
        return {
            key: tensor for key, tensor in model_tensors(model).items() if tensor not in foreign
        }

    def _fuse(self) -> Fused:
        if self._config.compile:  # The compiler fuses these layers, and their neighbours too.
            return Fused()
        return fuse_layers(self.built.model, list(functions_for(self._world.device)), self._like())

    def _examine(self) -> float:
        """Refuse a model that is not causal, and return the weight of its balance loss."""
        backward = partial(self.parallel.backward, weight=1.0, is_last=True)
        with torch.compiler.set_stance("force_eager"):
            balance = examine(self.built.model, self._config.model, self._world.device, backward)
        self.built.model.zero_grad(self.parallel.frees_gradients)
        return balance

    def _choose_paths(self, *, wants_packing: bool) -> Paths:
        def passes(test: Test) -> bool:
            with self.parallel.inference() as run:
                return all(self._world.share(run(test))[0])

        has_head = self.mesh.stage == self.mesh.pipeline - 1
        ways = self._links.context, has_head
        tests = SelfTest(self.built.model, self._like(), self._tolerance(), passes, *ways)
        return tests.choose(wants_packing=wants_packing)

    def _test_split(self) -> None:
        if self.mesh.ways == 1:
            return
        model, parts = self.built.model, split_sample(self.built.model, packed=self.paths.packs)
        passes = [self._pass(Forward.cross_entropy, part) for part in parts]
        model.train(False)
        with torch.compiler.set_stance("force_eager"):
            outcome = self._outcome(self.parallel.accumulate(passes, self.mesh.context))
        model.train()
        is_sound = has_sound_gradients(model, held(self.weights).values(), self._links.tensor)
        model.zero_grad(self.parallel.frees_gradients)
        outcome = Outcome(outcome.loss / self.mesh.data_size, outcome.norm)
        require_same(
            outcome, self.reference, self._tolerance(), all(self._world.share(is_sound)[0])
        )

    def _tolerance(self) -> float:
        precision = self._config.precision
        exchanged = {precision.gather or self.dtype, precision.reduce} if self._is_sharded else ()
        return 1e-3 if {self.dtype, *exchanged} == {"fp32"} else 0.1

    def _outcome(self, losses: list[torch.Tensor]) -> Outcome:
        """The summed loss and the gradient's norm over all ranks, from one read of the device."""
        zero = torch.zeros((), dtype=torch.float64, device=self._world.device)
        squares = self.optimizer.gradient_squares(self.parallel.copies)
        own = [torch.stack([zero, *each]).sum() for each in (losses, squares)]
        loss, square = map(sum, self._world.share(*self._read(torch.stack(own))))
        return Outcome(loss / (self.mesh.tensor * self.mesh.context), math.sqrt(square))

    def _read(self, values: torch.Tensor) -> list[float]:
        return values.tolist()

    def _like(self) -> torch.Tensor:
        return torch.empty(0, dtype=DTYPES[self.dtype], device=self._world.device)

    def _pass(self, of: Loss, batch: Batch, factor: float | None = None) -> Pass:
        batch = batch.to(self._world.device)
        chunk = self._chunk if self.paths.chunks_loss else None
        paths = self.paths.attention, chunk, self._balance, factor
        rows, tokens = batch.input_ids.shape
        shape = rows, math.ceil(tokens / self.mesh.context)
        return Pass(lambda model: of(Forward(model, *paths), batch), shape)

    def _in_step(self, parts: Sequence[Batch], counts: Sequence[float]) -> list[Batch]:
        """Under FSDP, a rank with fewer parts than another makes up the number with empty ones."""
        missing = int(max(counts)) - len(parts) if self._is_sharded else 0
        return [*parts, *(self.objective.collate([], packed=False) for _ in range(missing))]

    def _accepts(self, norm: float) -> bool:
        """In fp16 an overflow only costs the step, for as long as the scale can come down."""
        if self.loss_scale is None:
            return math.isfinite(norm)
        window = self._config.precision.loss_scale_window
        self.loss_scale.update(overflowed=not math.isfinite(norm), window=window)
        return math.isfinite(norm) or (window is not None and self.loss_scale.value >= 1)

    def _zero_gradients(self) -> None:
        self.optimizer.zero_gradients(free=self.parallel.frees_gradients)


def _shape_of(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta", requires_grad=tensor.requires_grad)


def _saved_keys(built: Built) -> list[str]:
    """The frozen weights are left out if the base model has them."""
    trained = model_tensors(built.model, trainable_only=bool(built.base_model))
    layers = vocabulary_layers(built.model) if built.own_vocabulary else []
    own = {weight for layer in layers for weight in layer.parameters()}
    return [key for key, it in model_tensors(built.model).items() if key in trained or it in own]
