import json

import pandas as pd
import pytest

from tests.train.batches.support import (
    CHAT_TEMPLATE,
    EOS,
    byte_tokenizer,
    chat,
    make_config,
    marked_example,
    write_jsonl,
)
from trainwright.findings import TrainwrightError
from trainwright.train.plan.description import describe

SYSTEM = "<|turn|>system: Be brief.<|end|>\n"
ASKED = "<|turn|>user: Hi<|end|>\n<|turn|>assistant: "
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
USER, ASSISTANT = chat("Hi", "Yo")["messages"]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("record", "layout"),
    [
        (chat("Hi", "Yo"), "messages"),
        ({**chat("Hi", "Yo"), "prompt": "Hi", "id": 3, "text": "all of it"}, "messages"),
        (
            {"messages": [{**USER, "content": [{"type": "text", "text": "Hi"}]}, ASSISTANT]},
            "messages",
        ),
        ({"messages": [{**USER, "role": "User"}, ASSISTANT, USER]}, "messages"),
        ({"conversations": SHAREGPT}, "ShareGPT"),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, "Alpaca"),
        ({"instruction": "Hi", "context": None, "response": "Yo", "category": "x"}, "Alpaca"),
        ({"prompt": "Hi", "response": "Yo"}, "prompt/response"),
        ({"Prompt": "Hi", "Completion ": "Yo"}, "prompt/completion"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, "prompt/completion"),
        ({"prompt": str([USER]), "completion": json.dumps([ASSISTANT])}, "messages in cells"),
        ({"question": "Hi", "answer": "Yo"}, "question/answer"),
        ({"input": "Hi", "output": "Yo"}, "input/output"),
        ({"messages": None, "prompt": "Hi", "response": "Yo"}, "prompt/response"),
    ],
)
def test_every_layout_gives_the_same_example(tmp_path, tokenizer, record, layout):
    config = make_config(write_jsonl(tmp_path / "data.jsonl", [record]))

    assert marked_example(config, tokenizer) == f"{SYSTEM}{ASKED}[Yo<|end|>]"
    assert describe(config, tokenizer).layout == layout


@pytest.mark.parametrize(
    "content",
    [
        b"prompt,response\nHi,Yo\n",
        b"\xef\xbb\xbfExported today\r\n\r\nQuestion;Answer\r\nHi;Yo\r\n;\r\n",
        "instruction\toutput\nHi\tYo\n".encode("utf-16"),
        pd.DataFrame([chat("Hi", "Yo")]).to_csv().encode(),
        pd.DataFrame([{"conversations": json.dumps(SHAREGPT)}]).to_csv(index=False).encode(),
        pd.DataFrame([{"prompt": [USER], "completion": [ASSISTANT]}]).to_csv().encode(),
    ],
    ids=["plain", "excel", "utf-16", "pandas-list", "json-cell", "two-lists"],
)
def test_tables_as_people_save_them(tmp_path, tokenizer, content):
    (tmp_path / "data.csv").write_bytes(content)

    example = marked_example(make_config(tmp_path / "data.csv"), tokenizer)

    assert example == f"{SYSTEM}{ASKED}[Yo<|end|>]"


def test_parquet(tmp_path, tokenizer):
    pd.DataFrame([chat("Hi", "Yo")]).to_parquet(tmp_path / "data.parquet")

    assert marked_example(make_config(tmp_path / "data.parquet"), tokenizer).endswith("[Yo<|end|>]")


def test_system_context_and_history_columns_reach_the_model(tmp_path, tokenizer):
    record = {"system": "S", "history": [["A", "B"]], "instruction": "C", "input": "D", "output": 7}

    example = marked_example(make_config(write_jsonl(tmp_path / "d.jsonl", [record])), tokenizer)

    assert example == (
        "<|turn|>system: S<|end|>\n<|turn|>user: A<|end|>\n<|turn|>assistant: [B<|end|>]\n"
        "<|turn|>user: C\n\nD<|end|>\n<|turn|>assistant: [7<|end|>]"
    )


