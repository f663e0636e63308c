"""A named model on its device, with its tokenizer and the length that it can read."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase

from trainwright.checkpoints.find import find_weights
from trainwright.config.inference import Named
from trainwright.config.schema import Lora
from trainwright.findings import TrainwrightError
from trainwright.findings.notices import note
from trainwright.models.architecture import DTYPES
from trainwright.models.lora import add_adapter, load_adapter_weights
from trainwright.models.pretrained import load_pretrained
from trainwright.storage.errors import invalid
from trainwright.storage.hub import fetching
from trainwright.tokens.tokenizer import load_tokenizer

_UNLIMITED = 1 << 20
_TO_FIT = (
    "one device holds the whole model: try --dtype bf16, a smaller --max-seq-len, "
    "or for `eval` --batch-size 1"
)
_MODEL_FILES = ["*.json", "*.safetensors", "pytorch_model*", "*.model", "*.txt", "*.jinja", "*.py"]


@dataclass(frozen=True)
class Loaded:
    name: str
    model: Any
    own_tokenizer: PreTrainedTokenizerBase | None
    length: int
    """The most tokens in one sequence."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.own_tokenizer is None:
            raise invalid(f"{self.name} has no tokenizer", "name its tokenizer with --tokenizer")
        return self.own_tokenizer


def positions_of(architecture: Any) -> int:
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    return int(positions or getattr(architecture, "max_seq_len", None) or _UNLIMITED)


def load(named: Named, device: torch.device) -> Loaded:
    """A CPU computes in fp32 unless told otherwise, since it only emulates most 16-bit work."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    name, trusted = named.name, named.trust_remote_code
    if named.revision:
        with fetching(name):
            name = snapshot_download(name, revision=named.revision, allow_patterns=_MODEL_FILES)
    dtype = named.dtype or ("fp32" if device.type == "cpu" else None)
    is_of_neox = named.neox_files and find_weights(name).kind == "GPT-NeoX"
    config = named.config or (named.neox_files if is_of_neox else ())
    model, tokenizer = load_pretrained(
        name, dtype=DTYPES[dtype] if dtype else None, config=config, trust_remote_code=trusted
    )
    if named.adapter:
        load_adapter_weights(add_adapter(model, Lora(adapter=named.adapter)), named.adapter)
    if named.tokenizer.name:
        options = {"trust_remote_code": True} if trusted else {}
        tokenizer = load_tokenizer(named.tokenizer.name, **options | dict(named.tokenizer.options))
    positions = positions_of(model.config)
    if (named.max_seq_len or 0) > positions:
        note(f"{named.name} reads at most {positions:,} tokens, and not {named.max_seq_len:,}")
    length = min(named.max_seq_len or positions, positions)
    return Loaded(named.label or named.name, model.to(device).eval(), tokenizer, length)


def device_named(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise invalid(f"the device {name} cannot be used: {reason}", "try --device cpu") from None
    return device


def require_known(model: Any, largest_token: int) -> None:
    if largest_token >= (rows := model.config.get_text_config().vocab_size):
        raise invalid(
            f"the tokenizer gives the id {largest_token:,}, and the model has only {rows:,} tokens",
            "name the tokenizer that the model was trained with",
        )


@contextmanager
def explaining_memory(fix: str = _TO_FIT) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        summary = ". ".join(str(error).split(". ")[:3])
        raise TrainwrightError(summary, cause="gpu-oom", fix=fix) from None
