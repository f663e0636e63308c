"""Sources and destinations elsewhere: the hub, the web and S3, each served on loopback."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.prepare.hub import serving, trainwright_with_hub
from tests.prepare.support import (
    PARAGRAPHS,
    c4_files,
    command,
    files_in,
    said,
    samples_in,
    texts_of,
    write_c4,
    write_jsonl,
)
from tests.support import assert_clear_error
from trainwright.prepare import Recipe, prepare, writing


@pytest.fixture
def web(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = partial(Quiet, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in ("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"):
        monkeypatch.setenv(name, endpoint)
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    client.create_bucket(Bucket="prepared")
    yield client
    server.stop()


@pytest.fixture
def card_folder(tmp_path, monkeypatch):
    """A copy of a hub dataset whose README alone says which files make up a subset."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    files = c4_files(3, 1, 4)
    card = write_c4(tmp_path / "c4", files) / "README.md"
    card.write_text(card.read_text().replace("config_name: en", "config_name: english"))
    return files


def test_a_url_is_a_source(corpus, web, capsys):
    assert command("prepare", f"{web}/corpus.jsonl?download=1", "--out", "out") == 0
    assert samples_in("out") == PARAGRAPHS[:200]
    assert command("prepare", f"{web}/absent.jsonl", "--out", "none") == 1
    assert "absent.jsonl does not exist" in said(capsys)


@pytest.mark.parametrize("changed", ["a", "b"])
def test_a_resumed_run_has_what_its_urls_hold_now(tmp_path, web, monkeypatch, caplog, changed):
    monkeypatch.setattr(writing, "_BATCH_ITEMS", 1)
    monkeypatch.setattr(writing, "_SHORTEST_PAUSE", 0)
    texts = {"a": ["first"], "b": ["second"]}
    write_jsonl(tmp_path / "a.jsonl", texts["a"])
    write_jsonl(tmp_path / "b.jsonl", [*texts["b"], None])
    monkeypatch.setattr(writing, "_LONGEST_PAUSE", 0)
    arguments = ["prepare", f"{web}/a.jsonl", f"{web}/b.jsonl", "--out", "out"]
    assert command(*arguments) == 1
    texts[changed].append("mended")
    for name in {changed, "b"}:
        write_jsonl(tmp_path / f"{name}.jsonl", texts[name])
    assert command(*arguments) == 0
    assert samples_in("out") == texts["a"] + texts["b"]
    assert ("starting over" in caplog.text) == (changed == "a")


def test_no_secret_of_a_url_is_stored_or_shown(tmp_path, web, monkeypatch, capsys):
    monkeypatch.setattr(writing, "_BATCH_ITEMS", 1)
    for pause in ("_SHORTEST_PAUSE", "_LONGEST_PAUSE"):
        monkeypatch.setattr(writing, pause, 0)
    write_jsonl(tmp_path / "a.jsonl", ["a", "", None], id=1)
    url = web.replace("//", "//me:PLANTED1@") + "/a.jsonl?grant=x/PLANTED2"
    arguments = ["prepare", url, "--out", "out", "--format=megatron", "-t=bytes"]
    for flags, status in (([], 1), (["--skip-bad"], 0), (["--skip-bad", "-f", "--json"], 0)):
        assert command(*arguments, *flags) == status
        assert files_in("out")
        assert "PLANTED" not in repr(files_in("out")) + said(capsys)


def test_a_bucket_is_read_written_peeked_and_verified(corpus, s3, capsys):
    s3.upload_file(str(corpus), "prepared", "raw/corpus.jsonl")
    flags = ["-t=bytes", "--concat-tokens=64", "--holdout=0.2"]
    remote = ["prepare", "s3://prepared/raw", "--out", "s3://prepared/set", *flags]
    assert command(*remote, "--shard-size=30kb") == 0
    assert command(*remote) == 1
    assert "s3://prepared/set/train already holds a dataset" in said(capsys)
    assert command(*remote[:-1], "--overwrite") == 0
    assert command(*remote, "--overwrite") == 0

    assert command("prepare", corpus, "--out", "local", *flags) == 0
    keys = [
        item["Key"] for item in s3.list_objects_v2(Bucket="prepared", Prefix="set/")["Contents"]
    ]
    uploaded = {key[4:]: s3.get_object(Bucket="prepared", Key=key)["Body"].read() for key in keys}
    assert uploaded == {name: data for name, data in files_in("local").items() if data}

    assert command("peek", "s3://prepared/set", "--split", "val") == 0
    assert " ".join(repr(PARAGRAPHS[0][:64]).split()) in said(capsys)
    assert command("verify", "s3://prepared/set/train") == 0
    s3.put_object(Bucket="prepared", Key="set/train/shard.00000.mds", Body=b"short")
    assert command("verify", "s3://prepared/set/train") == 1
    assert "s3://prepared/set/train/shard.00000.mds is damaged" in said(capsys)


def test_datasets_streams_without_shared_memory_even_beside_torch(card_folder, monkeypatch):
    monkeypatch.setattr("torch.Tensor.share_memory_", lambda _: pytest.fail("took shared memory"))
    prepare(Recipe(["c4"], "out", subset="english", splits=["train", "val"]))
    assert samples_in("out/train") == texts_of(card_folder, "train")
    assert samples_in("out/val") == texts_of(card_folder, "validation")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--subset german", "with --subset"),
        ("--subset english --splits test", "no split test; it has train and validation"),
        ("--subset english --text-key body", "c4/train/part-0:1: the record has no 'body'"),
    ],
)
def test_a_mistake_about_a_dataset_is_named(card_folder, capsys, flags, complaint):
    assert command("prepare", "c4", "--out", "out", *flags.split()) != 0
    assert complaint in said(capsys)


def test_a_name_that_the_hub_lacks_is_named(tmp_path):
    write_jsonl(tmp_path / "repository" / "train.jsonl", ["a"])
    with serving("owner/name", tmp_path / "repository") as hub:
        result = trainwright_with_hub(hub, "prepare", "owner/nam", "--out", "out", cwd=tmp_path)
    assert_clear_error(result, "hub-access", "owner/nam", "no local path has it")
    assert not Path("out").exists()