def test_without_a_template_alpaca_gets_its_own_wording(tmp_path):
    record = {"instruction": "Add.", "input": "1 2", "output": "3"}

    config = make_config(write_jsonl(tmp_path / "d.jsonl", [record]))

    assert marked_example(config, byte_tokenizer()).endswith(
        f"\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n[3{EOS}]"
    )


@pytest.mark.parametrize("response", ["Yo", f"Yo{EOS}"])
def test_plain_pairs_are_joined_as_they_are_with_one_eos(tmp_path, tokenizer, response):
    file = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Hi:", "response": response}])

    assert marked_example(make_config(file, prompt_style="plain"), tokenizer) == f"Hi:[Yo{EOS}]"


@pytest.mark.parametrize(
    "record",
    [
        {"turns": [{"input_ids": [97, 98], "labels": [99]}]},
        {"input_ids": [97, 98], "labels": [99]},
        {"input_ids": [97, 98, 99], "labels": [-100, -100, 99]},
    ],
)
def test_tokenized_records(tmp_path, tokenizer, record):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [record]))

    assert marked_example(config, tokenizer) == "ab[c]"


def test_half_a_surrogate_pair_does_not_reach_the_tokenizer(tmp_path, tokenizer):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [chat("Hi", "Yo \ud83d")]))

    assert marked_example(config, tokenizer).endswith("[Yo \ufffd<|end|>]")


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"frage": "Hi", "antwort": "Yo"}, "its columns are 'frage' and 'antwort'"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b"}, "'prompt', 'chosen' and 'rejected'"),
        ({"messages": "Hi"}, "has text in `messages`, where a list belongs"),
        ({"messages": ["Hi", "Yo"]}, "where a message belongs"),
        ({"messages": [{"who": "me"}]}, "neither `role` and `content`"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "the role 'narrator'"),
        ({"messages": [{**USER, "content": [{"type": "image"}]}]}, "a part that is not text"),
        ({"prompt": "Hi", "response": {"text": "Yo"}}, "has a map in `response`"),
        ({"input_ids": [1, -5], "labels": [2]}, "negative or too large"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, 4]}, "`labels` that differ"),
        ({"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1]}, "1 values in"),
        ({"messages": [{**USER, "content": [{"type": "reasoning", "text": "x"}]}]}, "not text"),
        ({"messages": [USER, {**ASSISTANT, "tool_calls": ["f"]}]}, "other than a tool call"),
        ({**chat("Hi", "Yo"), "chat_template_kwargs": 3}, "not a map"),
    ],
)
def test_a_bad_record_is_named_with_its_line(tmp_path, tokenizer, record, problem):
    file = write_jsonl(tmp_path / "d.jsonl", [chat("Hi", "Yo"), record])

    with pytest.raises(TrainwrightError) as error:
        describe(make_config(file), tokenizer)

    assert f"{file}:2 " in str(error.value)
    assert problem in str(error.value)
    assert error.value.finding.cause == "input-invalid"
    (skipped,) = describe(make_config(file, 1, leave_out=["records"]), tokenizer).left_out
    assert (skipped.what, skipped.count, skipped.example) == ("records", 1, f"{file}:2")


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (chat(*"AB" * 1001), "more than 2,000 messages"),
        (chat("Hi", "a" * 10_000_000), "more than 10,000,000 characters"),
    ],
    ids=["messages", "characters"],
)
def test_a_huge_record_is_refused_before_it_is_tokenized(tmp_path, tokenizer, record, problem):
    with pytest.raises(TrainwrightError, match=rf"d\.jsonl:1 has {problem}"):
        describe(make_config(write_jsonl(tmp_path / "d.jsonl", [record])), tokenizer)


def test_cells_with_other_lists_are_text(tmp_path, tokenizer):
    cell = json.dumps([{"content": "soup", "role": "starter"}])
    pd.DataFrame([{"prompt": cell, "response": cell}]).to_csv(tmp_path / "d.csv")

    assert f"[{cell}<" in marked_example(make_config(tmp_path / "d.csv"), tokenizer)


def test_a_file_with_no_records_says_so(tmp_path, tokenizer):
    (tmp_path / "d.csv").write_text("prompt,response\n")

    with pytest.raises(TrainwrightError, match=r"d\.csv holds no sample"):
        describe(make_config(tmp_path / "d.csv"), tokenizer)
