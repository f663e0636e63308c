"""A unique word in each file, record and column is trained on, evaluated or accounted for."""

import bz2
import csv
import gzip
import itertools
import json
import lzma
import random
import re
import shutil
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from tests.train.batches.support import examples_of, make_config, take
from trainwright.prepare import Recipe, prepare
from trainwright.tokens.example import IGNORE
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

RECORD_NAMES = {
    "train": ["data", "more", "Train", "training", "train/a", "latest", "x/contest", "chats.train"],
    "validation": ["val", "Validation", "dev/b", "chats_valid", "valid-00000-of-00001"],
    "test": ["test", "Test/c", "chats.test", "TESTING", "x/myTest"],
}
PAGE_NAMES = {
    "train": ["by-train", "how-to-test", "notes/dev-setup", "train"],
    "validation": ["validation", "val/page"],
    "test": ["Test", "test/page"],
}
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.compress,
}
WORD = re.compile(r"<\w\d+>")
SEQ_LEN = 16
FILLER = "." * 2 * SEQ_LEN  # All that a last window or sample can leave out.


def write_table(path, records, delimiter):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, records[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(records)


WRITERS = {
    ".jsonl": lambda path, records: path.write_text("\n".join(map(json.dumps, records))),
    ".json": lambda path, records: path.write_text(json.dumps(records, indent=1)),
    ".csv": lambda path, records: write_table(path, records, ","),
    ".tsv": lambda path, records: write_table(path, records, "\t"),
    ".parquet": lambda path, records: pa.parquet.write_table(pa.Table.from_pylist(records), path),
    ".arrow": lambda path, records: pa.feather.write_feather(pa.Table.from_pylist(records), path),
}


@dataclass
class Planted:
    """A source, and the words and the account that it must give."""

    rng: random.Random
    words: dict = field(default_factory=lambda: {split: set() for split in RECORD_NAMES})
    files: Counter = field(default_factory=Counter)
    notes: Counter = field(default_factory=Counter)
    numbers: itertools.count = field(default_factory=itertools.count)

    def text(self, split, kind="t"):
        self.words[split].add(word := f"<{kind}{next(self.numbers)}>")
        around = self.rng.choice(["", 'a "quote', "a, b\tc", "two\nlines", "žluťoučký"])
        return f"{around} {word} {around}{FILLER}"

    def record(self, split, task, has_note):
        columns = {"text": "t"} if task == "pretrain" else {"prompt": "p", "response": "t"}
        self.notes[split] += has_note
        note = {"note": "<n0>"} if has_note else {}
        return {name: self.text(split, kind) for name, kind in columns.items()} | note

    def file(self, folder, split, task):
        is_page = task == "pretrain" and self.rng.random() < 0.4
        name = self.rng.choice((PAGE_NAMES if is_page else RECORD_NAMES)[split])
        suffix = self.rng.choice([".md", ".txt"] if is_page else list(WRITERS))
        path = folder / f"{name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if any(path.parent.glob(f"{path.name}*")):
            return
        if is_page:
            path.write_text(self.text(split), encoding="utf-8")
        else:
            has_note, count = self.rng.random() < 0.3, self.rng.randint(1, 4)
            WRITERS[suffix](path, [self.record(split, task, has_note) for _ in range(count)])
        if suffix not in (".parquet", ".arrow"):
            packed, compress = self.rng.choice(list(COMPRESSIONS.items()))
            content = path.read_bytes()
            path.unlink()
            path.with_name(path.name + packed).write_bytes(compress(content))
        self.files[split] += 1

    def source(self, folder, task):
        for split in ["train", "validation", *self.rng.choices(list(RECORD_NAMES), k=6)]:
            self.file(folder, split, task)
        if self.rng.random() < 0.5:
            (folder / "scan.pdf").write_text("<u0>")
            self.files["unknown"] += 1
        kind = self.rng.choice(["folder", "zip", "gztar", "archive in a folder"])
        if kind == "archive in a folder":
            shutil.make_archive(folder.parent / "outer" / "corpus", "tar", folder)
            return folder.parent / "outer"
        return folder if kind == "folder" else shutil.make_archive(folder, kind, folder)


def text_of(batches, tokenizer):
    """The inputs and the trained targets, of the samples in their stored order."""
    examples = examples_of(batches)
    examples.sort(key=lambda each: [int(number) for number in re.findall(r"\d+", each.name)])
    targets = (token for each in examples for token in each.targets.tolist() if token != IGNORE)
    inputs = (token for each in examples for token in each.inputs.tolist())
    return tokenizer.decode(list(inputs)), tokenizer.decode(list(targets))


def seen(config, tokenizer):
    """The words of one epoch's inputs, those of its targets, and those that are evaluated."""
    feed = Feed(config, tokenizer)
    inputs, targets = text_of(take(feed.training(), feed.steps_per_epoch), tokenizer)
    evaluated, _ = text_of(itertools.chain(*feed.evaluation().values()), tokenizer)
    return [WORD.findall(text) for text in (inputs, targets, evaluated)]


def count(left_out, what):
    return sum(entry.count for entry in left_out if what in entry.what)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("task", ["finetune", "pretrain"])
def test_train_uses_or_accounts_for_every_word(tmp_path, tokenizer, task, seed):
    planted = Planted(random.Random(seed))
    source = planted.source(tmp_path / "corpus", task)
    seq_len = SEQ_LEN if task == "pretrain" else None
    config = make_config(source, holdout="auto", drop_last=False, seq_len=seq_len)

    inputs, targets, evaluated = seen(config, tokenizer)
    left_out = describe(config, tokenizer).left_out

    assert sorted(inputs) == sorted(planted.words["train"])
    assert sorted(targets) == sorted(word for word in inputs if word.startswith("<t"))
    assert sorted(evaluated) == sorted(planted.words["validation"])
    assert count(left_out, "files") == planted.files["test"] + planted.files["unknown"]
    assert count(left_out, "'note'") == planted.notes["train"] + planted.notes["validation"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"tokenizer": "bytes", "concat_tokens": SEQ_LEN},
        {"tokenizer": "bytes", "format": "megatron"},
    ],
    ids=["text", "tokens", "megatron"],
)
def test_so_do_prepare_and_then_train(tmp_path, tokenizer, stored, seed):
    planted = Planted(random.Random(seed))
    source, out = planted.source(tmp_path / "corpus", "pretrain"), tmp_path / "out"
    recipe = Recipe([source], out, splits=["train", "val"], workers=1, **stored)

    left_out = prepare(recipe, show_progress=False).left_out
    config = make_config(out, holdout="auto", drop_last=False, seq_len=SEQ_LEN)
    inputs, _, evaluated = seen(config, tokenizer)

    assert sorted(inputs) == sorted(planted.words["train"])
    assert sorted(evaluated) == sorted(planted.words["validation"])
    assert count(left_out, "files") == planted.files["test"] + planted.files["unknown"]
    assert count(left_out, "'note'") == planted.notes["train"] + planted.notes["validation"]
