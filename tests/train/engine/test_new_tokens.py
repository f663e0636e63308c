"""Under LoRA, the tokens that the base model never learned are trained."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from tests.train.engine.test_export import LORA, assert_holds_what_was_learned, save_pretrained
from trainwright.cli.main import main
from trainwright.config import load
from trainwright.models import model_config
from trainwright.models.architecture import tokens_to_train
from trainwright.tokens.tokenizer import load_tokenizer, open_tokenizer

NEW_END = {"name": "bytes", "options": {"eos_token": "<|end|>"}}  # It becomes token 257.
TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


def with_new_end(examples, base, lora=LORA, **sections):
    model = {"name": base, "resize_embeddings": True, "lora": lora}
    return tiny.config(examples, model=model, tokenizer=NEW_END, **sections)


@pytest.mark.parametrize(
    ("kind", "rows", "lora"),
    [
        ("gemma2", 257, LORA),  # Tied, and scaled.
        ("phi", 257, LORA),  # Untied, with a bias.
        ("llama", 300, {**LORA, "targets": ["q_proj", "lm_head"]}),  # With rows to spare.
    ],
)
def test_a_new_token_is_learned_and_exported_both_ways(kind, rows, lora, examples, tmp_path):
    base = save_pretrained(tmp_path / "base", kind, vocab_size=rows)
    config = with_new_end(examples, base, lora, export={})

    Run(config, tmp_path).succeed()
    assert main(["export", str(tmp_path), str(tmp_path / "adapter"), "--adapter"]) == 0

    stored = tiny.stored_weights(tmp_path / "checkpoints/step-10")
    changes = [change for key, change in stored.items() if key.endswith("lora_rows")]
    assert [change.shape for change in changes] == [(1, 32)] * (1 if kind == "gemma2" else 2)
    assert changes[-1].abs().mean() > 1e-3
    assert not any(".layers." in key and ".lora_" not in key for key in stored)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for model in (merged, adapted):
        assert_holds_what_was_learned(model, config, tmp_path)
    old = AutoModelForCausalLM.from_pretrained(base).get_input_embeddings().weight[:257]
    assert torch.equal(merged.get_input_embeddings().weight[:257], old)


@pytest.fixture(scope="module")
def alone(examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    base = save_pretrained(folder / "base", "qwen3")
    return base, Run(with_new_end(examples, base), folder).succeed().out


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_it_is_learned_alike_on_two_ranks_and_across_a_resume(strategy, alone, examples, tmp_path):
    base, out = alone
    for _ in range(2):
        Run(with_new_end(examples, base, parallel=strategy, stop_every=6), tmp_path, 2).succeed()

    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path, key) == pytest.approx(metrics(out, key), rel=3e-4)


def test_an_adapter_with_new_tokens_trains_on_and_exports_them(alone, examples, tmp_path):
    base, out = alone
    assert main(["export", str(out), str(tmp_path / "adapter"), "--adapter"]) == 0
    config = with_new_end(examples, base, {"adapter": str(tmp_path / "adapter")}, export={})

    Run(config, tmp_path).succeed()

    assert metrics(tmp_path, "eval_loss")[0] == pytest.approx(metrics(out, "eval_loss")[10])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_holds_what_was_learned(exported, config, tmp_path)


@pytest.mark.parametrize(
    ("ends", "data", "options", "expected"),
    [
        (256, {}, {}, [257]),
        ([256, 257], {}, {}, []),
        (256, {"task": "pretrain"}, {}, []),
        (256, {"prompt_style": "plain"}, {}, []),
        (256, {}, {"trainable_token_indices": None}, []),
    ],
)
def test_a_templates_tokens_are_new_to_a_model_that_stops_at_none_of_them(
    ends, data, options, expected, tmp_path
):
    base = save_pretrained(tmp_path, "llama", vocab_size=300, eos_token_id=ends)
    reserved = ["<|end|>", "<|spare|>"]
    tokenizer = load_tokenizer(base, extra_special_tokens=reserved, chat_template=TEMPLATE)
    tokenizer.save_pretrained(base)
    model = {"name": base, "lora": {"options": options}}
    config = tiny.config(model=model, tokenizer={}, data=data)

    assert tokens_to_train(config, model_config(config), open_tokenizer(config)) == expected


def test_the_markers_of_another_template_are_new_although_it_ends_as_the_model_does(tmp_path):
    base = save_pretrained(tmp_path, "llama", vocab_size=300, eos_token_id=256)
    load_tokenizer(base, extra_special_tokens=["<|end|>", "<|spare|>"]).save_pretrained(base)
    options = {"chat_template": TEMPLATE + "{{ eos_token }}"}
    config = tiny.config(model={"name": base, "lora": 2}, tokenizer={"options": options})

    assert tokens_to_train(config, model_config(config), open_tokenizer(config)) == [257]


def test_a_released_run_goes_on_and_begins_to_train_its_stop_token(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released"), tmp_path / "released"))
    monkeypatch.chdir("commands")
    stops_elsewhere = json.loads(Path("base/config.json").read_text()) | {"eos_token_id": 0}
    Path("base/config.json").write_text(json.dumps(stops_elsewhere))
    released = json.loads(Path("runs.json").read_text())["LoRA"]
    out = Path("runs", Path(released["out"]).name)

    Run(replace(load(out / "run-config.json"), export=None), out).succeed()

    assert metrics(out, "loss")[3] == pytest.approx(released["losses"][2], abs=1e-4)
    stored = tiny.stored_weights(out / "checkpoints/step-4")
    assert any(key.endswith("lora_rows") and rows.any() for key, rows in stored.items())
