"""The summed loss of a batch, where possible without ever holding all its logits."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.tokens.example import IGNORE
from trainwright.train.batches.batch import Batch
from trainwright.train.kernels.attention import Attention
from trainwright.train.kernels.vocabulary import CPU_CHUNK, head_cross_entropy
from trainwright.train.model.architecture import head_of


def run_model(
    model: PreTrainedModel, batch: Batch, attention: Attention | None, **more: Any
) -> Any:
    """`attention` is the one that is installed in the model, if any is."""
    arguments = attention.arguments(batch) if attention else {}
    if batch.position_ids is not None and _takes_positions(model):
        arguments["position_ids"] = batch.position_ids
    return model(input_ids=batch.input_ids, use_cache=False, return_dict=True, **arguments | more)


def plain_loss(
    model: PreTrainedModel, batch: Batch, attention: Attention | None = None, balance: float = 0.0
) -> Tensor:
    """`balance` is the weight of the loss that spreads tokens evenly over a model's experts."""
    output, imbalance = _run_balanced(model, batch, attention, balance)
    logits = output.logits.flatten(0, 1).float()
    loss = F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORE, reduction="sum")
    return loss + imbalance


def chunked_loss(
    model: PreTrainedModel,
    batch: Batch,
    attention: Attention | None,
    chunk: int = CPU_CHUNK,
    factor: float | None = None,
    balance: float = 0.0,
) -> Tensor:
    """Runs the head only where there is a target. It must be a plain linear layer."""
    head = head_of(model)
    seen: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][..., :0, :]

    with head.register_forward_pre_hook(intercept):
        _, imbalance = _run_balanced(model, batch, attention, balance)
    states = seen.pop().flatten(0, 1).index_select(0, batch.trained)
    targets = batch.targets.flatten().index_select(0, batch.trained)
    factor = factor if head.weight.is_leaf else None  # Only a leaf takes its gradient in place.
    return head_cross_entropy(states, head.weight, head.bias, targets, chunk, factor) + imbalance


def _takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def _run_balanced(
    model: PreTrainedModel, batch: Batch, attention: Attention | None, balance: float
) -> tuple[Any, Tensor | float]:
    """The model's output, and its balance loss, counted once for each trained token."""
    if not (balance and model.training):
        return run_model(model, batch, attention), 0.0
    more: dict[str, Any] = {"output_router_logits": True}
    if 0 < batch.tokens < batch.input_ids.numel():  # Where padding is routed must not count.
        lengths = torch.tensor([sum(map(len, row)) for row in batch.rows])
        is_token = torch.arange(batch.input_ids.shape[1]) < lengths[:, None]
        more["attention_mask"] = is_token.to(batch.input_ids.device, non_blocking=True)
    output = run_model(model, batch, attention, **more)
    return output, balance * batch.loss_tokens * output.aux_loss
