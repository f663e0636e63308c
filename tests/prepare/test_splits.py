import shutil
from pathlib import Path

import pytest

from tests.prepare.support import (
    PARAGRAPHS,
    as_bytes,
    c4_files,
    command,
    concatenated,
    said,
    samples_in,
    texts_of,
    write_c4,
    write_jsonl,
)
from trainwright.prepare import Recipe, prepare

NUMBERED = [f"document {number}" for number in range(1000)]


def test_holdout_divides_the_documents_in_the_share_asked_for(tmp_path):
    prepare(Recipe([write_jsonl(tmp_path / "a.jsonl", NUMBERED)], "out", holdout=0.1))
    train, val = samples_in("out/train"), samples_in("out/val")
    assert sorted(train + val) == sorted(NUMBERED)
    assert len(val) == pytest.approx(100, abs=2)
    assert {text[-1] for text in val} == set("0123456789")


def test_one_long_text_file_is_held_out_in_passages():
    Path("book.txt").write_text(book := "\n\n".join(PARAGRAPHS))
    prepare(Recipe(["book.txt"], "out", holdout=0.2))
    train, val = samples_in("out/train"), samples_in("out/val")
    assert "".join(sorted(train + val, key=book.index)) == book
    assert len("".join(val)) / len(book) == pytest.approx(0.2, abs=0.07)


def test_a_validation_split_that_the_source_lacks_is_held_out_and_announced(corpus, caplog):
    prepare(Recipe([corpus], "out", splits=["train_small", "val_small"]))
    assert len(samples_in("out/val_small")) == pytest.approx(10, abs=1)
    assert "5% is held out" in caplog.text


def test_files_belong_to_the_split_in_their_names(tmp_path):
    names = ["train-0.jsonl", "constraints.jsonl", "dev/a.jsonl", "x_valid.jsonl", "test1.jsonl"]
    for name in names:
        write_jsonl(tmp_path / "train_data" / name, [name])
    prepare(Recipe(["train_data"], "out", splits=["train", "val", "test"]))
    assert samples_in("out/train") == ["constraints.jsonl", "train-0.jsonl"]
    assert samples_in("out/val") == ["dev/a.jsonl", "x_valid.jsonl"]
    assert samples_in("out/test") == ["test1.jsonl"]


@pytest.mark.parametrize("sources", [["in"], ["in/*.jsonl"], ["in/intro.jsonl", "in/Test.jsonl"]])
def test_held_out_files_join_the_training_data_only_on_request(tmp_path, sources):
    for name in ("intro", "Test"):
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", [name] * 5)
    prepare(Recipe(sources, "plain"))
    prepare(Recipe(sources, "divided", holdout=0.2))
    prepare(Recipe(sources, "all", split="all", holdout=0.2))
    assert samples_in("plain") == ["intro"] * 5
    assert samples_in("divided/train") + samples_in("divided/val") == ["intro"] * 5
    assert sorted(samples_in("all/train") + samples_in("all/val")) == ["Test"] * 5 + ["intro"] * 5


def test_a_source_that_is_all_one_split_is_read(tmp_path):
    prepare(Recipe([write_jsonl(tmp_path / "test.jsonl", ["a"])], "out"))
    assert samples_in("out") == ["a"]


def test_the_folders_that_a_shell_lists_keep_their_splits(tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / "in" / name / "a.jsonl", [name])
    prepare(Recipe(["in/test", "in/train"], "out"))
    assert samples_in("out") == ["train"]


def test_a_split_with_its_own_name_is_no_training_data(tmp_path):
    for name in ("a", "secret-1", "eval"):
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", [name])
    prepare(Recipe(["in"], "out", splits=["train", "secret", "test"]))
    written = [samples_in(f"out/{name}") for name in ("train", "secret", "test")]
    assert written == [["a"], ["secret-1"], ["eval"]]


def test_an_archive_is_a_folder_of_splits(tmp_path):
    for name in ("data", "val", "test"):
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", [name])
    archive = shutil.make_archive("corpus", "gztar", "in")
    prepare(Recipe([archive], "out", splits=["train", "val"]))
    assert (samples_in("out/train"), samples_in("out/val")) == (["data"], ["val"])


def test_llm_foundrys_cut_offs_count_written_samples(tmp_path):
    files = c4_files(2, 2, 300)
    write_c4(tmp_path / "c4", files)
    flags = "--data_subset en --out_root out --concat_tokens 8 --tokenizer bytes --num_workers 0"
    assert command("prepare", "--dataset", "c4", *flags.split()) == 0
    train, val = (
        concatenated(map(as_bytes, texts_of(files, split)), 8) for split in ("train", "validation")
    )
    assert len(val) > 10_000
    assert {path.name: samples_in(path) for path in Path("out").iterdir()} == {
        "train": train,
        "train_small": train[:100_000],
        "val": val,
        "val_small": val[:10_000],
        "val_xsmall": val[:3_000],
    }


def test_an_unknown_subset_lists_those_there_are(tmp_path, capsys):
    write_jsonl(tmp_path / "c4" / "en" / "train.jsonl", ["a"])
    assert command("prepare", "c4", "--subset", "eng", "--out", "out") == 1
    assert "c4 has no subset eng fix: choose en" in said(capsys)
