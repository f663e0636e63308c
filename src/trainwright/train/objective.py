"""What training minimizes.

For another loss, subclass `Objective`, and have `rank.py` give it to `session.train_rank`.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.models.architecture import head_of
from trainwright.models.kernels.attention import Attention
from trainwright.models.kernels.vocabulary import head_cross_entropy
from trainwright.tokens.example import IGNORE, Example
from trainwright.train.batches.batch import Batch, collate


class Objective:
    """The prediction of each trained token.

    A step's loss is the sum of `loss` over the microbatches of all ranks, divided by that of
    `weight`. So neither the ranks nor the microbatches change it.
    """

    def collate(self, examples: Sequence[Example], *, packed: bool) -> Batch:
        return collate(examples, packed=packed)

    def split(self, batch: Batch, most_tokens: int) -> list[Batch]:
        return batch.split(most_tokens)

    def weight(self, batch: Batch) -> float:
        """It scales the gradients, so it is known before the model runs."""
        return batch.loss_tokens

    def loss(self, forward: Forward, batch: Batch) -> Tensor:
        return forward.cross_entropy(batch, is_whole_loss=True)


@dataclass(frozen=True)
class Forward:
    """The model, with the fast paths that have passed their self-test."""

    model: PreTrainedModel
    attention: Attention | None = None
    """The one that is installed in the model, if any is."""
    chunk: int | None = None
    """The tokens whose logits exist at once. The head must then be a plain linear layer."""
    balance: float = 0.0
    """The weight of the loss that spreads tokens evenly over a model's experts."""
    factor: float | None = None
    """What the loss will be multiplied by, where gradients may be added in place."""

    def __call__(self, batch: Batch, **more: Any) -> Any:
        """The model's own output."""
        arguments: dict[str, Any] = {"use_cache": False, "return_dict": True}
        if self.attention:
            arguments |= self.attention.arguments(batch.input_ids, batch.lengths, batch.bounds)
        if batch.position_ids is not None and _takes_positions(self.model):
            arguments["position_ids"] = batch.position_ids
        return self.model(input_ids=batch.input_ids, **arguments | more)

    def cross_entropy(self, batch: Batch, *, is_whole_loss: bool = False) -> Tensor:
        """Summed over the targets. If nothing more is done to it, the head needs no second pass."""
        targets = batch.targets.flatten()
        if self.chunk is None:
            output, imbalance = self._balanced(batch)
            logits = output.logits.flatten(0, 1).float()
            return (
                F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum") + imbalance
            )
        head = head_of(self.model)
        seen: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][..., :0, :]

        with head.register_forward_pre_hook(intercept):
            _, imbalance = self._balanced(batch)
        states = seen.pop().flatten(0, 1).index_select(0, batch.trained)
        targets = targets.index_select(0, batch.trained)
        # Only a leaf takes its gradient in place.
        factor = self.factor if is_whole_loss and head.weight.is_leaf else None
        loss = head_cross_entropy(states, head.weight, head.bias, targets, self.chunk, factor)
        return loss + imbalance

    def _balanced(self, batch: Batch) -> tuple[Any, Tensor | float]:
        """The model's output, and its balance loss, counted once for each trained token."""
        if not (self.balance and self.model.training):
            return self(batch), 0.0
        more: dict[str, Any] = {"output_router_logits": True}
        if 0 < batch.tokens < batch.input_ids.numel():  # Where padding is routed must not count.
            lengths = torch.tensor([sum(map(len, row)) for row in batch.rows])
            is_token = torch.arange(batch.input_ids.shape[1]) < lengths[:, None]
            more["attention_mask"] = is_token.to(batch.input_ids.device, non_blocking=True)
        output = self(batch, **more)
        return output, self.balance * batch.loss_tokens * output.aux_loss


def _takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters
