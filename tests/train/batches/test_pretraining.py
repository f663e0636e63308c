from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from tests.data.support import web_server
from tests.train.batches.support import (
    examples_of,
    global_batches,
    make_config,
    resumed_feed,
    take,
    write_jsonl,
)
from trainwright.data import MDSWriter
from trainwright.data.formats.megatron import MegatronWriter
from trainwright.findings import TrainwrightError
from trainwright.prepare import Recipe, prepare
from trainwright.tokens.example import IGNORE
from trainwright.tokens.tokenizer import load_tokenizer
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

EOD = 256


def write_mds(folder, values, column="tokens", encoding="ndarray:int32", **options):
    with MDSWriter(out=str(folder), columns={column: encoding}, **options) as writer:
        for value in values:
            writer.write({column: value})
    return folder


def numbered_rows(count, length=8):
    return np.arange(count * length, dtype=np.int32).reshape(count, length)


def write_megatron(prefix, documents):
    writer = MegatronWriter(prefix, np.int32)
    for document in documents:
        writer.write(np.asarray(document))
    writer.finish()
    return str(prefix)


def epoch(config, tokenizer=None):
    """Every example of the first epoch, by the number in its name."""
    feed = Feed(config, tokenizer)
    examples = examples_of(take(feed.training(), feed.steps_per_epoch))
    return sorted(examples, key=lambda example: int(example.name.split()[-1]))


@pytest.mark.parametrize(
    ("encoding", "store", "data"),
    [
        ("ndarray:int32", lambda row: row, {}),
        ("bytes", lambda row: row.astype(np.int64).tobytes(), {}),
        ("bytes", lambda row: row.astype(np.uint16).tobytes(), {"token_dtype": "uint16"}),
    ],
)
def test_a_row_of_tokens_predicts_all_but_its_first(tmp_path, encoding, store, data):
    folder = write_mds(tmp_path / "mds", map(store, numbered_rows(4)), encoding=encoding)
    config = make_config(folder, **data)

    examples = epoch(config)

    assert [example.inputs.tolist() for example in examples] == numbered_rows(4).tolist()
    assert examples[1].targets.tolist() == [9, 10, 11, 12, 13, 14, 15, IGNORE]
    description = describe(config, None)
    assert (description.task, description.seq_len, description.tokens) == ("pretrain", 8, 32)


def test_rows_are_cut_only_on_request_and_then_counted(tmp_path):
    config = make_config(write_mds(tmp_path / "mds", numbered_rows(4)), seq_len=2, overlong="cut")

    assert epoch(config)[1].inputs.tolist() == [8, 9]
    assert [entry[:2] for entry in describe(config, None).left_out] == [("tokens", 24)]


@pytest.mark.parametrize("seq_len", [1, 2, 3, 7])
def test_a_long_row_goes_on_in_further_samples(tmp_path, seq_len):
    folder = write_mds(tmp_path / "mds", numbered_rows(40), size_limit=700)

    examples = epoch(make_config(folder, batch=1, seq_len=seq_len))

    pairs = [pair for each in examples for pair in zip(each.inputs, each.targets, strict=True)]
    trained = sorted((given, target) for given, target in pairs if target != IGNORE)
    assert trained == [(token, token + 1) for token in numbered_rows(40)[:, :-1].ravel()]
    assert max(map(len, examples)) == seq_len


@pytest.mark.parametrize("long", [0, 17, 599])
def test_no_token_of_uneven_rows_is_lost_wherever_the_long_one_is(tmp_path, long):
    lengths = [3000 if number == long else 4 for number in range(600)]
    rows = np.split(np.arange(sum(lengths), dtype=np.int32), np.cumsum(lengths)[:-1])
    config = make_config(write_mds(tmp_path / "mds", rows, size_limit=13000), batch=1, seq_len=8)

    seen = {token for each in epoch(config) for token in (*each.inputs, *each.targets)}

    ((what, count, _, _),) = describe(config, None).left_out
    assert (what, len(seen) + count) == ("tokens", sum(lengths)) and count < 8


