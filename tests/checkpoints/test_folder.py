import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata

from trainwright.checkpoints import is_checkpoint, verify_checkpoint
from trainwright.checkpoints.load import stored_shapes
from trainwright.checkpoints.save import Saver
from trainwright.findings import TrainwrightError
from trainwright.train.mesh import World
from trainwright.train.resume import require_space

FILES = ["__0_0.distcp", ".metadata", "model/config.json"]


@pytest.fixture
def checkpoint(tmp_path):
    saver = Saver(tmp_path / "checkpoints", World(), keep=2)
    for step in (8, 9, 10):
        path = saver.save(step, {"w": torch.arange(9.0)}, {FILES[2]: b"{}"}, in_background=False)
    return path


def test_the_last_few_are_kept_and_torch_reads_them(checkpoint, tmp_path):
    assert {path.name for path in checkpoint.parent.iterdir()} == {"step-9", "step-10"}
    assert all(map(is_checkpoint, (checkpoint, checkpoint.parent, tmp_path)))
    assert not is_checkpoint(checkpoint / "model")
    assert verify_checkpoint(tmp_path) == []

    dcp_to_torch_save(checkpoint, tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["w"].tolist() == list(range(9))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes instead of"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"), "checksum"),
    ],
)
def test_damage_to_any_file_is_named(name, harm, words, checkpoint, tmp_path):
    harm(checkpoint / name)

    (finding,) = verify_checkpoint(tmp_path)

    assert finding.cause == "checkpoint-corrupt"
    assert all(part in finding.summary for part in ("step-10", name, words))
    assert finding.fixes[0].text.endswith("step-9")


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe", b'{"version": "x"}', b'{"version": 1, "files": {"a": 1}}']
)
def test_a_broken_manifest_is_damage(content, checkpoint):
    (checkpoint / "manifest.json").write_bytes(content)

    assert "not a valid manifest" in verify_checkpoint(checkpoint)[0].summary


def test_a_newer_format_is_refused(checkpoint):
    (checkpoint / "manifest.json").write_text(json.dumps({"version": 3}))

    with pytest.raises(TrainwrightError, match="format version 3"):
        verify_checkpoint(checkpoint)


@pytest.mark.parametrize("content", [os.getcwd, torch.load, BytesStorageMetadata()])
def test_an_index_may_name_nothing_that_could_run_code(content, checkpoint):
    assert stored_shapes(checkpoint, "") == {"w": (9,)}
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Metadata({"w": content})))

    with pytest.raises(TrainwrightError, match=r"checkpoint-corrupt.*could run code"):
        stored_shapes(checkpoint, "")


def test_verifying_imports_no_torch(checkpoint):
    code = (
        "import sys, trainwright.train.supervise, trainwright.checkpoints as c;"
        "assert c.verify_checkpoint(sys.argv[1]) == [] and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, checkpoint], check=True)


@pytest.mark.parametrize(
    ("saves", "keep", "export", "needed"),
    [(9, None, 0, 9), (9, 4, 0, 3), (9, 2, 0, 1), (1, 4, 2, 3)],
)
def test_space_is_counted_beyond_the_two_checkpoints_there(saves, keep, export, needed, checkpoint):
    with pytest.raises(TrainwrightError, match=f"disk-full.*needs {needed * 1024} TiB"):
        require_space(
            checkpoint.parent,
            checkpoint_bytes=2**50,
            saves=saves,
            keep=keep,
            export_bytes=export * 2**50,
        )
