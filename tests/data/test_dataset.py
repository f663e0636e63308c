import json
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.data.support import fails, flat, ids, python, run, write_numbers
from trainwright.data import LocalDataset, Stream, StreamingDataset, clean_stale_shared_memory

EVERY = list(range(100))


def on_ranks(size, **options):
    return [StreamingDataset(rank=rank, world_size=size, **options) for rank in range(size)]


def global_batches(datasets, size):
    parts = [ids(dataset) for dataset in datasets]
    step = size // len(parts)
    starts = range(0, len(parts[0]), step)
    return [sorted(flat(part[start : start + step] for part in parts)) for start in starts]


@pytest.fixture
def two_streams(tmp_path, hundred):
    """Samples 0 to 99, and 1000 to 1029."""
    other = write_numbers(tmp_path / "other", shards=3, per_shard=10, first=1000)

    def weighted(first=None, second=None):
        return [Stream(local=hundred, **first or {}), Stream(local=other, **second or {})]

    return weighted


def test_indexing(hundred):
    clean_stale_shared_memory()
    dataset = StreamingDataset(local=hundred, remote=hundred + "/", shuffle=True)
    assert (len(dataset), dataset.size, dataset.num_shards) == (100, 100, 5)
    assert ids([dataset[20], dataset[-1], dataset[np.int32(3)]]) == [20, 99, 3]
    assert ids(dataset[97:] + dataset[[5, -2]] + dataset[np.array([7])]) == [97, 98, 99, 5, 98, 7]
    for outside in (100, -101):
        with pytest.raises(IndexError):
            dataset[outside]


@pytest.mark.parametrize("method", ["__getitem__", "get_item"])
def test_a_subclass_sees_every_sample(method, hundred):
    def only_the_id(self, at):
        return getattr(StreamingDataset, method)(self, at)["id"]

    assert list(type("Ids", (StreamingDataset,), {method: only_the_id})(local=hundred)) == EVERY


def test_each_iteration_is_the_next_epoch_of_that_dataset_alone(hundred):
    dataset, twin = (StreamingDataset(local=hundred, shuffle=True) for _ in range(2))
    first, second = ids(dataset), ids(dataset)
    assert first != second and sorted(first) == sorted(second) == EVERY
    assert ids(twin) == first and dataset.next_epoch == 2
    dataset.set_epoch(1)
    assert ids(dataset) == second
    assert ids(StreamingDataset(local=hundred, shuffle=True, shuffle_seed=1)) != first


