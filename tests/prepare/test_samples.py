"""What the samples hold."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, processors, trainers

from tests.prepare.support import (
    END,
    PARAGRAPHS,
    as_bytes,
    command,
    concatenated,
    files_in,
    said,
    samples_in,
    saved,
    small_bpe,
    write_jsonl,
)
from tests.support import assert_clear_error
from trainwright.data.formats.megatron import MegatronDataset
from trainwright.prepare import Recipe, prepare, writing
from trainwright.tokens.provenance import read_provenance

TEXTS = PARAGRAPHS[:200]
LONG = "\n\n".join(PARAGRAPHS[:400])


def llama_like():
    """It prepends a space, has no pre-tokenizer, and adds its own BOS."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(" ".join(TEXTS).split(), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize("no_wrap", [False, True])
def test_documents_are_joined_and_cut_as_llm_foundry_does(tmp_path, bpe_file, no_wrap):
    texts = [*TEXTS, "", LONG, f"a{END}b", *TEXTS]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    markers = {"bos_text": "A", "eos_text": END, "keep_empty": True}
    prepare(
        Recipe([source], "out", tokenizer=bpe_file, concat_tokens=300, no_wrap=no_wrap, **markers)
    )
    bos = small_bpe().token_to_id("A")
    documents = [[bos, *small_bpe().encode(text).ids, 0] for text in texts]
    assert samples_in("out") == concatenated(documents, 300, wrap=not no_wrap)


def test_the_tokenizers_own_end_separates_documents_by_default(corpus):
    summary = prepare(Recipe([corpus], "out", tokenizer="bytes", concat_tokens=64))
    expected = concatenated(map(as_bytes, TEXTS), 64)
    assert samples_in("out") == expected
    (written,) = summary.outputs
    assert (written.documents, written.samples, written.tokens) == (
        200,
        len(expected),
        64 * len(expected),
    )


