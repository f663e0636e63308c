"""Runs that are killed, stopped, damaged or changed, and then started again."""

import json
import os
import random
import shutil
import signal
import time
from functools import partial

import pytest

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, checkpoints, metrics
from trainwright.checkpoints import save, verify_checkpoint
from trainwright.host.limits import Memory
from trainwright.train.trainer import Trainer

STEPS = 12
LAST = f"checkpoints/step-{STEPS}"


@pytest.fixture(scope="module")
def configured(examples):
    return partial(
        tiny.config,
        examples,
        model=tiny.WITH_DROPOUT,
        duration=STEPS,
        checkpoints={"every": 2, "keep": 2},
    )


@pytest.fixture(scope="module")
def unbroken(configured, tmp_path_factory):
    return Run(configured(), tmp_path_factory.mktemp("unbroken")).succeed().out


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "finished")


def assert_same_run(out, other):
    tiny.assert_identical(tiny.stored_tensors(out / LAST), tiny.stored_tensors(other / LAST))
    assert (out / "metrics.jsonl").read_text() == (other / "metrics.jsonl").read_text()


def kill_at_fsync(count, victim, rank):
    """A save syncs each rank's share and receipt, then rank 0's files and folders."""
    real, calls = os.fsync, iter(range(1, 10_000))

    def fsync(descriptor):
        if rank == victim and next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        real(descriptor)

    os.fsync = fsync


def signal_during_step(number, step, victim, rank):
    real = Trainer.step

    def signalled(trainer, batch, current, lr_factor):
        if (rank, current) == (victim, step):
            os.kill(os.getpid(), number)
        return real(trainer, batch, current, lr_factor)

    Trainer.step = signalled


def stall_disk(gate, victim, rank):
    real = save._Write._write_share

    def stalled(write):
        while rank == victim and not gate.exists():
            time.sleep(0.01)
        return real(write)

    save._Write._write_share = stalled


# With three ranks, the order of DDP's sums shows in the last bit.
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (3, "ddp"), (2, "fsdp")])
def test_sigkill_at_any_moment_ends_with_the_weights_of_an_unbroken_run(
    ranks, strategy, configured, tmp_path
):
    config, out = configured(parallel=strategy), tmp_path / "killed"
    unbroken = Run(config, tmp_path / "unbroken", ranks).succeed().out
    draw = random.Random(ranks)

    for victim, count in [(ranks - 1, draw.randint(1, 2)), (0, draw.randint(13, 20))]:
        run = Run(config, out, ranks, before=partial(kill_at_fsync, count, victim))
        run.processes[victim].join()
        assert run.kill()[victim] == -signal.SIGKILL
        assert any(name.startswith(".step-") for name in checkpoints(out))
    for step in (draw.randint(5, 7), draw.randint(8, 10)):
        run = Run(config, out, ranks)
        run.wait_until(lambda step=step: step in metrics(out, "loss"))
        time.sleep(draw.uniform(0, 0.01))
        run.kill()
        assert verify_checkpoint(out) == []
    assert "resuming from" in Run(config, out, ranks).succeed().output(0)

    assert_same_run(out, unbroken)
    assert checkpoints(out) == ["step-10", "step-12"]


def test_sigusr1_saves_and_sigterm_saves_and_exits(configured, tmp_path):
    config = configured(checkpoints={"every": None, "keep": None})
    unbroken = Run(config, tmp_path / "unbroken", 2).succeed().out
    out = tmp_path / "stopped"

    # Step 5 is followed by an evaluation, which the signal cuts short.
    run = Run(config, out, 2, before=partial(signal_during_step, signal.SIGTERM, 5, 1))
    assert run.wait() == [128 + signal.SIGTERM] * 2
    assert "SIGTERM to rank 1 stopped the run at step 5" in run.output(0)
    assert (checkpoints(out), list(metrics(out, "eval_loss"))) == (["step-5"], [0])
    Run(config, out, 2, before=partial(signal_during_step, signal.SIGUSR1, 7, 1)).succeed()

    assert checkpoints(out) == ["step-12", "step-5", "step-7"]
    assert_same_run(out, unbroken)


def test_training_goes_on_while_a_disk_stalls(configured, tmp_path):
    config = configured(checkpoints={"every": None, "at": [1], "keep": None})
    gate, out = tmp_path / "gate", tmp_path / "out"
    run = Run(config, out, 2, before=partial(stall_disk, gate, 1))

    run.wait_until(lambda: STEPS in metrics(out, "eval_loss"))
    assert not (out / "checkpoints/step-1").exists()
    gate.touch()
    run.succeed()

    # What was written late is still the state of step 1.
    shutil.copytree(out, tmp_path / "again", ignore=shutil.ignore_patterns(f"step-{STEPS}"))
    Run(config, tmp_path / "again", 2).succeed()
    assert_same_run(tmp_path / "again", out)


def have_no_room(victim, rank):
    if rank == victim:
        save.read_usable_memory = lambda: Memory(total=1 << 30, available=1000)


def test_a_save_streams_where_the_host_has_no_room_for_a_copy(configured, tmp_path):
    config = configured(parallel="fsdp")
    roomy = Run(config, tmp_path / "roomy", 2).succeed()

    run = Run(config, tmp_path / "tight", 2, before=partial(have_no_room, 0)).succeed()

    assert "no room for a copy" in run.output(0) and "no room" not in roomy.output()
    assert_same_run(run.out, roomy.out)
    tiny.assert_identical(
        *(tiny.stored_tensors(r.out / "checkpoints/step-10") for r in (run, roomy))
    )


