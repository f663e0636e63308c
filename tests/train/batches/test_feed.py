import json
from collections import Counter

import pytest

from tests.train.batches.support import (
    examples_of,
    global_batches,
    make_config,
    pairs,
    resumed_feed,
    take,
    write_jsonl,
)
from trainwright.findings import TrainwrightError
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "d.jsonl", pairs(43))


def names(file, lines):
    return sorted(f"{file}:{line}" for line in lines)


@pytest.mark.parametrize("drop_last", [True, False])
def test_any_number_of_ranks_sees_the_same_batches(file, tokenizer, drop_last):
    config = make_config(file, batch=8, drop_last=drop_last)

    alone = global_batches(config, tokenizer, 14)

    for world_size in (2, 3, 11):
        assert global_batches(config, tokenizer, 14, world_size) == alone


def test_an_epoch_has_each_example_once_and_the_next_another_order(file, tokenizer):
    steps = global_batches(make_config(file, batch=8, drop_last=False), tokenizer, 12)

    assert [len(step) for step in steps[:6]] == [8, 8, 8, 8, 8, 3]
    assert sorted(name for step in steps[:6] for name in step) == names(file, range(1, 44))
    assert sorted(name for step in steps[6:] for name in step) == names(file, range(1, 44))
    assert steps[:6] != steps[6:]


def test_the_seed_decides_the_order_unless_it_is_the_files(file, tokenizer):
    def first_step(**data):
        return global_batches(make_config(file, **data), tokenizer, 1)[0]

    assert first_step(seed=1) == first_step(top={"seed": 1}) != first_step(seed=2)
    assert first_step(shuffle=False) == names(file, [1, 2, 3, 4])


def test_a_resume_goes_on_with_the_same_batches_on_other_ranks(file, tokenizer):
    config = make_config(file, batch=8)
    state = json.loads(json.dumps(Feed(config, tokenizer).state()))

    resumed = global_batches(config, tokenizer, 6, world_size=3, first_step=7, state=state)

    assert resumed == global_batches(config, tokenizer, 13)[7:]


def test_a_resume_follows_moved_data_and_refuses_changed_data(file, tokenizer):
    state = Feed(make_config(file), tokenizer).state()
    moved = file.rename(file.with_name("moved.jsonl"))
    assert resumed_feed(make_config(moved), tokenizer, state=state).state() == state

    moved.write_text(moved.read_text().replace("a7", "b7"))

    with pytest.raises(TrainwrightError, match=r"checkpoint-mismatch.*data has changed"):
        resumed_feed(make_config(moved), tokenizer, state=state)


def test_a_newer_state_is_refused(file, tokenizer):
    with pytest.raises(TrainwrightError, match="format version 99"):
        resumed_feed(make_config(file), tokenizer, state={"format": 99})


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_held_out_examples_are_evaluated_once_and_never_trained(file, tokenizer, world_size):
    config = make_config(file, holdout=11, drop_last=False, seed=world_size)
    feeds = [Feed(config, tokenizer, rank=r, world_size=world_size) for r in range(world_size)]

    shares = [list(feed.evaluation()[""]) for feed in feeds]

    held = [example.name for share in shares for example in examples_of(share)]
    trained = [name for step in global_batches(config, tokenizer, 8) for name in step]
    assert len(held) == 11
    assert sorted(held + trained) == names(file, range(1, 44))
    assert len({len(share) for share in shares}) == 1


@pytest.mark.parametrize(
    ("records", "holdout", "held"),
    [(9, "auto", 0), (10, "auto", 1), (200, "auto", 10), (40, 0.25, 10)],
)
def test_how_much_is_held_out(tmp_path, tokenizer, records, holdout, held):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", pairs(records)), holdout=holdout)

    description = describe(config, tokenizer)

    assert (description.samples, description.held_out) == (records - held, held)


def test_holding_out_everything_is_refused(file, tokenizer):
    with pytest.raises(TrainwrightError, match="keeps out 50 samples, and there are only 43"):
        describe(make_config(file, holdout=50), tokenizer)


def test_evaluation_sets_are_kept_apart_by_label_and_capped(file, tokenizer):
    small = write_jsonl(file.with_name("small.jsonl"), pairs(3))
    sets = [{"path": str(file), "label": "big"}, {"path": str(small), "label": "small"}]
    config = make_config(file, eval=sets, evaluation={"samples": 5})

    found = Feed(config, tokenizer).evaluation()

    assert {label: sorted(e.name for e in examples_of(found[label])) for label in found} == {
        "big": names(file, range(1, 6)),
        "small": names(small, range(1, 4)),
    }


@pytest.mark.parametrize(
    ("first", "second", "data", "expected"),
    [
        ({}, {}, {}, (30, 10)),
        ({"weight": 1}, {"weight": 3}, {}, (10, 30)),
        ({"weight": 0.5}, {"weight": 0.5}, {"epoch_size": 8}, (4, 4)),
        ({"choose": 6}, {"repeat": 3}, {}, (6, 30)),
    ],
)
def test_mixing(tmp_path, tokenizer, first, second, data, expected):
    a, b = (
        write_jsonl(tmp_path / "a.jsonl", pairs(30)),
        write_jsonl(tmp_path / "b.jsonl", pairs(10)),
    )
    config = make_config([{"path": str(a), **first}, {"path": str(b), **second}], **data)

    steps = global_batches(config, tokenizer, Feed(config, tokenizer).steps_per_epoch)

    drawn = Counter(name.rpartition(":")[0] for step in steps for name in step)
    assert (drawn[str(a)], drawn[str(b)]) == expected


@pytest.mark.parametrize(
    ("data", "samples_per_step", "steps"),
    [
        ({}, 4, 10),
        ({"drop_last": False}, 43 / 11, 11),
        ({"epoch_batches": 3}, 4, 3),
        ({"packing_ratio": 2.5}, 10, 4),
        ({"packing_ratio": "auto", "seq_len": 64}, 14, 3),
    ],
)
def test_the_plan_and_the_run_keep_one_pace(file, tokenizer, data, samples_per_step, steps):
    config = make_config(file, **data)

    pace = describe(config, tokenizer).pace

    assert pace == Feed(config, tokenizer).pace
    assert (pace.samples_per_step, pace.steps_per_epoch) == (samples_per_step, steps)


def test_data_smaller_than_a_batch_still_trains(tmp_path, tokenizer):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", pairs(3)), batch=8)

    assert [len(step) for step in global_batches(config, tokenizer, 2)] == [8, 8]
    assert "do not fill a batch" in describe(config, tokenizer).notes[0]


def test_packing_can_be_turned_off(file, tokenizer):
    feed = Feed(make_config(file, batch=16), tokenizer)

    (packed,), (padded,) = take(feed.training(), 1), take(feed.training(packed=False), 1)

    assert feed.is_uneven and len(packed.rows) < len(padded.rows) == 16
    assert padded.position_ids is None
    assert sorted(packed.samples) == sorted(padded.samples)


def test_a_token_that_the_model_lacks_names_its_record(file, tokenizer):
    feed = Feed(make_config(file, shuffle=False), tokenizer, vocab_size=200)

    with pytest.raises(TrainwrightError, match=r"d\.jsonl:1 holds the token id 256.*knows 200"):
        take(feed.training(), 1)
