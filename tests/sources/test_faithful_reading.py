"""A file is read rightly and whole, what is passed over is accounted for, or it is refused."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import warnings
import zipfile
from itertools import islice

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sources.test_records import tarred, zipped
from trainwright.findings import TrainwrightError
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.records import csv as tables
from trainwright.sources.records.model import BadRecord, Reading, Record
from trainwright.sources.records.reader import reported, scan

ENGLISH = "A line of plain English, and nothing else.\n"


def read(name, content, **reading):
    """The texts, and the account as {(what, example): count}."""
    data = content.encode() if isinstance(content, str) else content
    texts, account, reading = [], Account(), Reading(("text",), True, **reading)
    with reported(name):
        for item in scan(io.BufferedReader(io.BytesIO(data)), name, reading):
            if isinstance(item, BadRecord):
                raise item.error()
            if isinstance(item, LeftOut):
                account.add(item)
            else:
                texts.append(item.fields["text"] if isinstance(item, Record) else item.text)
    return texts, {(entry.what, entry.example): entry.count for entry in account}


def text_of(*arguments, **reading):
    return "".join(read(*arguments, **reading)[0])


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


TAR = tarred({f"{n}.txt": b"words" for n in range(4)})  # Each member takes 1,024 bytes.
STORED = gzip.compress(TAR, 0)
DAMAGED = {
    "header.tar": flipped(TAR, 2048 + 3),
    "zeroed-header.tar": TAR[:2048] + bytes(512) + TAR[2560:],
    "zeroed-member.tar": TAR[:2048] + bytes(1024) + TAR[3072:],
    "cut-in-a-header.tar": TAR[:2100],
    "cut-between-members.tar": TAR[:2048],
    "cut-then-packed.tar.gz": gzip.compress(TAR[:2048]),
    "never-filled.tar": TAR[:2048] + bytes(1 << 18),
    "joined.tar": TAR + TAR,
    "bit.tar.gz": flipped(STORED, STORED.index(b"words")),
    "no-sum.tar.gz": STORED[:-8],
    "cut.tar.xz": lzma.compress(TAR)[:-8],
    "second-frame.txt.bz2": bz2.compress(b"a") + flipped(bz2.compress(b"b"), 5),
    "second-frame.txt.xz": lzma.compress(b"a") + flipped(lzma.compress(b"b"), 2),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_archive_is_no_shorter_corpus(name):
    with pytest.raises(TrainwrightError, match=f"{name} is damaged or cut short"):
        read(name, DAMAGED[name])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_whole_tar_is_read_however_it_is_packed(pack):
    members = {f"{n}.txt": ENGLISH.encode() * 2000 for n in range(3)}
    data = tarred(members)
    assert text_of("a.tar", pack(data[:999]) + pack(data[999:])) == ENGLISH * 6000


def test_members_that_are_passed_over_are_accounted_for():
    members = dict.fromkeys(["a.txt", "b.py", "README.md", "x/.DS_Store", "__MACOSX/._a.txt"], b"a")
    data = io.BytesIO(tarred(members))
    with tarfile.open(fileobj=data, mode="a") as archive:
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
        archive.addfile(link)
    texts, account = read("c.tar", data.getvalue())
    assert texts == ["a"]
    assert {example for _, example in account} == {
        "c.tar/b.py",
        "c.tar/README.md",
        "c.tar/link.txt",
    }


def test_a_zip_may_hold_links_and_one_name_twice():
    data, link = io.BytesIO(), zipfile.ZipInfo("link.txt")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(data, "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, content in [("a.txt", "first"), ("a.txt", "second"), (link, "a.txt")]:
            archive.writestr(name, content)
    expected = ["first", "second"], {("files", "c.zip/link.txt"): 1}
    assert read("c.zip", data.getvalue()) == expected


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_is_listed_without_reading_its_members(pack):
    asked = []
    assert read("c", pack({"a.json": b"{", "b.csv": b"\0" * 99}), wants=asked.append) == ([], {})
    assert asked == ["c/a.json", "c/b.csv"]


def columnar(write, names):
    data = io.BytesIO()
    write(pyarrow.table([["a", "b"]] * len(names), names), data)
    return data.getvalue()


PASSED_OVER = {
    "title.csv": ("Export,\n,\nid,text\n1,a\n2,b\n", {("lines", "title.csv:1"): 1}),
    "totals.csv": ("id,text\n1,a\n2,b\nTotal,\n", {("records", "totals.csv:4"): 1}),
    "joined.csv": ("Id,Text\n1,a\n\ufeffId,Text\n2,b\n", {("rows", "joined.csv:3"): 1}),
    "unnamed.csv": ("text,\na,remark\nb,\n", {("cells", "unnamed.csv:2"): 1}),
    "twice.csv": ("n,text,n\n1,a,2\n,b,3\n", {("values", "twice.csv:2"): 1}),
    "twice.jsonl": ('{"text": "a"}\n{"text": "x", "text": "b"}', {("values", "twice.jsonl:2"): 1}),
    "twice.json": ('[{"text": "a"},\n{"text": "x", "text": "b"}]', {("values", "twice.json:2"): 1}),
    "splits.json": (
        json.dumps({"train": [{"text": "a"}, {"text": "b"}], "test": [{"text": "c"}] * 3}),
        {("values under the key 'test'", "splits.json"): 3},
    ),
    "a.parquet": (
        columnar(pyarrow.parquet.write_table, ["id", "text", "id"]),
        {("values of the column 'id'", "a.parquet:1"): 4},
    ),
    "a.arrow": (
        columnar(pyarrow.feather.write_feather, ["id", "text"]),
        {("values of the column 'id'", "a.arrow:1"): 2},
    ),
    "a.zip": (zipped({"a.txt": "a", "b.txt": "b", "c.txt": ""}), {("files", "a.zip/c.txt"): 1}),
}


@pytest.mark.parametrize("name", PASSED_OVER)
def test_what_is_no_record_is_accounted_for(name):
    content, account = PASSED_OVER[name]
    assert read(name, content) == (["a", "b"], account)


def test_a_columnar_file_with_two_text_columns_is_refused():
    with pytest.raises(TrainwrightError, match="has the column text twice"):
        read("a.parquet", columnar(pyarrow.parquet.write_table, ["text", "text"]))


def bare_tsv(texts):
    return "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))


@pytest.mark.parametrize("row", [0, 30, 300, 599])
@pytest.mark.parametrize("text", ['"Yes," she said.', '"I never said that', 'It is 27"'])
def test_a_quote_is_text_wherever_it_stands_in_a_bare_tsv(monkeypatch, row, text):
    monkeypatch.setattr(tables, "SAMPLE_CHARACTERS", 500)
    texts = ["a plain sentence"] * 600
    texts[row] = text
    assert read("a.tsv", bare_tsv(texts))[0] == texts


def test_a_bare_tsv_of_one_column_keeps_its_quotes():
    assert read("a.tsv", 'text\n"Yes," she said.\nNo.\n')[0] == ['"Yes," she said.', "No."]


def test_quotes_that_could_swallow_rows_are_refused_unless_the_file_tells():
    texts = ["plain", '"I never said that', "plain", 'It is 27"']
    with pytest.raises(TrainwrightError, match=r"a.tsv:3: .* may be text.* line 5"):
        read("a.tsv", bare_tsv(texts))
    texts.append('"Yes," she said.')
    assert read("a.tsv", bare_tsv(texts))[0] == texts
    assert read("a.tsv", '"id"\t"text"\n1\t"a\nb\tc"\n')[0] == ["a\nb\tc"]


def test_a_late_row_that_contradicts_the_reading_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "SAMPLE_CHARACTERS", 50)
    content = 'text\tid\nIt is 27" wide\t1\n' + "plain\t2\n" * 20 + '"two\nlines"\t3\n'
    with pytest.raises(TrainwrightError, match=r"a.tsv:23: the row opens a quote"):
        read("a.tsv", content)


@given(st.lists(st.text('ab "\n', min_size=1).filter(str.strip), min_size=1), st.integers(0, 2))
def test_a_spreadsheets_tsv_is_read_as_it_was_written(texts, column):
    content = io.StringIO()
    rows = [["x"] * column + [text] + ["y"] * (2 - column) for text in ["text", *texts]]
    csv.writer(content, delimiter="\t").writerows(rows)
    assert read("a.tsv", content.getvalue())[0] == texts


def test_long_rows_are_held_one_at_a_time():
    data = gzip.compress(b"text\n" + (b"word " * 250_000 + b"\n") * 60, 1)
    tracemalloc.start()
    try:
        assert len(list(islice(scan(io.BytesIO(data), "a.csv", Reading()), 3))) == 3
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


LEGACY = [
    ("cp1250", "Dobrý den, jak se máte? Příliš žluťoučký kůň úpěl ďábelské ódy."),
    ("cp1250", "Dzień dobry, dziękuję, proszę usiąść. Zażółć gęślą jaźń."),
    ("cp1251", "Привет, как дела? Сегодня в городе хорошая погода."),
    ("cp932", "今日は良い天気ですね。公園へ散歩に行きましょう。"),
    ("cp1252", "Où est la bibliothèque ? À côté de la crèmerie."),
    ("cp1252", "Søren bor på Ærø"),
    ("cp1252", "Mañana será otro día"),
    ("cp1252", "It\u2019s “fine”, and costs £5"),
    ("cp1252", "Genève"),
    ("cp1252", "La città è bella. Perché no? Più tardi, però. Così così."),
    ("cp1252", "José García, François Müller, Björn Åberg, Niccolò Sørensen"),
    ("cp1252", "½ cup at 180°, © Acme™"),
    ("iso8859-2", "Dzień dobry, jak się masz? Wczoraj padał śnieg i wiał wiatr, są zaspy."),
    ("koi8-r", "Привет, как дела?"),
]


@pytest.mark.parametrize("lines_before", [0, 5000])
@pytest.mark.parametrize(("encoding", "line"), LEGACY)
def test_a_legacy_encoding_is_found_and_named(caplog, encoding, line, lines_before):
    text = ENGLISH * lines_before + line + "\n"
    assert text_of("a.txt", text.encode(encoding)) == text
    assert "a.txt is not UTF-8, and is read as" in caplog.text


@pytest.mark.parametrize("told", [None, "cp1252"])
@pytest.mark.parametrize("start", ["", '<meta charset="koi8-r">\n', "\x1b[1m", ENGLISH * 5000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_unicode(encoding, start, told):
    text = start + "Příliš café 上下不三\n"
    assert text_of("a.txt", text.encode(encoding), encoding=told) == text


def test_utf16_needs_no_ascii():
    text = "上三不丁上上下" * 50
    assert text_of("a.txt", text.encode("utf-16")) == text


@pytest.mark.parametrize("encoding", ["iso8859-5", "iso2022_jp"])
def test_a_given_encoding_is_used(encoding):
    assert text_of("a.txt", "мир".encode(encoding), encoding=encoding) == "мир"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Příliš žluťoučký\n".encode() + b"k\xffn\n", 2),
        ("今日は良い天気".encode()[:-1] + b"\n", 1),
        ("café\n".encode() + "“Où est la crèmerie”\n".encode("cp1252"), 2),
        (b"it\x92s\n" + ENGLISH.encode() * 9000 + "Příliš\n".encode(), 9002),
    ],
    ids=["one bad byte", "a cut letter", "a pasted line", "joined files"],
)
def test_utf8_beside_other_bytes_is_refused_by_line(content, line):
    with pytest.raises(TrainwrightError, match=f"a.txt:{line}: .* not text"):
        read("a.txt", content)
