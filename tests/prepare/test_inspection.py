"""`peek` and `verify`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.prepare.support import command, files_in, said, write_jsonl
from trainwright.data import MDSWriter, merge_index
from trainwright.prepare import Recipe, prepare

TEXTS = [f"Document {number:03} is here." for number in range(100)]


@pytest.fixture
def make(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)

    def prepared(**options):
        is_tokenized = options.keys() & {"concat_tokens", "format"}
        prepare(
            Recipe([source], "out", **{"tokenizer": "bytes" if is_tokenized else None, **options})
        )

    return prepared


def write(columns, sample):
    with MDSWriter(out="out", columns=columns) as writer:
        writer.write(sample)


def flip_a_bit(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def test_peek_decodes_each_split_without_being_told_and_changes_nothing(make, capsys):
    make(concat_tokens=22, holdout=0.1, compression="zstd")
    before = files_in("out")
    assert command("peek", "out") == 0
    output = said(capsys)
    assert "samples: 89 columns: tokens (ndarray:int32) tokenizer: bytes (257 ids)" in output
    assert "batch 0 tokens: int32, shape (2, 22) 'Document 001 is here.<|endoftext|>'" in output
    assert "out/val" in output
    assert files_in("out") == before


def test_peek_reads_a_megatron_pair_by_any_of_its_names(make, capsys):
    make(format="megatron")
    for name in ("out", "out/a_text_document", "out/a_text_document.bin"):
        assert command("peek", name, "--batches", 1, "--batch-size", 3) == 0
        assert "uint16, shape (3, 22) 'Document 000 is here.<|endoftext|>'" in said(capsys)


def test_peek_tokenizes_text_and_reads_llm_foundrys_packed_tokens(capsys):
    write(
        {"text": "str", "labels": "bytes"},
        {"text": "abc", "labels": np.int64([-100, 104, 105]).tobytes()},
    )
    assert command("peek", "out", "--tokenizer", "bytes") == 0
    output = said(capsys)
    assert "labels: int64, shape (1, 3) 'hi'" in output
    assert "tokens: int64, shape (1, 3) 'abc'" in output


def test_peek_shows_numbers_when_the_tokenizer_is_gone_or_another(make, bpe_file, capsys, caplog):
    make(concat_tokens=22, tokenizer=shutil.copy(bpe_file, "tokenizer.json"))
    assert command("peek", "out", "--tokenizer", "bytes") == 0
    assert "not of this tokenizer" in said(capsys)
    assert "whose vocabulary is not" in caplog.text
    Path("tokenizer.json").unlink()
    assert command("peek", "out") == 0
    assert "add --tokenizer NAME" in said(capsys)


def test_peek_describes_images_and_keeps_text_from_acting_on_the_terminal(capsys):
    write(
        {"a\x1b[2J": "str", "b": "png"}, {"a\x1b[2J": "\x1b]0;x\x07", "b": Image.new("L", (3, 2))}
    )
    assert command("peek", "out") == 0
    output = capsys.readouterr().out
    assert "L image, 3 x 2" in output
    assert "\x1b" not in output


def test_peek_shows_how_documents_divide_and_what_is_left_out(capsys):
    Path("docs").mkdir()
    write_jsonl(Path("docs/data.jsonl"), ["kept"])
    write_jsonl(Path("docs/Test.jsonl"), ["held"])
    Path("docs/by-train.md").write_text("a page")
    Path("docs/photo.jpg").touch()
    assert command("peek", "docs") == 0
    train, test = said(capsys).split("docs, split test")
    assert "files: docs/by-train.md, docs/data.jsonl" in train
    assert "'a page' 'kept'" in train
    assert "'held'" in test
    assert "left out: files: 1, since their names have no known format" in test
    assert command("peek", "docs", "--split", "train") == 0
    assert "of the split test, which is not in use (docs/Test.jsonl)" in said(capsys)
    assert command("peek", "docs", "--split", "val") == 1
    assert "docs has no split val; it has train and test" in said(capsys)
    assert command("verify", "docs/data.jsonl") == 1
    assert "data.jsonl is not a dataset" in said(capsys)


def test_neither_command_runs_a_pickle(capsys):
    class Touches:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    write({"object": "pkl"}, {"object": Touches()})
    assert (command("peek", "out"), command("verify", "out")) == (0, 0)
    assert "object (pkl)" in said(capsys)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["peek", "verify"])
def test_a_wrong_place_is_named(make, capsys, name):
    make(holdout=0.5)
    Path("begun/.trainwright-0").mkdir(parents=True)
    for arguments, complaint in [
        (["out", "--split", "vall"], "did you mean val? fix: choose train or val"),
        (["outt"], "outt does not exist; did you mean out?"),
        (["begun"], "has not finished writing begun"),
    ]:
        assert command(name, *arguments) == 1
        assert complaint in said(capsys)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_verify_names_every_altered_short_and_missing_shard(make, capsys, compression):
    make(concat_tokens=22, holdout=0.2, shard_size="1kb", compression=compression)
    assert command("verify", "out") == 0
    assert said(capsys).count("ok: out/") == 2

    altered, whole, short, missing, *_ = sorted(Path("out/train").glob("shard.*"))
    flip_a_bit(altered, -9)
    short.write_bytes(short.read_bytes()[:-1])
    missing.unlink()
    assert command("verify", "out", "--json") == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["cause"] == "data-corrupt"
    named = [item["text"].split()[0] for item in finding["evidence"]]
    assert named == [str(altered), str(short), str(missing)]
    assert str(whole) not in named
    assert command("verify", "out", "--split", "val") == 0


def test_verify_passes_over_no_split_and_counts_no_part_twice(make, capsys):
    make(holdout=0.5)
    merge_index("out")
    assert command("verify", "out") == 0
    assert said(capsys) == "ok: out: 2 shards, 100 samples"
    Path("out").rename("splits")
    make()
    for split in ("train", "val"):
        Path("splits", split).rename(f"out/{split}")
    flip_a_bit("out/val/shard.00000.mds", -1)
    assert command("verify", "out") == 1
    output = said(capsys)
    assert "ok: out/train" in output and "out/val/shard.00000.mds is damaged" in output
    assert "`trainwright verify`" not in output


def test_another_programs_index_beside_a_dataset_is_not_looked_at(make):
    make()
    Path("out/search").mkdir()
    for name in ("index.json", "vectors.idx"):
        Path("out/search", name).write_text("[]")
    assert command("verify", "out") == command("peek", "out") == 0


def test_verify_does_not_call_a_missing_decoder_damage(monkeypatch, capsys):
    write({"image": "png"}, {"image": Image.new("L", (1, 1))})
    monkeypatch.setitem(sys.modules, "PIL", None)
    for name in ("peek", "verify"):
        assert command(name, "out") == 1
        assert "error[missing-module]" in said(capsys)


def test_peek_fits_a_terminal_and_keeps_every_character(capsys, monkeypatch):
    write({"text": "str"}, {"text": "word " * 30})
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("peek", "out") == 0
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 60
    assert repr("word " * 30) in output.replace("\n" + " " * 7, "")


def test_verify_sees_one_changed_token_in_a_megatron_pair(make, capsys):
    make(format="megatron")
    assert command("verify", "out") == 0
    flip_a_bit("out/a_text_document.bin", 100)
    assert command("verify", "out") == 1
    assert "a_text_document.bin is damaged" in said(capsys)
    Path("out/a_text_document.meta").unlink()
    assert command("verify", "out") == 0
    assert "has no hashes" in said(capsys)


@pytest.mark.parametrize(
    ("content", "complaint"), [('{"version": 2}', "format version 2"), ("{", "is damaged")]
)
def test_a_newer_or_damaged_side_file_is_refused(make, capsys, content, complaint):
    make(concat_tokens=22)
    Path("out/trainwright.meta").write_text(content)
    assert command("verify", "out") == 1
    assert complaint in said(capsys)


def test_verify_hands_a_checkpoint_to_its_own_check(capsys):
    Path("run/checkpoints/step-3").mkdir(parents=True)
    assert command("verify", "run") == 1
    assert "checkpoint-corrupt" in said(capsys)


@pytest.mark.parametrize("path", ["run", "tokens.bin"])
def test_a_split_of_what_has_none_is_refused(path, capsys):
    Path("run/checkpoints/step-3").mkdir(parents=True)
    Path("tokens.bin").touch()
    assert command("verify", path, "--split", "val") == 2
    assert "has no splits" in said(capsys)