def test_without_concat_tokens_each_document_is_a_text_sample(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text(LONG)
    (tmp_path / "in" / "b.txt").touch()
    write_jsonl(tmp_path / "in" / "c.jsonl", ["é", LONG])
    assert command("prepare", "in", "--out", "out", "--compression", "zstd:7") == 0
    assert samples_in("out") == [LONG, "é", LONG]


@pytest.mark.parametrize("make", [small_bpe, llama_like])
def test_a_long_document_has_the_tokens_that_it_would_have_in_one_piece(tmp_path, make):
    tokenizer = make()
    Path("book.txt").write_text(LONG)
    prepare(Recipe(["book.txt"], "out", format="megatron", tokenizer=saved(tokenizer, tmp_path)))
    end = tokenizer.token_to_id("</s>") or 0
    assert [ids.tolist() for ids in MegatronDataset("out")] == [[*tokenizer.encode(LONG).ids, end]]


@pytest.mark.parametrize(
    ("options", "start"), [({}, [1]), ({"literal_markers": True}, [1, 1])], ids=["once", "literal"]
)
def test_a_marker_that_the_tokenizer_adds_is_not_doubled(tmp_path, options, start):
    tokenizer, source = llama_like(), write_jsonl(tmp_path / "a.jsonl", ["the"])
    file = saved(tokenizer, tmp_path)
    prepare(Recipe([source], "out", format="megatron", tokenizer=file, bos_text="<s>", **options))
    assert MegatronDataset("out")[0].tolist() == [*start, *tokenizer.encode("the").ids[1:], 2]


def test_blank_lines_may_separate_documents(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    prepare(Recipe([source], "out", tokenizer="bytes", concat_tokens=3, eos_text="\n\n"))
    assert samples_in("out") == [[97, 10, 10]]


def test_text_without_spaces_is_cut_too_and_loses_nothing():
    text = "字" * 1_100_000
    Path("a.txt").write_text(text)
    prepare(Recipe(["a.txt"], "out"))
    assert samples_in("out") == [text]


def test_truncation_and_padding_in_a_tokenizer_file_are_not_applied(tmp_path, corpus):
    tokenizer = Tokenizer.from_str(small_bpe().to_str())
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(pad_token=END, length=500)
    prepare(Recipe([corpus], "out", format="megatron", tokenizer=saved(tokenizer, tmp_path)))
    assert MegatronDataset("out")[0].tolist() == [*small_bpe().encode(TEXTS[0]).ids, 0]


@pytest.mark.parametrize(
    "form",
    [{"concat_tokens": 50, "compression": "zstd", "shard_size": "8kb"}, {"format": "megatron"}],
)
def test_any_number_of_workers_writes_the_same_bytes(corpus, bpe_file, monkeypatch, form):
    monkeypatch.setattr(writing, "_BATCH_CHARACTERS", 500)
    accounts = set()
    for workers in (1, 2, 7):
        options = {"tokenizer": bpe_file, "holdout": 0.2, **form}
        summary = prepare(Recipe([corpus], f"out{workers}", workers=workers, **options))
        accounts.add(summary.left_out)
    assert len(accounts) == 1
    assert files_in("out1") == files_in("out2") == files_in("out7")


def test_shards_keep_to_their_size(corpus):
    prepare(Recipe([corpus], "out", shard_size="4kb"))
    sizes = [path.stat().st_size for path in Path("out").glob("shard.*")]
    assert len(sizes) > 5
    assert max(sizes) <= 4096
    assert samples_in("out") == TEXTS


def test_the_dataset_names_its_tokenizer_in_a_file_that_is_no_index(tmp_path, corpus):
    saved(small_bpe(), tmp_path)
    prepare(Recipe([corpus], "out", tokenizer="tokenizer.json", concat_tokens=64))
    made = read_provenance("out")
    assert (made.tokenizer, made.vocab_size) == (str(tmp_path / "tokenizer.json"), 600)
    assert made.matches({**small_bpe().get_vocab(), "<added>": 600})
    assert not made.matches(llama_like().get_vocab())
    assert [path.name for path in Path("out").glob("*.json")] == ["index.json"]


def test_a_tokenizer_that_cannot_encode_the_text_is_named(tmp_path, corpus, capsys):
    words = saved(Tokenizer(models.WordLevel({"a": 0, END: 1}, "[UNK]")), tmp_path)
    assert command("prepare", corpus, "--out", "out", "--format=megatron", "-t", words) == 1
    assert "tokenizer.json cannot encode the text" in said(capsys)


BAD_LINES = '{"text": "a"}\n{oops\n{"text": 5}\n{"txet": "b"}\n{"text": "\\ud83d"}\n{"text": "z"}\n'


def test_a_bad_record_stops_the_run_and_leaves_nothing(capsys):
    Path("a.jsonl").write_text(BAD_LINES)
    assert command("prepare", "a.jsonl", "--out", "new/out") == 1
    message = said(capsys)
    assert "a.jsonl:2: the line is not valid JSON" in message
    assert "--skip-bad" in message
    assert not Path("new").exists()


def test_skipped_records_are_counted_and_shown(capsys):
    Path("a.jsonl").write_text(BAD_LINES)
    assert command("prepare", "a.jsonl", "--out", "out", "--skip-bad", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["status"], report["skipped"]) == ("warning", 4)
    assert [item["line"] for item in report["findings"][0]["evidence"]] == [2, 3, 4, 5]
    assert samples_in("out") == ["a", "z"]


def test_a_bad_record_after_the_last_sample_does_not_matter():
    Path("a.jsonl").write_text(BAD_LINES)
    Path("b.jsonl.gz").write_bytes(b"\x1f\x8b")
    assert command("prepare", "a.jsonl", "b.jsonl.gz", "--out", "out", "--max-samples", 1) == 0
    assert samples_in("out") == ["a"]


def test_text_key_and_ftfy():
    Path("a.csv").write_text("id,Body\n1,cafÃ©\n")
    assert command("prepare", "a.csv", "--out", "out", "--text-key", "body", "--ftfy") == 0
    assert samples_in("out") == ["café"]


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("corpus.jsonl", 2, "add --out DIR"),
        ("--out o", 2, "there is no source"),
        ("corpus.json --out o", 1, "did you mean corpus.jsonl"),
        ("corpus.jsonl --out corpus.jsonl/o", 1, "corpus.jsonl/o"),
        ("corpus.jsonl --out o --text-key txt", 1, "corpus.jsonl:1: the record has no 'txt'"),
        ("corpus.jsonl --out o --text-key txt --skip-bad", 1, "200 bad records"),
        ("corpus.jsonl --out o --concat-tokens 8", 2, "--concat-tokens needs a tokenizer"),
        ("corpus.jsonl --out o --concat-tokens 0", 2, "above 0"),
        ("corpus.jsonl --out o --concat-tokens 999999 -t bytes", 1, "cannot fill one of 999999"),
        ("corpus.jsonl --out o --concat-tokens 8 -t ./tok.json", 1, "./tok.json does not exist"),
        ("corpus.jsonl --out o --compression zsdt", 1, "did you mean zstd"),
        ("corpus.jsonl --out o --holdout 5", 2, "not between 0 and 1"),
        ("corpus.jsonl --out o --encoding utf9", 2, "utf9 is unknown"),
        ("corpus.jsonl --out o --splits ../up", 2, "not a split's name"),
        ("corpus.jsonl --out o --splits test", 1, "no split test; it has train"),
        ("corpus.jsonl --out o -t bytes", 2, "so --tokenizer cannot apply"),
        ("corpus.jsonl --out o -t bytes --format megatron --shard-size 1mb", 2, "cannot apply"),
        ("corpus.jsonl --out o -t bytes --concat-tokens 8 --eos-text </s>", 2, "makes 4 of it"),
        ("corpus.jsonl --out o -t bytes --format megatron --bos-text <s>", 2, "--literal-markers"),
        ("corpus.jsonl --out o --sample-by line", 2, "--sample-by is for text files"),
        ("corpus.jsonl --out o --subset en", 2, "has no subsets"),
        ("corpus.jsonl --out o --append-eod", 2, "is for Megatron pairs"),
        ("corpus.jsonl --output-prefix s3://bucket -t bytes", 2, "names no file"),
        ("enwik8 --data-dir s3://bucket/data", 1, "takes a path on this machine"),
        ("corpus.jsonl --out o --tokenizer-kwargs [1]", 2, "expected a JSON object"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(corpus, capsys, arguments, status, complaint):
    assert command("prepare", *arguments.split()) == status
    assert complaint in said(capsys)
    assert list(corpus.parent.iterdir()) == [corpus]


def test_the_commands_have_help_and_the_pip_line_without_the_extras(corpus):
    base_install = "import sys; sys.modules['numpy'] = None; import trainwright.cli.main as cli; "
    base_install += "sys.exit(cli.main())"
    run = partial(subprocess.run, capture_output=True, text=True)
    for name, arguments in {"prepare": [corpus, "--out=o"], "peek": ["."], "verify": ["."]}.items():
        program = [sys.executable, "-c", base_install, name]
        assert run([*program, "--help"]).stdout.startswith(f"usage: trainwright {name}")
        assert_clear_error(run([*program, *arguments]), "-m pip install", "'numpy>=")