def test_a_run_moves_between_world_sizes_and_strategies(examples, tmp_path):
    configured = partial(
        tiny.config, examples, stop_every=3, optimizer={"name": "lion", "lr": 1e-4}
    )
    unbroken = Run(configured(stop_every=None), tmp_path / "unbroken").succeed().out

    for ranks, strategy in [(2, "fsdp"), (3, "fsdp"), (2, "ddp")]:
        run = Run(configured(parallel=strategy), tmp_path, ranks).succeed()
        assert "paused at step" in run.output(0)
    Run(configured(), tmp_path).succeed()

    for key in ("loss", "eval_loss", "tokens"):
        assert metrics(tmp_path, key) == pytest.approx(metrics(unbroken, key), abs=1e-5)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(configured, finished, unbroken):
    shard = finished / LAST / "__0_0.distcp"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)

    said = " ".join(Run(configured(), finished).succeed().output().split())

    assert "step-12 is damaged, so the run goes on from step-10" in said
    assert "__0_0.distcp does not match its checksum" in said
    assert checkpoints(finished) == ["damaged-step-12", "step-10", "step-12"]
    assert_same_run(finished, unbroken)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(configured, finished, unbroken):
    for checkpoint in (finished / "checkpoints").iterdir():
        (checkpoint / ".metadata").unlink()

    Run(configured(), finished).fail("checkpoint-corrupt", "in step-10, .metadata is missing")

    assert checkpoints(finished) == ["step-10", "step-12"]
    assert metrics(finished, "loss") == metrics(unbroken, "loss")


def test_another_config_is_refused_by_key(configured, finished):
    run = Run(configured(optimizer={"lr": 0.1}), finished)

    run.fail("checkpoint-mismatch", "optimizer.lr was 0.003 and is now 0.1")


def test_a_new_learning_rate_is_taken_on_request(configured, finished):
    shutil.rmtree(finished / LAST)
    changes = {"optimizer": {"lr": 0.1}, "schedule": "constant"}

    said = Run(configured(**changes, checkpoints={"accept_changes": True}), finished).succeed()

    assert "with a changed config" in " ".join(said.output().split())
    assert metrics(finished, "lr")[11] == 0.1


def test_a_longer_run_goes_on_and_says_so(configured, finished):
    said = Run(configured(duration=14), finished).succeed().output()

    assert 'duration was "12 steps" and is now "14 steps"' in " ".join(said.split())
    assert list(metrics(finished, "loss")) == list(range(1, 15))


def test_a_finished_run_is_left_as_it_is(configured, finished, unbroken):
    assert "finished at step 12" in Run(configured(), finished).succeed().output()

    assert_same_run(finished, unbroken)


def test_a_new_run_starts_from_a_checkpoints_weights(configured, unbroken, tmp_path):
    model = {**tiny.WITH_DROPOUT, "weights": str(unbroken), "lora": 2}

    Run(configured(model=model, duration=1, parallel="fsdp"), tmp_path, 2).succeed()

    start = metrics(tmp_path, "eval_loss")[0]
    assert start == pytest.approx(metrics(unbroken, "eval_loss")[STEPS], abs=1e-5)


def test_weights_of_another_shape_are_refused(configured, unbroken, tmp_path):
    model = {**tiny.model("gpt2", num_hidden_layers=3), "weights": str(unbroken)}

    Run(configured(model=model), tmp_path).fail(
        "does not fit this model", "h.2.ln_1.weight is absent"
    )


def test_a_checkpoint_of_weights_only_cannot_be_resumed(configured, tmp_path):
    config = configured(checkpoints={"weights_only": True}, stop_every=1)
    Run(config, tmp_path).succeed()
    assert tiny.stored_tensors(tmp_path / "checkpoints/step-1", "optimizer.") == {}

    Run(config, tmp_path).fail("holds weights only")


def test_a_newer_format_is_refused_and_not_taken_for_damage(configured, finished):
    manifest = finished / LAST / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))

    Run(configured(), finished).fail("format version 3", "upgrade trainwright")


def test_a_steered_run_keeps_its_optimizer_records_the_change_and_resumes_exactly(
    configured, examples, finished, tmp_path
):
    shutil.rmtree(finished / LAST)
    more = tiny.write_examples(tmp_path / "more.jsonl", 30)
    data = {"train": [str(examples), str(more)]}
    steered = partial(configured, batch={"size": 4}, data=data, duration=13)
    asked, last = {"accept_changes": True}, "checkpoints/step-13"
    broken = shutil.copytree(finished, tmp_path / "broken")

    Run(steered(checkpoints=asked, evaluation={"every": 4, "answers": 1}), finished).succeed()
    Run(steered(checkpoints=asked, stop_every=11), broken).succeed()
    Run(steered(), broken).succeed()

    tiny.assert_identical(
        stored := tiny.stored_tensors(broken / last), tiny.stored_tensors(finished / last)
    )
    assert {float(it) for key, it in stored.items() if key.endswith(".step")} == {13}
    changes = json.loads((broken / last / "state.json").read_text())["changes"]
    assert {"step": 10, "key": "batch.size", "old": 6, "new": 4} in changes
    assert "data.train.1.path" in {change["key"] for change in changes}
    (sample,) = json.loads((finished / "samples.json").read_text())
    assert list(sample) == ["prompt", "step 12", "after"]
