import pytest

from tests.config.samples import save_base_model
from tests.train.batches.support import EOS, make_config, marked_example, pairs, write_jsonl
from trainwright.findings import TrainwrightError
from trainwright.train.plan import Machine, Request, make_plan
from trainwright.train.plan.description import describe


def write_pairs(tmp_path, texts):
    return write_jsonl(tmp_path / "d.jsonl", [{"prompt": p, "response": r} for p, r in texts])


def test_what_is_cut_on_request_is_counted(tmp_path, tokenizer):
    file = write_pairs(tmp_path, [("12345", "abcdefgh"), ("1234", "abc"), ("12345678", "a")])
    config = make_config(file, batch=2, seq_len=8, overlong="cut")

    found = describe(config, tokenizer)

    assert (found.samples, found.truncated, found.fully_masked) == (2, 1, 1)
    assert (found.tokens, found.trained_tokens) == (16, 7)
    counts = {entry.what: entry.count for entry in found.left_out}
    assert counts == {"tokens of answers": 6 + 2, "tokens of prompts": 8, "examples": 1}
    assert marked_example(config, tokenizer) == "12345[abc]"
    keeping_tail = make_config(file, seq_len=8, overlong="keep_tail")
    assert marked_example(keeping_tail, tokenizer) == f"12345[gh{EOS}]"


@pytest.mark.parametrize("long", [("?", "a" * 40), ("?" * 40, "a")], ids=["answer", "prompt"])
def test_a_length_that_loses_much_of_the_answers_is_refused(tmp_path, tokenizer, long):
    file = write_pairs(tmp_path, [("?", "a" * 20)] * 20 + [long])

    with pytest.raises(TrainwrightError, match=r"(?s)d\.jsonl:21.*seq_len=42.*data\.overlong=cut"):
        describe(make_config(file, seq_len=30), tokenizer)


def test_a_length_that_loses_little_is_counted_and_allowed(tmp_path, tokenizer):
    file = write_pairs(tmp_path, [("?", "a" * 20)] * 100 + [("?", "a" * 40)])

    (entry,) = describe(make_config(file, batch=1, seq_len=30), tokenizer).left_out

    assert (entry.what, entry.count, entry.example) == ("tokens of answers", 12, f"{file}:101")


def test_a_length_that_masks_every_record_is_an_error(tmp_path, tokenizer):
    file = write_jsonl(tmp_path / "d.jsonl", pairs(43))

    with pytest.raises(TrainwrightError, match=r"(?s)prompt alone fills.*raise data.seq_len"):
        describe(make_config(file, seq_len=2, overlong="cut"), tokenizer)


@pytest.mark.parametrize(
    ("lengths", "data", "seq_len"),
    [
        ([10, 150], {}, 192),
        ([10, 5000], {}, 5056),
        ([10, 5000], {"overlong": "cut"}, 4096),
        ([3000] * 20 + [4200], {}, 4096),
        ([6000] * 20 + [8300], {}, 8192),
    ],
)
def test_the_default_length_holds_the_answers(tmp_path, tokenizer, lengths, data, seq_len):
    file = write_pairs(tmp_path, [("?", "a" * length) for length in lengths])

    assert describe(make_config(file, **data), tokenizer).seq_len == seq_len


def test_answers_past_the_models_own_limit_are_refused_until_cutting_is_allowed(tmp_path):
    base, file = save_base_model(tmp_path / "base"), write_pairs(tmp_path, [("?", "a" * 100)])

    def plan(*overrides):
        named = {"model": str(base), "data": (str(file),), "dry_run": True}
        return make_plan(Request(**named, overrides=(f"out={tmp_path}/o", *overrides)), Machine())

    (error,) = (finding for finding in plan().findings if finding.severity == "error")
    assert "to 64 tokens loses 37.6%" in error.summary
    assert plan("data.overlong=cut").config.data.seq_len == 64


@pytest.mark.parametrize("empty", [("a?", ""), ("a?", None), (" ", "yes")])
def test_an_empty_record_is_not_blamed_on_the_length(tmp_path, tokenizer, empty):
    (entry,) = describe(make_config(write_pairs(tmp_path, [empty, "ab"]), 1), tokenizer).left_out
    with pytest.raises(TrainwrightError) as error:
        describe(make_config(write_pairs(tmp_path, [empty])), tokenizer)

    assert (entry.what, entry.count) == ("records", 1)
    for said in (str(entry), str(error.value)):
        assert "empty" in said and "seq_len" not in said
