"""Try the model, its fast paths and its split over ranks, before trusting them with the run."""

from __future__ import annotations

import gc
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from trainwright.config.schema import Model, Parallel
from trainwright.explain import is_aftermath
from trainwright.findings import TrainwrightError
from trainwright.models.architecture import head_of
from trainwright.models.build import Built
from trainwright.models.kernels.attention import Attention
from trainwright.models.kernels.functions import agrees, noise
from trainwright.models.kernels.split import local_of, summed
from trainwright.models.kernels.varlen import kernels_for, suits
from trainwright.models.kernels.vocabulary import CPU_CHUNK, head_cross_entropy
from trainwright.models.settings import asks_for_balance, loss_weights
from trainwright.models.tensor_parallel import SPLIT, is_split
from trainwright.storage.errors import invalid
from trainwright.tokens.example import Example
from trainwright.train.batches.batch import Batch, collate
from trainwright.train.layout import asked
from trainwright.train.objective import Forward
from trainwright.train.parallelize import Root, Work

_LENGTH = 4

Test = Callable[[PreTrainedModel], bool]

_CAUSAL_LENGTH = 8
_ROUNDING = 1e-5  # A mask leaves a gradient of exactly 0, but a convolution by FFT may not.
# The plain model takes 8 bytes a parameter, with its gradients. The host's ranks need room too.
_SHARE_OF_A_GPU, _MOST_ON_CPU = 0.5, 256 << 20

_IN_FP16 = "fp16 overflows above 65,504, so use precision=bf16 or fp32"


class Unsplittable(Exception):
    """Says why the model does not compute the same once it is split."""


@dataclass(frozen=True, kw_only=True)
class Paths:
    chunks_loss: bool
    attention: Attention | None
    """None where the model keeps its own."""
    packs: bool
    fallbacks: tuple[str, ...] = ()
    """A sentence for each fast path that is not taken."""


