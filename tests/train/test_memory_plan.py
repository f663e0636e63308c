"""What a plan says of memory. `benchmarks/train_memory.py` sets it beside real steps."""

import json
import re

import pytest

from tests.config.samples import notices, write
from trainwright.cli.main import main
from trainwright.train.plan import Machine, Request, make_plan
from trainwright.train.plan import memory as sizing
from trainwright.train.plan import trace as rehearsal

GIB = 1 << 30
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.fixture(autouse=True)
def _with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"train": "elsewhere", "seq_len": 4096, "task": "pretrain"}
    write(tmp_path / "run.yaml", {"model": {"type": "llama", "settings": LLAMA_8B}, "data": data})


def plan_for(ranks, gib, *overrides):
    request = Request(files=("run.yaml",), overrides=overrides, dry_run=True)
    return make_plan(request, Machine.described(gib * GIB, ranks, min(ranks, 8)))


def test_another_machine_is_planned_for_and_this_one_is_not_judged(capsys):
    words = ["train", "run.yaml", "precision=bf16", "parallel=fsdp", "out=run.yaml/run"]
    words += ["log.trackers.wandb={}", "--dry-run", "--nproc-per-node=8", "--gpu-memory=80gb"]

    assert main([*words, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert main(words) == 0
    shown = " ".join(capsys.readouterr().out.split())

    memory, share = report["memory"], 4 * report["plan"]["parameters"] // 8
    assert [finding["cause"] for finding in report["findings"]] == ["file-not-found"]
    assert [memory[part] for part in ("weights", "gradients", "optimizer", "saving")] == [
        share * times for times in (1, 1, 2, 3 * 8)
    ]
    assert memory["estimated"] == 4 * share + memory["activations"] + memory["allowance"]
    assert (memory["available"], memory["untraced"]) == (80 * GIB, None)
    assert "8 on 80 GiB GPUs, FSDP2, bf16" in shown and "89.7 GiB of host memory" in shown


@pytest.mark.parametrize(
    ("ranks", "gib", "overrides", "cheapest"),
    [
        (8, 80, ["parallel=fsdp", "batch.micro=4"], "add batch.micro=auto ("),
        (8, 80, [], "add parallel.strategy=fsdp ("),
        (8, 32, ["parallel=fsdp"], "add parallel.activation_checkpointing=true ("),
        (1, 40, [], "use 8 such GPUs with parallel.strategy=fsdp parallel.activation_"),
    ],
)
@pytest.mark.slow
def test_a_job_that_does_not_fit_is_told_the_cheapest_change_that_does(
    ranks, gib, overrides, cheapest
):
    error = plan_for(ranks, gib, *overrides).report.findings[0]

    assert (error.cause, error.severity) == ("gpu-oom", "error")
    assert error.fixes[0].text.startswith(cheapest)
    mended = plan_for(8, gib, *overrides, *re.findall(r"\S+=\w+", error.fixes[0].text))
    assert mended.report.status == "warning" and mended.memory.total <= gib * GIB


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.lora=8"],
        ["parallel={strategy: hybrid, shard_size: 2, reshard_after_forward: false}"],
        ["parallel={strategy: fsdp, activation_checkpointing: true}", "batch=4"],
    ],
)
def test_five_blocks_stand_for_all(overrides, monkeypatch):
    overrides = ["model.settings.num_hidden_layers=9", "model.settings.vocab_size=999", *overrides]
    thinned = plan_for(4, 800, *overrides).memory
    monkeypatch.setattr(rehearsal, "_NEIGHBOURS", 100)
    monkeypatch.setattr(sizing, "_TRACED", {})

    whole = plan_for(4, 800, *overrides).memory

    assert not whole.untraced and thinned.state == whole.state
    assert thinned.activations == pytest.approx(whole.activations, rel=0.001)


@pytest.mark.parametrize("overrides", [[], ["model.lora=16"], ["parallel=fsdp"]])
def test_where_the_trace_fails_a_formula_stands_in_and_says_so(overrides, monkeypatch):
    traced = plan_for(8, 800, *overrides).memory
    monkeypatch.delattr(rehearsal, "FakeTensorMode")
    monkeypatch.setattr(sizing, "_TRACED", {})

    plan = plan_for(8, 800, *overrides)

    assert "a formula's estimate, since tracing a step failed with NameError" in notices(plan)
    assert plan.memory.state == pytest.approx(traced.state, rel=1e-4)
    assert traced.total <= plan.memory.total <= 1.3 * traced.total


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--gpu-memory=40gb"], "goes with --dry-run"),
        (["--dry-run", "--gpu-memory=40"], "a size such as 40gb"),
        (["--dry-run", "--gpu-memory=lots"], "a size such as 40gb"),
        (["--dry-run", "--gpu-memory=40G", "--nproc-per-node=gpu"], "number of GPUs"),
    ],
)
def test_a_machine_that_is_badly_described_is_refused(words, phrase, capsys):
    assert main(["train", "run.yaml", *words]) == 2
    assert phrase in " ".join(capsys.readouterr().err.split())