@pytest.mark.parametrize("size", [1, 3, 8, 130])
def test_training_pads_ranks_to_one_length_and_evaluation_does_not(size, hundred):
    datasets = on_ranks(size, local=hundred, shuffle=True)
    parts = [ids(dataset) for dataset in datasets]
    assert {*map(len, parts), *map(len, datasets)} == {-(-100 // size)}
    assert set(flat(parts)) == set(EVERY)
    datasets = on_ranks(size, local=hundred, pad=False)
    assert sorted(flat(map(ids, datasets))) == EVERY and sum(map(len, datasets)) == 100


def test_ranks_come_from_the_environment_and_replicas_read_alike(hundred, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with fails("launch-env-missing", "RANK"):
        list(StreamingDataset(local=hundred))
    parts = []
    for rank in "0123":
        monkeypatch.setenv("RANK", rank)
        parts.append(ids(StreamingDataset(local=hundred, shuffle=True, replication=2)))
    assert parts[0] == parts[1] and parts[2] == parts[3]
    assert sorted(parts[0] + parts[2]) == EVERY


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_a_resume_gives_the_same_global_batches_on_any_ranks_from_anywhere(size, tmp_path):
    folder = write_numbers(tmp_path / "here", per_shard=24)
    before = on_ranks(2, remote=folder, shuffle=True, shuffle_seed=5, shuffle_block_size=16)
    first_epoch = global_batches(before, 6)
    state = json.loads(json.dumps(before[1].state_dict(7 * 6)))
    second_epoch = global_batches(before, 6)
    after = on_ranks(size, local=shutil.move(folder, tmp_path / "there"), shuffle=True)
    for dataset in after:
        dataset.load_state_dict(state)
        dataset.set_epoch(0)
        assert dataset.state_dict(0) == state
    assert global_batches(after, 6) == first_epoch[7:]
    assert after[0].state_dict(6, from_beginning=False)["sample_in_epoch"] == 48
    assert after[0].state_dict(6, from_beginning=True)["sample_in_epoch"] == 6
    assert global_batches(after, 6) == second_epoch


def test_a_state_that_means_other_samples_is_refused(hundred):
    dataset = StreamingDataset(local=hundred)
    state = dataset.state_dict(5)
    theirs = {"epoch": 2, "sample_in_epoch": 6, "num_canonical_nodes": 1, "shuffle_seed": 9176}
    with fails("checkpoint-mismatch", "mosaicml-streaming", "set_epoch(3)"):
        dataset.load_state_dict(theirs)
    with fails("checkpoint-mismatch", "upgrade"):
        dataset.load_state_dict({**state, "version": 3})
    with fails("checkpoint-mismatch", "epoch_size"):
        StreamingDataset(local=hundred, epoch_size=50).load_state_dict(state)
    for nonsense in ({}, None):
        with fails("checkpoint-mismatch", "state_dict"):
            dataset.load_state_dict(nonsense)


@pytest.mark.parametrize(
    ("first", "second", "epoch_size", "counts"),
    [
        ({}, {}, None, (100, 30)),
        ({}, {}, 13, (10, 3)),
        ({"proportion": 1}, {"proportion": 4}, None, (26, 104)),
        ({"proportion": 0.75}, {"proportion": 0.25}, "1k", (750, 250)),
        ({"proportion": 0}, {"proportion": 1}, 30, (0, 30)),
        ({"choose": 7}, {"repeat": 2.5}, None, (7, 75)),
    ],
)
def test_streams_are_mixed_by_weight(first, second, epoch_size, counts, two_streams):
    dataset = StreamingDataset(
        streams=two_streams(first, second), epoch_size=epoch_size, shuffle=True
    )
    from_second = Counter(number >= 1000 for number in ids(dataset))
    assert (from_second[False], from_second[True]) == counts and len(dataset) == sum(counts)


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("method", ["stratified", "per_stream", "device_per_stream"])
def test_batching_methods(method, lanes, two_streams):
    options = {"batching_method": method, "shuffle": True, "num_canonical_nodes": lanes}
    datasets = on_ranks(2, streams=two_streams(), batch_size=4, **options)
    batches = np.array([ids(dataset) for dataset in datasets]).reshape(2, -1, 4)
    assert len(set(batches.flat)) == 130 and batches.size == 2 * len(datasets[0]) < 130 + 16
    from_second = (batches >= 1000).sum(axis=2)
    if method == "stratified":
        assert np.ptp(from_second.sum(axis=0)) <= lanes
    else:
        assert set(from_second.flat) == {0, 4}
        assert (from_second[0] == from_second[1]).all() == (method == "per_stream")
    datasets[1].load_state_dict(datasets[0].state_dict(3 * 8))
    assert ids(islice(datasets[1], 4)) == batches[1, 3].tolist()


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("lanes", "ranks"), [(1, 1), (64, 1), (64, 8), (6, 2), (128, 4)])
@pytest.mark.parametrize(("share", "counts"), [(0.25, {16}), (0.1, {6, 7})])
def test_each_stratified_batch_has_the_streams_shares(
    share, counts, lanes, ranks, shuffle, two_streams
):
    streams = two_streams({"proportion": 1 - share}, {"proportion": share})
    options = {"batching_method": "stratified", "shuffle": shuffle, "num_canonical_nodes": lanes}
    datasets = on_ranks(ranks, streams=streams, epoch_size=12800, batch_size=64 // ranks, **options)
    first, second = (np.array(global_batches(datasets, 64)) >= 1000 for _ in range(2))
    assert {*first.sum(axis=1), *second.sum(axis=1)} == counts


@pytest.mark.parametrize("lanes", [1, 8])
def test_stratified_batches_repeat_without_a_shuffle(lanes, two_streams):
    options = {"batching_method": "stratified", "num_canonical_nodes": lanes}
    dataset = StreamingDataset(streams=two_streams(), batch_size=10, **options)
    assert ids(dataset) == ids(dataset)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"local": None}, "neither"),
        ({"local": "s3://bucket"}, "as `remote`"),
        ({"streams": [Stream(local="x")]}, "both"),
        ({"batch_size": 0}, "batch_size"),
        ({"epoch_size": "many"}, "epoch_size"),
        ({"shuffle_algo": "py1x"}, "py1e"),
        ({"stream_name": "delta"}, "stream_name"),
        ({"rank": 1}, "world_size"),
        ({"rank": 2, "world_size": 2}, "outside"),
        ({"rank": 0, "world_size": 3, "replication": 2}, "divide"),
        ({"validate_hash": "sha1"}, "lacks"),
    ],
)
def test_bad_arguments(options, phrase, hundred):
    with fails("config-invalid", phrase) as caught:
        StreamingDataset(**{"local": hundred} | options)
    assert isinstance(caught.value, ValueError)


