"""Kills, resumes, and what is already in the way."""

import json
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count, permutations
from pathlib import Path

import pytest

from tests.prepare.support import PARAGRAPHS, command, files_in, said, samples_in, write_jsonl
from tests.support import assert_clear_error, container, trainwright
from trainwright.findings import TrainwrightError
from trainwright.prepare import Recipe, pipeline, prepare, writing
from trainwright.prepare.encoder import Encoder
from trainwright.prepare.workspace import Workspace

SMALL = {"shard_size": "4kb"}
FORMS = {
    "tokens": {
        "tokenizer": "bytes",
        "concat_tokens": 100,
        "compression": "zstd",
        "shard_size": "20kb",
    },
    "no-wrap": {"tokenizer": "bytes", "concat_tokens": 100, "no_wrap": True, **SMALL},
    "text": SMALL,
    "megatron": {"tokenizer": "bytes", "format": "megatron"},
}
# The real command, saving after every small batch so that a short run has many points of no return.
EAGER = """
import sys
from trainwright.cli.main import main
from trainwright.prepare import writing
writing._BATCH_CHARACTERS, writing._LONGEST_PAUSE = 4000, 0
writing._SHORTEST_PAUSE = 0
print(flush=True)
sys.exit(main())
"""


class Interrupted(BaseException):
    pass


@pytest.fixture(autouse=True)
def _save_after_every_small_batch(monkeypatch):
    monkeypatch.setattr(writing, "_BATCH_CHARACTERS", 8000)
    monkeypatch.setattr(writing, "_SHORTEST_PAUSE", 0)
    monkeypatch.setattr(writing, "_LONGEST_PAUSE", 0)


@pytest.fixture
def sources(tmp_path):
    write_jsonl(tmp_path / "in" / "a.jsonl.gz", PARAGRAPHS[:100], url="u")
    (tmp_path / "in" / "b.txt").write_text("\n\n".join(PARAGRAPHS[:200]))
    with write_jsonl(tmp_path / "in" / "c.jsonl", PARAGRAPHS[100:200]).open("a") as file:
        file.write('bad\n{"text": ""}\n')
    write_jsonl(tmp_path / "in" / "val.jsonl", PARAGRAPHS[200:300])
    return ["in"]


def interrupted(recipe, owner=Workspace, method="save", after=2):
    """Whether the run got as far as to call `method` so often. It stops right after that call."""
    real, calls = getattr(owner, method), count(1)

    def stopping(*arguments):
        result = real(*arguments)
        if next(calls) == after:
            raise Interrupted
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, stopping)
        try:
            prepare(recipe)
        except Interrupted:
            return True
    return False


@pytest.mark.parametrize("splits", [{"holdout": 0.3}, {"splits": ["train", "val_xxsmall"]}])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_stopped_after_every_save_writes_the_same_bytes(sources, form, splits):
    recipe = Recipe(sources, "whole", skip_bad=True, **splits, **FORMS[form])
    expected = prepare(recipe)
    stops = 0
    while interrupted(replace(recipe, out="out", workers=1 + stops % 3), after=1):
        assert not list(Path("out").glob("[!.]*"))
        stops += 1
    assert stops > 8
    assert files_in("out") == files_in("whole")
    assert expected.skipped == 1


@pytest.mark.parametrize("form", FORMS)
def test_the_account_is_the_same_wherever_the_run_was_stopped(sources, form):
    recipe = Recipe(sources, "out", holdout=0.3, skip_bad=True, overwrite=True, **FORMS[form])
    expected = prepare(recipe)
    assert len(expected.left_out) >= 4
    for saves in count(1, 2):
        if not interrupted(replace(recipe, workers=1 + saves % 3), after=saves):
            break
        assert prepare(recipe) == expected
    assert saves > 8


def test_work_that_was_ready_to_publish_is_redone_if_its_source_changed(corpus):
    recipe = Recipe([corpus], "out")
    assert interrupted(recipe, writing.Writing, "run", after=1)
    write_jsonl(corpus, ["new"])
    prepare(recipe)
    assert samples_in("out") == ["new"]


def test_a_validation_file_that_appears_ends_the_holding_out(corpus):
    recipe = Recipe(["."], "out", splits=["train", "val"])
    assert interrupted(recipe)
    write_jsonl(Path("val.jsonl").resolve(), ["held"])
    prepare(recipe)
    assert (samples_in("out/train"), samples_in("out/val")) == (PARAGRAPHS[:200], ["held"])


