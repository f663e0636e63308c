"""Finetuning records, prepared ahead of time, train as they would have from their files."""

import json
import shlex
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from tests.config.samples import NEOX, config_of, errors, read
from tests.prepare.support import command, said, samples_in
from tests.train.batches.support import (
    CHAT_TEMPLATE,
    byte_tokenizer,
    chat,
    examples_of,
    make_config,
    pairs,
    take,
    write_jsonl,
)
from trainwright.data import StreamingDataset
from trainwright.data.formats.megatron import MegatronDataset, MegatronWriter
from trainwright.findings import TrainwrightError
from trainwright.tokens.example import IGNORE
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CHATS = [
    *(chat(f"{n} + 1?", str(n + 1), "Sure?", "Yes.") for n in range(7)),
    {"messages": [*chat("Add.")["messages"], {"role": "assistant", "tool_calls": [CALL]}]},
]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    byte_tokenizer(CHAT_TEMPLATE).save_pretrained(tmp_path / "tokenizer")
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    write_jsonl(tmp_path / "pairs.jsonl", pairs(8))


def typed(line):
    return command(*shlex.split(line))


def trained(source, **data):
    """Each example's tokens up to its last trained one, its targets, and what the export gets."""
    tokenizer = byte_tokenizer(CHAT_TEMPLATE)
    feed = Feed(make_config(source, batch=8, shuffle=False, **data), tokenizer)
    examples = examples_of(take(feed.training(packed=False), 1))
    ends = [np.flatnonzero(each.targets != IGNORE)[-1] + 1 for each in examples]
    cut = zip(examples, ends, strict=True)
    rows = sorted((each.inputs[:end].tolist(), each.targets[:end].tolist()) for each, end in cut)
    return rows, tokenizer.chat_template, feed.stop_tokens


@pytest.mark.parametrize("file", ["chats.jsonl", "pairs.jsonl"])
@pytest.mark.parametrize(
    ("flags", "data"),
    [
        ("", {}),
        ("-t tokenizer --compression zstd", {}),
        ("-t tokenizer --format megatron", {}),
        ("-t tokenizer --train-on-responses last", {"train_on_responses": "last"}),
        ("-t tokenizer --train-on-prompts", {"train_on_prompts": True}),
        ("-t tokenizer --prompt-style plain", {"prompt_style": "plain"}),
    ],
)
def test_prepared_examples_train_as_their_records_do(file, flags, data):
    assert typed(f"prepare {file} --out out {flags}") == typed("verify out") == 0
    assert trained("out") == trained(file, **data)
    assert typed(f"prepare {file} --out out {flags}") == 1
    assert typed(f"prepare {file} --out out {flags} --overwrite") == 0


