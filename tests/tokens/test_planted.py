import pytest

from tests.tokens.planted import LAYOUTS, Planter, astray, outcome
from tests.tokens.templates import LLAMA3, TEMPLATES
from tests.train.batches.support import byte_tokenizer, make_config, write_jsonl
from trainwright.findings import TrainwrightError


def has_no_place_in_llama3(record):
    calling = (message for message in record.get("messages", ()) if "tool_calls" in message)
    return any(message["content"] or message["tool_calls"][1:] for message in calling)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(TEMPLATES)))
def test_every_word_is_trained_context_or_accounted_for(tmp_path, seed, name):
    planter, records, words = Planter(seed), [], {}
    for layout in (*LAYOUTS * 4, *["messages"] * 30):
        known = len(planter.words)
        record = planter.record(layout)
        if not (TEMPLATES[name] is LLAMA3 and has_no_place_in_llama3(record)):
            records.append(record)
            words.update([*planter.words.items()][known:])
    config = make_config(write_jsonl(tmp_path / "d.jsonl", records))

    assert astray(words, outcome(config, byte_tokenizer(TEMPLATES[name]))) == {}


def test_what_a_template_cannot_hold_is_refused_or_skipped_on_request(tmp_path):
    planter, tokenizer = Planter(0), byte_tokenizer(LLAMA3)
    records = [planter.record("messages") for _ in range(30)]
    bad = [line for line, record in enumerate(records, 1) if has_no_place_in_llama3(record)]
    file = write_jsonl(tmp_path / "d.jsonl", records)

    with pytest.raises(TrainwrightError, match=rf"(?s)d\.jsonl:{bad[0]} .*leave_out=\[records\]"):
        outcome(make_config(file), tokenizer)
    found = outcome(make_config(file, leave_out=["records"]), tokenizer)

    assert sum(entry.count for entry in found.left_out if entry.what == "records") == len(bad)
    skipped = str([records[line - 1] for line in bad])
    assert all(word in skipped for word in astray(planter.words, found))
    assert not any(word in skipped for word in found.trained | found.context)