def test_unfinished_work_of_the_first_release_is_redone(caplog):
    workspace = Path("out/.trainwright-c3733e0a")
    workspace.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("released-progress"), workspace / "progress")
    write_jsonl(Path("a.jsonl").resolve(), ["one", "two", "three"])
    for out in ("out", "whole"):
        prepare(Recipe(["a.jsonl"], out, holdout=0.5))
    assert "starting over" in caplog.text
    assert files_in("out") == files_in("whole")


def test_a_resumed_run_tokenizes_only_what_is_left_and_keeps_its_counts(sources, monkeypatch):
    recipe = Recipe(sources, "out", skip_bad=True)
    assert interrupted(recipe, after=5)
    seen, real = [], Encoder.__call__
    monkeypatch.setattr(
        Encoder, "__call__", lambda self, items: seen.extend(items) or real(self, items)
    )
    summary = prepare(recipe)
    assert 0 < len(seen) < 150
    assert (summary.outputs[0].documents, summary.skipped) == (201, 1)


@pytest.mark.parametrize("form", ["text", "megatron"])
def test_a_run_stopped_while_it_replaces_a_dataset_is_finished(corpus, form):
    recipe = Recipe([corpus], "whole", holdout=0.5, **FORMS[form])
    prepare(recipe)
    for moves in (1, 2, 3, 4):
        prepare(replace(recipe, out="out", holdout=0.2, overwrite=True))
        assert interrupted(replace(recipe, out="out", overwrite=True), shutil, "move", moves)
        prepare(replace(recipe, out="out", overwrite=True))
        assert files_in("out") == files_in("whole")


@pytest.mark.parametrize(
    "form",
    [["--concat-tokens=64", "--compression=zstd", "--shard-size=64kb"], ["--format=megatron"]],
)
def test_sigkill_at_random_moments_loses_nothing_and_needs_no_clean_up(tmp_path, form):
    write_jsonl(tmp_path / "a.jsonl", PARAGRAPHS * 3)
    arguments = ["prepare", "a.jsonl", "-t", "bytes", "--holdout=0.2", *form]
    assert command(*arguments, "--out", "whole") == 0
    moments, kills = random.Random(0), 0
    while kills < 8 and not Path("out/train").exists():
        eager = [sys.executable, "-c", EAGER, *arguments, "--out", "out"]
        with subprocess.Popen(eager, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            time.sleep(moments.uniform(0, 0.12))
            process.kill()
        kills += 1
    command(*arguments, "--out", "out")  # It refuses if the last kill came too late.
    assert files_in("out") == files_in("whole")


def test_a_mended_record_lets_the_run_go_on(sources, caplog):
    with pytest.raises(TrainwrightError, match=r"c\.jsonl:101"):
        prepare(Recipe(sources, "out"))
    write_jsonl(Path("in/c.jsonl"), PARAGRAPHS[100:200])
    assert prepare(Recipe(sources, "out")).outputs[0].samples == 201
    assert "resuming" in caplog.text
    assert "starting over" not in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl.gz", "c.jsonl"])
def test_a_source_that_changed_before_the_cursor_is_read_again(sources, caplog, name):
    with pytest.raises(TrainwrightError):
        prepare(Recipe(sources, "out"))
    write_jsonl(Path("in", name), ["changed", *PARAGRAPHS[101:200]])
    for out in ("out", "whole"):
        prepare(Recipe(sources, out, skip_bad=True))
    assert "the source has changed" in caplog.text
    assert files_in("out") == files_in("whole")


@pytest.mark.parametrize(("form", "file"), [("text", "shard.00000.mds"), ("megatron", "*.bin")])
def test_a_run_whose_files_were_lost_starts_over(corpus, caplog, form, file):
    recipe = Recipe([corpus], "out", **FORMS[form])
    assert interrupted(recipe)
    next(Path("out").rglob(file)).unlink()
    prepare(recipe)
    prepare(replace(recipe, out="whole"))
    assert "some of its files are gone" in caplog.text
    assert files_in("out") == files_in("whole")


def test_other_settings_never_mix_and_do_not_discard_long_work_unasked(corpus, monkeypatch):
    tokens, text = Recipe([corpus], "out", **FORMS["tokens"]), Recipe([corpus], "out")
    assert interrupted(tokens)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "_SECONDS_WORTH_KEEPING", 0)
        with pytest.raises(TrainwrightError, match="unfinished work"):
            prepare(text)
    prepare(text)
    assert samples_in("out") == PARAGRAPHS[:200]


