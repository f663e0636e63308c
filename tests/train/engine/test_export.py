"""Finetune a pretrained model, with and without LoRA, and load what is exported."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModelForCausalLM
from torch.nn.utils import parameters_to_vector
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from trainwright.cli.main import main
from trainwright.models import model_config
from trainwright.models.convert import remove_secrets
from trainwright.storage.files import locked
from trainwright.tokens.tokenizer import load_tokenizer, open_tokenizer
from trainwright.train.batches.feed import Feed

LORA = {"rank": 4, "alpha": 64}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_pretrained(folder, kind, dtype=torch.float32, **settings):
    config = tiny.config(model=tiny.model(kind, **settings))
    tokenizer = open_tokenizer(config)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(model_config(config, tokenizer), dtype=dtype).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def held_out_loss(model, config):
    (batches,) = Feed(config, open_tokenizer(config)).evaluation(packed=False).values()
    batches = list(batches)
    with torch.no_grad():
        losses = [
            F.cross_entropy(model(b.input_ids).logits.mT.float(), b.targets, reduction="sum")
            for b in batches
        ]
    return float(sum(losses)) / sum(batch.loss_tokens for batch in batches)


def assert_holds_what_was_learned(model, config, out, tolerance=1e-5):
    losses = metrics(out, "eval_loss")
    assert losses[10] < losses[0] - 0.02
    assert held_out_loss(model, config) == pytest.approx(losses[10], abs=tolerance)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("base"), "gpt2")


@pytest.fixture(scope="module")
def lora_run(base, examples, tmp_path_factory):
    config = tiny.config(examples, model={"name": base, "lora": LORA}, export={})
    return config, Run(config, tmp_path_factory.mktemp("lora")).succeed().out


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("gemma2", torch.bfloat16), ("mixtral", torch.float32), ("gpt_neox", torch.float16)],
)
def test_a_sharded_finetune_starts_as_the_model_and_exports_what_it_learned(
    kind, dtype, examples, tmp_path
):
    base = save_pretrained(tmp_path / "base", kind, dtype)
    config = tiny.config(
        examples,
        model=base,
        tokenizer={},
        parallel="fsdp",
        export={},
        evaluation={"prompts": ["7 loss?"]},
    )

    said = Run(config, tmp_path, 2).succeed().output(0)

    original = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    start = metrics(tmp_path, "eval_loss")[0]
    assert start == pytest.approx(held_out_loss(original, config), abs=2e-6)
    exported, loading = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(loading.values())
    assert exported.dtype == dtype
    assert main(["export", str(tmp_path), str(tmp_path / "exact"), "--dtype", "fp32"]) == 0
    exact = AutoModelForCausalLM.from_pretrained(tmp_path / "exact")
    assert_holds_what_was_learned(exact, config, tmp_path)
    widened = {name: weight.float() for name, weight in exported.state_dict().items()}
    step = torch.finfo(dtype).eps  # Each weight is rounded up or down.
    torch.testing.assert_close(widened, exact.state_dict(), rtol=step, atol=1e-7)
    assert AutoTokenizer.from_pretrained(tmp_path / "model")("hi").input_ids == [104, 105]
    (sample,) = json.loads((tmp_path / "samples.json").read_text())
    assert sample["prompt"] == "7 loss?" and sample["before"] != sample["after"]
    assert "before:" in said and "after:" in said


def test_lora_saves_only_the_adapter_and_exports_merged(lora_run):
    config, out = lora_run

    assert all(".lora_" in key for key in tiny.stored_tensors(out / "checkpoints/step-10"))
    assert_holds_what_was_learned(AutoModelForCausalLM.from_pretrained(out / "model"), config, out)


def test_an_exported_adapter_loads_in_peft_and_trains_on(lora_run, base, examples, tmp_path):
    config, out = lora_run
    adapter = tmp_path / "adapter"

    assert main(["export", str(out), str(adapter), "--adapter"]) == 0

    assert_holds_what_was_learned(AutoPeftModelForCausalLM.from_pretrained(adapter), config, out)
    model = {"name": base, "lora": {"adapter": str(adapter)}}
    Run(tiny.config(examples, model=model, duration=1), tmp_path).succeed()
    assert metrics(tmp_path, "eval_loss")[0] == pytest.approx(metrics(out, "eval_loss")[10])


@pytest.mark.parametrize(
    ("strategy", "dtype", "tolerance"),
    [("ddp", "fp32", 1e-5), ("fsdp", "fp32", 1e-5), ("fsdp", "bf16", 0.02)],
)
def test_lora_learns_the_same_on_two_ranks_and_across_a_resume(
    strategy, dtype, tolerance, lora_run, base, examples, tmp_path
):
    sections = {"model": {"name": base, "lora": LORA}, "precision": dtype, "stop_every": 6}
    parallel = {"strategy": strategy, "activation_checkpointing": True}

    for _ in range(2):
        Run(tiny.config(examples, **sections, parallel=parallel), tmp_path, 2).succeed()

    assert metrics(tmp_path, "loss") == pytest.approx(metrics(lora_run[1], "loss"), abs=tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {"lora": {**LORA, "targets": ["c_attn", "lm_head"]}},  # The head is tied.
        {"lora": {**LORA, "options": {"modules_to_save": ["lm_head"]}}},
        {"lora": {**LORA, "options": {"init_lora_weights": "pissa"}}},
        {"lora": {**LORA, "options": {"use_dora": True}}},
        {"lora": LORA, "pretrained": False},
        {"freeze": ["wte", r"h\.0"]},
    ],
)
def test_unusual_finetunes_export_what_they_learned(changes, base, examples, tmp_path):
    config = tiny.config(examples, model={"name": base, **changes}, export={})

    Run(config, tmp_path).succeed()

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_holds_what_was_learned(exported, config, tmp_path)


def test_embeddings_grow_to_a_larger_tokenizer_only_on_request(examples, tmp_path):
    base = save_pretrained(tmp_path / "base", "gpt2", vocab_size=200)
    Run(tiny.config(examples, model=base), tmp_path).fail("257 tokens", "resize_embeddings")
    config = tiny.config(
        examples, model={"name": base, "resize_embeddings": True, "lora": LORA}, export={}
    )

    Run(config, tmp_path).succeed()

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_holds_what_was_learned(exported, config, tmp_path)


def test_a_model_with_code_of_its_own_is_exported_with_it(examples, tmp_path, capsys):
    base = Path(save_pretrained(tmp_path / "base", "llama"))
    (base / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    stored = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps({**stored, "model_type": "own", "auto_map": classes})
    )
    config = tiny.config(examples, model={"name": str(base), "trust_remote_code": True}, export={})

    Run(config, tmp_path).succeed()

    shutil.rmtree(base)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    assert type(exported).__name__ == "OwnModel"
    assert_holds_what_was_learned(exported, config, tmp_path)
    again = ["export", str(tmp_path), str(tmp_path / "again")]
    assert main(again) == 1 and "--trust-remote-code" in capsys.readouterr().err
    assert main([*again, "--trust-remote-code"]) == 0


def test_export_replaces_its_own_earlier_files_and_no_others(lora_run, tmp_path):
    config, out = lora_run
    assert main(["export", str(out), str(tmp_path), "--adapter"]) == 0
    (tmp_path / "notes.txt").write_text("mine")

    assert main(["export", str(out / "checkpoints/step-10"), str(tmp_path), "--dtype=bf16"]) == 0

    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "adapter_config.json").exists()
    assert len({path.stat().st_mode for path in tmp_path.iterdir() if path.is_file()}) == 1
    exported = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert exported.dtype == torch.bfloat16
    assert_holds_what_was_learned(exported, config, out, tolerance=0.02)


@pytest.mark.parametrize("lora", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_16_bits_keep_changes_that_are_smaller_than_their_steps(examples, tmp_path, lora):
    base = save_pretrained(tmp_path / "base", "llama", torch.bfloat16)
    small = {"model": {"name": base, "lora": lora}, "optimizer": {"lr": 5e-6}, "duration": 2}
    Run(tiny.config(examples, export={}, **small), tmp_path).succeed()
    assert main(["export", str(tmp_path), str(tmp_path / "exact"), "--dtype=fp32"]) == 0
    assert main(["export", str(tmp_path / "exact"), str(tmp_path / "again"), "--dtype=bf16"]) == 0

    names = ("base", "exact", "model", "again")
    models = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in names)
    start, exact, *exports = (parameters_to_vector(model.parameters()) for model in models)

    def share_kept(weights):
        return (weights.float() - start) @ (exact - start) / (exact - start).square().sum()

    assert share_kept(exact.bfloat16()) < 0.5
    for weights in exports:
        assert weights.dtype == torch.bfloat16 and (weights == start)[exact == start].all()
        assert share_kept(weights).item() == pytest.approx(1, abs=0.15)


def test_export_refuses_clearly(lora_run, base, tmp_path, capsys):
    def refusal(checkpoint, out):
        assert main(["export", str(checkpoint), str(out)]) == 1
        return " ".join(capsys.readouterr().err.split())

    checkpoint = shutil.copytree(lora_run[1] / "checkpoints/step-10", tmp_path / "copy")
    assert "already exists" in refusal(checkpoint, base)
    assert "cannot write to" in refusal(checkpoint, checkpoint / "state.json/model")
    assert "is not a model or a checkpoint" in refusal(
        Path(__file__).parent.parent / "record", tmp_path / "new"
    )
    assert "did you mean copy" in refusal(tmp_path / "cpy", tmp_path / "new")
    (checkpoint / "__0_0.distcp").write_bytes(b"")
    assert "__0_0.distcp has 0 bytes" in refusal(checkpoint, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_export_removes_the_drafts_of_killed_exports_and_nothing_else(lora_run, tmp_path):
    killed = ["out/.export-inside", ".export-beside"]
    for name in (*killed, ".export-busy"):
        (tmp_path / name / "model").mkdir(parents=True)
    (tmp_path / ".export-mine/notes").mkdir(parents=True)

    with locked(tmp_path / ".export-busy/lock"):
        assert main(["export", str(lora_run[1]), str(tmp_path / "out")]) == 0

    assert {path.name for path in tmp_path.rglob(".export-*")} == {".export-busy", ".export-mine"}


def test_a_write_that_fails_is_an_error_and_leaves_the_earlier_export(lora_run, tmp_path, capsys):
    command = ["export", str(lora_run[1]), str(tmp_path / "out")]
    assert main(command) == 0
    before = sorted(tmp_path.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        assert main(command) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert "File too large" in " ".join(capsys.readouterr().err.split())
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("option", ["token", "use_auth_token"])
def test_a_hub_token_that_a_tokenizer_was_saved_with_is_removed(option, tmp_path):
    backend = load_tokenizer("bytes").backend_tokenizer
    TokenizersBackend(tokenizer_object=backend, **{option: "planted"}).save_pretrained(tmp_path)
    assert "planted" in (tmp_path / "tokenizer_config.json").read_text()

    remove_secrets(tmp_path)

    assert not any("planted" in path.read_text() for path in tmp_path.iterdir())
    assert AutoTokenizer.from_pretrained(tmp_path)("hi").input_ids == [104, 105]


def test_a_multimodal_model_is_exported_with_its_processor(examples, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    architecture = AutoConfig.for_model(
        "gemma3",
        text_config={**tiny.SETTINGS["gemma2"], "vocab_size": 257},
        vision_config={**vision, "num_hidden_layers": 1},
        mm_tokens_per_image=4,
    )
    base = tmp_path / "base"
    AutoModelForCausalLM.from_config(architecture).save_pretrained(base)
    files = {
        "processor_config.json": '{"auto_map": {"AutoProcessor": "own.Processor"}}',
        "preprocessor_config.json": '{"size": {"height": 32, "width": 32}}',
        "own.py": "class Processor: ...",
    }
    for name, text in files.items():
        (base / name).write_text(text)

    Run(tiny.config(examples, model=str(base), duration=1, export={}), tmp_path).succeed()

    for folder in ("model", "checkpoints/step-1/model"):
        assert {name: (tmp_path / folder / name).read_text() for name in files} == files
