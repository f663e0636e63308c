"""Open the tokenizer that a config names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainwright.tokens.tokenizer import load_tokenizer
from trainwright.train.config.schema import Config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def open_tokenizer(config: Config) -> PreTrainedTokenizerBase | None:
    """None where a model built from settings trains on tokens, with no tokenizer named."""
    wanted, model = config.tokenizer, config.model
    options = {"trust_remote_code": True} if model.trust_remote_code else {}
    if wanted.name:
        return load_tokenizer(wanted.name, **{**options, **wanted.options})
    if model.name:
        return load_tokenizer(
            model.name, **{**options, "revision": model.revision, **wanted.options}
        )
    return None