def test_text_shards_train_as_their_documents_would(tmp_path, tokenizer):
    source = write_jsonl(tmp_path / "d.jsonl", [{"text": f"line {n} " * n} for n in range(1, 30)])
    prepare(Recipe([source], tmp_path / "mds"))

    def windows(data):
        return [each.inputs.tolist() for each in epoch(make_config(data, 1, seq_len=16), tokenizer)]

    assert windows(tmp_path / "mds") == windows(source)


@pytest.mark.parametrize("stored", ["hashed", "unhashed", "remote", "megatron", "text"])
def test_a_resume_on_other_data_of_the_same_size_is_refused(tmp_path, tokenizer, stored):
    def config(name, token):
        rows, path = np.full((40, 8), 97, np.int32), tmp_path / name
        rows[3 if stored == "remote" else 30, 5] = token
        if stored == "megatron":
            path = write_megatron(path, rows)
        elif stored == "text":
            (path := path.with_suffix(".txt")).write_bytes(rows.astype(np.uint8).tobytes())
        else:
            write_mds(path, rows, hashes=["xxh64"] if stored == "hashed" else [])
        return make_config({"remote": str(path)} if stored == "remote" else path, seq_len=8)

    state = Feed(config("first", 98), tokenizer).state()

    assert resumed_feed(config("moved", 98), tokenizer, state=state).correction is None
    with pytest.raises(TrainwrightError, match="data has changed"):
        resumed_feed(config("other", 99), tokenizer, state=state)


def test_a_state_of_format_1_goes_on_with_the_whole_rows_and_says_so(tmp_path):
    folder = write_mds(tmp_path / "mds", numbered_rows(4))
    state = {"format": 1, "lanes": 1, "block_size": 4, "data": ["4 samples"]}

    corrected = resumed_feed(make_config(folder, seq_len=4), None, state=state)

    assert "corrected data" in corrected.correction
    assert (
        resumed_feed(make_config(folder, seq_len=4), None, state=corrected.state()).correction
        is None
    )
    assert resumed_feed(make_config(folder, seq_len=8), None, state=state).correction is None
    with pytest.raises(TrainwrightError, match="data has changed"):
        resumed_feed(make_config(folder, seq_len=4), None, state=state | {"data": ["5 samples"]})


def test_padding_and_what_follows_eos_can_be_masked(tmp_path, tokenizer):
    folder = write_mds(tmp_path / "mds", [np.array([1, EOD, 2, 3], np.int32)])

    def targets(**data):
        return epoch(make_config(folder, batch=1, **data), tokenizer)[0].targets.tolist()

    assert targets() == [EOD, 2, 3, IGNORE]
    assert targets(mask_pad_loss=True) == [IGNORE, 2, 3, IGNORE]
    assert targets(mask_eos_loss=True) == [EOD, IGNORE, 3, IGNORE]


def test_documents_are_kept_apart_on_request(tmp_path, tokenizer):
    folder = write_mds(tmp_path / "mds", [np.array([1, 2, EOD, 3, 4], np.int32)])

    def first_batch(isolate, tokenizer=tokenizer):
        feed = Feed(make_config(folder, batch=1, isolate_documents=isolate), tokenizer)
        return take(feed.training(), 1)[0]

    assert first_batch(False).lengths == (5,)
    assert first_batch(True).lengths == (3, 2)
    assert first_batch(True).position_ids.tolist() == [[0, 1, 2, 3, 4]]
    assert first_batch({"before": 2}, None).lengths == (4, 1)
    with pytest.raises(TrainwrightError, match=r"isolate_documents\.after=ID"):
        first_batch(True, None)


def test_text_rows_are_tokenized_and_cut_one_by_one_on_request(tmp_path, tokenizer):
    folder = write_mds(tmp_path / "mds", ["abcdef", "gh", "", "i"], "text", "str")
    config = make_config(folder, seq_len=4, overlong="cut")

    examples = epoch(config, tokenizer)

    assert [tokenizer.decode(example.inputs) for example in examples[:2]] == ["abcd", "gh"]
    assert [example.loss_tokens for example in examples] == [3, 1, 0, 0]
    with pytest.raises(TrainwrightError, match="needs a tokenizer"):
        describe(config, None)