@dataclass(frozen=True)
class SelfTest:
    model: PreTrainedModel
    like: Tensor
    """Has the run's device and dtype."""
    tolerance: float
    passes: Callable[[Test], bool]
    """Runs a test as the model is spread over the ranks. They all get the same answer."""
    context: DeviceMesh | None = None
    has_head: bool = True

    def choose(self, *, wants_packing: bool) -> Paths:
        """Leaves the attention that it chose installed in the model."""
        fallbacks: list[str] = []
        if not (chunks_loss := self.passes(self._chunks_loss)):
            fallbacks.append("the loss is not chunked, since that gave this model another result")
        if not chunks_loss and not self.passes(partial(self._has_loss, None)):
            raise Unsplittable("its loss needs all logits at once")
        attention = self._attention(fallbacks)
        if self.context:
            attention = attention and replace(attention, context=self.context)
            tests = (partial(test, attention) for test in (self._attends, self._packs))  # type: ignore[arg-type]
            if not (attention and all(map(self.passes, tests))):
                raise Unsplittable("its tokens meet elsewhere than in plain causal attention")
        packs = bool(wants_packing and attention and self.passes(partial(self._packs, attention)))
        if wants_packing and not packs:
            fallbacks.append(
                "packed examples would see each other in this model, so they are padded"
            )
        if attention:
            attention.install(self.model)
        return Paths(
            chunks_loss=chunks_loss, attention=attention, packs=packs, fallbacks=tuple(fallbacks)
        )

    def _attention(self, fallbacks: list[str]) -> Attention | None:
        plain = Attention.of(self.model)
        if not self.passes(partial(self._attends, plain)):
            return None
        for kernel in kernels_for(self.like.device, self.like.dtype):
            if plain.own == "eager":
                fallbacks.append("this model has no fused attention, so its cost is quadratic")
                break
            fast = replace(plain, kernel=kernel)
            if self.passes(partial(self._has_kernel, fast)):
                return fast
            fallbacks.append(f"attention by {kernel.name} failed its self-test, and is not used")
        return plain

    def _chunks_loss(self, model: PreTrainedModel) -> bool:
        """Whether the logits are the output of a linear head, and nothing more."""
        head = head_of(model)
        if type(head) is not nn.Linear or not self.has_head:
            return type(head) is nn.Linear
        batch = sample_batch(model, rows=1, length=_LENGTH).to(self.like.device)
        planted: list[Tensor] = []

        def plant(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            # Large values, since a soft cap leaves the small logits of a fresh model as they are.
            planted.append(torch.randn_like(logits) * 100)
            return planted[-1].clone()

        with head.register_forward_hook(plant):
            logits = Forward(model)(batch).logits
        if len(planted) != 1 or not torch.equal(logits.float(), planted[0].float()):
            return False
        return self._has_loss(CPU_CHUNK, model) and self._has_loss_gradients()

    def _has_loss(self, chunk: int | None, model: PreTrainedModel) -> bool:
        if not self.has_head or not (chunk or hasattr(head_of(model), SPLIT)):
            return True
        batch = sample_batch(model, rows=1, length=_LENGTH).to(self.like.device)
        logits = Forward(model)(batch).logits[0].float()
        try:
            loss = Forward(model, chunk=chunk).cross_entropy(batch)
        except (RuntimeError, IndexError):  # The head's input has another shape.
            return False
        return self._is_close(loss, F.cross_entropy(logits, batch.targets[0], reduction="sum"))

    def _has_loss_gradients(self) -> bool:
        targets = torch.arange(24, device=self.like.device)
        return agrees(
            lambda states, weight: head_cross_entropy(states, weight, None, targets),
            lambda states, weight: F.cross_entropy(states @ weight.T, targets, reduction="sum"),
            [noise(24, 16, like=self.like), noise(45, 16, like=self.like) / 4],
        )

    def _attends(self, attention: Attention, model: PreTrainedModel) -> bool:
        """Whether the model calls this attention, and gets the logits that its own gives."""
        batch = sample_batch(model, rows=2, length=_LENGTH).to(self.like.device)
        expected = Forward(model)(batch).logits
        return self._is_close(logits_through(attention, model, batch), expected)

    def _has_kernel(self, attention: Attention, model: PreTrainedModel) -> bool:
        """Packed rows must give what they give a document at a time."""
        assert attention.kernel
        batch = sample_batch(model, rows=2, length=_LENGTH, packed=True).to(self.like.device)
        expected = logits_through(replace(attention, kernel=None), model, batch)
        is_close = self._is_close(logits_through(attention, model, batch), expected)
        return is_close and suits(attention.kernel, model.config.get_text_config(), self.like)

    def _packs(self, attention: Attention, model: PreTrainedModel) -> bool:
        """Whether an example gives the same logits after another in its row as it does alone."""
        first, other_first, second = sample_examples(model, [2 * _LENGTH, 2 * _LENGTH, _LENGTH])

        def second_logits(*examples: Example) -> Tensor | None:
            batch = collate(examples, packed=True).to(self.like.device)
            logits = logits_through(attention, model, batch)
            return None if logits is None else logits[0, -_LENGTH:]

        alone, packed = second_logits(second), second_logits(first, second)
        # Rounding is the same for the same shapes, so this sees a leak that the tolerance hides.
        repacked = second_logits(other_first, second)
        return self._is_close(packed, alone) and self._is_close(repacked, packed, 1e-4)

    def _is_close(
        self, value: Tensor | None, reference: Tensor | None, tolerance: float | None = None
    ) -> bool:
        if value is None or reference is None:
            return False
        bound = (tolerance or self.tolerance) * reference.abs().max()
        return bool((value - reference).abs().max() <= bound)


def logits_through(attention: Attention, model: PreTrainedModel, batch: Batch) -> Tensor | None:
    """None if the model cannot take this attention, or never calls it."""
    counted = replace(attention, calls=[])
    attention.install(model)
    try:
        logits: Tensor = Forward(model, counted)(batch).logits
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model that reads its own mask fails in any way that its code allows.
        return None
    finally:
        attention.remove(model)
    return logits if counted.calls else None


def sample_batch(model: PreTrainedModel, *, rows: int, length: int, packed: bool = False) -> Batch:
    """`rows` examples of random tokens."""
    return collate(sample_examples(model, [length] * rows), packed=packed)


def sample_examples(model: PreTrainedModel, lengths: list[int]) -> list[Example]:
    random = np.random.default_rng(0)
    vocabulary = model.config.get_text_config().vocab_size
    return [Example.of("self-test", random.integers(vocabulary, size=n)) for n in lengths]


def examine(
    model: PreTrainedModel,
    wanted: Model,
    device: torch.device,
    backward: Callable[[Work[Tensor]], object],
) -> float:
    """The weight that the model gives its balance loss. Refuses one that sees later tokens.

    Gradients tell both, whatever a class calls its settings and in any precision.
    """
    batch = sample_batch(model, rows=1, length=_CAUSAL_LENGTH).to(device)
    asking = loss_weights(wanted.settings)
    more: dict[str, Any] = {}
    if asking or asks_for_balance(model.config):
        more = {"output_router_logits": True, "labels": batch.input_ids}
    probes: list[Tensor] = []
    balance = 0.0

    def probe(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        probes.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + probes[-1]

    def earlier_losses(model: PreTrainedModel) -> Tensor:
        nonlocal balance
        with model.get_input_embeddings().register_forward_hook(probe):
            output = Forward(model)(batch, **more)
        balance = _balance_weight(output) if more else 0.0
        logits = output.logits[0, : _CAUSAL_LENGTH - 1].float()
        return nn.functional.cross_entropy(logits, batch.input_ids[0, 1:], reduction="sum")

    def sees_ahead() -> bool:
        probes.clear()
        backward(earlier_losses)
        if not probes or (gradient := probes[0].grad) is None:
            return False
        by_token = gradient.flatten(0, -2).abs().amax(-1)
        return bool(by_token[-1] > _ROUNDING * by_token.max())

    name = type(model).__name__
    if sees_ahead():
        # transformers gives SDPA no causal mask, and Doge's attention needs one.
        model.config.get_text_config()._attn_implementation = "eager"
        if sees_ahead():
            raise invalid(
                f"this {name} is not causal: each position sees the token that it is to predict",
                "choose a causal model, or switch on this one's causal attention in model.settings",
            )
    if asking and not balance:
        raise invalid(
            f"model.settings.{asking[0]} would do nothing, since {name} has no balance loss",
            "remove it, or set it to 0",
        )
    return balance


def _balance_weight(output: Any) -> float:
    balance = getattr(output, "aux_loss", None)
    if not isinstance(balance, Tensor) or not balance.requires_grad:
        return 0.0
    (weight,) = torch.autograd.grad(output.loss, balance, retain_graph=True, allow_unused=True)
    return 0.0 if weight is None else float(weight)


class Outcome(NamedTuple):
    loss: float
    norm: float


def split_sample(model: PreTrainedModel, *, packed: bool) -> list[Batch]:
    """Two passes of different shapes."""
    examples = sample_examples(model, [7, 4, 6])
    return [collate(examples[:2], packed=packed), collate(examples[2:])]


def plain_outcome(build: Callable[[], Built], like: Tensor) -> Outcome | None:
    """On `split_sample`, with no fast path. None where the whole model would not fit with ease."""
    built = build()
    room = torch.cuda.mem_get_info()[0] * _SHARE_OF_A_GPU if like.is_cuda else _MOST_ON_CPU
    if 8 * built.model.num_parameters() > room:
        return None
    deque(built.materialize(), maxlen=0)
    root = Root(built.model, like).eval()
    parts = [part.to(like.device) for part in split_sample(built.model, packed=False)]
    loss = root(lambda model: sum(map(Forward(model).cross_entropy, parts)))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in root.parameters() if p.grad is not None])
    outcome = Outcome(loss.item(), norm.item())
    del built, root, loss
    gc.collect()
    torch.cuda.empty_cache()
    return outcome