def test_bad_weights(two_streams):
    with fails("config-invalid", "proportion and repeat"):
        two_streams({"proportion": 1, "repeat": 2})
    with fails("config-invalid", "-1"):
        two_streams({"repeat": -1})
    with fails("config-invalid", "only some"):
        StreamingDataset(streams=two_streams({"proportion": 1}))
    with fails("config-invalid", "epoch_size"):
        StreamingDataset(streams=two_streams({"repeat": 2}), epoch_size=5)


def test_an_argument_that_would_change_results_is_not_ignored_in_silence(hundred):
    with pytest.warns(UserWarning, match="sampling_granularity"):
        StreamingDataset(local=hundred, sampling_granularity=100)


def test_a_local_dataset_is_whole_on_every_rank_and_takes_a_sampler(tmp_path, monkeypatch):
    write_numbers(tmp_path / "train", compression="zstd")
    monkeypatch.setenv("WORLD_SIZE", "4")
    dataset = LocalDataset(tmp_path, "train")
    assert len(dataset) == 100 and ids(dataset[-2:]) == [98, 99]
    assert flat(DataLoader(dataset, 2, sampler=[7, 3, 50], collate_fn=ids)) == [7, 3, 50]


def test_a_wrong_folder_is_met_with_the_right_one(tmp_path):
    write_numbers(tmp_path / "corpus" / "train")
    with fails("file-not-found", "did you mean corpus"):
        StreamingDataset(local=tmp_path / "corpos")
    with fails("file-not-found", "choose a split (train)"):
        StreamingDataset(local=tmp_path / "corpus")
    with fails("file-not-found", "leave out the split"):
        StreamingDataset(local=tmp_path / "corpus/train", split="train")
    with fails("file-not-found", "is a file", "name the folder"):
        StreamingDataset(local=tmp_path / "corpus/train/index.json")
    assert StreamingDataset(streams=[Stream(local=tmp_path / "corpus")], split="train").size == 100


def test_needs_no_torch_and_suits_a_torch_that_is_imported_later(hundred, tmp_path):
    code = """
        import sys
        from trainwright.data import MDSWriter, StreamingDataset

        dataset = StreamingDataset(local=sys.argv[1], rank=0, world_size=2)
        assert len(list(dataset)) == 50 and "torch" not in sys.modules
        from torch.utils.data import DataLoader

        print(next(iter(DataLoader(dataset, batch_size=3)))["id"].tolist())
    """
    assert run(python(code, hundred), env={"TMPDIR": str(tmp_path)}) == "[0, 2, 4]\n"
    assert not list(tmp_path.glob("trainwright-*/epochs/*"))
