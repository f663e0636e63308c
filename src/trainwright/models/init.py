"""Fresh weights, drawn a part of the model at a time so that no rank has to hold them all."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import guard_torch_init_functions
from transformers.pytorch_utils import Conv1D

from trainwright.config.schema import Init
from trainwright.findings import TrainwrightError

# The names that architectures give to the last projection of attention and of the MLP.
_OUTPUT_PROJECTIONS = frozenset(
    ("c_proj", "dense", "dense_4h_to_h", "down_proj", "fc2", "fc_out", "o_proj", "out_proj")
)


@torch.no_grad()
def initialize(
    model: PreTrainedModel, part: Collection[nn.Module], scheme: Init | None, device: torch.device
) -> None:
    """Allocate the meta tensors of the modules in `part`, and draw their values."""
    for module in part:
        for tensor in own_tensors(module):
            if tensor.is_meta:
                allocate(tensor, device)
    members = [member for member in _children_first(model, model) if member[1] in part]
    with guard_torch_init_functions():
        for name, module, owner in members:
            if scheme:
                _draw(module, name, scheme)
            owner._init_weights(module)  # type: ignore[no-untyped-call]
            if isinstance(module, nn.Embedding):
                _keep(module.weight)  # From a head that is tied to it.
    _require_drawn(model, [module for _, module, _ in members])


def _require_drawn(model: PreTrainedModel, modules: list[nn.Module]) -> None:
    for module in modules:
        if any(tensor.isnan().any() for tensor in own_tensors(module)):
            raise TrainwrightError(
                f"{type(model).__name__} does not say how to initialise {type(module).__name__}",
                cause="config-invalid",
                fix="build the model once with transformers, `save_pretrained` it, "
                "and train from that folder",
            )


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def allocate(tensor: torch.Tensor, device: torch.device) -> None:
    """In place, so that tied weights stay tied. NaN shows later what nothing has drawn."""
    real = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]


def _children_first(
    module: nn.Module, owner: PreTrainedModel, name: str = ""
) -> Iterator[tuple[str, nn.Module, PreTrainedModel]]:
    """Each module with its own name and the nearest model around it, in transformers' order."""
    if isinstance(module, PreTrainedModel):
        owner = module
    for child_name, child in module.named_children():
        yield from _children_first(child, owner, child_name)
    yield name, module, owner


def _draw(module: nn.Module, name: str, scheme: Init) -> None:
    if not isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return
    weight = module.weight
    if getattr(weight, "_is_hf_initialized", False):
        return
    outputs, inputs = weight.T.shape if isinstance(module, Conv1D) else weight.shape
    std = scheme.std / math.sqrt(
        {None: 1, "in": inputs, "mean": (inputs + outputs) / 2}[scheme.fan]
    )
    if name in _OUTPUT_PROJECTIONS:
        std *= scheme.output_scale
    if isinstance(module, nn.Embedding) and scheme.embedding_std:
        weight.normal_(std=scheme.embedding_std)
    elif scheme.distribution == "normal":
        weight.normal_(std=std)
    else:
        weight.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)
    _keep(weight)


def _keep(weight: torch.Tensor) -> None:
    """transformers' init functions leave a tensor with this mark as it is."""
    weight._is_hf_initialized = True  # type: ignore[attr-defined]
