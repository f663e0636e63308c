"""LoRA adapters, and beside them the tokens that the base model has never learned.

The embedding, and a head that is not tied to it, each get `lora_rows`: what to add to the rows
`lora_tokens` of their frozen matrix. They start at zero, so a checkpoint may lack them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainwright.config import Config
from trainwright.config.schema import Data, Lora
from trainwright.findings import TrainwrightError
from trainwright.storage.errors import invalid
from trainwright.storage.hub import fetching
from trainwright.tokens.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel


ROWS, TOKENS = "lora_rows", "lora_tokens"


def add_adapter(model: PreTrainedModel, lora: Lora) -> PeftModel:
    """Give `model` the adapter's layers in place, freeze the rest, and return peft's wrapper."""
    try:
        return attach(model, _settings(lora))
    except (TypeError, ValueError) as error:
        raise invalid(f"peft cannot add this adapter: {error}", "mend model.lora") from error


def attach(model: PreTrainedModel, settings: PeftConfig) -> PeftModel:
    from peft import PeftModel, get_peft_model

    settings.base_model_name_or_path = None  # peft fills it in, and warns if it was another.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself.
        adapted = get_peft_model(model, settings)
    assert isinstance(adapted, PeftModel)
    return adapted


def load_adapter_weights(adapted: PeftModel, name: str) -> bool:
    """Returns whether they replaced the frozen embedding or head."""
    from peft import load_peft_weights, set_peft_model_state_dict

    with fetching(name, "the adapter"):
        weights = load_peft_weights(name, device="cpu")
        set_peft_model_state_dict(adapted, weights)
    take_generation_config(adapted.get_base_model(), name)
    return not weights.keys().isdisjoint(frozen_vocabulary(adapted))


def take_generation_config(model: Any, adapter: str) -> None:
    """One that was exported here says how it was prompted, and where it stops."""
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(adapter)


def save_adapter(adapted: PeftModel, folder: Path, *, with_vocabulary: bool) -> None:
    """peft loads the embedding and the head from an adapter's file, but saves only some forms."""
    from peft.utils import SAFETENSORS_WEIGHTS_NAME
    from safetensors.torch import load_file, save_file

    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    if with_vocabulary:
        path = folder / SAFETENSORS_WEIGHTS_NAME
        weights = load_file(path) | frozen_vocabulary(adapted)
        copies = {name: tensor.clone() for name, tensor in weights.items()}  # Some are tied.
        save_file(copies, path, metadata={"format": "pt"})


def frozen_vocabulary(adapted: PeftModel) -> dict[str, Tensor]:
    layers = vocabulary_layers(cast("PreTrainedModel", adapted.get_base_model()))
    frozen = {p for layer in layers for p in layer.parameters() if not p.requires_grad}
    return {name: p for name, p in adapted.named_parameters(remove_duplicate=False) if p in frozen}


def _settings(lora: Lora) -> PeftConfig:
    from peft import LoraConfig, PeftConfig

    if lora.adapter:
        with fetching(lora.adapter, "the adapter"):
            stored: PeftConfig = PeftConfig.from_pretrained(lora.adapter)
        stored.inference_mode = False
        return stored
    arguments: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha or 2 * lora.rank,
        "lora_dropout": lora.dropout,
        "target_modules": list(lora.targets) if isinstance(lora.targets, tuple) else lora.targets,
    }
    return LoraConfig(**{**arguments, **lora.options})


def new_tokens(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, *, rows: int, ends: list[int]
) -> list[int]:
    """`rows` is the size of the base model's vocabulary, and `ends` the tokens that it stops at."""
    model = config.model
    assert model.lora
    if not (tokenizer and model.name and model.pretrained):
        return []
    if "trainable_token_indices" in model.lora.options:
        return []
    new = set(range(rows, len(tokenizer)))
    markers = _markers(tokenizer, config.data)
    if ends and markers.isdisjoint(ends):
        new |= markers  # A base model whose tokenizer only reserves them for a chat model.
    if config.tokenizer.name not in (None, model.name) or config.tokenizer.options:
        with suppress(TrainwrightError):  # The model comes without a tokenizer.
            trusted = model.trust_remote_code
            own = load_tokenizer(model.name, revision=model.revision, trust_remote_code=trusted)
            new.update(id for _, id in tokenizer.get_vocab().items() - own.get_vocab().items())
            new |= markers - _markers(own, config.data) - set(ends)
    return sorted(new)


def vocabulary_layers(model: PreTrainedModel) -> list[Any]:
    layers = (model.get_input_embeddings(), model.get_output_embeddings())  # type: ignore[no-untyped-call]
    return [layer for layer in layers if layer is not None]


def add_rows(model: PreTrainedModel, tokens: list[int]) -> None:
    """To the layers that the adapter does not train in full."""
    for weight, (layer, *_) in _frozen_matrices(model).items() if tokens else ():
        rows = torch.zeros(len(tokens), weight.shape[1], device=weight.device)
        layer.register_parameter(ROWS, nn.Parameter(rows))
        layer.register_buffer(TOKENS, torch.tensor(tokens, device=weight.device))


@contextmanager
def rows_added(model: PreTrainedModel) -> Iterator[None]:
    """Within, the layers' weights are sums through which the new rows get their gradient."""
    matrices = _with_rows(model)
    try:
        for weight, layers in matrices.items():
            total = _sum(weight, layers[0])
            for layer in layers:
                layer._parameters["weight"] = total
        yield
    finally:
        for weight, layers in matrices.items():
            for layer in layers:
                layer._parameters["weight"] = weight


@torch.no_grad()
def merge_rows(model: PreTrainedModel) -> None:
    for weight, (layer, *_) in _with_rows(model).items():
        weight.data = _sum(weight, layer)
        delattr(layer, ROWS)
        delattr(layer, TOKENS)


def _markers(tokenizer: PreTrainedTokenizerBase, data: Data) -> set[int]:
    """The added tokens that examples are framed with."""
    if data.task == "pretrain":
        return set()
    template = "" if data.prompt_style == "plain" else str(tokenizer.chat_template or "")
    markers = {id for token, id in tokenizer.get_added_vocab().items() if token in template}
    if (not template or "eos_token" in template) and tokenizer.eos_token_id is not None:
        markers.add(tokenizer.eos_token_id)
    return markers


def _frozen_matrices(model: PreTrainedModel) -> dict[Tensor, list[Any]]:
    """Each with the layers that share it."""
    matrices: dict[Tensor, list[Any]] = {}
    for wrapped in vocabulary_layers(model):
        layer = getattr(wrapped, "base_layer", wrapped)
        weight = layer._parameters.get("weight")
        if weight is not None and not weight.requires_grad:
            matrices.setdefault(weight, []).append(layer)
    return matrices


def _with_rows(model: PreTrainedModel) -> dict[Tensor, list[Any]]:
    matrices = _frozen_matrices(model).items()
    return {weight: layers for weight, layers in matrices if hasattr(layers[0], ROWS)}


def _sum(weight: Tensor, layer: Any) -> Tensor:
    return weight.index_add(0, getattr(layer, TOKENS), getattr(layer, ROWS).to(weight.dtype))
