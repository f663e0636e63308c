"""LoRA through peft, which is imported only when a config asks for it."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from transformers import PreTrainedModel

from trainwright.findings import TrainwrightError
from trainwright.train.config.schema import Lora
from trainwright.train.model.hub import fetching
from trainwright.train.model.new_tokens import vocabulary_layers

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel


def add_adapter(model: PreTrainedModel, lora: Lora) -> PeftModel:
    """Give `model` the adapter's layers in place, freeze the rest, and return peft's wrapper."""
    try:
        return attach(model, _settings(lora))
    except (TypeError, ValueError) as error:
        raise TrainwrightError(
            f"peft cannot add this adapter: {error}", cause="config-invalid", fix="mend model.lora"
        ) from error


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
    return not weights.keys().isdisjoint(frozen_vocabulary(adapted))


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
