"""Tools, calls, reasoning and marks: the very text that is trained."""

import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
import pytest

from tests.tokens.templates import (
    DEEPSEEK_R1,
    DEEPSEEK_V3,
    GEMMA,
    LLAMA3,
    MISTRAL,
    QWEN3,
    SMOLLM2,
    TEMPLATES,
)
from tests.train.batches.support import (
    byte_tokenizer,
    chat,
    examples_of,
    make_config,
    marked_example,
    take,
    write_jsonl,
)
from trainwright.findings import TrainwrightError
from trainwright.tokens.example import IGNORE
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

USER, ANSWER = chat("Q", "A")["messages"]
SYSTEM = {"role": "system", "content": "S"}
RESULT = {"role": "tool", "content": "R", "tool_call_id": "call_1"}
FUNCTION = {"name": "f", "arguments": {"city": "Oslo"}}
TOOL = {"type": "function", "function": {"name": "f", "description": "Forecasts"}}
OUR_CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "Oslo"}}\n</tool_call>'
NATIVE_CALL = 'CALL f {"city": "Oslo"}'


def calling(function=FUNCTION, content=None):
    call = {"id": "call_1", "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


@pytest.fixture
def config_of(tmp_path):
    def make(*records, **data):
        records = [{"messages": r} if isinstance(r, list) else r for r in records]
        return make_config(write_jsonl(tmp_path / "d.jsonl", records), len(records), **data)

    return make


def answers(config, template):
    """Each trained answer of the first step."""
    tokenizer = byte_tokenizer(template)
    examples = examples_of(take(Feed(config, tokenizer).training(), 1))
    text = "".join(tokenizer.decode(each.targets[each.targets != IGNORE]) for each in examples)
    return sorted(text.split("<|end|>")[:-1])


def left_out(config, template=SMOLLM2):
    return {
        entry.what: entry.count for entry in describe(config, byte_tokenizer(template)).left_out
    }


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (SMOLLM2, OUR_CALL),
        (GEMMA, OUR_CALL),
        (QWEN3, f"<think></think>{NATIVE_CALL}"),
        (LLAMA3, NATIVE_CALL),
        (MISTRAL, f"{NATIVE_CALL} call00001"),
        (DEEPSEEK_V3, NATIVE_CALL),
    ],
    ids=["SmolLM2", "Gemma", "Qwen3", "Llama 3", "Mistral", "DeepSeek-V3"],
)
def test_a_call_is_trained_alike_however_it_is_stored(config_of, template, expected):
    as_text = {"name": "f", "arguments": '{"city": "Oslo"}'}
    sharegpt = [("human", "Q"), ("function_call", json.dumps(FUNCTION))]
    config = config_of(
        [USER, calling()],
        [USER, calling(as_text)],
        [USER, {"role": "assistant", "tool_calls": [FUNCTION]}],
        [USER, {"role": "assistant", "function_call": as_text}],
        {"conversations": [{"from": who, "value": said} for who, said in sharegpt]},
    )

    assert answers(config, template) == [expected] * 5


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_exported_template_asks_as_training_did(config_of, name):
    messages = [SYSTEM, USER, calling(), RESULT, {**ANSWER, "reasoning_content": "T"}]
    if name == "Mistral":
        messages[2]["tool_calls"][0]["id"] = "abcdefghi"
        messages[3] = {**RESULT, "tool_call_id": "abcdefghi"}
    if name == "DeepSeek-V3":
        messages[2] = calling({"name": "f", "arguments": '{"city": "Oslo"}'})
    tokenizer = byte_tokenizer(TEMPLATES[name])
    config = config_of({"messages": messages, "tools": [TOOL]}, train_on_responses="last")

    trained = marked_example(config, tokenizer)
    Feed(config, tokenizer)

    messages[2]["content"] = ""
    options = {"add_generation_prompt": True, "tokenize": False, "thinking": True}
    asked = tokenizer.apply_chat_template(messages[:-1], tools=[TOOL], **options)
    assert trained.startswith(asked + "[")
    assert all(part in asked for part in ("S", "Forecasts", "Oslo", "R"))
    if given := TEMPLATES[name]:  # A conversation that the template had a place for is as it was.
        now, before = (
            tokenizer.apply_chat_template([USER, ANSWER, USER], chat_template=each, **options)
            for each in (None, given)
        )
        assert now == before