def test_a_holdout_and_a_limit_divide_whole_records_and_are_accounted_for(capsys):
    write_jsonl(Path("many.jsonl"), [{**pair, "id": "x"} for pair in pairs(40)])
    assert (
        typed("prepare many.jsonl --out out -t tokenizer --holdout .25 --max-samples 20 --json")
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    kept, held = (each["samples"] for each in report["outputs"])
    assert kept == 20 and 8 <= held <= 12
    assert sorted(entry["count"] for entry in report["left_out"]) == [20 - held, 40]
    train, val = ({*map(str, StreamingDataset(local="out", split=s))} for s in ("train", "val"))
    assert not train & val


def test_convert_finetuning_dataset(capsys):
    write_jsonl(Path("b.jsonl"), [{"q": "Who?", "a": "Me."}])
    Path("mine.py").write_text("def pair(row): return {'prompt': row['q'], 'response': row['a']}")
    line = "prepare --dataset json --data_files b.jsonl b.jsonl --splits train test"
    line += " --preprocessor mine:pair --num_workers 0"
    assert typed(f"{line} --out_root text") == 0
    assert list(StreamingDataset(local="text/test")) == [{"prompt": "Who?", "response": "Me."}]
    assert typed(f"{line} --out_root tokens --tokenizer tokenizer --max_seq_len 64") == 0
    turn = {"input_ids": list(b"Who?"), "labels": [*b"Me.", 256]}
    assert list(StreamingDataset(local="tokens/train")) == [{"turns": [turn]}]
    assert typed(f"{line} --out_root other --encoder_decoder") == 2
    assert "--encoder-decoder cannot apply" in said(capsys)


def test_convert_text_to_mds():
    Path("in/deep").mkdir(parents=True)
    for name, text in {"deep/a.txt": "abc", "test.txt": "defg", "notes.md": "no"}.items():
        Path("in", name).write_text(text)
    line = "prepare --input_folder in --output_folder out --concat_tokens 3 --tokenizer tokenizer"
    line += " --use_tokenizer_eos --processes 2 --logging-level INFO --trust-remote-code False"
    assert typed(line) == typed(f"{line} --reprocess True") == 0
    assert samples_in("out") == [list(b"abc"), [256, *b"de"], [*b"fg", 256]]
    assert Path("out/shard.00000.mds.zstd").exists()


def neox(*overrides):
    paths = {"train_data_paths": ["d/p_conversation_document"]}
    paths["train_label_data_paths"] = ["d/p_conversation_label_document"]
    return {key: value for key, value in NEOX.items() if key != "data-path"} | paths, *overrides


def test_neoxs_chat_script_and_its_label_files_packed_or_not():
    write_jsonl(Path("c.jsonl"), [{"conversation": each["messages"]} for each in CHATS[:7]] * 2)
    line = "prepare --input c.jsonl --output-prefix d/p --tokenizer-path tokenizer --only-last"
    assert typed(f"{line} --generation-role assistant") == 0
    labels = MegatronDataset("d/p_conversation_label_document")[0]
    assert labels[labels >= 0].tolist() == [*b"Yes.", 258]
    for packing, task in (("packed", "pretrain"), ("unpacked", "finetune")):
        config = config_of(
            *neox(f"pack_impl={packing}", "seq_length=128", "max_position_embeddings=128")
        )
        tokenizer = byte_tokenizer()
        examples = examples_of(take(Feed(config, tokenizer).training(), 2))
        assert describe(config, tokenizer).task == task
        assert {t for each in examples for t in each.targets.tolist()} == {IGNORE, *b"Yes.", 258}
    assert "for each of the 1 paths" in errors(read(*neox("train_label_data_paths=[a,b]")))[0]


@pytest.mark.parametrize(
    ("labels", "words"), [([-100, 2], "not as long"), ([-1, 9, 3], "other ids")]
)
def test_another_datasets_labels_are_refused_and_unused_ones_are_listed(labels, words):
    for name, ids in (("x_document", [1, 2, 3]), ("x_label_document", labels)):
        (writer := MegatronWriter(name, np.int32)).write(np.array(ids))
        writer.finish()
    with pytest.raises(TrainwrightError, match=words):
        describe(
            make_config({"path": "x_document", "labels": "x_label_document"}), byte_tokenizer()
        )
    left_out = describe(make_config("x_document"), byte_tokenizer()).left_out
    assert "label files" in [entry.what for entry in left_out]


@pytest.mark.parametrize("flags", [None, "", "--format megatron"])
def test_peek_marks_the_trained_tokens_of_any_number_of_examples(flags, capsys):
    assert flags is None or typed(f"prepare chats.jsonl --out out -t tokenizer {flags}") == 0
    place = {None: "chats.jsonl --tokenizer tokenizer", "": "out"}.get(
        flags, "out/chats_text_document"
    )
    assert typed(f"peek {place} --examples 6") == 0
    shown = capsys.readouterr().out
    assert shown.count("assistant: [[Yes.<|end|>]]") == 6 and "user: 5 + 1?" in shown


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chats.jsonl --task finetune --concat-tokens 8 -t bytes", "--concat-tokens cannot apply"),
        ("chats.jsonl --train-on-prompts", "--tokenizer NAME"),
        ("chats.jsonl --concat-tokens 8 -t bytes", "--task finetune"),
        ("--data-files chats.jsonl --splits a b", "one file for each"),
    ],
)
def test_flags_that_do_not_fit_are_refused(line, words, capsys):
    assert typed(f"prepare {line} --out out") != 0
    assert words in said(capsys) and not Path("out").exists()


def test_records_as_people_have_them(capsys):
    alpaca = [{"instruction": "Hi", "output": "Ho", "text": "Hi Ho"}] * 3
    write_jsonl(Path("alpaca.jsonl"), alpaca)
    assert (
        typed("prepare alpaca.jsonl --out text")
        == typed("prepare alpaca.jsonl --out a -t tokenizer")
        == 0
    )
    assert [[*StreamingDataset(local=out)[0]] for out in ("text", "a")] == [["text"], ["turns"]]
    Path("cut.jsonl").write_text('{"id": 1}\n' + Path("pairs.jsonl").read_text() + '{"prompt": "q')
    assert typed("prepare cut.jsonl --out cut --skip-bad") == 0
    assert list(StreamingDataset(local="cut")) == pairs(8)
    parquet.write_table(
        pyarrow.Table.from_pylist([{**pairs(1)[0], "at": date(2020, 1, 2)}]), "t.parquet"
    )
    assert typed("prepare t.parquet --out timed") == 0
    assert StreamingDataset(local="timed")[0]["at"] == "2020-01-02"
    Path("de.csv").write_text("Frage,Antwort\nWer?,Ich.\n")
    assert typed("prepare de.csv --out de --preprocess '{prompt: Frage, response: Antwort}'") == 0
    assert list(StreamingDataset(local="de")) == [{"prompt": "Wer?", "response": "Ich."}]


def test_records_are_read_in_the_encoding_that_is_named():
    Path("excel.csv").write_bytes("prompt,response\nOù?,Genève\n".encode("cp1252"))
    assert typed("prepare excel.csv --out o --task finetune --encoding cp1252") == 0
    assert StreamingDataset(local="o")[0] == {"prompt": "Où?", "response": "Genève"}
