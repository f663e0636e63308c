"""All that `prepare` is given is in the dataset or in its account."""

import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.prepare.support import command, said, samples_in, write_jsonl
from trainwright.prepare import Recipe, prepare, writing


def counts(summary):
    return {(entry.what, entry.why): entry.count for entry in summary.left_out}


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_each_thing_that_is_not_written_is_listed_once(tmp_path, capsys, caplog, packing):
    write_jsonl(tmp_path / "in" / "data.jsonl", ["a", "", None, "b"], url="u")
    for split in ("val", "test"):
        write_jsonl(tmp_path / "in" / f"{split}.jsonl", [split])
    Path("in/empty.txt").touch()
    Path("in/tool.py").write_text("pass")
    source = shutil.make_archive("in", packing, "in") if packing else "in"
    arguments = ["prepare", source, "--out", "out", "--skip-bad", "--splits", "train", "val"]
    assert command(*arguments, "--json") == 0
    entries = json.loads(capsys.readouterr().out)["left_out"]
    assert sorted((e["example"].split("/")[-1], e["what"], e["count"]) for e in entries) == [
        ("data.jsonl:1", "values of the column 'url'", 2),
        ("data.jsonl:2", "records", 1),
        ("data.jsonl:3", "records", 1),
        ("empty.txt", "files", 1),
        ("test.jsonl", "files", 1),
        ("tool.py", "files", 1),
    ]
    assert (samples_in("out/train"), samples_in("out/val")) == (["a", "b"], ["val"])
    assert command(*arguments, "--overwrite") == 0
    shown = caplog.text
    assert all(f"left out {e['what']}: {e['count']}, since {e['why']}" in shown for e in entries)


def test_every_format_counts_its_other_columns(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a", "b"], id=1)
    Path("a.csv").write_text("id,text\n1,a\n1,b\n")
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 1], "text": ["a", "b"]}), "a.parquet")
    (entry,) = prepare(Recipe(["a.jsonl", "a.csv", "a.parquet"], "out")).left_out
    assert (entry.what, entry.count) == ("values of the column 'id'", 6)


@pytest.mark.parametrize("no_wrap", [False, True])
def test_written_and_dropped_tokens_add_up(tmp_path, no_wrap):
    texts = ["word " * 9000, "short", "x" * 150, "end"]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    summary = prepare(Recipe([source], "out", tokenizer="bytes", concat_tokens=64, no_wrap=no_wrap))
    assert [entry.what for entry in summary.left_out] == ["tokens"] * (1 + no_wrap)
    dropped = sum(counts(summary).values())
    assert summary.outputs[0].tokens + dropped == sum(len(text) + 1 for text in texts)


def test_what_lies_past_a_limit_is_listed(tmp_path, monkeypatch):
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", [name] * 10) for name in "abc"]
    (entry,) = prepare(Recipe(sources, "read", max_samples=12)).left_out
    assert (entry.what, entry.count) == ("documents", 18)
    monkeypatch.setattr(writing, "_BATCH_ITEMS", 4)
    (entry,) = prepare(Recipe(sources, "unread", max_samples=12)).left_out
    assert (entry.what, entry.example) == ("files", f"{sources[1]}, {sources[2]}")


def test_the_unwritten_side_of_a_holdout_is_listed(corpus):
    summary = prepare(Recipe([corpus], "out", split="train", holdout=0.1))
    assert summary.outputs[0].documents + sum(counts(summary).values()) == 200


def test_a_source_with_nothing_left_says_why(tmp_path, capsys):
    assert command("prepare", write_jsonl(tmp_path / "a.jsonl", ["", ""]), "--out", "out") == 1
    assert "left out records: 2, since their text is empty" in said(capsys)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_document_that_is_marked_against_training_is_not_written(tmp_path, name):
    records = [{"text": "kept", "train": True}, {"text": "marked", "train": False}]
    pa.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))

    summary = prepare(Recipe([tmp_path / name], tmp_path / "out"))

    assert samples_in(tmp_path / "out") == ["kept"]
    assert [entry.count for entry in summary.left_out if "`train` is false" in entry.why] == [1]
