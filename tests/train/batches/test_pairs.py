"""Preference data, from its records to each rank's microbatches."""

import csv
import json
from contextlib import closing

import numpy as np
import pytest

from tests.config.samples import NEOX, config_of, errors, read
from tests.train.batches.support import (
    CHAT_TEMPLATE,
    byte_tokenizer,
    chat,
    make_config,
    marked_example,
    saved_at,
    take,
    write_jsonl,
)
from trainwright.data.formats.megatron import MegatronWriter
from trainwright.findings import TrainwrightError
from trainwright.tokens.example import grouped
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

TOKENIZER = byte_tokenizer(CHAT_TEMPLATE)
HI, YES, NO = chat("Hi", "Yes")["messages"] + chat("", "No")["messages"][1:]
TEXT = {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}
SHARED = {"chosen": [HI, YES], "rejected": [HI, NO]}
ASKED = "<|turn|>system: Be brief.<|end|>\n<|turn|>user: Hi<|end|>\n<|turn|>assistant: "


def both(prompt, chosen="Yes<|end|>", rejected="No<|end|>"):
    return f"(chosen)\n{prompt}[{chosen}]\n\n(rejected)\n{prompt}[{rejected}]"


@pytest.fixture
def config_for(tmp_path):
    return lambda *records, **data: make_config(write_jsonl(tmp_path / "p.jsonl", records), **data)


def account(config):
    return {(e.what, e.why): e.count for e in describe(config, TOKENIZER).left_out}


@pytest.mark.parametrize(
    "record",
    [
        TEXT,
        SHARED,
        {"Question": "Hi", "chosen_response": "Yes", "rejected_response": "No"},
        {"prompt": [HI], "chosen": [YES], "rejected": [NO]},
        {"prompt": [HI], "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi", "chosen": [YES], "rejected": [NO]},
        {"prompt": "Hi", **SHARED},
        {"prompt": [HI], **SHARED},
        {"messages": [HI, YES], "chosen": "Yes", "rejected": "No"},
        {"messages": [HI, NO], "chosen": [YES], "rejected": [NO]},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": YES, "rejected": NO},
    ],
)
def test_every_layout_gives_the_same_pair_and_leaves_nothing_out(config_for, record):
    config = config_for(record)
    assert marked_example(config, TOKENIZER) == both(ASKED)
    assert not account(config)


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_table_may_hold_messages_in_its_cells(tmp_path, spell):
    with open(tmp_path / "p.csv", "w", newline="") as file:
        rows = [["prompt", "chosen", "rejected"], [spell([HI]), spell(YES), spell([NO])]]
        csv.writer(file).writerows(rows)
    assert marked_example(make_config(tmp_path / "p.csv"), TOKENIZER) == both(ASKED)


def test_only_what_follows_the_shared_turns_is_compared(config_for):
    record = {"chosen": chat("Hi", "Yo", "So?", "Yes"), "rejected": chat("Hi", "Yo", "So?", "No")}
    config = config_for({name: side["messages"] for name, side in record.items()})
    asked = f"{ASKED}Yo<|end|>\n<|turn|>user: So?<|end|>\n<|turn|>assistant: "
    assert marked_example(config, TOKENIZER) == both(asked)


def test_copies_of_a_prompt_may_differ_in_their_ids(config_for):
    record = {"chosen": [HI | {"id": 1}, YES], "rejected": [HI | {"id": 2}, NO]}
    assert marked_example(config_for(record), TOKENIZER) == both(ASKED)


def test_whole_texts_are_cut_between_words_and_get_no_template(config_for):
    config = config_for({"chosen": "Q: Hi\nA: Yes", "rejected": "Q: Hi\nA: Yo"})
    expected = both("Q: Hi\nA:", " Yes<|endoftext|>", " Yo<|endoftext|>")
    assert marked_example(config, TOKENIZER) == expected
    feeds = [Feed(config, each) for each in (TOKENIZER, byte_tokenizer())]
    assert [feed.wording() for feed in feeds] == [None, "plain"]
    assert [feed.wording("alpaca") for feed in feeds] == ["alpaca", "alpaca"]


