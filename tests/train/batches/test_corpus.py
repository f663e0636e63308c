import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from tests.train.batches.support import (
    CHAT_TEMPLATE,
    EOS,
    byte_tokenizer,
    chat,
    make_config,
    marked_example,
    pairs,
    write_jsonl,
)
from trainwright.findings import TrainwrightError
from trainwright.tokens.tokenizer import load_tokenizer
from trainwright.train.batches.splits import Splits
from trainwright.train.plan.description import describe

USER, ANSWER = chat("Q", "A")["messages"]
TOKENS = {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}


@pytest.fixture
def config(tmp_path):
    return make_config(write_jsonl(tmp_path / "d.jsonl", pairs(20)))


def entries(cache):
    return {file: file.stat().st_mtime_ns for file in cache.glob("*/tokens.bin")}


def test_ranks_and_other_lengths_share_one_tokenization(config, tokenizer, cache):
    with ThreadPoolExecutor(4) as ranks:
        found = list(ranks.map(lambda _: describe(config, byte_tokenizer()), range(4)))
    before = entries(cache)

    describe(make_config(config.data.train[0].path, seq_len=32), tokenizer)

    assert found == [found[0]] * 4
    assert entries(cache) == before and len(before) == 1


def test_other_records_or_another_template_are_tokenized_anew(config, tmp_path, tokenizer):
    assert marked_example(config, tokenizer) == f"q0[a0{EOS}]"
    assert marked_example(config, byte_tokenizer(CHAT_TEMPLATE)).endswith("[a0<|end|>]")

    write_jsonl(tmp_path / "d.jsonl", [{"prompt": "q0", "response": "b0"}, *pairs(20)[1:]])

    assert marked_example(config, tokenizer) == f"q0[b0{EOS}]"


def test_an_option_of_the_tokenizer_is_tokenized_anew(tmp_path):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [{"prompt": EOS, "response": "a"}]))

    tokenizers = (load_tokenizer("bytes", split_special_tokens=each) for each in (False, True))

    assert [describe(config, each).tokens for each in tokenizers] == [3, len(EOS) + 2]


@pytest.mark.parametrize("name", ["tokens.bin", "tokens.idx", "sequences.npz", "summary.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: bytes(len(data))])
def test_a_damaged_entry_is_made_again(config, tokenizer, cache, name, damage):
    whole = describe(config, tokenizer)
    (file,) = cache.glob(f"*/{name}")
    stored = file.read_bytes()
    file.write_bytes(damage(stored))

    assert describe(config, tokenizer) == whole
    assert file.read_bytes() != damage(stored)


def test_entries_that_are_long_unused_are_removed_and_nothing_else(config, tokenizer, cache):
    describe(config, tokenizer)
    (old,) = entries(cache)
    (own := cache / "my-corpus").mkdir()
    for folder in (old.parent, own):
        os.utime(folder, (0, 0))

    describe(config, byte_tokenizer(CHAT_TEMPLATE))

    assert not old.exists() and len(entries(cache)) == 1 and own.exists()


def test_without_a_usable_cache_folder_a_temporary_one_serves(
    config, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINWRIGHT_CACHE", str(tmp_path / "d.jsonl"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    assert describe(config, tokenizer).samples == 20
    assert list(tmp_path.glob("trainwright-*/tokens/*/tokens.bin"))


@pytest.mark.parametrize(
    ("record", "released", "is_corrected"),
    [
        ({"messages": [USER, ANSWER], "id": 1}, "66cf93ad", False),
        ({"instruction": "Q", "input": "I", "output": "A"}, "c9897a7c", False),
        (TOKENS, "874e6843", False),
        ({"messages": [USER, {**ANSWER, "weight": 0}, USER, ANSWER]}, "63efd16f", False),
        ({"messages": [USER, {**ANSWER, "train": False}, USER, ANSWER]}, "01ee3e56", True),
        ({"messages": [USER, {**ANSWER, "reasoning_content": "T"}]}, "3f2df7f1", True),
        ({"messages": [USER, ANSWER], "tools": [{"name": "f"}]}, "068e89d7", True),
        ({**TOKENS, "attention_mask": [0, 1, 1]}, "874e6843", True),
        ({"prompt": "Q", "completion": "A", "label": False}, "337fc2a1", True),
    ],
)
def test_format_1s_digest_is_kept_and_other_tokens_are_owned_up_to(
    tmp_path, tokenizer, record, released, is_corrected
):
    """The digests are those of trainwright 0.1.0."""
    file = write_jsonl(tmp_path / "d.jsonl", [record, {"prompt": "Q", "response": "A"}])

    (examples,) = Splits(make_config(file), tokenizer).finetuning

    assert (examples.corpus.format_1_digest[:8], examples.is_corrected) == (released, is_corrected)


@pytest.mark.parametrize("unknown", ["?", None], ids=["replaced", "dropped"])
def test_text_that_the_tokenizer_does_not_know_is_refused_or_counted(tmp_path, unknown):
    backend = Tokenizer(models.BPE({"a": 0, "?": 1, "</s>": 2}, [], unk_token=unknown))
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token="</s>")
    file = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a", "response": "a猫犬"}])

    with pytest.raises(TrainwrightError, match=r"(?s)50% of the characters.*=\[characters\]"):
        describe(make_config(file), tokenizer)
    (entry,) = describe(make_config(file, 1, leave_out=["characters"]), tokenizer).left_out

    assert (entry.what, entry.count) == ("characters", 2)
