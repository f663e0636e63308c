"""The summed loss of a batch, where possible without ever holding all its logits."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.train.batches.batch import Batch
from trainwright.train.batches.example import IGNORE
from trainwright.train.kernels.attention import Attention
from trainwright.train.model.architecture import head_of

# Logits computed at a time. Each chunk reads and writes the head's whole gradient, so with few
# rows that traffic would outweigh the products.
CPU_CHUNK, GPU_CHUNK = 1 << 23, 1 << 28
_FEWEST_ROWS = 512
_ALIGNMENT = 8  # Tensor cores are several times slower on rows of another length, like GPT-2's.
_SAFE_IN_FP16 = 1 << 15
_SUMS_IN_FP32 = torch.__version__ >= "2.8"  # CUDA adds a 16-bit product straight to an fp32 tensor.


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
    model: PreTrainedModel, batch: Batch, attention: Attention | None, chunk: int = CPU_CHUNK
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
    loss = head_cross_entropy(states, head.weight, head.bias, targets, chunk)
    return _with_router_loss(loss, output, model, batch)


def head_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chunk: int = CPU_CHUNK
) -> Tensor:
    """`cross_entropy(linear(states, weight, bias), targets, reduction="sum")`."""
    if not torch.is_grad_enabled():
        states, weight, bias = states.detach(), weight.detach(), None if bias is None else bias.data
    loss: Tensor = _HeadCrossEntropy.apply(states, weight, bias, targets, chunk)  # type: ignore[no-untyped-call]
    return loss


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chunk: int
    ) -> Tensor:
        kind, known = states.device.type, len(weight)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        states, weight = states.to(dtype), weight.to(dtype)
        if dtype != torch.float32 and (extra := -known % _ALIGNMENT):
            weight = F.pad(weight, (0, 0, 0, extra))
            bias = None if bias is None else F.pad(bias, (0, extra))
        d_states, d_weight, d_bias = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((states, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        loss = states.new_zeros((), dtype=torch.float32)
        rows = max(_FEWEST_ROWS, chunk // known // _FEWEST_ROWS * _FEWEST_ROWS)
        for start in range(0, len(states), rows):
            part = slice(start, start + rows)
            logits = F.linear(states[part], weight, bias)
            logits[:, known:] = -torch.inf
            loss += _loss_leaving_gradient(logits, targets[part])
            if d_states is not None:
                d_states[part] = logits @ weight
            if d_weight is not None:
                _add_product(d_weight, logits.T, states[part])
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
            del logits  # Before the next chunk's are made.
        ctx.gradients = [d_states, *(d if d is None else d[:known] for d in (d_weight, d_bias))]
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if part is None else part.mul_(d_loss) for part in gradients), None, None)


def _loss_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed loss. `logits` is overwritten with the loss's gradient by them."""
    logs = logits.float()
    torch.log_softmax(logs, -1, out=logs)
    hits = logs.gather(1, targets[:, None])
    torch.exp(logs, out=logits).scatter_(1, targets[:, None], hits.expm1().to(logits.dtype))
    return -hits.sum()


def _add_product(total: Tensor, slopes: Tensor, states: Tensor) -> None:
    """`total += slopes @ states`, where `total` is in fp32 and no slope is larger than 1."""
    if states.dtype == torch.float32:
        total.addmm_(slopes, states)
    elif states.is_cuda and _SUMS_IN_FP32:
        torch.addmm(total, slopes, states, out_dtype=torch.float32, out=total)
    elif states.dtype == torch.bfloat16:
        total += slopes @ states
    else:  # The loss scale comes in later, so lowering it would never mend an overflow here.
        bound = states.abs().sum(0, dtype=torch.float32).max()
        shrink = (bound / _SAFE_IN_FP16).clamp(min=1)
        total.addcmul_(slopes @ (states / shrink), shrink)


def _takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def _with_router_loss(loss: Tensor, output: Any, model: PreTrainedModel, batch: Batch) -> Tensor:
    """A mixture of experts whose config sets `output_router_logits` is also taught to balance."""
    balance = getattr(output, "aux_loss", None)
    if not isinstance(balance, Tensor) or not model.training:
        return loss
    weight: float = getattr(model.config, "router_aux_loss_coef", 0.0)
    return loss + weight * balance * batch.loss_tokens
