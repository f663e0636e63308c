"""What trainwright 0.1.0 stored, which `released/README.md` lists, opens and goes on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from trainwright.cli.main import main
from trainwright.train.config import load
from trainwright.train.config.documents import is_override
from trainwright.train.plan import Machine, Request, make_plan

RELEASED = Path(__file__).with_name("released")
RUNS = json.loads((RELEASED / "commands/runs.json").read_text())


@pytest.fixture
def _beside_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "commands", tmp_path / "commands"))
    Path("runs").rename("trainwright-runs")


def plan_of(name, *more):
    words = [*RUNS[name]["command"], *more]
    is_quick = words[0] == "--model"
    named = {"model": words[1], "data": (words[3],)} if is_quick else {"files": (words[0],)}
    return make_plan(Request(**named, overrides=tuple(filter(is_override, words))), Machine())


def go_on(name, *more):
    """What the ranks say when the same command is given again, which has to find its run."""
    plan = plan_of(name, *more)
    assert plan.report.status != "failed", plan.findings
    assert plan.config.out == RUNS[name]["out"]
    said = Run(plan.config, plan.config.out).succeed().output()
    assert "resuming from" in said
    return " ".join(said.split())


def losses(name):
    return list(metrics(RUNS[name]["out"], "loss").values())


def test_a_released_run_verifies_exports_and_ends_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "run", tmp_path / "run").parent)
    shutil.copy(RELEASED / "data.jsonl", tmp_path)
    monkeypatch.setenv("TRAINWRIGHT_CACHE", str(tmp_path))

    assert main(["verify", "run"]) == main(["export", "run", "model"]) == 0
    exported = dict(AutoModelForCausalLM.from_pretrained("model").named_parameters())
    tiny.assert_identical(exported, tiny.stored_weights(Path("run/checkpoints/step-2")))
    assert AutoTokenizer.from_pretrained("model").chat_template

    config = replace(load(Path("run/run-config.json")), stop_every=None, export=None)
    said = Run(config, "run").succeed().output()

    assert "resuming from" in said and "changed config" not in said
    for key in ("loss", "eval_loss", "grad_norm", "lr", "tokens"):
        released = metrics(RELEASED / "finished", key)
        assert metrics("run", key) == pytest.approx(released, abs=1e-4), key


@pytest.mark.usefixtures("_beside_the_runs")
@pytest.mark.parametrize(
    "name", ["llm-foundry", "GPT-NeoX", "written config", "finetuning", "LoRA"]
)
def test_the_same_command_goes_on_to_the_same_losses(name):
    assert "warning" not in go_on(name)
    assert losses(name) == pytest.approx(RUNS[name]["losses"], abs=1e-4)


@pytest.mark.usefixtures("_beside_the_runs")
def test_every_checkpoint_verifies_and_an_adapter_exports():
    assert [main(["verify", run["out"]]) for run in RUNS.values()] == [0] * len(RUNS)
    assert main(["export", RUNS["LoRA"]["out"], "merged"]) == 0
    merged, base = (AutoModelForCausalLM.from_pretrained(name) for name in ("merged", "base"))
    pairs = zip(merged.named_parameters(), base.parameters(), strict=True)
    changed = [name for (name, weight), other in pairs if not weight.equal(other)]
    assert changed == ["model.layers.0.self_attn.v_proj.weight"]


def test_the_directory_of_a_failed_job_is_explained(capsys):
    assert main(["explain", str(RELEASED / "failed"), "--json"]) == 0
    first = json.loads(capsys.readouterr().out)["findings"][0]
    assert (first["cause"], first["ranks"]) == ("open-files-limit", [1])
