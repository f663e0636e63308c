"""Try the fast paths on the model itself, and on its device, before trusting them with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.tokens.example import Example
from trainwright.train.batches.batch import Batch, collate
from trainwright.train.engine.loss import chunked_loss, plain_loss, run_model
from trainwright.train.kernels.agreement import agrees, noise
from trainwright.train.kernels.attention import Attention
from trainwright.train.kernels.varlen import kernels_for, suits
from trainwright.train.kernels.vocabulary import head_cross_entropy
from trainwright.train.model.architecture import head_of

_LENGTH = 4

Test = Callable[[PreTrainedModel], bool]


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

    def choose(self, *, wants_packing: bool) -> Paths:
        """Leaves the attention that it chose installed in the model."""
        fallbacks: list[str] = []
        if not (chunks_loss := self.passes(self._chunks_loss)):
            fallbacks.append("the loss is not chunked, since that gave this model another result")
        attention = self._attention(fallbacks)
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
        if type(head) is not nn.Linear:
            return False
        batch = sample_batch(model, rows=1, length=_LENGTH).to(self.like.device)
        planted: list[Tensor] = []

        def plant(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            # Large values, since a soft cap leaves the small logits of a fresh model as they are.
            planted.append(torch.randn_like(logits) * 100)
            return planted[-1].clone()

        with head.register_forward_hook(plant):
            logits = run_model(model, batch, None).logits
        if len(planted) != 1 or not torch.equal(logits.float(), planted[0].float()):
            return False
        try:
            chunked = chunked_loss(model, batch, None)
        except (RuntimeError, IndexError):  # The head's input has another shape.
            return False
        return self._is_close(chunked, plain_loss(model, batch)) and self._has_loss_gradients()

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
        expected = run_model(model, batch, None).logits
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
        logits: Tensor = run_model(model, batch, counted).logits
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
