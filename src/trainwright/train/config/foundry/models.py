"""llm-foundry's `model` and `tokenizer`."""

from __future__ import annotations

from dataclasses import replace

from trainwright.findings.text import did_you_mean
from trainwright.train.config.foundry.mpt import read_mpt
from trainwright.train.config.keys import KERNEL, Keys
from trainwright.train.config.schema import Lora, Model, Tokenizer
from trainwright.train.config.values import Count, Fraction, Positive, Regex

_OTHER_FAMILIES = {
    "hf_t5": "is T5, an encoder-decoder model",
    "hf_prefix_lm": "is a prefix LM",
    **dict.fromkeys(("contrastive_lm", "finetune_embedding_model"), "is an embedding model"),
    **dict.fromkeys(
        ("openai_causal_lm", "openai_chat", "fmapi_causal_lm", "fmapi_chat"), "wraps an API"
    ),
}


def read_model(root: Keys) -> Model:
    keys = root.section("model")
    name = keys.need("name", str, "mpt_causal_lm")
    if name not in ("hf_causal_lm", "mpt_causal_lm"):
        hint = did_you_mean(name, ["hf_causal_lm", "mpt_causal_lm"])
        reason = f"{name} {_OTHER_FAMILIES.get(name, f'is not a known model{hint}')}"
        keys.refuse("name", reason, "use a causal LM: hf_causal_lm or mpt_causal_lm")
        keys.abandon(f"belongs to {name}, which is not supported")
        return Model()
    keys.ignore("init_device", "where weights are first built does not change them")
    keys.ignore("use_train_metrics additional_*_metrics", "the loss is the one metric reported")
    keys.unsupported("master_weights_dtype", "16-bit master weights", "fp32", "float32")
    keys.unsupported("z_loss", "an extra loss on the logits", 0)
    resize = keys.take("allow_embedding_resizing", bool, False)
    optimizer = root.section("optimizer")
    if name == "mpt_causal_lm":
        optimizer.unsupported("disable_grad param_groups", "patterns over MPT's parameter names")
        root.unsupported("lora", "LoRA on MPT's own modules")
        return replace(read_mpt(keys), resize_embeddings=resize)
    return replace(
        _read_hub_model(keys),
        resize_embeddings=resize,
        lora=_read_lora(root, keys),
        freeze=optimizer.take("disable_grad", tuple[Regex, ...], ()),
    )


def uses_sequence_id(root: Keys) -> bool:
    """Whether attention stays within each document of a row."""
    keys = root.section("model")
    if (name := keys.tree.get("name")) not in ("hf_causal_lm", "mpt_causal_lm"):
        return False
    owner = keys.section("config_overrides") if name == "hf_causal_lm" else keys
    return bool(owner.section("attn_config").take("attn_uses_sequence_id", bool, False))


def read_tokenizer(root: Keys) -> Tokenizer:
    keys = root.section("tokenizer")
    name = keys.need("name", str, None)
    if name == "tiktoken":
        keys.refuse("name", "tiktoken is not supported", "name a Hugging Face tokenizer")
    options = keys.section("kwargs")
    options.ignore("use_auth_token token", "your hub login is used wherever there is one")
    return Tokenizer(name=name, options=options.rest())


def _read_hub_model(keys: Keys) -> Model:
    keys.ignore("use_auth_token", "your hub login is used wherever there is one")
    keys.ignore("use_flash_attention_2 attn_implementation attention_patch_type", KERNEL)
    keys.ignore("should_save_peft_only", "callbacks.hf_checkpointer decides what is exported")
    keys.unsupported("load_in_8bit", "8-bit weights")
    overrides = keys.section("config_overrides")
    overrides.ignore("use_cache init_device", "it does not change training")
    attention = overrides.section("attn_config")
    attention.ignore("attn_impl", KERNEL)
    attention.unsupported("prefix_lm", "a prefix LM")
    settings = overrides.rest()
    if changed := attention.rest():
        settings["attn_config"] = changed
    return Model(
        name=keys.need("pretrained_model_name_or_path", str, None),
        settings=settings,
        pretrained=keys.take("pretrained", bool, True),
        trust_remote_code=keys.take("trust_remote_code", bool, False),
    )


def _read_lora(root: Keys, model: Keys) -> Lora | None:
    adapter = model.take("pretrained_lora_id_or_path", str)
    keys = model.section("peft_config")
    if not keys.tree:
        keys = root.section("lora").section("args")
    if not keys.tree:
        return Lora(adapter=adapter) if adapter else None
    keys.choose("peft_type", ["LORA"], "LORA", "adapter")
    keys.choose("task_type", ["CAUSAL_LM"], "CAUSAL_LM", "task")
    return Lora(  # The defaults are peft's.
        rank=keys.take("r", Count, 8),
        alpha=keys.take("lora_alpha", Positive, 8.0),
        dropout=keys.take("lora_dropout", Fraction, 0.0),
        targets=keys.take("target_modules", str | tuple[str, ...]),
        options=keys.rest(),
        adapter=adapter,
    )