def has_sound_gradients(
    model: PreTrainedModel, held: Iterable[Tensor], tensor: DeviceMesh | None
) -> bool:
    """None belongs to another stage's weight, and a whole weight has the same on a tensor group."""
    trained = [weight for weight in model.parameters() if weight.grad is not None]
    whole = [local_of(weight.grad).norm() for weight in trained if not is_split(weight)]  # type: ignore[arg-type]
    if tensor and whole:
        own = torch.stack(whole)
        mean = summed(own, tensor) / tensor.size()
        if not ((own - mean).abs() <= 1e-2 * mean + 1e-6 * mean.max()).all():
            return False
    return set(trained) <= set(held)


def require_finite(plain: Outcome | None, dtype: str) -> None:
    """No split is to blame for that."""
    if plain and not math.isfinite(plain.loss):
        raise TrainwrightError(
            f"before any training, the model's loss on a sample is {plain.loss} in {dtype}",
            cause="nan-loss",
            fix=_IN_FP16 if dtype == "fp16" else "start from other weights: these are damaged",
        )


def require_same(split: Outcome, plain: Outcome | None, tolerance: float, is_sound: bool) -> None:
    if not math.isfinite(split.loss):
        raise Unsplittable(f"its loss on a sample is {split.loss}")
    if plain and not (
        math.isclose(split.loss, plain.loss, rel_tol=tolerance)
        # Rounding moves a trained model's gradient more than its loss, and in fp16 it may overflow.
        and (
            math.isclose(split.norm, plain.norm, rel_tol=3 * tolerance)
            or not math.isfinite(plain.norm)
        )
    ):
        raise Unsplittable(
            f"a sample gives a loss of {split.loss:.5g} and a gradient norm of {split.norm:.5g}, "
            f"where one process gives {plain.loss:.5g} and {plain.norm:.5g}"
        )
    if not is_sound:
        raise Unsplittable("some of its weights would get only a part of their gradient")


@contextmanager
def blaming_split(parallel: Parallel, model: PreTrainedModel, dtype: str) -> Iterator[None]:
    """A model's code that counts on having all heads or layers fails in any way that it likes."""
    of_code = (RuntimeError, ValueError, TypeError, LookupError, AttributeError)
    try:
        yield
    except (Unsplittable, *of_code) as error:
        line = f"{type(error).__name__}: {error}".splitlines()[0]
        if parallel.ways == 1 or isinstance(error, torch.OutOfMemoryError) or is_aftermath(line):
            raise
        reason = error if isinstance(error, Unsplittable) else f"its code raises {line}"
        whole = re.sub(r"=\d+", "=1", asked(parallel))
        raise invalid(
            f"{type(model).__name__} fails its self-test with {asked(parallel)}: {reason}",
            f"split it another way, or shard it, which suits any model: {whole} parallel=fsdp"
            + f"; or perhaps {_IN_FP16}" * (dtype == "fp16"),
        ) from error
