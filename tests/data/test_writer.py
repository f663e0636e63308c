import json
import os

import numpy as np
import pytest

from tests.data.support import fails, flip_byte, ids, shard_files, write_numbers
from trainwright.data import MDSWriter, StreamingDataset, merge_index
from trainwright.data.formats.index import read_index
from trainwright.storage.sizes import parse_bytes, parse_count, whole_number


def write(out, count=50, **options):
    with MDSWriter(columns={"id": "int"}, out=out, **{"size_limit": 300} | options) as writer:
        for number in range(count):
            writer.write({"id": np.int64(number), "extra": "dropped"})


def test_shards_are_filled_up_to_the_limit(tmp_path):
    write(tmp_path)
    *full, _ = (path.stat().st_size for path in shard_files(tmp_path))
    assert full and all(300 - 12 < size <= 300 for size in full)
    assert list(StreamingDataset(local=tmp_path)) == [{"id": number} for number in range(50)]


def test_a_sample_above_the_limit_gets_a_shard_to_itself(tmp_path):
    write(tmp_path, count=3, size_limit=1)
    assert StreamingDataset(local=tmp_path).samples_per_shard == [1, 1, 1]


@pytest.mark.parametrize("compression", ["gz", "zstd"])
def test_the_bytes_do_not_depend_on_the_threads(compression, tmp_path):
    for workers in (1, 4):
        write(tmp_path / str(workers), compression=compression, max_workers=workers)
    one, four = ({f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in "14")
    assert one == four


def test_an_exception_leaves_no_dataset_and_no_obstacle(tmp_path):
    options = {"columns": {"id": "int"}, "out": tmp_path, "size_limit": 1}
    with pytest.raises(ZeroDivisionError), MDSWriter(**options) as writer:
        for number in range(9, -1, -1):
            writer.write({"id": 9 // number})
    with fails("file-not-found", "has not finished"):
        StreamingDataset(local=tmp_path)
    write(tmp_path, count=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.json", "shard.00000.mds"]


def test_a_shard_that_failed_is_never_left_out_in_silence(tmp_path):
    writer = MDSWriter(columns={"id": "int"}, out=tmp_path, size_limit=1, max_workers=1)
    (tmp_path / "shard.00000.mds").mkdir()
    with fails("file-not-found", "shard.00000.mds"):
        for number in range(5):
            writer.write({"id": number})
    with fails("file-not-found"):
        writer.finish()
    assert not (tmp_path / "index.json").exists()


def test_replaces_only_when_asked_and_only_the_dataset(tmp_path):
    write(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="exist_ok"):
        write(tmp_path)
    write(tmp_path, count=1, exist_ok=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        "index.json",
        "notes.txt",
        "shard.00000.mds",
    }


def test_a_changed_byte_is_an_error_by_default(tmp_path):
    write(tmp_path)
    flip_byte(path := shard_files(tmp_path)[0])
    with fails("data-corrupt", path, "hash"):
        list(StreamingDataset(local=tmp_path))


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("place", ["folder", "folder without links", "remote", "both"])
def test_a_dataset_stays_whole_until_its_replacement_is(place, compression, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if place == "folder without links":
        monkeypatch.setattr(os, "link", refuse)
    here, there = tmp_path / "here", tmp_path / "there"
    out = here if "folder" in place else (here, there)
    folders = {"remote": [there], "both": [here, there]}.get(place, [here])
    options = {"exist_ok": True, "keep_local": place == "both", "compression": compression}
    for count in (50, 20, 30):
        write(out, count, **options)
        for folder in folders:
            names = {shard.stored.name for shard in read_index(folder)}
            assert set(os.listdir(folder)) == {"index.json", *names}
            assert place != "folder" or all(name.split(".")[2] == "mds" for name in names)
        with (
            pytest.raises(ZeroDivisionError),
            MDSWriter(columns={"id": "int"}, out=out, size_limit=1, **options) as writer,
        ):
            for number in range(3, -1, -1):
                writer.write({"id": 9 // number})
        for folder in folders:
            assert ids(StreamingDataset(remote=folder)) == list(range(count))


def test_a_folder_has_one_writer(tmp_path):
    with MDSWriter(columns={"id": "int"}, out=tmp_path), fails("output-exists", "another writer"):
        write(tmp_path, exist_ok=True)
    with fails("config-invalid", "no samples"):
        StreamingDataset(local=tmp_path)


@pytest.mark.parametrize("keep_local", [False, True])
def test_uploads_to_another_folder(keep_local, tmp_path):
    write((tmp_path / "local", tmp_path / "remote"), keep_local=keep_local)
    assert ids(StreamingDataset(local=tmp_path / "remote")) == list(range(50))
    assert (tmp_path / "local").exists() == keep_local


@pytest.mark.parametrize(
    ("encoding", "value", "phrase"),
    [
        ("int", "1", "integer"),
        ("int", 2**63, "too big"),
        ("int", b"123", "8 bytes"),
        ("uint8", 300, "300"),
        ("str", 1, "expected a str"),
        ("str_int", 1.5, "1.5"),
        ("ndarray:int32", np.ones(2, np.int64), "never cast"),
        ("ndarray:int32:3", np.ones(2, np.int32), "shape"),
        ("ndarray", np.ones(2, bool), "bool"),
        ("ndarray", np.ones(0), "shape"),
        ("json", {1, 2}, "set"),
        ("png", "a.png", "PIL image"),
    ],
)
def test_a_value_that_does_not_fit_is_named_and_harms_nothing(encoding, value, phrase, tmp_path):
    with MDSWriter(columns={"x": encoding}, out=tmp_path) as writer:
        with fails("input-invalid", "'x'", phrase):
            writer.write({"x": value})
        with fails("input-invalid", "no such key"):
            writer.write({})
    assert json.loads((tmp_path / "index.json").read_text())["shards"] == []


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"columns": {"x": "jpg"}}, "did you mean jpeg"),
        ({"columns": {"x": "ndarray:bool"}}, "ndarray:bool"),
        ({"compression": "gzip"}, "did you mean gz"),
        ({"compression": "zstd:99"}, "1 to 22"),
        ({"hashes": ["crc32"]}, "crc32"),
        ({"size_limit": "4gb"}, "too large"),
        ({"size_limit": -1}, "size_limit"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(options, phrase, tmp_path):
    with fails("config-invalid", phrase):
        MDSWriter(**{"columns": {"x": "int"}, "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_sizes_and_counts_as_people_write_them():
    assert {parse_bytes("", size) for size in (1536, "1536", "1.5kb", "1.5 KiB", 1536.0)} == {1536}
    assert {parse_count("", count) for count in (2e6, "2m", "2000K", "2e6")} == {2_000_000}


def test_merges_parts_at_any_depth_in_the_order_of_their_numbers(tmp_path):
    for first, part in enumerate(["a/2", "a/10", "b"]):
        write_numbers(tmp_path / part, shards=1, per_shard=1, first=first, compression="zstd")
    merge_index(str(tmp_path / "a"))
    for _ in range(2):
        merge_index(tmp_path, keep_local=True)
        assert ids(StreamingDataset(local=tmp_path)) == [0, 1, 2]
    merge_index([str(tmp_path / part / "index.json") for part in ("b", "a/10")], str(tmp_path))
    assert ids(StreamingDataset(local=tmp_path)) == [2, 1]


def test_does_not_merge_around_an_unfinished_part(tmp_path):
    for part in "ab":
        write_numbers(tmp_path / part)
    (tmp_path / "b" / "index.json").unlink()
    with fails("config-invalid", tmp_path / "b", "not finished"):
        merge_index(tmp_path)


@pytest.mark.parametrize("remote", ["", None])
def test_an_empty_place_is_not_the_current_folder(remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(("local", remote))
    assert StreamingDataset(local="local").size == 50 and not shard_files(tmp_path)
    with fails("config-invalid", "out cannot be"):
        write(remote, exist_ok=True)


def test_parts_are_named_by_folder_or_index_and_never_confused(tmp_path):
    parts = [write_numbers(tmp_path / name / "train") for name in "ab"]
    merge_index([parts[0], f"{parts[1]}/index.json"], tmp_path)
    assert StreamingDataset(local=tmp_path).size == 200
    with fails("config-invalid", "would both be train/"):
        merge_index(parts, tmp_path / "elsewhere")


def test_arguments_of_the_wrong_kind_are_explained(tmp_path):
    with fails("config-invalid", "columns"):
        MDSWriter(columns=["id"], out=tmp_path)
    with fails("input-invalid", "pkl"), MDSWriter(columns={"f": "pkl"}, out=tmp_path) as writer:
        writer.write({"f": lambda: None})
    with fails("config-invalid", "Stream"):
        StreamingDataset(streams=[{"local": tmp_path}])
    assert [whole_number("n", n) for n in ("3", 3.0, np.array(3))] == [3, 3, 3]
    for wrong in (2.5, "2.5", True, None, float("inf")):
        with fails("config-invalid", "whole number"):
            whole_number("n", wrong)


def test_a_fraction_is_not_stored_as_a_whole_number(tmp_path):
    with MDSWriter(columns={"n": "int32"}, out=tmp_path) as writer:
        writer.write({"n": np.float64(2.0)})
        with pytest.raises(ValueError, match="whole number"):
            writer.write({"n": np.float64(2.5)})
