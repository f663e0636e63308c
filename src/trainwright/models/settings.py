"""`model.settings`, as people write them, applied to a transformers config."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from trainwright.config.trees import leaves
from trainwright.findings.text import did_you_mean
from trainwright.storage.errors import invalid

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

_WHERE = "model.settings"
_BALANCE_SWITCH = "output_router_logits"
_LOSS_WEIGHT = re.compile(r"loss_(coef|weight)")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_TRACER = 0.515625  # No rotary setting's default, and within the range of each.


def construct(
    kind: type[PreTrainedConfig], settings: Mapping[str, Any], defaults: Mapping[str, Any]
) -> PreTrainedConfig:
    """Through the constructor, which derives some settings from others."""
    stock = kind()
    settings = _as_kind_of(stock, settings)
    architecture = kind(**{**defaults, **settings})
    _require_taken(architecture, stock, settings, _WHERE)
    return architecture


def override(
    architecture: PreTrainedConfig, settings: Mapping[str, Any], where: str = _WHERE
) -> None:
    text = architecture.get_text_config()
    given = _as_kind_of(architecture, settings)
    if "rope_scaling" in given and "rope_parameters" in vars(architecture):  # Its older name.
        scaling = given.pop("rope_scaling") or {"rope_type": "default"}
        given["rope_parameters"] = {**scaling, **given.get("rope_parameters", {})}
    for key, value in given.items():
        if _set_rotary(text, key, value):
            continue
        _require_setting(architecture, key, where)
        current = getattr(architecture, key, None) if isinstance(value, Mapping) else None
        if isinstance(current, PreTrainedConfig):
            override(current, _of_part(architecture, key, value), f"{where}.{key}")
        elif isinstance(current, Mapping):
            setattr(architecture, key, _merged(current, value))
        else:
            setattr(architecture, key, value)
    if types := vars(architecture).get("layer_types"):  # It has an entry for each layer.
        count = architecture.num_hidden_layers
        architecture.layer_types = [types[index % len(types)] for index in range(count)]


def loss_weights(settings: Mapping[str, Any]) -> list[str]:
    """The keys that ask for a further loss, such as `router_aux_loss_coef`."""
    given = dict(leaves(_as_kind_of(None, settings)))
    if any(path[-1] == _BALANCE_SWITCH and not value for path, value in given.items()):
        return []
    return [".".join(path) for path, on in given.items() if on and _LOSS_WEIGHT.search(path[-1])]


def asks_for_balance(architecture: PreTrainedConfig) -> bool:
    parts = (architecture, architecture.get_text_config())
    return any(getattr(part, _BALANCE_SWITCH, False) for part in parts)


def _as_kind_of(current: Any, value: Any) -> Any:
    """Quoted numbers and truth values without their quotes, unless the setting is text."""
    if isinstance(value, Mapping):
        return {key: _as_kind_of(_part(current, key), item) for key, item in value.items()}
    if isinstance(value, list):
        first = current[0] if isinstance(current, list | tuple) and current else None
        return [_as_kind_of(first, item) for item in value]
    if isinstance(value, str) and not isinstance(current, str):
        if _NUMBER.fullmatch(word := value.strip().lower()):
            value = float(word) if "." in word or "e" in word else int(word)
        else:
            value = {"true": True, "false": False}.get(word, value)
    if {type(current), type(value)} == {int, float} and value % 1 == 0:
        return type(current)(value)
    return value


def _part(whole: Any, key: str) -> Any:
    if isinstance(whole, PreTrainedConfig):  # Not getattr, which raises if layers differ in it.
        return vars(whole).get(whole.attribute_map.get(key, key))
    return whole.get(key) if isinstance(whole, Mapping) else None


def _merged(current: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(current)
    for key, value in change.items():
        is_map = isinstance(value, Mapping) and isinstance(current.get(key), Mapping)
        merged[key] = _merged(current[key], value) if is_map else value
    if "rope_type" in current and "type" in change:  # Its name in `rope_scaling`.
        merged["rope_type"] = change["type"]
    return merged


def _of_part(whole: PreTrainedConfig, name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """DBRX's files have `rope_theta` in `attn_config`, and its class reads the whole model's."""
    return {
        key: value
        for key, value in settings.items()
        if name != "attn_config" or not _set_rotary(whole, key, value)
    }


def _set_rotary(architecture: PreTrainedConfig, key: str, value: Any) -> bool:
    """`rope_theta` and its kin are not attributes. They go where the constructor puts them."""
    if not isinstance(value, int | float) or not getattr(architecture, "rope_parameters", None):
        return False
    places = list(_rotary_places(architecture, key)) if re.search("rope|rotary", key) else []
    for *layer_type, name in places:
        owner: Any = architecture.rope_parameters
        if (owner := owner.get(*layer_type) if layer_type else owner) is not None:
            owner[name] = float(value)
    if places and hasattr(architecture, key):
        setattr(architecture, key, value)
    return bool(places)


def _rotary_places(architecture: PreTrainedConfig, key: str) -> Iterator[tuple[str, ...]]:
    with suppress(Exception):  # It is another kind of setting.
        arguments: dict[str, Any] = {key: _TRACER}
        traced = type(architecture)(**arguments).rope_parameters
        yield from (path for path, value in leaves(traced) if value == _TRACER)


def _require_taken(
    architecture: PreTrainedConfig, stock: PreTrainedConfig, settings: Mapping[str, Any], where: str
) -> None:
    """A config keeps whatever it does not know, so a misspelt setting would do nothing."""
    for key, value in settings.items():
        if _set_rotary(architecture.get_text_config(), key, value) or key not in vars(architecture):
            continue
        _require_setting(stock, key, where)
        inner, stock_inner = _part(architecture, key), _part(stock, key)
        if isinstance(value, Mapping) and isinstance(inner, PreTrainedConfig):
            own = stock_inner if type(stock_inner) is type(inner) else type(inner)()
            _require_taken(inner, own, _of_part(architecture, key, value), f"{where}.{key}")


def _require_setting(architecture: PreTrainedConfig, key: str, where: str) -> None:
    if key in vars(architecture) or hasattr(architecture, key) or key in SPECIAL_TOKENS:
        return
    known = [*architecture.to_dict(), *architecture.attribute_map]
    hint = did_you_mean(key, known)
    for name in architecture.sub_configs:
        if hasattr(getattr(architecture, name, None), key):
            hint = f"; did you mean {name}.{key}?"
            break
    raise invalid(
        f"{where}.{key} is not a setting of {architecture.model_type} models{hint}",
        f"use the attributes of transformers' {type(architecture).__name__}",
    )