@pytest.mark.parametrize(
    ("column", "encoding", "value", "problem"),
    [
        ("ids", "int", 3, "neither `tokens` nor `text`.*'ids'"),
        ("tokens", "bytes", b"123", "token_dtype"),
        ("tokens", "ndarray", np.ones(4), "float64"),
        ("tokens", "bytes", np.array([1, 2], np.int32).tobytes(), "token id 8589934593"),
    ],
)
def test_rows_that_are_not_tokens_are_named(tmp_path, column, encoding, value, problem):
    config = make_config(write_mds(tmp_path / "mds", [value], column, encoding), task="pretrain")

    with pytest.raises(TrainwrightError, match=f"(?s){problem}"):
        describe(config, None, vocab_size=100)


def test_shards_give_the_same_batches_on_any_ranks_and_keep_their_tail_out(tmp_path):
    folder = write_mds(tmp_path / "mds", numbered_rows(70), size_limit=600, compression="zstd")
    config = make_config(folder, batch=6, holdout=10)

    steps = global_batches(config, None, 20)

    assert global_batches(config, None, 12, world_size=4, first_step=8) == steps[8:]
    trained = [name for step in steps[:10] for name in step]
    held = [example.name for example in examples_of(Feed(config, None).evaluation()[""])]
    assert sorted(trained) == sorted(f"{folder} sample {number}" for number in range(60))
    assert held == [f"{folder} sample {number}" for number in range(60, 70)]


def test_each_node_fetches_only_its_share_of_remote_shards(tmp_path, monkeypatch):
    remote = write_mds(tmp_path / "remote", numbered_rows(400), size_limit=1000)
    shards = len(list(remote.glob("*.mds")))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    seen = []

    for node in range(2):
        config = make_config({"path": str(tmp_path / f"node{node}"), "remote": str(remote)})
        feed = Feed(config, None, rank=node, world_size=2)
        seen.append([batch.samples for batch in take(feed.training(), 90)])
        assert len(list(tmp_path.glob(f"node{node}/*.mds"))) < 0.9 * shards

    both = [sorted(first + second) for first, second in zip(*seen, strict=True)]
    assert global_batches(config, None, 90, state=feed.state()) == both


@pytest.fixture(scope="module")
def documents():
    """Each token is unique, so that a window shows where it came from."""
    ends = np.cumsum(np.random.default_rng(0).integers(0, 12, 2500))
    return np.split(np.arange(ends[-1]), ends[:-1])


@pytest.mark.parametrize("shuffle", [False, True])
def test_windows_cover_whole_documents_and_overlap_by_one_token(tmp_path, documents, shuffle):
    config = make_config(write_megatron(tmp_path / "m", documents), 1, seq_len=100, shuffle=shuffle)
    total = sum(map(len, documents))

    windows = epoch(config)

    assert len(windows) == (total - 1) // 100
    assert all(len(window) == window.loss_tokens == 100 for window in windows)
    assert all(one.targets[-1] == other.inputs[0] for one, other in pairwise(windows))
    inputs = np.concatenate([window.inputs for window in windows])
    targets = np.concatenate([window.targets for window in windows])
    assert len(set(inputs)) == len(inputs) and (inputs[1:] == targets[:-1]).all()
    jumps = inputs[targets != inputs + 1]
    assert set(jumps) <= {document[-1] for document in documents if len(document)}
    assert bool(len(jumps)) == shuffle


def test_parts_of_the_documents_do_not_overlap(tmp_path):
    prefix = write_megatron(tmp_path / "m", [[number] * 9 for number in range(100)])
    train, held = ({"path": prefix, "part": part} for part in ([0, 0.9], [0.9, 0.99]))
    config = make_config(train, 1, eval=[held], seq_len=4)

    evaluated = examples_of(Feed(config, None).evaluation()[""])

    assert {token for window in epoch(config) for token in window.inputs} == set(range(90))
    assert {token for window in evaluated for token in window.inputs} == set(range(90, 99))


