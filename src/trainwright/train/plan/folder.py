"""The default folder: a command finds its run again, unless what it learns has changed."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from trainwright.train.checkpoint.state import is_free
from trainwright.train.config import Config
from trainwright.train.config.codec import encode
from trainwright.train.plan.model import Request

_RUNS = Path("trainwright-runs")
_WHAT_IS_LEARNED = ("model", "tokenizer", "data", "duration", "optimizer", "schedule", "seed")
_SOURCE = "path format remote split options part weight repeat choose preprocess label"
# The keys of the config's format 1, which users' folders are named after. Never add to them.
_FIRST_KEYS = {
    "": "model tokenizer data batch duration optimizer schedule precision seed",
    "model": "name type settings vocab_multiple pretrained revision trust_remote_code"
    " resize_embeddings init weights lora freeze",
    "model.init": "distribution std fan output_scale embedding_std",
    "model.lora": "rank alpha dropout targets options adapter",
    "tokenizer": "name options",
    "data": "train eval holdout task seq_len shuffle seed drop_last epoch_size epoch_batches"
    " cache_limit token_dtype mask_eos_loss mask_pad_loss document_weighting train_on_responses"
    " train_on_prompts prompt_style overlong packing_ratio",
    "data.train": _SOURCE,
    "data.eval": _SOURCE,
    "data.isolate_documents": "after before",
    "optimizer": "name lr betas eps weight_decay decay clip groups",
    "optimizer.groups": "match lr weight_decay",
    "schedule": "name warmup warmup_from until start final floor timescale limit cooldown",
}
# Format 1's value for each of those whose default has changed.
_FIRST_DEFAULTS = {"data.overlong": "cut"}


def default_out(request: Request, config: Config) -> str:
    name = config.name or (Path(request.files[0]).stem if request.files else request.model) or ""
    label = re.sub(r"[^\w.-]+", "-", Path(name).name)[:60].lstrip(".-") or "run"
    return str(_RUNS / f"{label}-{digest(config)}")


def digest(config: Config) -> str:
    tree = _hashed(encode(config), encode(config, brief=True))
    first = [tree["batch"]["size"], *(tree[name] for name in _WHAT_IS_LEARNED)]
    later = [{name: tree[name]} for name in sorted(tree) if name not in _FIRST_KEYS[""].split()]
    return hashlib.sha256(json.dumps(first + later, sort_keys=True).encode()).hexdigest()[:6]


def _hashed(value: Any, given: Any, path: str = "") -> Any:
    """Format 1's keys, and later ones only where they are `given` and bear on what is learned."""
    if path not in _FIRST_KEYS or not isinstance(value, dict | list):
        return _FIRST_DEFAULTS.get(path, value) if given is None else value
    if isinstance(value, list):
        return [_hashed(item, given[index], path) for index, item in enumerate(value)]
    keys = {name: f"{path}.{name}".lstrip(".") for name in value}
    return {
        name: _hashed(value[name], (given or {}).get(name), key)
        for name, key in keys.items()
        if name in _FIRST_KEYS[path].split() or (name in (given or {}) and not is_free(key))
    }
