"""DPO beside its definition, on any ranks, and across resumes."""

import math
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.train.batches.support import byte_tokenizer, take
from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from trainwright.models.architecture import model_config
from trainwright.tokens.example import grouped
from trainwright.train import dpo
from trainwright.train.batches.feed import Feed
from trainwright.train.dpo import DPO, Reference
from trainwright.train.mesh import World
from trainwright.train.plan import Machine, Request, make_plan
from trainwright.train.trainer import Trainer

slow = pytest.mark.slow
KEYS = ("loss", "grad_norm", "reward_margin", "eval_loss", "eval_reward_margin")


@pytest.fixture(scope="module")
def pairs(examples):
    return tiny.write_pairs(examples.with_name("pairs.jsonl"))


@pytest.fixture(scope="module")
def configured(pairs):
    """Seven pairs are held out and five make a step, so some rank always has fewer."""
    return partial(tiny.config, pairs, model=tiny.WITH_DROPOUT, batch={"size": 5}, duration=6)


@pytest.fixture(scope="module")
def unbroken(configured, tmp_path_factory):
    return Run(configured(), tmp_path_factory.mktemp("unbroken")).succeed().out


def save_model(folder, seed):
    torch.manual_seed(seed)
    architecture = model_config(tiny.config(), tokenizer := byte_tokenizer())
    AutoModelForCausalLM.from_config(architecture).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_same_metrics(out, other, keys=KEYS):
    for key in keys:
        assert metrics(out, key) == pytest.approx(metrics(other, key), rel=1e-3, abs=1e-5), key


@pytest.mark.parametrize("kind", ["llama", "phi", "gemma2", "mpt"])
def test_the_loss_and_its_gradients_are_those_of_the_paper(pairs, kind):
    """A head with a bias, whole logits and padded rows are among these."""
    config, tokenizer = tiny.config(pairs, model=tiny.model(kind)), byte_tokenizer()
    feed, objective = Feed(config, tokenizer), DPO(Reference(), beta=0.5)
    trainer = Trainer(config, tokenizer, World(), wants_packing=True, objective=objective)
    trainer.microbatch_tokens = 150
    objective.reference.add(feed.upcoming(0, 1), trainer, is_shown=False)
    (batch,) = take(feed.training(packed=trainer.paths.packs), 1)
    stock = AutoModelForCausalLM.from_config(model_config(config, tokenizer))

    def margins():
        def signed(example):
            logits = stock(torch.tensor(example.inputs).long()[None]).logits[0]
            loss = F.cross_entropy(logits, torch.tensor(example.targets), reduction="sum")
            return loss if example.is_rejected else -loss

        stock.load_state_dict(trainer.built.model.state_dict())
        return torch.stack([sum(map(signed, pair)) for pair in grouped(batch.examples)])

    before = margins().detach()
    for weight in trainer.built.model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    (expected := -F.logsigmoid(0.5 * (margins() - before)).sum()).backward()
    parts = [*objective.split(batch, 150), objective.collate([], packed=False)]
    loss = sum(trainer.add_gradients(parts, 1.0))

    ours, theirs = (
        torch.cat([weight.grad.flatten() for weight in model.parameters()])
        for model in (trainer.built.model, stock)
    )
    assert len(parts) > 2 and float(loss) == pytest.approx(expected.item(), rel=1e-4)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_it_starts_level_with_dropout_off_and_learns_the_preference(unbroken):
    assert metrics(unbroken, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics(unbroken, "eval_reward_margin")[0] == pytest.approx(0, abs=1e-5)
    assert metrics(unbroken, "eval_reward_accuracy")[6] == 1
    margin = metrics(unbroken, "chosen_reward")[6] - metrics(unbroken, "rejected_reward")[6]
    assert metrics(unbroken, "reward_margin")[6] == pytest.approx(margin, abs=1e-5) and margin > 0


def test_a_resume_is_exact_and_scores_nothing_again(configured, unbroken, tmp_path):
    Run(configured(stop_every=3), tmp_path).succeed()
    Run(configured(), tmp_path, before=forbid_scoring).succeed()
    tiny.assert_identical(
        *(tiny.stored_tensors(o / "checkpoints/step-6") for o in (tmp_path, unbroken))
    )
    assert (tmp_path / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()


def test_a_stop_keeps_the_scores_so_far(configured, unbroken, tmp_path):
    run = Run(configured(), tmp_path, before=stop_while_scoring)
    assert run.wait() == [128 + signal.SIGTERM], run.output()
    with np.load(tmp_path / "checkpoints/step-0/reference.npz") as reference:
        assert len(reference["keys"]) == 2 * 16
    Run(configured(), tmp_path).succeed()
    assert (tmp_path / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()


def stop_while_scoring(rank):
    score = dpo.log_probabilities
    dpo.log_probabilities = lambda *given: signal.raise_signal(signal.SIGTERM) or score(*given)


def forbid_scoring(rank):
    Reference.add = None


@slow
def test_ranks_and_microbatches_change_nothing_even_across_a_resume(configured, unbroken, tmp_path):
    sharded = {"strategy": "fsdp", "activation_checkpointing": True}
    first = configured(stop_every=3, parallel=sharded, batch={"size": 5, "micro": 1})
    Run(first, tmp_path, 2).succeed()
    Run(configured(), tmp_path, 3).succeed()
    assert_same_metrics(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        (2, {"strategy": "fsdp"}),
        pytest.param(2, {"tensor": 2}, marks=slow),
        pytest.param(2, {"context": 2}, marks=slow),
        pytest.param(4, {"pipeline": 2}, marks=slow),
        pytest.param(4, {"pipeline": 2, "strategy": "fsdp"}, marks=slow),
        pytest.param(4, {"pipeline": 2, "context": 2}, marks=slow),
    ],
    ids=str,
)
def test_a_model_that_is_spread_learns_the_same(configured, unbroken, tmp_path, ranks, parallel):
    Run(configured(parallel=parallel), tmp_path, ranks).succeed()
    assert_same_metrics(tmp_path, unbroken)


@pytest.mark.parametrize(
    "model",
    [pytest.param({"lora": 2}, marks=slow), pytest.param({}, marks=slow), {"weights": "base"}],
    ids=["lora", "whole", "weights"],
)
def test_a_longer_run_scores_further_pairs_with_the_first_weights(pairs, tmp_path, model):
    base = save_model(tmp_path / "base", 0)
    model = {"name": base} | ({"weights": base} if "weights" in model else model)
    config = partial(tiny.config, pairs, model=model, schedule={"name": "constant", "warmup": 0})
    straight = Run(config(duration=3), tmp_path / "straight").succeed().out
    Run(config(duration=1), tmp_path / "out").succeed()
    shutil.copytree(tmp_path / "out", tmp_path / "other")

    Run(config(duration=3), tmp_path / "out").succeed()
    assert_same_metrics(tmp_path / "out", straight, KEYS[:3])

    weights = load_file(file := f"{base}/model.safetensors")
    save_file({name: weight * (1 + 1e-6) for name, weight in weights.items()}, file)
    Run(config(duration=3), tmp_path / "other").fail("no longer the one that the run started from")


def test_with_no_config_pairs_get_settings_of_their_own(pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = Request(model=save_model(tmp_path / "base", 0), data=(str(pairs),), dry_run=True)
    plan = make_plan(request, Machine())
    assert (plan.findings, plan.data.task, plan.memory.untraced) == ((), "preference", None)
    assert (plan.figures.lr, str(plan.config.duration)) == (1e-4, "2 epochs")
