"""A model's shape, without its weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from trainwright.config import Config
from trainwright.config.schema import Dtype, Model
from trainwright.findings import TrainwrightError
from trainwright.findings.text import did_you_mean
from trainwright.models.lora import add_adapter, add_rows, new_tokens
from trainwright.models.quantize import quantizable, require_quantizable
from trainwright.models.settings import SPECIAL_TOKENS, construct, override
from trainwright.storage.errors import invalid
from trainwright.storage.hub import fetching

DTYPES: dict[Dtype, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class ParameterCount(NamedTuple):
    total: int
    """Of the model itself: tied weights count once, and an adapter not at all."""
    trainable: int
    quantizable: int


def model_config(
    config: Config, tokenizer: PreTrainedTokenizerBase | None = None
) -> PreTrainedConfig:
    """The transformers config. The tokenizer fills in what `model.settings` leaves out."""
    model = config.model
    architecture = _named(model) if model.name else _typed(model, tokenizer)
    if type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING and not model.trust_remote_code:
        raise invalid(
            f"{model.name or model.type} is a {architecture.model_type} model, "
            "which is not a causal language model",
            "choose a model that transformers' AutoModelForCausalLM can load",
        )
    if getattr(architecture, "quantization_config", None):
        raise invalid(f"{model.name} is quantized", "choose the model's unquantized release")
    if getattr(architecture, "is_decoder", None) is False and "is_decoder" not in model.settings:
        architecture.is_decoder = True  # Or BERT and its kin attend in both directions.
    if model.settings:
        _require_sound_heads(vars(architecture.get_text_config()))
    return architecture


def embedding_rows(
    model: Model, architecture: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> int:
    """The vocabulary's size in training: the model's own, or grown to fit the tokenizer."""
    rows: int = architecture.get_text_config().vocab_size
    if tokenizer is None or len(tokenizer) <= rows:
        return rows
    if not model.resize_embeddings:
        raise invalid(
            f"the tokenizer has {len(tokenizer):,} tokens, and the model embeds only {rows:,}",
            "use the model's own tokenizer, or grow the embeddings: model.resize_embeddings=true",
        )
    return len(tokenizer)


def tokens_to_train(
    config: Config, architecture: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None
) -> list[int]:
    """Beside an adapter. `architecture` still has the base model's vocabulary."""
    if not config.model.lora:
        return []
    text = architecture.get_text_config()
    ends = [
        token
        for part in (architecture, text)
        for token in as_ids(getattr(part, "eos_token_id", None))
    ]
    return new_tokens(config, tokenizer, rows=text.vocab_size, ends=ends)


