import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from trainwright.findings import TrainwrightError
from trainwright.sources.parts import File, records_of
from trainwright.sources.records import Reading, Record
from trainwright.sources.records import json as json_records

ROWS = [
    {"id": "1", "text": 'Café, "quoted"; and\nmore'},
    {"id": "2", "text": "naïve\tsecond"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet():
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), data, row_group_size=1)
    return data.getvalue()


def arrow(open_writer):
    data, rows = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with open_writer(data, rows.schema) as writer:
        writer.write_table(rows)
    return data.getvalue()


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def zip_with(offset, value):
    """An archive with one byte of its directory's entry changed."""
    data = bytearray(zipped({"a.txt": "a"}))
    data[data.index(b"PK\1\2") + offset] = value
    return bytes(data)


def tarred(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def read_records(path, reading):
    return [item for item in records_of([File(str(path))], reading) if isinstance(item, Record)]


def read(folder, name, content, **reading):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    items = read_records(folder / name, Reading(**reading))
    return [item for item in items if isinstance(item, Record)]


def fields(*arguments, **reading):
    return [record.fields for record in read(*arguments, **reading)]


SAVED_FORMS = {
    "plain.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "joined-boms.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no-last-newline.jsonl": JSONL.strip(),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "utf-16-unmarked.jsonl": JSONL.encode("utf-16-be"),
    "utf-32.jsonl": JSONL.encode("utf-32"),
    "UPPER.JSONL": JSONL,
    "no-suffix": JSONL,
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "pandas.json": json.dumps({k: {n: r[k] for n, r in enumerate(ROWS)} for k in ROWS[0]}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "c4.json.gz": gzip.compress(JSONL.encode()),
    "unpacked-by-browser.jsonl.gz": JSONL,
    "frames.jsonl.zst": b"".join(zstandard.compress(x.encode()) for x in JSONL.splitlines(True)),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "plain.csv": table(),
    "excel.csv": ("\ufeff" + table()).replace("\n", "\r\n"),
    "ansi.csv": table().encode("cp1252"),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "Export of 3 May, by hand\n,\n" + table(),
    "header-case.csv": table().replace("id,text", " id ,Text ", 1),
    "empty-rows.csv": table() + ",\n\n , \n",
    "empty-columns.csv": table(lineterminator=",,\n"),
    "repeated-header.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "unicode-text.tsv": table(delimiter="\t").encode("utf-16"),
    "a.csv.zst": zstandard.compress(table().encode()),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "a.zip": zipped({"a/x.csv": table(), "__MACOSX/._x.csv": "junk", "logo.png": "junk"}),
    "a.tar.gz": gzip.compress(tarred({"./x.jsonl.zst": zstandard.compress(JSONL.encode())})),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_way_to_save_gives_the_same_records(tmp_path, name):
    assert fields(tmp_path, name, SAVED_FORMS[name]) == ROWS


REFUSED = {
    "a.jsonl": (JSONL + '\n{"text": "cut', r"a.jsonl:4: the line is not valid JSON"),
    "first.jsonl": ('{"text": "a",\n' + JSONL, r"first.jsonl:1: the line is not valid JSON"),
    "string.jsonl": (JSONL + '"words"\n', r"string.jsonl:3: the record is a string"),
    "latin.jsonl": (b'{"a": 1}\n{"text": "caf\xe9"}', r"(?s)latin.jsonl:2: .*as UTF-8"),
    "deep.jsonl": ('{"a":' * 100_000, r"deep.jsonl:1: the record is nested too deeply"),
    "deep.json": ("[" + '{"a":' * 100_000, r"deep.json:1: the record is nested too deeply"),
    "cut.json": ('[\n{"a": 1},\n{"a": 2}', r"cut.json:3: .*expected a comma"),
    "broken.json": ('[\n{"a": 1},\n{"a": oops}]', r"broken.json:3: the file is not valid JSON"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,c,d\n', r"wide.csv:4: the row has 3 cells"),
    "quote.csv": ('id,text\n1,"open\n2,b\n', r"quote.csv:2: the row is not valid CSV .* to line 3"),
    "twice.csv": ("text,text\na,b\n", r"twice.csv:1: the header has the column text twice"),
    "mixed.txt": ("é\n\n".encode() + b"caf\xe9", r"mixed.txt:3: .* not text"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], r"cut.jsonl.gz is damaged or cut"),
    "cut.jsonl.zst": (zstandard.compress(JSONL.encode())[:-3], r"cut.jsonl.zst is damaged or cut"),
    "junk.jsonl.zst": (zstandard.compress(JSONL.encode()) + bytes(9), r"junk.jsonl.zst is damaged"),
    "cut.parquet": (parquet()[:-20], r"cut.parquet is damaged or cut short"),
    "cut.zip": (zipped({"a.txt": "a"})[:-9], r"cut.zip is damaged or cut short"),
    "locked.zip": (zip_with(8, 1), "locked.zip/a.txt needs a password"),
    "deflate64.zip": (zip_with(10, 9), "a.txt is packed by an unknown method"),
    "cut.tar": (tarred({"a.txt": b"a" * 2000})[:1500], r"cut.tar is damaged or cut short"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "sheet.xlsx": (zipped({"[Content_Types].xml": "<a/>"}), "is an office document"),
    "deep.zip": (zipped({"b.zip": zipped({"c.zip": zipped({"a.txt": "a"})})}), "in an archive in"),
    "image.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "image.png is not text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_named_by_file_and_line(tmp_path, name):
    content, complaint = REFUSED[name]
    with pytest.raises(TrainwrightError, match=complaint) as raised:
        read(tmp_path, name, content)
    assert raised.value.finding.cause == "input-invalid"


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", "\n" + JSONL.replace("\n", "\n\n"), [2, 4]),
        ("a.json", json.dumps(ROWS, indent=1), [2, 6]),
        ("a.csv", "Title\n" + table(), [3, 5]),
        ("a.parquet", parquet(), [1, 2]),
    ],
)
def test_records_know_their_line(tmp_path, name, content, lines):
    assert [record.line for record in read(tmp_path, name, content)] == lines


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "hi"}]},
        {"input_ids": [1, 2], "labels": [3, 4]},
        {"text": "one document", "data": [{"tag": 1}], "tags": ["a"]},
    ],
)
def test_a_lone_record_is_not_taken_for_a_table(tmp_path, record):
    assert fields(tmp_path, "a.json", json.dumps(record)) == [record]