def test_no_loss_follows_the_end_of_a_document_when_asked(tmp_path, tokenizer):
    prefix = write_megatron(tmp_path / "m", [[1, 2, EOD], [3, 4, EOD]])
    config = make_config(prefix, 1, seq_len=5, shuffle=False, mask_eos_loss=True)

    assert epoch(config, tokenizer)[0].targets.tolist() == [2, EOD, IGNORE, 4, EOD]


@pytest.mark.parametrize(
    ("weights", "data", "first"),
    [((None, None), {}, 80), ((1, 1), {}, 50), ((1, 1), {"document_weighting": 0.5}, 33)],
)
def test_megatron_weights(tmp_path, weights, data, first):
    prefixes = [write_megatron(tmp_path / str(n), [[n] * 2] * n) for n in (81, 21)]
    sources = [{"path": path, "weight": w} for path, w in zip(prefixes, weights, strict=True)]

    drawn = Counter(each.inputs[0] for each in epoch(make_config(sources, seq_len=2, **data)))

    assert (drawn[81], drawn[21]) == pytest.approx((first, 100 - first), abs=1)


def test_plain_text_is_joined_into_windows_with_eos_between(tmp_path, tokenizer):
    records = [{"text": "abc", "url": "x"}, {"text": " ", "url": "y"}, {"text": "defg", "url": "z"}]
    config = make_config(write_jsonl(tmp_path / "d.jsonl", records), 2, seq_len=4, shuffle=False)

    windows = [window.targets.tolist() for window in epoch(config, tokenizer)]

    assert windows == [[*b"bc", EOD, *b"d"], [*b"efg", EOD]]


@pytest.mark.parametrize("stored", ["mds", "megatron"])
def test_what_prepare_wrote_is_found_and_another_tokenizer_is_refused(tmp_path, tokenizer, stored):
    source = write_jsonl(tmp_path / "d.jsonl", [{"text": f"line {n} " * 9} for n in range(60)])
    out, other = str(tmp_path / "out"), load_tokenizer("CharLevelTokenizer")
    samples = {"concat_tokens": 16} if stored == "mds" else {"format": "megatron"}
    prepare(Recipe([source], out, tokenizer="bytes", holdout=0.2, **samples))
    config = make_config(out, holdout="auto", seq_len=16)

    (example, *_) = examples_of(Feed(config, tokenizer).evaluation()[""])

    assert example.name.startswith(f"{out}/val")
    assert describe(config, tokenizer).samples
    assert describe(make_config(out, accept_other_tokenizer=True), other).samples
    for source in [out] + [{"remote": out, "split": "val"}] * (stored == "mds"):
        with pytest.raises(TrainwrightError, match=r"(?s)with bytes.*accept_other_tokenizer"):
            describe(make_config(source), other)


def test_a_side_file_that_cannot_be_fetched_is_not_taken_for_none(tmp_path, tokenizer):
    write_mds(tmp_path / "mds", numbered_rows(4))
    with web_server(tmp_path) as server:
        config = make_config({"remote": f"{server.url}/mds", "path": str(tmp_path / "cache")})
        server.faults["trainwright.meta"] = [501]  # One that no client tries again.
        with pytest.raises(TrainwrightError, match=r"trainwright\.meta"):
            describe(config, tokenizer)
        assert describe(config, tokenizer).samples == 4


@pytest.mark.parametrize("key", [{"part": [0, 0.5]}, {"preprocess": {"text": "body"}}])
def test_a_key_that_cannot_change_prepared_rows_is_refused(tmp_path, key):
    source = {"path": str(write_mds(tmp_path / "mds", numbered_rows(4))), **key}

    with pytest.raises(TrainwrightError, match=f"`{next(iter(key))}`"):
        describe(make_config(source, task="pretrain"), None)