def test_a_template_that_holds_the_data_is_exported_as_it_is(config_of):
    tokenizer = byte_tokenizer(SMOLLM2)

    Feed(config_of([SYSTEM, USER, ANSWER]), tokenizer)

    assert tokenizer.chat_template == SMOLLM2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (SMOLLM2, "<think>\nT\n</think>\n\nA"),
        (QWEN3, "<think>T</think>A"),
        (DEEPSEEK_R1, "T\n</think>\n\nA"),
        (DEEPSEEK_V3, "T\n</think>\n\nA"),
    ],
    ids=["SmolLM2", "Qwen3", "DeepSeek-R1", "DeepSeek-V3"],
)
def test_reasoning_is_trained_alike_however_it_is_stored(config_of, template, expected):
    stored = [{key: "T"} for key in ("reasoning_content", "thinking", "reasoning")]
    stored.append({"content": "<think>\nT\n</think>\n\nA"})

    config = config_of(*([USER, {**ANSWER, **each}] for each in stored))

    assert answers(config, template) == [expected] * 4


@pytest.mark.parametrize(
    ("template", "record", "kind", "trained", "counted"),
    [
        (
            LLAMA3,
            {"messages": [USER, calling(content="Let me see.")]},
            "messages",
            NATIVE_CALL,
            "assistant messages beside tool calls",
        ),
        (
            DEEPSEEK_V3,
            {**chat("Q", "<think>Hm</think>A"), "chat_template_kwargs": {"thinking": False}},
            "reasoning",
            "A",
            "passages of reasoning",
        ),
        (
            "{{ tools[:1] | tojson if tools }}" + SMOLLM2,
            {**chat("Q", "A"), "tools": [TOOL, {"name": "second"}]},
            "tools",
            "A",
            "tools",
        ),
    ],
    ids=["messages", "reasoning", "tools"],
)
def test_what_does_not_arrive_is_refused_with_the_key_that_allows_it(
    config_of, template, record, kind, trained, counted
):
    with pytest.raises(TrainwrightError, match=rf"(?s)jsonl:1 has {counted}.*leave_out=\[{kind}\]"):
        answers(config_of(record), template)

    allowed = config_of(record, leave_out=[kind])
    assert answers(allowed, template) == [trained]
    assert left_out(allowed, template)[counted] == 1


def test_calls_that_are_left_out_do_not_become_empty_answers(config_of):
    config = config_of([USER, calling(), RESULT, ANSWER], leave_out=["tool_calls"])

    assert answers(config, SMOLLM2) == ["A"]
    assert left_out(config)["tool calls"] == 1


@pytest.mark.parametrize("name", ["d.parquet", "d.arrow"])
def test_columnar_files_add_no_nulls_to_calls_or_tools(tmp_path, name):
    def record(key):
        tool = {"name": "f", "parameters": {"properties": {key: {"type": "string"}}}}
        return {
            "messages": [USER, calling({"name": "f", "arguments": {key: "x"}})],
            "tools": [tool],
        }

    write = pa.parquet.write_table if name == "d.parquet" else pa.feather.write_feather
    write(pa.Table.from_pylist([record("city"), record("ticker")]), tmp_path / name)
    config = make_config(tmp_path / name, 2)

    assert answers(config, LLAMA3) == ['CALL f {"city": "x"}', 'CALL f {"ticker": "x"}']
    assert "ticker" not in marked_example(config, byte_tokenizer(LLAMA3))


def tool_of(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": properties}},
    }


def save_by_datasets(records, folder):
    import datasets

    datasets.Dataset.from_json(str(records), cache_dir=str(folder)).to_parquet(folder / "d.parquet")


def save_by_pyarrow(records, folder):
    pa.parquet.write_table(pa.json.read_json(records), folder / "d.parquet")


@pytest.mark.parametrize("save", [save_by_datasets, save_by_pyarrow])
def test_calls_come_back_from_parquet_as_they_were_written(tmp_path, save):
    calls = {"a": {"n": 3, "day": "2024-05-01"}, "b": {"n": 2.5, "at": "2024-05-01T10:30:00"}}
    tools = [tool_of("a", n="integer", day="string"), tool_of("b", n="number", at="string")]
    records = [
        {"messages": [USER, calling({"name": name, "arguments": arguments})], "tools": tools}
        for name, arguments in calls.items()
    ]
    save(write_jsonl(tmp_path / "d.jsonl", records), tmp_path)

    trained = answers(make_config(tmp_path / "d.parquet", 2), LLAMA3)

    assert trained == [f"CALL {name} {json.dumps(arguments)}" for name, arguments in calls.items()]


def test_a_field_whose_shape_varies_is_not_trained_as_its_json(tmp_path):
    asked = {"role": "user", "content": [{"type": "text", "text": "Q"}]}
    record = {"messages": [asked, {"role": "assistant", "content": 'say "hi"\nbye'}]}
    save_by_datasets(write_jsonl(tmp_path / "d.jsonl", [record]), tmp_path)

    assert answers(make_config(tmp_path / "d.parquet", 1), SMOLLM2) == ['say "hi"\nbye']


