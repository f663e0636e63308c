"""Small configs in the two imported formats, and a way to read variations of them."""

import json

from trainwright.config.documents import Document, read_override
from trainwright.config.read import interpret
from trainwright.config.trees import merge
from trainwright.train.plan.build import Disk

FOUNDRY = {
    "variables": {"corpus": "shards", "length": 64},
    "max_seq_len": "${variables.length}",
    "model": {
        "name": "mpt_causal_lm",
        "d_model": 32,
        "n_heads": 4,
        "n_layers": 2,
        "vocab_size": 320,
        "max_seq_len": "${max_seq_len}",
        "attn_config": {"attn_impl": "triton"},
    },
    "tokenizer": {"name": "bytes"},
    "train_loader": {
        "name": "text",
        "num_workers": 8,
        "dataset": {"local": "${variables.corpus}", "split": "train", "shuffle": True},
    },
    "optimizer": {"name": "decoupled_adamw", "lr": 2e-3, "weight_decay": 1e-4},
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "10ba", "alpha_f": 0.25},
    "max_duration": "200ba",
    "global_train_batch_size": 16,
    "precision": "fp32",
}

FINETUNING = {
    "model": {"name": "hf_causal_lm", "pretrained_model_name_or_path": "base"},
    "train_loader": {"name": "finetuning", "dataset": {"hf_name": "json", "split": "train"}},
}

NEOX = {
    "num-layers": 2,
    "hidden-size": 32,
    "num-attention-heads": 4,
    "seq-length": 64,
    "max-position-embeddings": 64,
    "pos-emb": "rotary",
    "tokenizer-type": "CharLevelTokenizer",
    "optimizer": {"type": "Adam", "params": {"lr": 0.002, "betas": [0.9, 0.98]}},
    "train_micro_batch_size_per_gpu": 3,
    "train-iters": 250,
    "data-path": "corpus_text_document",
}


def read(*trees_and_overrides, **options):
    """Dicts stand for files, and strings are overrides."""
    trees = [json.loads(json.dumps(item)) for item in trees_and_overrides if isinstance(item, dict)]
    documents = [Document(f"file{index}.yml", tree) for index, tree in enumerate(trees)]
    overrides = [read_override(item) for item in trees_and_overrides if isinstance(item, str)]
    return interpret(documents, overrides, Disk(**options))


def config_of(*trees_and_overrides, **options):
    reading = read(*trees_and_overrides, **options)
    assert errors(reading) == []
    return reading.config


def errors(outcome):
    return [finding.summary for finding in outcome.findings if finding.severity == "error"]


def notices(outcome):
    return " | ".join(item.summary for item in outcome.findings if item.severity != "error")


def finetuning(**dataset):
    """The llm-foundry config, with a hub model and a finetuning loader."""
    return merge(FOUNDRY | FINETUNING, {"train_loader": {"dataset": dataset}})


def write(path, tree):
    path.write_text(json.dumps(tree))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_base_model(folder):
    """A tiny GPT-2 with 64 positions, as a user's downloaded model would lie."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from trainwright.tokens.tokenizer import load_tokenizer

    torch.manual_seed(0)
    shape = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 64, "vocab_size": 257}
    GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=256, eos_token_id=256)).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return folder
