from pathlib import Path

import pytest

from tests.data.support import write_numbers
from trainwright.data import merge_index
from trainwright.findings import TrainwrightError
from trainwright.sources.resolve import kind_of, open_documents
from trainwright.sources.splits import split_of

SPLITS = {
    "train": """data.jsonl more.csv latest.jsonl constraints.jsonl Training.parquet train_val.jsonl
        by-train.md how-to-test.md blood_test_results.txt dev-setup.md unit-test-notes/a.md
        unit-test-notes/a.jsonl train/blood_test.jsonl corpus.zip/how-to-test.md Testing.md
        evaluation.rst how-to-test.txt""",
    "validation": """val.jsonl VALID.CSV.GZ en/c4-validation.00000-of-00008.json.gz dev/a.md
        val2017/a.json ptb.valid.txt validation.txt split=val/0.parquet""",
    "eval": "eval.jsonl evaluation.txt chats_evaluation.json",
    "test": """Test.jsonl test1.jsonl myTest.csv testset.tsv test.md test-00000-of-00002.txt
        wiki.test.txt test_data.txt test-00001.txt
        Test/a.md test_data/a.jsonl training/test.jsonl test/train.jsonl a.zip/test.jsonl
        my-test.tar.gz/page.md""",
}


@pytest.mark.parametrize("split", SPLITS)
def test_the_split_of_a_path(split):
    assert [path for path in SPLITS[split].split() if split_of(path) != split] == []


def found(source):
    (documents,) = open_documents([source])
    parts = documents.parts("all")
    left_out = documents.left_out({part.place for part in parts})
    return [part.name for part in parts], [(entry.count, entry.example) for entry in left_out]


def test_a_folder_gives_its_data_files_in_order_and_names_the_others():
    names = ["b.txt", "a/z.jsonl.gz", "README.md", ".git/x.txt", "._b.txt", "logo.png", "a[1].csv"]
    for name in names:
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).touch()
    Path("in/a/loop").symlink_to(Path("in").absolute())

    files = ["in/a/z.jsonl.gz", "in/a[1].csv", "in/b.txt"]
    assert found("in") == (files, [(1, "in/README.md"), (1, "in/logo.png")])
    assert found("in/a[1].csv") == (["in/a[1].csv"], [])
    assert found("in/*.png") == (["in/logo.png"], [])


def test_the_name_of_the_folder_that_is_given_marks_nothing():
    Path("test").mkdir()
    Path("test/a.jsonl").touch()

    assert [each.splits() for each in open_documents(["test", "test/*"])] == [["train"]] * 2


def test_shards_are_no_documents_even_under_a_merged_index(tmp_path):
    write_numbers(tmp_path / "parts/0")
    merge_index(tmp_path / "parts")
    assert kind_of("parts") == "mds"
    with pytest.raises(TrainwrightError, match="holds MDS shards"):
        found(tmp_path)
    Path("site").mkdir()
    Path("site/index.json").write_text('{"text": "a"}')
    assert (kind_of("site"), found(".")[0]) == ("files", ["./site/index.json"])


@pytest.mark.parametrize(
    ("source", "complaint"),
    [(".", "holds no .txt"), ("*.txt", "no file matches"), ("corpus.dab", "mean corpus.dat")],
)
def test_nothing_to_read_is_an_error(source, complaint):
    Path("corpus.dat").touch()
    with pytest.raises(TrainwrightError, match=complaint):
        found(source)
