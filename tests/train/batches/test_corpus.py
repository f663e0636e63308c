import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.train.batches.support import (
    CHAT_TEMPLATE,
    EOS,
    byte_tokenizer,
    make_config,
    marked_example,
    pairs,
    write_jsonl,
)
from trainwright.train.batches import describe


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


@pytest.mark.parametrize("name", ["tokens.bin", "tokens.idx", "sequences.npz"])
def test_an_entry_that_a_crash_cut_short_is_made_again(config, tokenizer, cache, name):
    whole = describe(config, tokenizer)
    (file,) = cache.glob(f"*/{name}")
    os.truncate(file, 40)

    assert describe(config, tokenizer) == whole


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
