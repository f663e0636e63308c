"""Runs whose folder is in S3, as moto serves it."""

import os
import signal
import socket
from functools import partial
from pathlib import Path

import boto3
import pytest
import torch
from moto.server import ThreadedMotoServer

from tests.checkpoints import foreign
from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from trainwright.checkpoints.bucket import prune, whole_checkpoints
from trainwright.cli.main import main
from trainwright.findings import TrainwrightError
from trainwright.models.pretrained import load_pretrained
from trainwright.storage import lease, stores
from trainwright.storage.remote import Remote
from trainwright.storage.stores import S3
from trainwright.train.supervise import claimed

STEPS = {"duration": "6 steps", "checkpoints": {"every": "2 steps"}, "export": {}}


@pytest.fixture(scope="module", autouse=True)
def _s3():
    (server := ThreadedMotoServer("127.0.0.1", port=0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(Bucket="runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S3_ENDPOINT_URL", endpoint)
        yield
    server.stop()


@pytest.fixture
def bucket(tmp_path):
    return Remote(f"s3://runs/{tmp_path.name}")


@pytest.fixture(scope="module")
def unbroken(examples, tmp_path_factory):
    return Run(tiny.config(examples, **STEPS), tmp_path_factory.mktemp("unbroken")).succeed().out


def weights(name):
    return load_pretrained(str(name))[0].state_dict()


def put(remote, content, folder):
    (folder / "file").write_bytes(content)
    remote.upload(folder / "file")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def lose_the_store():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ["S3_ENDPOINT_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
    stores.FIRST_PAUSE, stores.PAUSES = 0, 2


def after_uploading(suffix, fault, rank):
    write = S3.write

    def write_then_fail(store, url, source):
        write(store, url, source)
        if url.endswith(suffix):
            fault()

    S3.write = write_then_fail


def on_a_node_of_its_own(rank):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


@pytest.mark.parametrize("fault", [kill, pytest.param(lose_the_store, marks=pytest.mark.slow)])
def test_a_broken_upload_loses_no_earlier_checkpoint(fault, bucket, unbroken, examples, tmp_path):
    config = tiny.config(
        examples, **STEPS | {"checkpoints": {"every": "2 steps", "keep": 1}}, out=bucket.url
    )
    run = Run(config, tmp_path / "a", before=partial(after_uploading, "4/state.json", fault))
    if fault is kill:
        assert run.wait() == [-signal.SIGKILL]
    else:
        run.fail("remote-unreachable")
    assert whole_checkpoints(bucket / "checkpoints") == ["step-2"]
    assert main(["verify", bucket.url]) == 0

    said = Run(config, fresh := tmp_path / "b").succeed().output()
    assert f"resuming from {bucket}/checkpoints/step-2" in said
    assert {name.partition("/")[0] for name in (bucket / "checkpoints").below()} == {"step-6"}
    assert (bucket / "metrics.jsonl").read(b"".join) == (unbroken / "metrics.jsonl").read_bytes()
    tiny.assert_identical(weights(bucket / "model"), weights(unbroken / "model"))
    assert not any((fresh / "checkpoints").iterdir())


def test_nodes_need_share_no_files(bucket, unbroken, examples, tmp_path):
    config = tiny.config(examples, **STEPS, parallel="fsdp", stop_every=3, out=bucket.url)
    for machines in (tmp_path / "first", tmp_path / "second"):
        Run(config, machines, 2, before=on_a_node_of_its_own, apart=True).succeed()
    assert whole_checkpoints(bucket / "checkpoints") == ["step-4", "step-6"]
    assert metrics(machines / "0", "loss") == pytest.approx(metrics(unbroken, "loss"), abs=1e-5)
    assert main(["export", bucket.url, str(tmp_path / "out")]) == 0
    tiny.assert_identical(weights(tmp_path / "out"), weights(bucket / "model"))
    torch.testing.assert_close(weights(tmp_path / "out"), weights(unbroken), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_damage_is_named_and_a_resume_goes_back(bucket, unbroken, examples, tmp_path, capsys):
    for path in filter(Path.is_file, unbroken.glob("checkpoints/**/*")):
        (bucket / str(path.relative_to(unbroken))).upload(path)
    put(bucket / "checkpoints/step-6/__0_0.distcp", b"damage", tmp_path)
    for command in (["verify", bucket.url], ["export", bucket.url, str(tmp_path / "out")]):
        assert main(command) == 1
        assert "step-6 is damaged" in " ".join("".join(capsys.readouterr()).split())

    said = Run(tiny.config(examples, **STEPS, out=bucket.url), tmp_path / "run").succeed().output()
    assert "goes on from step-4" in " ".join(said.split())
    assert main(["verify", bucket.url]) == 0


def on_its_own_and_killed(rank):
    on_a_node_of_its_own(rank)
    after_uploading("6/__1_0.distcp", kill, rank)


@pytest.mark.slow
def test_no_node_waits_for_one_that_died_in_its_upload(bucket, examples, tmp_path):
    config = tiny.config(examples, **STEPS, out=bucket.url)
    run = Run(config, tmp_path, 2, before=on_its_own_and_killed, apart=True)
    assert run.wait() == [1, -signal.SIGKILL]
    assert whole_checkpoints(bucket / "checkpoints") == ["step-2", "step-4"]


@pytest.mark.slow
def test_a_run_starts_from_the_weights_of_one_in_a_bucket(bucket, unbroken, examples, tmp_path):
    for path in filter(Path.is_file, unbroken.glob("checkpoints/**/*")):
        (bucket / str(path.relative_to(unbroken))).upload(path)
    model = {**tiny.model(), "weights": bucket.url}
    Run(tiny.config(examples, model=model, duration="1 steps"), tmp_path).succeed()
    assert metrics(tmp_path, "eval_loss")[0] == pytest.approx(metrics(unbroken, "eval_loss")[6])


def test_pruning_counts_only_whole_checkpoints_and_spares_other_files(bucket, tmp_path):
    kept = ["ep0-ba1-rank0.pt", "step-2/manifest.json", "step-4/manifest.json", "step-5/later"]
    for name in (*kept, "step-1/manifest.json", "step-1/x", "step-3/x", ".step-3.a/receipt-0"):
        put(bucket / name, b"", tmp_path)
    prune(bucket, 4, keep=2)
    assert bucket.below() == kept


def test_export_reads_from_a_bucket_and_replaces_only_its_own(bucket, tmp_path, capsys):
    logits = foreign.write_neox(neox := tmp_path / "neox", ranks=2)
    for path in filter(Path.is_file, neox.rglob("*")):
        (bucket / "neox" / str(path.relative_to(neox))).upload(path)
    for _ in range(2):
        assert main(["export", f"{bucket}/neox", f"{bucket}/model"]) == 0
    model, _ = load_pretrained(f"{bucket}/model")
    torch.testing.assert_close(model(foreign.IDS[None]).logits[0], logits, atol=5e-5, rtol=0)
    assert main(["export", str(neox), f"{bucket}/model"]) == 1
    assert "already exists" in "".join(capsys.readouterr())
    assert main(["export", str(neox), "http://127.0.0.1:1/model"]) == 1
    assert "read-only" in "".join(capsys.readouterr())


def test_one_run_at_a_time_holds_a_bucket(bucket, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    with (
        claimed(tmp_path, bucket),
        pytest.raises(TrainwrightError, match="another run"),
        claimed(other, bucket),
    ):
        pass
    monkeypatch.setattr(lease, "SILENCE_S", 0)
    put(bucket / ".lock", b"a-machine-that-is-gone", tmp_path)
    with claimed(other, bucket):
        assert b"gone" not in (bucket / ".lock").read(b"".join)
    assert not bucket.below()
