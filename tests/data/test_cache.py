import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests.data.support import (
    batch_ids,
    fails,
    flat,
    ids,
    shard_downloads,
    shard_files,
    web_server,
    write_numbers,
)
from trainwright.data import Stream, StreamingDataset
from trainwright.data.shard import CacheLimit

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SHARDS, PER_SHARD = 60, 200
EVERY = list(range(SHARDS * PER_SHARD))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("corpus"), SHARDS, PER_SHARD)


@pytest.fixture
def server(corpus):
    with web_server(corpus) as server:
        yield server


def tenth_of(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir()) // 10


def usage(folder):
    sizes = {}
    for path in Path(folder).iterdir():
        with suppress(FileNotFoundError):
            sizes[path.name.removesuffix(".part")] = path.stat().st_size
    return sum(sizes.values())


def node(number, nodes, server, tmp_path, **options):
    local = tmp_path / f"node-{number}"
    return StreamingDataset(
        remote=server.url, local=local, rank=number, world_size=nodes, **options
    )


@pytest.mark.parametrize(
    ("nodes", "workers", "shuffle"), [(1, 0, True), (4, 2, True), (3, 0, False)]
)
def test_nodes_together_download_the_data_about_once(
    nodes, workers, shuffle, corpus, server, tmp_path
):
    limit, seen = tenth_of(corpus), []
    for number in range(nodes):
        dataset = node(
            number, nodes, server, tmp_path, cache_limit=limit, shuffle=shuffle, batch_size=40
        )
        seen += flat(batch_ids(DataLoader(dataset, 40, num_workers=workers)))
        assert usage(tmp_path / f"node-{number}") <= limit
    assert set(seen) == set(EVERY)
    assert shard_downloads(server) <= 1.2 * SHARDS


def test_workers_keep_together_when_the_cache_cannot_hold_their_batches(corpus, server, tmp_path):
    options = {"cache_limit": tenth_of(corpus), "shuffle": True, "batch_size": 250}
    loader = DataLoader(node(0, 1, server, tmp_path, **options), 250, num_workers=6, collate_fn=ids)
    assert sorted(flat(loader)) == EVERY
    assert shard_downloads(server) <= 1.2 * SHARDS


