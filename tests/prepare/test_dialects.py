"""The command lines of llm-foundry's and GPT-NeoX's scripts, as their users type them."""

import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.prepare.support import (
    END,
    PARAGRAPHS,
    command,
    concatenated,
    said,
    samples_in,
    small_bpe,
    write_jsonl,
)
from trainwright.data.formats.megatron import MegatronDataset
from trainwright.prepare import dialects
from trainwright.tokens import tokenizer

TEXTS = PARAGRAPHS[:20]


def typed(line):
    return command("prepare", *shlex.split(line))


def sequences(prefix):
    return [sequence.tolist() for sequence in MegatronDataset(prefix)]


def ids(texts, end=()):
    return [[*small_bpe().encode(text).ids, *end] for text in texts]


def test_convert_dataset_json_writes_every_file_straight_into_out_root(tmp_path, bpe_file):
    write_jsonl(tmp_path / "in" / "a.jsonl", TEXTS[:10])
    write_jsonl(tmp_path / "in" / "eval.jsonl", TEXTS[10:])
    line = f"--path in --out_root out --split train --concat_tokens 32 --tokenizer {bpe_file}"
    assert typed(f"{line} --eos_text '{END}' --compression zstd") == 0
    assert samples_in("out") == concatenated(ids(TEXTS, [0]), 32)


def test_preprocess_data(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [TEXTS[0], ""])
    write_jsonl(tmp_path / "b.jsonl.gz", [TEXTS[1], f"x{END}"])
    small_bpe().model.save(".", "gpt2")
    line = (
        "--input a.jsonl,b.jsonl.gz --vocab gpt2-vocab.json --merge-file gpt2-merges.txt "
        "--dataset-impl mmap --tokenizer-type GPT2BPETokenizer --workers 2 --num-docs 4"
    )
    assert typed(f"{line} --output-prefix data/ended --append-eod") == 0
    assert typed(f"{line} --output-prefix data/bare") == 0
    *bare, spelled_out = sequences("data/bare_text_document")
    assert bare == ids(TEXTS[:2])
    assert 0 not in spelled_out
    assert sequences("data/ended_text_document") == [*ids(TEXTS[:2], [0]), [*spelled_out, 0]]
    assert MegatronDataset("data/bare_text_document").dtype == np.uint16


def test_each_jsonl_key_gets_its_own_pair():
    Path("a.jsonl").write_text(json.dumps({"title": "T", "body": "é"}))
    line = "--input a.jsonl --output-prefix a --tokenizer-type CharLevelTokenizer --append-eod"
    assert typed(f"{line} --jsonl-keys title body") == 0
    assert sequences("a_title_document") == [[84, 0]]
    assert sequences("a_body_document") == [[195, 169, 0]]


def test_prepare_data_leaves_the_files_that_the_stock_configs_name(tmp_path, bpe_file, monkeypatch):
    with zipfile.ZipFile("enwik8.zip", "w") as archive:
        archive.writestr("enwik8", TEXTS[0])
    monkeypatch.setitem(dialects._NEOX_CORPORA, "enwik8", {"sources": ["enwik8.zip"]})
    monkeypatch.setattr(tokenizer, "_GPT2", str(Path(bpe_file).parent))
    assert typed("-d ./data") == 0
    assert sequences("data/enwik8/enwik8_text_document") == ids(TEXTS[:1], [0])
    files = {"vocab_file": "data/gpt2-vocab.json", "merge_file": "data/gpt2-merges.txt"}
    assert (
        tokenizer.load_tokenizer("GPT2BPETokenizer", **files).get_vocab() == small_bpe().get_vocab()
    )


def test_prepare_data_uses_what_was_downloaded_before(tmp_path, bpe_file, capsys):
    assert typed(f"enron -d data -t HFTokenizer -v {bpe_file}") == 1
    assert "data/enron holds no data" in said(capsys)
    write_jsonl(tmp_path / "data" / "enron" / "mail.jsonl", TEXTS)
    assert typed(f"enron -d data -t HFTokenizer -v {bpe_file}") == 0
    assert sequences("data/enron/enron_text_document") == ids(TEXTS, [0])


def test_llm_foundrys_command_keeps_its_meaning(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", ["a", ""])
    line = "--path a.jsonl --tokenizer bytes --eos_text '</s>'"
    assert typed(f"{line} --out_root tokens --concat_tokens 9") == 0
    assert samples_in("tokens") == [list(b"a</s></s>")]
    assert typed(f"{line} --out_root text") == 0
    assert samples_in("text") == ["a", ""]
    assert "left out flags: 2, since without --concat-tokens" in caplog.text


def test_pairs_are_published_together_and_share_one_account(capsys):
    Path("a.jsonl").write_text(json.dumps({"id": 1, "title": "T", "body": None}))
    line = "--input a.jsonl --output-prefix o/a -t bytes --jsonl-keys title body --json"
    assert typed(line) == 1
    assert not list(Path("o").glob("a_*"))
    capsys.readouterr()
    Path("a.jsonl").write_text(json.dumps({"id": 1, "title": "T", "body": "B"}))
    assert typed(line) == 0
    (entry,) = json.loads(capsys.readouterr().out)["left_out"]
    assert (entry["what"], entry["count"]) == ("values of the column 'id'", 1)


@pytest.mark.parametrize("flags", ["--jsonl-keys text url -f", "--jsonl-keys text --text-key url"])
def test_no_field_silently_takes_the_place_of_another(flags, corpus, capsys):
    assert typed(f"{corpus} --out o {flags}") == 2
    assert "--jsonl-keys" in said(capsys) and not Path("o").exists()
