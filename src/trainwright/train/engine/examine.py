"""What a model's own code does with a batch, found by one pass through it and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.storage.errors import invalid
from trainwright.train.config.schema import Model
from trainwright.train.engine.loss import run_model
from trainwright.train.engine.parallel import Work
from trainwright.train.engine.selftest import sample_batch
from trainwright.train.model.settings import asks_for_balance, loss_weights

_LENGTH = 8
_ROUNDING = 1e-5  # A mask leaves a gradient of exactly 0, but a convolution by FFT may not.


def examine(
    model: PreTrainedModel,
    wanted: Model,
    device: torch.device,
    backward: Callable[[Work[Tensor]], object],
) -> float:
    """The weight that the model gives its balance loss. Refuses one that sees later tokens.

    Gradients tell both, whatever a class calls its settings and in any precision.
    """
    batch = sample_batch(model, rows=1, length=_LENGTH).to(device)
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
            output = run_model(model, batch, None, **more)
        balance = _balance_weight(output) if more else 0.0
        logits = output.logits[0, : _LENGTH - 1].float()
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
