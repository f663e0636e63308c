"""Against the real mosaicml-streaming, in the environment that scripts/peer-env.sh builds."""

import inspect
import json
from itertools import islice

import numpy as np
import pytest

import trainwright.data as ours
from tests.data.canonical import as_text
from tests.data.support import fails, ids, write_numbers
from tests.data.values import COLUMNS, COMPRESSIONS, READ_BACK, VALUES
from tests.support import trainwright
from trainwright.storage.hashing import HASHES

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def streaming():
    import streaming

    return streaming


def write(library, folder, **options):
    options = {"columns": COLUMNS, "hashes": sorted(HASHES), "size_limit": "12kb", **options}
    with library.MDSWriter(out=str(folder), **options) as writer:
        for _ in range(5):
            writer.write(VALUES)


def read(library, folder, **options):
    dataset = library.StreamingDataset(
        local=str(folder), batch_size=1, allow_unsafe_types=True, **options
    )
    return [as_text(dataset[number], COLUMNS) for number in range(dataset.size)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_each_reads_what_the_other_wrote(compression, streaming, tmp_path):
    for writer, reader in ((ours, streaming), (streaming, ours)):
        write(writer, remote := tmp_path / writer.__name__, compression=compression)
        samples = read(reader, f"{remote}-cache", remote=str(remote), validate_hash="xxh64")
        assert samples == [as_text(READ_BACK, COLUMNS)] * 5


def test_plain_datasets_are_the_same_byte_for_byte(streaming, tmp_path):
    written = []
    for library in (ours, streaming):
        write(library, folder := tmp_path / library.__name__)
        written.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert written[0] == written[1] and len(written[0]) > 2


def test_streaming_reads_our_merged_index(streaming, tmp_path):
    for first, part in ((0, "a/deep"), (100, "b")):
        write_numbers(tmp_path / part, first=first, compression="zstd")
    ours.merge_index(tmp_path)
    assert ids(streaming.StreamingDataset(local=str(tmp_path), batch_size=1)) == list(range(200))


def test_streaming_reads_what_prepare_wrote(streaming, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "x" * 100}))
    flags = ["--tokenizer", "bytes", "--concat-tokens", 10, "--compression", "zstd"]
    result = trainwright("prepare", "a.jsonl", "--out", "out", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (index,) = tmp_path.rglob("index.json")
    dataset = streaming.StreamingDataset(local=str(index.parent), batch_size=1)
    np.testing.assert_array_equal([sample["tokens"] for sample in dataset], [[ord("x")] * 10] * 10)


@pytest.mark.parametrize("name", ["StreamingDataset", "Stream", "MDSWriter"])
def test_every_argument_is_taken_with_the_same_default(name, streaming):
    def defaults(library):
        parameters = inspect.signature(getattr(library, name).__init__).parameters.values()
        return {(p.name, p.default) for p in parameters if p.kind == p.KEYWORD_ONLY}

    assert defaults(streaming) and defaults(streaming) <= defaults(ours)


def test_streamings_state_is_refused_by_name(streaming, tmp_path):
    theirs = streaming.StreamingDataset(local=write_numbers(tmp_path), batch_size=2)
    loader = streaming.StreamingDataLoader(theirs, batch_size=2)
    list(islice(loader, 3))
    with fails("checkpoint-mismatch", "mosaicml-streaming", "set_epoch(1)"):
        ours.StreamingDataset(local=tmp_path).load_state_dict(loader.state_dict())
