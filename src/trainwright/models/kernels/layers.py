"""Put fused functions into a model's norms, MLPs and rotary positions.

Architectures give the same names to layers that differ: a norm adds 1 to its weight, an MLP clamps
its gate. So nothing goes by the architecture. A layer's own code is run beside the fused function,
and is replaced only if they agree.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from trainwright.models.kernels.functions import Functions, agrees, autocast, noise

_ROTATE = "apply_rotary_pos_emb"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

Forward = Callable[..., Any]


@dataclass
class Fused:
    """The kinds of layer that each set of functions computes, and those that it got wrong."""

    used: dict[str, set[str]] = field(default_factory=dict)
    failed: dict[str, set[str]] = field(default_factory=dict)


def fuse_layers(model: nn.Module, candidates: Sequence[Functions], like: Tensor) -> Fused:
    """`like` has the device and the dtype of the run. The model's own weights are not read."""
    fused = Fused()
    for kind, fuse in (("RMSNorm", _norm), ("SwiGLU", _mlp), ("RoPE", _rotary)):
        left = list(candidates)
        for module in model.modules():
            for functions in left:
                # fp32 tells formulas apart, and the run's dtype tries the kernels that will run.
                forward = fuse(module, functions, like.float())
                if forward and (like.dtype == torch.float32 or fuse(module, functions, like)):
                    module.forward = partial(forward, module)
                    fused.used.setdefault(functions.name, set()).add(kind)
                    while left[0] is not functions:
                        fused.failed.setdefault(left.pop(0).name, set()).add(kind)
                    break
    return fused


def fuse_gelu(model: nn.Module) -> None:
    """transformers spells tanh GELU in eight operations, and keeps most results for backward."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) in (NewGELUActivation, FastGELUActivation):
                setattr(module, name, nn.GELU(approximate="tanh"))


def follow_autocast(model: nn.Module) -> None:
    """Left alone, experts would compute in fp32, and each LoRA layer would copy its input twice."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]
        own = dict(module.named_parameters(recurse=False))
        weights = [weight for weight in own.values() if weight.ndim == 3]
        # The grouped product needs rows of a multiple of 16 bytes.
        is_aligned = all(size % 8 == 0 for weight in weights for size in weight.shape[1:])
        if weights and is_aligned and hasattr(module, "is_transposed"):
            module.forward = partial(_with_cast_weights, module, type(module), list(own))


def _with_cast_weights(
    experts: nn.Module, kind: Any, names: list[str], states: Tensor, *routing: Any, **named: Any
) -> Any:
    """During a pass, LoRA gives the experts another class, whose weights include the adapter."""
    stand_in = object.__new__(kind)
    vars(stand_in).update(vars(experts), **{it: autocast(getattr(experts, it)) for it in names})
    return kind.forward(stand_in, autocast(states), *routing, **named).to(states.dtype)


def _with(module: nn.Module, **attributes: object) -> Any:
    """A shallow copy with these in place of its parameters or children."""
    other = copy.copy(module)
    vars(other).update(attributes)
    return other


def _takes_one(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _norm(module: Any, functions: Functions, like: Tensor) -> Forward | None:
    eps: Any = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNorm") or weight is None or not _takes_one(module):
        return None

    def forward(offset: int, norm: Any, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            scale = norm.weight.float() + 1 if offset else norm.weight
            output = functions.rms_norm(states, scale, eps)
        return autocast(output)  # Once, where autocast would keep a copy for each projection.

    def on_weight(function: Forward) -> Forward:
        return lambda states, weight: function(_with(module, weight=weight), states)

    # Rows far below, near and far above epsilon.
    sizes = torch.tensor([1e-3, 0.03, 1.0]).to(like)[:, None]
    inputs = (noise(2, 3, weight.numel(), like=like) + 1) * sizes, noise(*weight.shape, like=like)
    options = (partial(forward, offset) for offset in (0, 1))
    plain = on_weight(type(module).forward)
    return next((each for each in options if agrees(on_weight(each), plain, inputs)), None)


def _mlp(module: Any, functions: Functions, like: Tensor) -> Forward | None:
    if not all(hasattr(module, name) for name in _PROJECTIONS) or not _takes_one(module):
        return None

    def forward(mlp: Any, states: Tensor) -> Any:
        return mlp.down_proj(functions.swiglu(mlp.gate_proj(states), mlp.up_proj(states)))

    parts = [lambda x: x[..., :64].clone(), lambda x: x[..., 64:].clone(), lambda x: x.flip(-1)]
    bare = _with(module, training=True, **dict(zip(_PROJECTIONS, parts, strict=True)))
    pair = partial(forward, bare), partial(type(module).forward, bare)
    # Small values tell SiLU from GELU, and large ones show a clamp.
    inputs = (noise(1, 8, 128, like=like) * size for size in (1, 30))
    return forward if all(agrees(*pair, [states]) for states in inputs) else None


def _rotary(module: Any, functions: Functions, like: Tensor) -> Forward | None:
    """Attention calls a function of its file, so that name is bound anew for each call."""
    own = type(module).forward
    code = inspect.unwrap(own)
    if not inspect.isfunction(code) or _ROTATE not in code.__code__.co_names:
        return None
    names, width = code.__globals__, getattr(module, "head_dim", 64)
    plain = names.get(_ROTATE)

    def rotate(*tensors: Tensor, **options: Any) -> Any:
        is_usual = len(tensors) == 4 and not options and tensors[2].ndim == 3
        if is_usual and tensors[0].shape[2:] == tensors[2].shape[1:]:
            return functions.rotate(*tensors)
        return plain(*tensors, **options)  # type: ignore[misc]

    def forward(*arguments: Any, **named: Any) -> Any:
        names[_ROTATE] = rotate
        try:
            return own(*arguments, **named)
        finally:
            names[_ROTATE] = plain

    angles = noise(2, 5, width // 2, like=like.float()).repeat(1, 1, 2)
    inputs = [noise(2, 5, heads, width, like=like).transpose(1, 2) for heads in (4, 2)]
    pair = (
        lambda query, key: functions.rotate(query, key, angles.cos(), angles.sin()),
        lambda query, key: plain(query, key, angles.cos(), angles.sin()),  # type: ignore[misc]
    )
    return forward if agrees(*pair, inputs) else None
