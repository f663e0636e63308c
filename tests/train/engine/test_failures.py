"""Runs that cannot go on say why, and lose nothing."""

import math
import os
import resource
import signal
from functools import partial

import pytest

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, checkpoints, metrics
from trainwright.checkpoints import verify_checkpoint
from trainwright.tokens.tokenizer import open_tokenizer
from trainwright.train import session
from trainwright.train.batches.feed import Feed
from trainwright.train.objective import Objective


def poison_sample(name, rank):
    """The loss of whatever holds this sample is NaN, as a real overflow would make it."""
    real = Objective.loss

    def poisoned(self, forward, batch):
        return real(self, forward, batch) * (math.nan if name in batch.samples else 1)

    Objective.loss = poisoned


def limit_file_size(victim, rank):
    if rank == victim:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def be_a_node_with_its_own_disk(rank):
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    if rank == 1:
        session.CHECKPOINTS = "."


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_non_finite_loss_names_its_step_and_sample(strategy, examples, tmp_path):
    config = tiny.config(examples, checkpoints={"every": 1, "keep": 1}, parallel=strategy)
    feed = Feed(config, open_tokenizer(config), rank=1, world_size=2)
    innocent, guilty, *_ = next(feed.training(first_step=3)).samples

    run = Run(config, tmp_path, 2, before=partial(poison_sample, guilty))

    run.fail("nan-loss", f"the loss is nan at step 4, on {guilty} ", "checkpoints/step-3")
    assert f"{innocent} " not in run.output(0)
    assert (checkpoints(tmp_path), verify_checkpoint(tmp_path)) == (["step-3"], [])
    assert list(metrics(tmp_path, "loss")) == [1, 2, 3]


def test_weights_that_blow_up_are_not_saved_over_good_ones(examples, tmp_path):
    config = tiny.config(
        examples,
        model=tiny.model("gpt2"),
        optimizer={"lr": 1e12},
        schedule={"warmup": 1, "warmup_from": 0},
        evaluation={"every": 1},
        checkpoints={"every": 1, "keep": 1},
    )

    Run(config, tmp_path).fail("the held-out loss is nan at step 2, on ", "examples.jsonl:")

    assert checkpoints(tmp_path) == ["step-1"]


def test_a_checkpoint_of_the_failing_weights_is_not_called_good(examples, tmp_path):
    config = tiny.config(
        examples,
        model=tiny.model("gpt2"),
        optimizer={"lr": 1e12},
        schedule={"warmup": 1, "warmup_from": 0},
        checkpoints={"every": 1},
    )

    run = Run(config, tmp_path).fail("at step 3", "step-2 holds the weights that fail")

    run.fail(f"the last good checkpoint, {tmp_path}/checkpoints/step-1")


def test_a_failed_write_is_reported_by_its_rank_and_releases_the_other(examples, tmp_path):
    run = Run(tiny.config(examples), tmp_path, 2, before=partial(limit_file_size, 1))

    assert run.wait() == [1, 1]
    assert "cannot write the checkpoint" in run.output(1)
    assert "Traceback" not in run.output()
    assert "step-10" not in checkpoints(tmp_path)


def test_nodes_that_do_not_share_the_folder_are_told_so_at_the_start(examples, tmp_path):
    run = Run(tiny.config(examples), tmp_path, 2, before=be_a_node_with_its_own_disk)

    run.fail("rank 1 cannot see what rank 0 writes")


def test_checkpoints_that_will_not_fit_are_refused_before_training(examples, tmp_path):
    config = tiny.config(examples, duration=10**12, checkpoints={"every": 1, "keep": None})

    run = Run(config, tmp_path, 2).fail("disk-full", "checkpoints.keep=1")

    assert "Traceback" not in run.output(1)
    assert metrics(tmp_path, "loss") == {}