@pytest.mark.parametrize("end", ["<|end|>\n", ""])
def test_text_that_has_the_template_does_not_get_it_again(config_for, end):
    config = config_for({"prompt": ASKED, "chosen": f"Yes{end}", "rejected": f"No{end}"})
    assert marked_example(config, TOKENIZER) == both(ASKED)
    assert Feed(config, TOKENIZER).wording("alpaca") is None
    config = config_for({"prompt": ASKED, "response": f"Yes{end}"})
    assert marked_example(config, TOKENIZER) == f"{ASKED}[Yes<|end|>]"


@pytest.mark.parametrize("end", ["<|end|>", "<|end|>\n", "<|endoftext|>", "<|end|>\n<|endoftext|>"])
def test_an_answer_that_has_its_end_does_not_get_another(config_for, end):
    assert marked_example(config_for(TEXT | {"chosen": f"Yes{end}"}), TOKENIZER) == both(ASKED)
    config = config_for(chat("Hi", f"Yes{end}"))
    assert marked_example(config, TOKENIZER) == f"{ASKED}[Yes<|end|>]"


def test_nor_does_one_without_a_template(config_for):
    config = config_for({"prompt": "Hi", "response": "Yes<|endoftext|>\n"})
    assert marked_example(config, byte_tokenizer()) == "Hi[Yes<|endoftext|>]"


def test_what_the_template_writes_after_an_answers_end_is_dropped(config_for):
    tokenizer = byte_tokenizer(CHAT_TEMPLATE + "{{ eos_token if not add_generation_prompt }}")
    config = config_for({"prompt": ASKED, "response": "Yes<|end|>\n<|endoftext|>"})
    assert marked_example(config, tokenizer) == f"{ASKED}[Yes<|end|>]"


def test_a_prompt_that_quotes_a_token_gets_the_template(config_for):
    config = config_for(TEXT | {"prompt": "Hi <|end|>?"})
    assert marked_example(config, TOKENIZER) == both(ASKED.replace("Hi", "Hi <|end|>?"))


def test_an_answer_may_be_a_call(config_for):
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}
    config = config_for({"conversations": [HI], "chosen": call, "rejected": NO})
    written = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|end|>'
    assert marked_example(config, TOKENIZER) == both(ASKED, written)


def test_alpacas_prompt_is_the_same_whether_the_answers_are_text_or_messages(config_for):
    asked = {"instruction": "Say", "input": "it", "history": [["Hi", "Yo"]], "system": "Be brief."}
    expected = both(f"{ASKED}Yo<|end|>\n<|turn|>user: Say\n\nit<|end|>\n<|turn|>assistant: ")
    for chosen, rejected in (("Yes", "No"), ([YES], [NO])):
        config = config_for(asked | {"chosen": chosen, "rejected": rejected})
        assert marked_example(config, TOKENIZER) == expected


def test_an_empty_answer_in_the_first_record_does_not_decide_the_task(config_for):
    whole = TEXT | {"response": "Yes"}
    empty = whole | {"rejected": ""}
    assert describe(config_for(empty, whole), TOKENIZER).task == "preference"
    assert describe(config_for(empty, empty), TOKENIZER).task == "finetune"


def test_columns_can_be_named(tmp_path):
    path = write_jsonl(tmp_path / "p.jsonl", [{"q": "Hi", "good": "Yes", "bad": "No"}])
    source = {"path": str(path), "preprocess": {"prompt": "q", "chosen": "good", "rejected": "bad"}}
    assert marked_example(make_config(source), TOKENIZER) == both(ASKED)


def test_all_that_is_left_out_is_counted_once(config_for):
    long = {"prompt": "Hi", "chosen": "x" * 99 + "a", "rejected": "x" * 99 + "b"}
    records = [TEXT | {"id": 1}, TEXT | {"rejected": "Yes"}, TEXT | {"rejected": ""}, long]
    config = config_for(*records, seq_len=64, overlong="cut")
    found = {key: count for key, count in account(config).items() if "tokens" not in key[0]}
    assert found == {
        ("values of the column 'id'", "the layout `chosen/rejected` has no use for it"): 1,
        ("records", "their two answers are the same"): 1,
        ("records", "they have no rejected answer to train on"): 1,
        ("records", "their answers are the same as far as data.seq_len reaches"): 1,
    }
    assert describe(config, TOKENIZER).samples == 1