@pytest.mark.parametrize("content", ['["a", "b"]', '"a"\n"b"\n'])
def test_a_file_of_strings_holds_texts(tmp_path, content):
    assert fields(tmp_path, "a.json", content) == [{"text": "a"}, {"text": "b"}]


def test_a_row_of_totals_is_no_document(tmp_path):
    content = "id,text,n\n1,a,2\nTotal,,2\n"
    assert len(read(tmp_path, "a.csv", content, columns=("text",), only_these_columns=True)) == 1


def test_one_column_keeps_its_commas(tmp_path):
    rows = fields(tmp_path, "a.csv", "text\nhello, world\nyes; no, maybe\n")
    assert rows == [{"text": "hello, world"}, {"text": "yes; no, maybe"}]


def test_a_tsv_from_a_script_keeps_its_quotes(tmp_path):
    rows = fields(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"open\n')
    assert [row["text"] for row in rows] == ['"Hi," he said', '"open']


def test_a_header_with_unknown_names_is_found_under_a_title(tmp_path):
    assert fields(tmp_path, "a.csv", "My export\nq;a\n1;2\n") == [{"q": "1", "a": "2"}]


@pytest.mark.parametrize(
    ("unit", "texts"),
    [
        ("document", ["a\nb\n\n \nc\n"]),
        ("paragraph", ["a\nb", "c"]),
        ("line", ["a", "b", "c"]),
    ],
)
def test_a_text_file_is_cut_as_asked(tmp_path, unit, texts):
    rows = fields(tmp_path, "a.txt", "a\r\nb\r\n\r\n \r\nc\r\n", sample_by=unit)
    assert [row["text"] for row in rows] == texts


@given(
    rows=st.lists(
        st.fixed_dictionaries({"text": st.text(), "n": st.floats(allow_nan=False) | st.none()}),
        min_size=2,
        max_size=5,
    ),
    block=st.integers(16, 60),
    layout=st.sampled_from(["array", "indented", "lines"]),
)
def test_json_is_the_same_wherever_a_block_ends(tmp_path_factory, rows, block, layout):
    content = {
        "array": json.dumps(rows),
        "indented": json.dumps(rows, indent=1),
        "lines": "\n".join(map(json.dumps, rows)),
    }[layout]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", block)
        assert fields(tmp_path_factory.mktemp("json"), "a.json", content) == rows


def test_an_endless_line_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("trainwright.sources.records.text.LONGEST_RECORD", 100)
    with pytest.raises(TrainwrightError, match=r"a\.csv:2: the record has more than"):
        read(tmp_path, "a.csv", "text\n" + "x" * 200)


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_other_columns_are_not_decoded(tmp_path, write):
    never = pyarrow.array([2**62], pyarrow.timestamp("ms"))
    path = tmp_path / ("a.arrow" if write is pyarrow.feather.write_feather else "a.parquet")
    write(pyarrow.table({"text": ["a"], "expires": never}), path)
    assert [r.fields for r in read_records(path, Reading(("text",), True))] == [{"text": "a"}]