def test_other_spellings_of_calls_thoughts_and_tokens(config_of):
    called = {"from": "function_call", "value": '{"name": "f", "parameters": {"city": "Oslo"}}'}
    parts = [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}]
    by_numpy = f"[{USER}\n {ANSWER}]"

    assert answers(config_of([USER, called]), LLAMA3) == [NATIVE_CALL]
    assert answers(config_of([USER, {**ANSWER, "content": parts}]), SMOLLM2) == answers(
        config_of([USER, {**ANSWER, "reasoning_content": "T"}]), SMOLLM2
    )
    assert answers(config_of({"messages": by_numpy}), SMOLLM2) == ["A"]
    padded = {"input_ids": [0, *b"abc"], "attention_mask": [0, 1, 1, 1]}
    assert marked_example(config_of(padded), byte_tokenizer()) == "a[bc]"


def test_what_cannot_be_trained_as_marked_is_counted_or_refused(config_of):
    thinking = {"role": "assistant", "content": "", "reasoning_content": "T"}
    assert left_out(config_of([USER, thinking, USER, ANSWER]))["answers"] == 1
    with pytest.raises(TrainwrightError, match="mark whole messages"):
        left_out(config_of([USER, {**ANSWER, "train_detail": [{"train": False}]}]))


MARKS = [
    {"kto_tag": False},
    {"train": "no"},
    {"label": False},
    {"train": False},
    {"training": "False"},
    {"weight": 0},
]
MARKS.append({"weight": "0.00E+00"})  # As a spreadsheet may write it.


@pytest.mark.parametrize("mark", [*MARKS, {"masked": True}])
@pytest.mark.parametrize("train_on_prompts", [False, True])
def test_a_marked_message_is_never_trained(config_of, mark, train_on_prompts):
    wrong = {"role": "assistant", "content": "WRONG", **mark}
    config = config_of([USER, wrong, USER, ANSWER], train_on_prompts=train_on_prompts)

    context, _, trained = marked_example(config, byte_tokenizer(SMOLLM2)).partition("[")

    assert "WRONG" in context and trained == "A<|end|>]"


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("preprocess", [None, {"prompt": "prompt", "response": "completion"}])
def test_a_marked_record_is_counted_and_not_trained(tmp_path, mark, preprocess):
    records = [{"prompt": "Q", "completion": "WRONG", **mark}, {"prompt": "Q", "completion": "A"}]
    file = write_jsonl(tmp_path / "d.jsonl", records)
    config = make_config({"path": str(file), "preprocess": preprocess}, 2)

    assert answers(config, SMOLLM2) == ["A", "A"]
    assert left_out(config) == {"records": 1}
    with pytest.raises(TrainwrightError, match=f"no sample.*their `{next(iter(mark))}` is false"):
        left_out(make_config(write_jsonl(file, records[:1])))


def test_a_label_of_0_is_a_class(config_of):
    config = config_of({"prompt": "Q", "response": "A", "label": 0})

    assert (answers(config, SMOLLM2), left_out(config)) == (
        ["A"],
        {"values of the column 'label'": 1},
    )


@pytest.mark.parametrize("record", [chat("Q", "A"), {"prompt": "Q", "response": "A"}])
def test_a_records_options_reach_the_template(config_of, record):
    options = {"enable_thinking": False, "unknown": 1}
    config = config_of({**record, "chat_template_kwargs": options})

    assert marked_example(config, byte_tokenizer(QWEN3)).endswith(":<think></think>[A<|end|>]")
    assert left_out(config, QWEN3) == {"values of 'unknown' in `chat_template_kwargs`": 1}


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": [-100, -100, 98, 99, 0], "attention_mask": [0, 1, 1, 1, 0]},
        {"completion_mask": [0, 0, 1, 1, 1], "attention_mask": [0, 1, 1, 1, 0]},
        {"labels": [0, 97, 98, 99, 0], "attention_mask": [False, True, True, True, False]},
    ],
)
def test_padding_and_masked_tokens_are_not_trained(config_of, masks):
    config = config_of({"input_ids": [0, 97, 98, 99, 0], **masks})

    assert marked_example(config, byte_tokenizer()) == "a[bc]"
    assert left_out(config) == {"tokens": 2}


def test_unanswered_turns_and_unused_columns_and_keys_are_counted(config_of):
    record = {"messages": [{**USER, "name": "Ann"}, ANSWER, USER, USER], "id": 7, "topic": None}

    assert left_out(config_of(record, record)) == {
        "messages": 4,
        "values of the column 'id'": 2,
        "values of the message key 'name'": 2,
    }