@pytest.mark.parametrize(
    ("records", "data", "said"),
    [
        ([TEXT, {"prompt": "Hi", "response": "Yes"}], {}, "p.jsonl:2 has no `chosen`"),
        ([{"prompt": "Hi", "response": "Yes"}, TEXT], {}, "p.jsonl:2 is a preference pair"),
        ([{"chosen": "Yes", "rejected": "No"}], {}, "has no prompt"),
        ([TEXT | {"prompt": chat("Hi", "Yo")["messages"]}], {}, "ends with an answer"),
        ([{**SHARED, "rejected": chat("Ho", "No")["messages"]}], {}, "do not answer one prompt"),
        ([TEXT | {"rejected": "No" * 50}], {"seq_len": 64}, "data.overlong=cut"),
    ],
)
def test_what_cannot_be_compared_is_refused(config_for, records, data, said):
    with pytest.raises(TrainwrightError, match=said):
        describe(config_for(*records, **data), TOKENIZER)


def test_a_run_that_began_on_the_messages_beside_its_pairs_stays_with_them(config_for):
    record = {"prompt": "Hi", "messages": [HI, YES], **SHARED}
    state = Feed(config_for(record, task="finetune"), TOKENIZER).state()
    config = config_for(record)
    assert Feed(config, TOKENIZER).has_pairs
    assert not Feed(config, TOKENIZER, saved=saved_at(1, config, state)).has_pairs


@pytest.mark.parametrize("packed", [True, False])
def test_a_pair_stays_in_one_microbatch_even_if_a_batch_has_it_twice(config_for, packed):
    config = config_for(*(TEXT | {"chosen": "Y" * 9 * n} for n in range(1, 6)), batch=8)
    (batch,) = take(Feed(config, TOKENIZER).training(packed=packed), 1)
    parts = batch.split(300)
    pairs = [pair for part in parts for pair in grouped(part.examples)]
    assert len(parts) > 2 and all(part.input_ids.numel() <= 300 for part in parts)
    assert [sorted(e.is_rejected for e in pair) for pair in pairs] == [[False, True]] * 8


def test_a_users_objective_gets_pairs_only_if_they_are_asked_for(config_for):
    record, top = TEXT | {"response": "Yes"}, {"objective": "focal:Focal"}
    with pytest.raises(TrainwrightError, match=r"task=preference .* data\.task=finetune"):
        describe(config_for(record, top=top), TOKENIZER)
    for task in ("preference", "finetune"):
        assert describe(config_for(record, top=top, task=task), TOKENIZER).task == task


def test_other_methods_are_refused_by_name():
    (error,) = errors(read({"model": "m", "data": "d", "objective": "orpo"}))
    assert "orpo is not supported" in error


def test_neoxs_config_and_files_import(tmp_path):
    keys = {"train_impl": "dpo", "dataset_impl": "pairwise", "pack_impl": "unpacked"}
    keys |= {"dpo_beta": 0.01, "dpo_fp32": True, "allow_chopped": False, "seq-length": 8}
    for side, answers in (("pos", [b"Yes", b"Sure", b"Y" * 9]), ("neg", [b"No", b"Nay", b"N"])):
        for kind, prompt in (("", list(b"Hi ")), ("label_", [-100] * 3)):
            keys[f"{side}_train_{kind}data_paths"] = [prefix := str(tmp_path / f"{side}{kind}")]
            with closing(MegatronWriter(prefix, np.int32)) as writer:
                for answer in answers:
                    writer.write(np.array([*prompt, *answer]))
                writer.finish()
    neox = {key: value for key, value in NEOX.items() if key != "data-path"} | keys

    config = config_of(neox)

    assert (config.objective.name, config.objective.beta) == ("dpo", 0.01)
    assert marked_example(config, TOKENIZER) == both("Hi ", "Yes", "No")
    assert account(config)["examples", "data.overlong drops long ones"] == 1
    assert describe(config, TOKENIZER).samples == 2
    for override in ("dpo_reference_free=true", "pack_impl=packed", "neg_train_data_paths=[]"):
        assert any(override.partition("=")[0] in error for error in errors(read(neox, override)))
