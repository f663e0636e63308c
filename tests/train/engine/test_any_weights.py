"""A run starts from weights of any kind, named as the model or as `model.weights`."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.checkpoints import foreign
from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from tests.train.engine.test_export import held_out_loss, save_pretrained
from trainwright.cli.main import main
from trainwright.findings import TrainwrightError
from trainwright.models.build import build_model
from trainwright.models.pretrained import load_pretrained, with_local_model
from trainwright.models.shards import rounded
from trainwright.tokens.tokenizer import load_tokenizer

SHORT = {"duration": "2 steps", "evaluation": {"every": "2 steps"}}


def first_weights(**model):
    config = with_local_model(tiny.config(model=model))
    built = build_model(config, load_tokenizer("bytes"))
    list(built.materialize())
    assert built.model.config.dtype == torch.bfloat16  # The base's, in which it will be exported.
    return built.model.state_dict()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("base"), "llama", torch.bfloat16)


def test_a_neox_checkpoint_finetunes_sharded_and_resumes_without_it(examples, tmp_path):
    foreign.write_neox(saved := tmp_path / "neox", ranks=2)
    original, _ = load_pretrained(str(saved))
    settings = {**original.config.to_diff_dict(), "vocab_size": 384}
    for derived in ("model_type", "transformers_version", "architectures", "dtype"):
        del settings[derived]
    model = {"type": "gpt_neox", "settings": settings, "weights": str(saved)}
    config = tiny.config(examples, model=model, parallel="fsdp", stop_every=1, **SHORT)
    Run(config, out := tmp_path / "run", 2).succeed()
    original.resize_token_embeddings(384)
    assert metrics(out, "eval_loss")[0] == pytest.approx(held_out_loss(original, config), abs=1e-5)

    shutil.rmtree(saved)
    assert "resuming" in Run(config, out).succeed().output()


def test_lora_on_a_converted_model_needs_neither_it_nor_the_cache(examples, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINWRIGHT_CACHE", str(tmp_path / "cache"))
    torch.save(foreign.mpt({"rope": True})[0], saved := tmp_path / "saved.pt")
    config = tiny.config(examples, model={"name": str(saved), "lora": 4}, **SHORT)
    out = Run(config, tmp_path / "run").succeed().out
    before, after = metrics(out, "eval_loss").values()
    assert held_out_loss(load_pretrained(str(saved))[0], config) == pytest.approx(before, abs=1e-5)

    saved.unlink()
    shutil.rmtree(tmp_path / "cache")
    assert held_out_loss(load_pretrained(str(out))[0], config) == pytest.approx(after, abs=1e-5)


@pytest.mark.slow
def test_a_resumed_run_still_exports_in_the_dtype_of_its_first_weights(base, examples, tmp_path):
    model = {**tiny.model(), "weights": base}
    config = tiny.config(examples, model=model, stop_every=1, export={}, **SHORT)
    for _ in range(2):
        Run(config, tmp_path).succeed()
    assert load_pretrained(str(tmp_path / "model"))[0].dtype == torch.bfloat16


def test_an_adapter_is_merged_wherever_weights_are_named(base, tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = get_peft_model(plain, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    adapted.save_pretrained(adapter := str(tmp_path / "adapter"))
    merged = adapted.merge_and_unload().state_dict()

    tiny.assert_identical(first_weights(name=adapter), merged)
    tiny.assert_identical(first_weights(**tiny.model(), weights=adapter), merged)
    assert main(["export", adapter, str(tmp_path / "out")]) == 0
    model, tokenizer = load_pretrained(str(tmp_path / "out"))
    expected = {name: rounded(name, weight, torch.bfloat16) for name, weight in merged.items()}
    tiny.assert_identical(model.state_dict(), expected)
    assert tokenizer.encode("hi") == list(b"hi")


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (tiny.model("mistral"), "model_type is llama there and mistral here"),
        (tiny.model(num_attention_heads=4, num_key_value_heads=2), "heads is 2 there and 4 here"),
        (tiny.model(intermediate_size=64), "down_proj.weight has another shape there"),
        (tiny.model(num_hidden_layers=1), "layers.1.input_layernorm.weight is absent here"),
        (tiny.model(num_hidden_layers=3), "layers.2.input_layernorm.weight is absent there"),
        (tiny.model(vocab_size=4000), "257 tokens there and 4,000 here"),
    ],
)
def test_weights_of_another_model_are_refused(model, said, base):
    with pytest.raises(TrainwrightError, match=said):
        first_weights(**model, weights=base)


def test_the_plan_reads_a_checkpoint_that_is_named_as_the_model(examples, tmp_path, capsys):
    torch.save(foreign.mpt({"rope": True}, max_seq_len=64)[0], saved := tmp_path / "saved.pt")
    command = ["train", "--model", str(saved), "--data", str(examples), "--dry-run", "--json"]
    assert main(command) == 1
    assert "holds no tokenizer" in json.loads(capsys.readouterr().out)["findings"][0]["summary"]
    assert main([*command, "tokenizer=bytes"]) == 0
    plan = json.loads(capsys.readouterr().out)["plan"]
    assert plan["parameters"] == load_pretrained(str(saved))[0].num_parameters()