def test_progress_saved_by_a_newer_version_is_refused(corpus):
    assert interrupted(Recipe([corpus], "out"))
    next(Path("out").glob(".*/progress")).write_text(json.dumps({"version": 3}))
    with pytest.raises(TrainwrightError, match="has format version 3"):
        prepare(Recipe([corpus], "out"))


def test_a_second_run_at_the_same_time_is_refused(corpus, monkeypatch):
    monkeypatch.setattr(Workspace, "save", lambda *_: prepare(Recipe([corpus], "out")))
    with pytest.raises(TrainwrightError, match="another `trainwright prepare` is writing"):
        prepare(Recipe([corpus], "out"))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("other", ["out/train", "out"])
def test_a_dataset_that_another_run_wrote_meanwhile_is_not_replaced(corpus, other, overwrite):
    recipe, real = Recipe([corpus], "out", splits=["train"], overwrite=overwrite), Encoder.__call__

    def overtaken(*arguments):
        patch.undo()
        prepare(Recipe([write_jsonl(corpus.with_name("b.jsonl"), ["other"])], other))
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoder, "__call__", overtaken)
        with pytest.raises(TrainwrightError, match="another dataset was written"):
            prepare(replace(recipe, workers=1))
    with pytest.raises(TrainwrightError, match="already holds a dataset"):
        prepare(replace(recipe, overwrite=False))
    assert samples_in(other) == ["other"]
    prepare(replace(recipe, overwrite=True))
    assert samples_in("out/train") == PARAGRAPHS[:200]


LAYOUTS = [
    {**form, **splits}
    for form in ({}, FORMS["megatron"])
    for splits in ({}, {"holdout": 0.5}, {"splits": ["train", "validation"], "holdout": 0.5})
]


@pytest.mark.parametrize(("old", "new"), list(permutations(LAYOUTS, 2)))
def test_another_layout_replaces_the_old_one_once_it_is_whole(tmp_path, old, new):
    source = write_jsonl(tmp_path / "a.jsonl", ["old"] * 4)
    prepare(Recipe([source], "out", **old))
    before, recipe = files_in("out"), Recipe([source], "out", **new)
    write_jsonl(source, ["new"] * 4)
    with pytest.raises(TrainwrightError, match="output-exists"):
        prepare(recipe)
    assert interrupted(replace(recipe, overwrite=True), writing.Writing, "run", after=1)
    assert before.items() <= files_in("out").items()
    prepare(replace(recipe, overwrite=True))
    prepare(replace(recipe, out="whole"))
    assert files_in("out") == files_in("whole")


def test_overwrite_spares_the_datasets_that_are_not_the_folders_own(corpus):
    for out in ("out/wiki", "out/test", "shared"):
        prepare(Recipe([corpus], out))
    Path("out/validation").symlink_to("../shared")
    prepare(Recipe([corpus], "out", holdout=0.5, overwrite=True))
    prepare(Recipe([corpus], "out", splits=["val"], holdout=0.5, overwrite=True))
    assert {path.name for path in Path("out").iterdir()} == {"wiki", "test", "train", "val"}
    assert samples_in("shared") == samples_in("out/wiki") == samples_in("out/test")


@pytest.mark.parametrize("form", [[], ["--format=megatron", "-t=bytes"]])
def test_a_dataset_is_replaced_only_when_asked_and_only_by_a_whole_one(corpus, capsys, form):
    arguments = ["prepare", corpus, "--out", "out", *form]
    assert command(*arguments) == 0
    Path("out/notes.txt").write_text("mine")
    before = files_in("out")
    assert command(*arguments) == 1
    assert "already holds a dataset" in said(capsys)
    corpus.write_text("bad")
    assert command(*arguments, "--overwrite") == 1
    assert files_in("out") == before
    write_jsonl(corpus, ["new"])
    assert command(*arguments, "--overwrite") == 0
    assert files_in("out") != before
    assert Path("out/notes.txt").read_text() == "mine"


def test_a_pipe_is_a_source(corpus):
    result = trainwright("prepare", "/dev/stdin", "--out", "out", stdin=corpus.read_text())
    assert result.returncode == 0, result.stderr
    assert samples_in("out") == PARAGRAPHS[:200]


@pytest.mark.parametrize("form", ["--concat-tokens=64", "--format=megatron"])
def test_a_full_disk_is_named(corpus, form):
    arguments = [corpus, "--out", "/dev/shm/out", "-t", "bytes", form]
    result = trainwright("prepare", *arguments, prefix=container("--shm", "16k"))
    assert_clear_error(result, "disk-full", "/dev/shm/out")
