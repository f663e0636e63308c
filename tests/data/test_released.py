"""What the first release stored still opens, and means the same."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.support import flat, ids
from trainwright.cli.main import main
from trainwright.data import Stream, StreamingDataLoader, StreamingDataset
from trainwright.tokens.provenance import read_provenance
from trainwright.tokens.tokenizer import byte_tokenizer

RELEASED = Path(__file__).parent / "released"
STATES = json.loads((RELEASED / "states.json").read_text())
BATCHING_STATES = json.loads((RELEASED / "batching-states.json").read_text())
DOCUMENTS = [[*text, 256] for text in (b"one", b"two", b"three")]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


@pytest.mark.parametrize(("name", "numbers"), [("packed", range(24)), ("plain", range(100, 112))])
def test_written_samples(name, numbers):
    found = [(s["id"], s["text"], s["tokens"].tolist()) for s in StreamingDataset(local=name)]
    assert found == [(n, f"né {n}", list(range(n % 3 + 1))) for n in numbers]


@pytest.mark.parametrize(
    ("path", "samples"),
    [
        ("prepared", [*DOCUMENTS[:2], list(b"thre")]),
        ("megatron/docs_text_document", DOCUMENTS),
    ],
)
def test_prepared_tokens_and_their_tokenizer(path, samples):
    assert [sample["tokens"].tolist() for sample in StreamingDataset(local=path)] == samples
    assert read_provenance(path).matches(byte_tokenizer().get_vocab())


def test_all_of_it_verifies(capsys):
    assert main(["verify", "."]) == 0
    assert capsys.readouterr().out.count("ok: ") == 4


@pytest.mark.parametrize("name", STATES)
def test_a_state_resumes_into_the_same_samples(name):
    case = STATES[name]
    streams = [Stream(**stream) for stream in case["streams"]]
    dataset = StreamingDataset(streams=streams, batch_size=4, **case["options"])
    loader = StreamingDataLoader(dataset, batch_size=4, collate_fn=ids)
    loader.load_state_dict(case["state"])
    assert flat(loader) == case["rest"]
    assert flat(loader) == case["next_epoch"]


@pytest.mark.parametrize("name", BATCHING_STATES)
def test_a_state_of_any_batching_method_resumes_exactly_or_says_so_once(name, caplog):
    case = BATCHING_STATES[name]
    options = {"streams": [Stream(**stream) for stream in case["streams"]], **case["options"]}
    datasets = [StreamingDataset(rank=n, world_size=2, batch_size=4, **options) for n in (0, 1)]
    for dataset in datasets:
        dataset.load_state_dict(case["state"])
    rest, next_epoch = ([ids(dataset) for dataset in datasets] for _ in range(2))
    is_corrected = name.startswith("stratified") and name != "stratified, shuffled, 1"
    assert caplog.text.count("has been corrected") == is_corrected
    assert len(flat(rest)) == 2 * len(datasets[0]) - case["state"]["sample_in_epoch"]
    assert is_corrected or (rest, next_epoch) == (case["rest"], case["next_epoch"])