def test_ranks_of_a_node_share_its_downloads(corpus, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    datasets = []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        options = {"local": tmp_path / str(rank // 2), "cache_limit": tenth_of(corpus)}
        datasets.append(StreamingDataset(remote=server.url, shuffle=True, **options))
    assert sorted(flat(map(ids, zip(*datasets, strict=True)))) == EVERY
    assert shard_downloads(server) <= 1.2 * SHARDS


@pytest.mark.parametrize("room", [1, 2, 3])
def test_a_cache_of_very_few_shards_is_enough(room, tmp_path):
    remote = write_numbers(tmp_path / "remote", shards=20, per_shard=200)
    limit = room * shard_files(remote)[0].stat().st_size + Path(remote, "index.json").stat().st_size
    with web_server(remote) as server:
        seen = ids(node(0, 1, server, tmp_path, cache_limit=limit, shuffle=True))
    assert sorted(seen) == list(range(4000)) and shard_downloads(server) <= 24
    assert usage(tmp_path / "node-0") <= limit


def test_a_resume_fetches_no_finished_shard(server, tmp_path):
    options = {"shuffle": True, "shuffle_block_size": 1600}
    order = ids(before := node(0, 1, server, tmp_path / "before", **options))
    server.downloads.clear()
    after = node(0, 1, server, tmp_path / "after", **options)
    after.load_state_dict(before.state_dict(8070))
    assert ids(after) == order[8070:]
    needed = {f"shard.{number // PER_SHARD:05}.mds" for number in order[8070:]}
    assert server.downloads == dict.fromkeys({"index.json", *needed}, 1)


def test_shards_are_fetched_before_they_are_needed(server, tmp_path):
    samples = iter(node(0, 1, server, tmp_path))
    next(samples)
    while not (tmp_path / "node-0" / "shard.00002.mds").exists():
        pass
    assert shard_downloads(server) < 10


def test_streams_share_one_limit(tmp_path):
    remotes = [write_numbers(tmp_path / name, 20, 100, compression="zstd") for name in "ab"]
    streams = [Stream(remote=remote, local=f"{remote}-cache") for remote in remotes]
    assert len(list(StreamingDataset(streams=streams, cache_limit="80kb", shuffle=True))) == 4000
    assert sum(usage(stream.local) for stream in streams) <= 80 * 1024
    assert not list(tmp_path.glob("*-cache/*.zstd"))


def test_keep_zip_keeps_what_was_downloaded(tmp_path):
    remote = write_numbers(tmp_path / "remote", compression="zstd")
    list(StreamingDataset(remote=remote, local=tmp_path / "cache", keep_zip=True))
    assert len(shard_files(tmp_path / "cache")) == 10


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_eviction_leaves_a_local_dataset_whole(compression, tmp_path):
    folder = write_numbers(tmp_path, shards=20, compression=compression)
    originals = shard_files(folder)
    assert len(list(StreamingDataset(local=folder, remote=folder, cache_limit=6000))) == 400
    unpacked = set(shard_files(folder)) - set(originals)
    assert all(map(Path.exists, originals)) and len(unpacked) <= 4


@pytest.mark.filterwarnings("ignore:.*exceeds cache_limit")
def test_eviction_spares_what_the_remote_has_lost(hundred, tmp_path):
    local = shutil.copytree(hundred, tmp_path / "cache")
    for path in [*shard_files(hundred)[:2], *shard_files(local)[2:]]:
        path.unlink()
    dataset = StreamingDataset(remote=hundred, local=local, cache_limit=6000)
    assert ids(dataset) == ids(dataset) == list(range(100))


def test_a_server_that_answers_no_head_still_allows_eviction(corpus, server, tmp_path):
    server.answers_head = False
    list(islice(node(0, 1, server, tmp_path, cache_limit=tenth_of(corpus)), 2000))
    assert len(list(tmp_path.glob("node-0/*.mds"))) <= 6


def test_the_work_for_a_shard_does_not_grow_with_the_cache(tmp_path, monkeypatch):
    looks, look_at, each = [], CacheLimit._look_at, []
    monkeypatch.setattr(CacheLimit, "_look_at", lambda *a: looks.append(a) or look_at(*a))
    for shards in (100, 800):
        remote = write_numbers(tmp_path / str(shards), shards, per_shard=1)
        half = sum(path.stat().st_size for path in shard_files(remote)) // 2
        limit, local = half + Path(remote, "index.json").stat().st_size, f"{remote}-cache"
        readers = [StreamingDataset(remote=remote, local=local, cache_limit=limit) for _ in "ab"]
        looks.clear()
        for number in range(shards):
            assert readers[number % 2][number]["id"] == number
            assert number % 37 or usage(local) <= limit
        assert limit - usage(local) < half / 20
        each.append(len(looks) / shards)
    assert each[1] < 2 * each[0]


def test_a_limit_that_cannot_work_is_named(corpus, server, tmp_path):
    with fails("config-invalid", "cache_limit", "four shards"):
        node(0, 1, server, tmp_path, cache_limit=100)
    options = {"cache_limit": tenth_of(corpus), "shuffle": True, "shuffle_block_size": 4000}
    with pytest.warns(UserWarning, match="would fit"):
        iter(node(0, 1, server, tmp_path, **options))


def test_a_cache_of_another_dataset_is_not_mistaken_for_this_one(hundred, tmp_path):
    other = write_numbers(tmp_path / "other", shards=2)
    with fails("config-invalid", "another dataset"):
        StreamingDataset(remote=hundred, local=other)
    assert len(shard_files(other)) == 2


def test_two_remotes_cannot_share_a_cache_even_if_their_indexes_are_alike(hundred, tmp_path):
    alike = write_numbers(tmp_path / "alike", first=100)
    streams = [Stream(remote=remote, local=tmp_path / "cache") for remote in (hundred, alike)]
    with fails("config-invalid", "share the cache"):
        StreamingDataset(streams=streams)


def test_a_folder_that_is_written_anew_gets_a_new_temporary_cache(hundred):
    assert StreamingDataset(remote=hundred)[0]["id"] == 0
    os.utime(Path(write_numbers(hundred, first=100), "index.json"), (0, 0))
    assert StreamingDataset(remote=hundred)[0]["id"] == 100
