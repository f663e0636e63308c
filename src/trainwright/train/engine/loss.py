"""The summed loss of a batch, where possible without ever holding all its logits."""

from __future__ import annotations

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.tokens.example import IGNORE
from trainwright.train.batches.batch import Batch
from trainwright.train.kernels.attention import Attention
from trainwright.train.kernels.vocabulary import CPU_CHUNK, head_cross_entropy
from trainwright.train.model.architecture import head_of


def run_model(model: PreTrainedModel, batch: Batch, attention: Attention | None) -> Any:
    """`attention` is the one that is installed in the model, if any is."""
    arguments = attention.arguments(batch) if attention else {}
    if batch.position_ids is not None and _takes_positions(model):
        arguments["position_ids"] = batch.position_ids
    return model(input_ids=batch.input_ids, use_cache=False, return_dict=True, **arguments)


def plain_loss(model: PreTrainedModel, batch: Batch, attention: Attention | None = None) -> Tensor:
    output = run_model(model, batch, attention)
    logits = output.logits.flatten(0, 1).float()
    loss = F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORE, reduction="sum")
    return _with_router_loss(loss, output, model, batch)


def chunked_loss(
    model: PreTrainedModel,
    batch: Batch,
    attention: Attention | None,
    chunk: int = CPU_CHUNK,
    factor: float | None = None,
) -> Tensor:
    """Runs the head only where there is a target. It must be a plain linear layer."""
    head = head_of(model)
    seen: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][..., :0, :]

    with head.register_forward_pre_hook(intercept):
        output = run_model(model, batch, attention)
    states = seen.pop().flatten(0, 1).index_select(0, batch.trained)
    targets = batch.targets.flatten().index_select(0, batch.trained)
    loss = head_cross_entropy(states, head.weight, head.bias, targets, chunk, factor)
    return _with_router_loss(loss, output, model, batch)


def _takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def _with_router_loss(loss: Tensor, output: Any, model: PreTrainedModel, batch: Batch) -> Tensor:
    """A mixture of experts whose config sets `output_router_logits` is also taught to balance."""
    balance = getattr(output, "aux_loss", None)
    if not isinstance(balance, Tensor) or not model.training:
        return loss
    weight: float = getattr(model.config, "router_aux_loss_coef", 0.0)
    return loss + weight * balance * batch.loss_tokens
