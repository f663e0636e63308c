import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest

from tests.train.batches.support import (
    EOS,
    byte_tokenizer,
    chat,
    make_config,
    marked_example,
    pairs,
    resumed_feed,
    saved_at,
    write_jsonl,
)
from trainwright.data import MDSWriter
from trainwright.findings import TrainwrightError
from trainwright.train.plan.description import describe


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


@pytest.fixture
def folder(tmp_path):
    for split, count in {"train": 12, "validation": 5, "test": 3}.items():
        write_jsonl(tmp_path / f"{split}.jsonl", pairs(count))
    return tmp_path


@pytest.fixture
def url(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def counts(source, tokenizer, **data):
    description = describe(make_config(source, **data), tokenizer)
    return description.samples, description.held_out


def test_a_folder_of_splits_trains_on_train_and_evaluates_on_validation(folder, tokenizer):
    assert counts(folder, tokenizer, holdout="auto") == (12, 5)
    assert counts({"path": str(folder), "split": "test"}, tokenizer) == (3, 0)
    assert counts(folder / "t*.jsonl", tokenizer) == (12, 0)
    assert counts(folder / "test.jsonl", tokenizer) == (3, 0)
    assert counts({"path": str(folder), "split": "all"}, tokenizer) == (20, 0)


def examples_left_out(source, tokenizer, **data):
    left_out = describe(make_config(source, batch=1, **data), tokenizer).left_out
    return [os.path.basename(entry.example) for entry in left_out]


@pytest.mark.parametrize(
    ("trained", "evaluated", "unused"),
    [
        (["data"], None, "test"),
        (["training"], "validation", None),
        (["Train", "more"], "Val", "Test"),
        (["a/b", "TRAIN/c"], "dev_set/a", "chats.test"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_files_are_trained_evaluated_or_named(
    tmp_path, tokenizer, trained, evaluated, unused, packed
):
    sizes = dict.fromkeys(trained, 4) | {evaluated: 2, unused: 1}
    for name in filter(None, sizes):
        (path := tmp_path / "in" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(path, pairs(sizes[name]))
    source = tmp_path / "in"
    source = shutil.make_archive(source, "zip", source) if packed else source

    assert counts(source, tokenizer, holdout="auto") == (4 * len(trained), 2 * bool(evaluated))
    named = [f"{unused}.jsonl"] * bool(unused)
    assert examples_left_out(source, tokenizer, holdout="auto") == named


def test_what_is_given_for_evaluation_is_not_trained_on(folder, tokenizer):
    mine = write_jsonl(folder / "mine.jsonl", pairs(2))

    assert counts(folder, tokenizer, eval=[str(mine)]) == (12, 2)
    assert counts(folder, tokenizer, eval=[{"path": str(folder), "split": "mine"}]) == (12, 2)
    assert counts(folder, tokenizer, eval=[str(folder)]) == (14, 5)
    assert examples_left_out(folder, tokenizer, eval=[str(folder / "test.jsonl")]) == [
        "validation.jsonl"
    ]


def test_a_loss_that_is_not_held_out_is_named(folder, tokenizer):
    def notes(train, **data):
        return " ".join(describe(make_config(train, **data), tokenizer).notes)

    train, test = (str(folder / f"{name}.jsonl") for name in ("train", "test"))
    assert "both trained on and evaluated" in notes(train, eval=[train])
    assert "test.jsonl is named like held-out data" in notes([train, test])
    assert not notes(folder, eval=[str(folder)]) and not notes(train, eval=[test])


def test_the_splits_of_prepared_data_go_by_the_same_names(tmp_path, tokenizer):
    for split, count in {"Training": 4, "dev": 2, "test": 1}.items():
        with MDSWriter(out=str(tmp_path / split), columns={"messages": "json"}) as writer:
            for _ in range(count):
                writer.write(chat("Q", "A"))

    assert counts(tmp_path, tokenizer, holdout="auto") == (4, 2)
    assert counts(tmp_path, tokenizer, eval=[str(tmp_path)]) == (4, 2)
    assert examples_left_out(tmp_path, tokenizer, holdout="auto") == ["test"]


@pytest.mark.parametrize(
    ("names", "is_corrected"),
    [(["train", "val"], False), (["data", "test"], True), (["train", "Val"], True)],
)
def test_a_state_of_format_1_is_told_when_the_splits_have_changed(
    tmp_path, tokenizer, names, is_corrected
):
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", pairs(12))
    config = make_config(tmp_path, holdout="auto")
    state = {"format": 1, "lanes": 1, "block_size": 12}
    state["data"] = describe(config, tokenizer).identity.format_1()

    assert bool(resumed_feed(config, tokenizer, state=state).correction) == is_corrected


def test_load_datasets_arguments(folder, tokenizer):
    source = {"path": "json", "options": {"data_dir": str(folder)}}

    assert counts(source, tokenizer, eval=[{**source, "split": "test"}]) == (12, 3)
    assert counts({**source, "split": "train[:50%]"}, tokenizer) == (6, 0)
    assert examples_left_out(source, tokenizer) == ["validation", "test"]


def test_a_file_or_a_folder_at_a_url(url, tokenizer):
    assert counts(f"{url}/test.jsonl", tokenizer) == (3, 0)
    assert counts({"path": url, "format": "files", "split": "validation"}, tokenizer) == (5, 0)
    assert counts(f"{url}/test.jsonl?download=true", tokenizer) == (3, 0)
    assert counts(f"{url}?signature=1", tokenizer) == (12, 0)


def test_a_url_is_read_as_what_it_holds(folder, url, tokenizer):
    shutil.copy(folder / "test.jsonl", folder / "download")
    with MDSWriter(out=str(folder / "mds/train"), columns={"messages": "json"}) as writer:
        writer.write(chat("Q", "A"))
    (folder / "empty").mkdir()

    assert counts(f"{url}/download?id=1", tokenizer) == (3, 0)
    assert counts(f"{url}/mds?signature=1", tokenizer) == (1, 0)
    write_jsonl(folder / "download", pairs(7))
    assert counts(f"{url}/download?id=1", tokenizer) == (7, 0)
    with pytest.raises(TrainwrightError, match="is a web page"):
        counts(f"{url}/empty/", tokenizer)


@pytest.mark.parametrize(
    ("columns", "sample"),
    [
        ({"prompt": "str", "response": "str"}, {"prompt": "Q", "response": "A"}),
        ({"messages": "json"}, chat("Q", "A")),
        ({"turns": "json"}, {"turns": [{"input_ids": [81], "labels": [65, 256]}]}),
        (
            {"input_ids": "bytes", "labels": "bytes"},
            {"input_ids": np.array([81]).tobytes(), "labels": np.array([65, 256]).tobytes()},
        ),
    ],
)
def test_finetuning_from_mds(tmp_path, tokenizer, columns, sample):
    with MDSWriter(out=str(tmp_path / "mds"), columns=columns) as writer:
        writer.write(sample)

    example = marked_example(make_config(tmp_path / "mds"), tokenizer)

    assert "Q" in example and example.endswith(f"[A{EOS}]")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("trian.jsonl", r"file-not-found.*did you mean train\.jsonl"),
        ("data/chat.jsonl", r"file-not-found.*data/chat\.jsonl"),
        ({"path": ".", "split": "mine"}, "file-not-found.*no split mine; it has train"),
        ({"path": "json", "options": {"data_files": "none.jsonl"}}, r"file-not-found.*none\.jsonl"),
        ({"path": "json", "options": {"data_dir": "."}, "split": "mine"}, "no split mine"),
        ("pipe", "is a pipe"),
    ],
)
def test_data_that_cannot_be_read_is_named(folder, tokenizer, monkeypatch, source, problem):
    monkeypatch.chdir(folder)
    if source == "pipe":
        os.mkfifo("pipe")

    with pytest.raises(TrainwrightError, match=problem):
        describe(make_config(source), tokenizer)


def test_a_hub_dataset_that_cannot_be_reached(tokenizer, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    with pytest.raises(TrainwrightError, match=r"hub-access.*someone/chats"):
        describe(make_config("someone/chats"), tokenizer)


def test_one_of_several_training_splits_has_to_be_chosen(tmp_path):
    for name, count in {"train_sft": 5, "train_gen": 7, "test_sft": 3}.items():
        write_jsonl(tmp_path / f"{name}-00000-of-00001.jsonl", pairs(count))
    tokenizer, config = byte_tokenizer(), make_config(tmp_path)
    with pytest.raises(TrainwrightError, match=r"train_gen and train_sft(?s:.*)split=train_gen"):
        describe(config, tokenizer)
    for split, count in {"train_sft": 5, "all": 15}.items():
        chosen = make_config({"path": str(tmp_path), "split": split})
        assert describe(chosen, tokenizer).samples == count
    assert describe(config, tokenizer, saved=saved_at(1, config, {"format": 1})).samples == 12


@pytest.mark.parametrize(
    "names",
    [
        ("train_en", "train_de"),
        ("train-00000-of-00002-ab12", "train-00001-of-00002-cd34"),
        ("train_0-00000-of-00001", "train_part2-00000-of-00001"),
    ],
)
def test_shards_and_files_of_the_users_own_naming_are_one_split(tmp_path, names):
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", pairs(4))
    assert describe(make_config(tmp_path), byte_tokenizer()).samples == 8
