"""Another loss needs only a subclass, and ranks and microbatches still change nothing."""

from functools import partial

import pytest
import torch.nn.functional as F

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from trainwright.train import session
from trainwright.train.objective import Objective


class Doubled(Objective):
    def loss(self, forward, batch):
        return 2 * forward.cross_entropy(batch)


class SmoothedPerExample(Objective):
    def weight(self, batch):
        return len(batch.examples)

    def loss(self, forward, batch):
        logits, targets = forward(batch).logits.flatten(0, 1), batch.targets.flatten()
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)


def minimize(objective, rank):
    session.train_rank = partial(session.train_rank, objective=objective)


def train(objective, examples, out, size=1, **sections):
    config = tiny.config(examples, duration="3 steps", **sections)
    return Run(config, out, size, before=partial(minimize, objective)).succeed().out


def test_a_scaled_loss_scales_every_gradient(examples, tmp_path):
    plain = train(Objective(), examples, tmp_path / "plain")
    doubled = train(Doubled(), examples, tmp_path / "doubled")
    for key, step in (("eval_loss", 0), ("loss", 1), ("grad_norm", 1)):
        assert metrics(doubled, key)[step] == pytest.approx(2 * metrics(plain, key)[step])


def test_its_own_weight_holds_on_any_ranks(examples, tmp_path):
    alone = train(SmoothedPerExample(), examples, tmp_path / "alone")
    sections = {"parallel": "fsdp", "batch": {"micro": 1}}
    sharded = train(SmoothedPerExample(), examples, tmp_path / "sharded", 2, **sections)
    assert metrics(alone, "loss")[1] > 20  # Of an example, where a token's is 5.6.
    for key in ("loss", "eval_loss", "grad_norm"):
        assert metrics(sharded, key) == pytest.approx(metrics(alone, key), rel=1e-4)