def as_ids(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def skeleton(architecture: PreTrainedConfig, *, trust_remote_code: bool) -> PreTrainedModel:
    """The fp32 model on the meta device, where it takes no memory."""
    with _blaming_settings(), torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            architecture, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        model.tie_weights()  # On this device, transformers 5.0 leaves them apart.
    return model


def outline(config: Config, tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedModel:
    """The model as it will be trained, with its adapter and its frozen parts, but no weights."""
    require_quantizable(config)
    wanted = config.model
    architecture = model_config(config, tokenizer)
    tokens = tokens_to_train(config, architecture, tokenizer)
    architecture.get_text_config().vocab_size = embedding_rows(wanted, architecture, tokenizer)
    model = skeleton(architecture, trust_remote_code=wanted.trust_remote_code)
    if wanted.lora:
        with torch.device("meta"):
            add_adapter(model, wanted.lora)
        add_rows(model, tokens)
    freeze(model, wanted.freeze)
    return model


def count_parameters(
    config: Config, tokenizer: PreTrainedTokenizerBase | None = None
) -> ParameterCount:
    """Loads no weights. Raises what building the model would raise."""
    bare = model = outline(config, tokenizer)
    if config.model.lora:  # An adapter is no part of the total.
        plain = replace(config.model, lora=None, quantize=None, freeze=())
        bare = outline(replace(config, model=plain), tokenizer)
    total = sum(parameter.numel() for parameter in bare.parameters())
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for group in config.optimizer.groups:
        _matching(list(trained), group.match, "optimizer.groups: no trained")
    layers = quantizable(block_stack(bare)) if config.model.quantize else ()  # It reads their code.
    linear = sum(layer.weight.numel() for layer in layers)
    return ParameterCount(total, sum(parameter.numel() for parameter in trained.values()), linear)


def freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        for name in _matching(list(parameters), pattern, "model.freeze: no"):
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise invalid("model.freeze leaves no parameter to train", "narrow its patterns")


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: what is sharded, recomputed and compiled one at a time."""
    return list(block_stack(model))


def block_stack(model: nn.Module) -> nn.ModuleList:
    """The largest list of layers. It stays the one when a pipeline has hollowed most of it."""

    def size(stack: nn.ModuleList) -> tuple[bool, int]:
        return hasattr(stack, "is_hollowed"), sum(map(torch.numel, stack.parameters()))

    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=size, default=nn.ModuleList())


def head_of(model: PreTrainedModel) -> Any:
    """The layer that gives the logits: linear, wrapped by an adapter, or None."""
    return model.get_output_embeddings()  # type: ignore[no-untyped-call]


def _matching(names: list[str], pattern: str, none: str) -> list[str]:
    """`none` begins the error for a pattern that matches nothing."""
    if matches := [name for name in names if re.search(pattern, name)]:
        return matches
    fix = f"match names such as {names[len(names) // 2]}"
    raise invalid(f"{none} parameter's name holds {pattern!r}", fix)


def _named(model: Model) -> PreTrainedConfig:
    assert model.name
    with fetching(model.name):
        architecture: PreTrainedConfig = AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    with _blaming_settings():
        override(architecture, model.settings)
    return architecture


def _typed(model: Model, tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedConfig:
    assert model.type
    if model.type not in CONFIG_MAPPING:
        raise invalid(
            f"transformers has no model type {model.type}"
            f"{did_you_mean(model.type, CONFIG_MAPPING.keys())}",
            "set model.type to a transformers `model_type`, such as llama",
        )
    kind = CONFIG_MAPPING[model.type]
    # The type's default ids belong to some other tokenizer.
    settings = {key: getattr(tokenizer, key, None) for key in SPECIAL_TOKENS}
    if settings["pad_token_id"] in (settings["bos_token_id"], settings["eos_token_id"]):
        settings["pad_token_id"] = None  # The padding row of an embedding learns nothing.
    if tokenizer is not None:
        settings["vocab_size"] = len(tokenizer) + -len(tokenizer) % model.vocab_multiple
    with _blaming_settings():
        return construct(kind, model.settings, settings)


def _require_sound_heads(settings: Mapping[str, Any]) -> None:
    """The usual slips in scaling a model down, which transformers notices only in a pass."""
    sizes = {key: value for key, value in settings.items() if isinstance(value, int)}
    heads, shared = sizes.get("num_attention_heads"), sizes.get("num_key_value_heads")
    if not heads:
        return
    if shared and heads % shared:
        raise invalid(
            f"the model's {heads} attention heads cannot share {shared} key and value heads",
            "make the first a multiple of the second",
        )
    width = (
        sizes.get("head_dim") or sizes.get("kv_channels") or sizes.get("hidden_size", 0) // heads
    )
    rope = settings.get("rope_parameters")
    if rope and rope.get("partial_rotary_factor", 1) == 1 and width % 2:
        raise invalid(
            f"the model's attention heads are {width} wide, and rotary positions turn pairs",
            "choose a hidden size that gives each head an even width",
        )


@contextmanager
def _blaming_settings() -> Iterator[None]:
    """transformers rejects bad settings with exceptions of many types."""
    try:
        yield
    except TrainwrightError:
        raise
    except Exception as error:
        raise invalid(
            f"transformers cannot build this model: {' '.join(str(error).split())}",
            "mend the model's settings",
        ) from error
