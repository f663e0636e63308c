import os
import signal
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from tests.data.support import batch_ids, fails, flat, ids, shard_files
from trainwright.data import MDSWriter, StreamingDataLoader, StreamingDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WORKERS = [
    {},
    {"num_workers": 2, "worker_type": "thread"},
    {"num_workers": 3, "worker_type": "process"},
]


def shuffled(folder, **options):
    return StreamingDataset(local=folder, shuffle=True, **options)


def epochs(folder, count):
    dataset = shuffled(folder)
    return [ids(dataset) for _ in range(count)]


@pytest.mark.parametrize(
    ("start", "persistent"), [("fork", False), ("fork", True), ("spawn", False), ("spawn", True)]
)
def test_a_stock_loader_gets_a_new_order_each_epoch(start, persistent, hundred):
    dataset = shuffled(hundred, batch_size=8)
    dataset[0]  # An open file must not get in the way of a worker.
    loader = DataLoader(
        dataset,
        batch_size=8,
        num_workers=2 if start == "fork" or persistent else 1,
        multiprocessing_context=start,
        persistent_workers=persistent,
    )
    assert [flat(batch_ids(loader)) for _ in range(2)] == epochs(hundred, 2)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stock_loader_follows_breaks_seeds_and_states(persistent, hundred):
    dataset, expected = shuffled(hundred, batch_size=8), epochs(hundred, 6)
    loader = DataLoader(dataset, batch_size=8, num_workers=2, persistent_workers=persistent)
    for epoch in range(2):
        torch.manual_seed(0)
        assert flat(batch_ids(islice(loader, 3))) == expected[epoch][:24]
    state = dataset.state_dict(24, False)
    dataset.set_epoch(5)
    assert flat(batch_ids(loader)) == expected[5]
    dataset.load_state_dict(state)
    assert flat(batch_ids(loader)) == expected[1][24:]


def test_without_batch_size_ranks_still_get_every_sample_and_equally_many_batches(hundred):
    datasets = [shuffled(hundred, rank=rank, world_size=3) for rank in range(3)]
    parts = [batch_ids(DataLoader(dataset, 8, num_workers=2)) for dataset in datasets]
    assert len({len(part) for part in parts}) == 1
    assert set(flat(flat(parts))) == set(range(100))
    with fails("config-invalid", "batch_size"):
        datasets[0].state_dict(24)
    assert [datasets[0].state_dict(n)["sample_in_epoch"] for n in (0, 102)] == [0, 100]


class Forever(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        while True:
            yield from self.dataset


def test_workers_that_loop_by_themselves_agree_on_the_epoch(hundred):
    loader = DataLoader(Forever(shuffled(hundred, batch_size=10)), 10, num_workers=2)
    assert flat(batch_ids(islice(loader, 30))) == flat(epochs(hundred, 3))


@pytest.mark.parametrize("before", WORKERS)
@pytest.mark.parametrize("after", WORKERS)
def test_resumes_exactly_with_any_workers(before, after, hundred):
    first, second = epochs(hundred, 2)
    loader = StreamingDataLoader(shuffled(hundred), batch_size=8, **before)
    assert len(loader) == 13
    seen = flat(batch_ids(islice(loader, 4)))
    for batches in (3, None):
        state = loader.state_dict()
        loader = StreamingDataLoader(shuffled(hundred), batch_size=8, **after)
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        seen += flat(batch_ids(islice(loader, batches)))
    assert seen == first
    loader.load_state_dict(loader.state_dict())
    assert flat(batch_ids(loader)) == second


def test_batches_are_those_of_a_stock_loader(tmp_path):
    columns = {"a": "ndarray:uint16", "n": "float32", "s": "str", "j": "json"}
    with MDSWriter(columns=columns, out=tmp_path) as writer:
        for n in range(5):
            writer.write({"a": np.full((2, 3), n, np.uint16), "n": n, "s": str(n), "j": {"k": [n]}})
    dataset = StreamingDataset(local=tmp_path, batch_size=2)
    for options in ({"batch_size": 2}, {"batch_size": 2, "drop_last": True}, {"batch_size": None}):
        ours = StreamingDataLoader(dataset, num_workers=2, **options)
        assert repr(list(ours)) == repr(list(DataLoader(dataset, **options)))


class Probing(StreamingDataset):
    def __getitem__(self, at):
        return {"worker": get_worker_info().id, "pid": os.getpid(), "noise": np.random.rand()}


def collate_and_look(samples):
    batch = default_collate(samples)
    return batch | {"shared": batch["noise"].is_shared(), "half": batch["noise"].bfloat16()}


def test_users_code_runs_in_seeded_processes_without_shared_memory(hundred):
    loader = StreamingDataLoader(
        Probing(local=hundred), 50, num_workers=2, collate_fn=collate_and_look
    )
    torch.manual_seed(0)
    one, two = loader
    assert (one["worker"][0], two["worker"][0]) == (0, 1) and not one["shared"]
    assert one["noise"][0] != two["noise"][0] and one["half"].equal(one["noise"].bfloat16())
    torch.manual_seed(0)
    assert next(iter(loader))["noise"].equal(one["noise"])
    batch = next(iter(loader))
    assert not psutil.pid_exists(int(batch["pid"][0]))


def test_spawned_workers(hundred):
    loader = StreamingDataLoader(
        shuffled(hundred), 8, num_workers=1, multiprocessing_context="spawn"
    )
    assert [flat(batch_ids(loader))] == epochs(hundred, 1)


@pytest.mark.parametrize("options", WORKERS)
def test_a_workers_error_keeps_its_cause(options, hundred):
    shard_files(hundred)[3].unlink()
    with fails("file-not-found", "shard.00003.mds"):
        list(StreamingDataLoader(shuffled(hundred), 8, **options))


def test_a_killed_or_stuck_worker_is_an_error(hundred):
    def loader(action, **options):
        return StreamingDataLoader(
            shuffled(hundred), num_workers=2, worker_init_fn=action, **options
        )

    with fails("unknown-failure", "SIGKILL"):
        list(loader(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader(lambda _: time.sleep(600), timeout=0.05))


def test_other_datasets_load_as_usual_and_have_no_state():
    loader = StreamingDataLoader(range(4), batch_size=2)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert loader.state_dict() is None
