import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from tests.data.canonical import as_text
from tests.data.support import edited_index, fails, ids, shard_files, write_numbers
from tests.data.values import COLUMNS, COMPRESSIONS, DTYPES, IMAGE, READ_BACK, VALUES
from trainwright.data import MDSWriter, StreamingDataset
from trainwright.data.formats.encodings import get_columns
from trainwright.data.formats.index import read_index
from trainwright.data.formats.mds import verify_shard
from trainwright.data.formats.megatron import MegatronWriter
from trainwright.storage.hashing import HASHES

CASES = Path(__file__).parent / "cases"


@pytest.mark.parametrize(
    "case", sorted(str(path.parent.relative_to(CASES)) for path in CASES.rglob("expected.json"))
)
def test_reads_what_streaming_wrote(case, tmp_path):
    folder = shutil.copytree(CASES / case, tmp_path / "copy")
    for shard in read_index(folder):
        verify_shard(folder, shard)
    dataset = StreamingDataset(local=folder, allow_unsafe_types=True)
    expected = json.loads((folder / "expected.json").read_text())
    assert [as_text(sample, dataset.stored.encodings) for sample in dataset] == [
        json.dumps(sample, sort_keys=True) for sample in expected
    ]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_every_encoding_and_hash_comes_back(compression, tmp_path):
    with MDSWriter(columns=COLUMNS, out=tmp_path, compression=compression, hashes=HASHES) as writer:
        writer.write(VALUES)
    verify_shard(tmp_path, *read_index(tmp_path))
    (sample,) = StreamingDataset(local=tmp_path, allow_unsafe_types=True)
    assert as_text(sample, COLUMNS) == as_text(READ_BACK, COLUMNS)


def test_the_bytes_are_those_of_the_format():
    assert get_columns(("n", "s"), ("int", "str")).encode({"n": 1, "s": "hi"}).hex() == (
        "02000000" + "0100000000000000" + "6869"
    )
    array = np.array([[1, 2, 3]], np.int16)
    assert get_columns(("a",), ("ndarray",)).encode({"a": array})[4:].hex() == (
        "11" + "08" + "0103" + "010002000300"
    )


@given(st.lists(arrays(st.sampled_from(DTYPES), array_shapes(max_side=3)), max_size=6))
def test_arrays_of_changing_shape_and_type_come_back(values):
    columns = get_columns(("a",), ("ndarray",))
    for value in values * 2:
        for _ in range(2):
            array = columns.decode(columns.encode({"a": value}))["a"]
            np.testing.assert_array_equal(array, value, strict=True)
            assert array.flags.writeable and array.flags.aligned


def test_a_jpeg_file_is_stored_as_it_is_unless_it_was_shrunk(tmp_path):
    IMAGE.save(path := tmp_path / "a.jpg", quality=30)
    columns = get_columns(("image",), ("jpeg",))
    with Image.open(path) as image:
        assert columns.encode({"image": image})[4:] == path.read_bytes()
        image.thumbnail((2, 2))
        assert columns.decode(columns.encode({"image": image}))["image"].size == image.size


def test_pickles_need_consent():
    with fails("config-invalid", "allow_unsafe_types"):
        StreamingDataset(local=CASES / "pickle_unsafe")


def test_empty_shards_are_passed_over(tmp_path):
    write_numbers(tmp_path, shards=3, per_shard=2)
    with edited_index(tmp_path) as index:
        index["shards"][0]["samples"] = index["shards"][2]["samples"] = 0
    assert sorted(ids(StreamingDataset(local=tmp_path, shuffle=True))) == [2, 3]


def test_an_index_that_names_a_compression_may_have_only_raw_shards(tmp_path):
    write_numbers(tmp_path, compression="zstd")
    list(StreamingDataset(local=tmp_path))
    for path in tmp_path.glob("*.zstd"):
        path.unlink()
    assert ids(StreamingDataset(local=tmp_path, cache_limit=3000)) == list(range(100))
    assert len(shard_files(tmp_path)) == 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_still_opens(hundred, encoding):
    index = Path(hundred, "index.json")
    text = json.dumps(json.loads(index.read_text()), indent=2)
    index.write_text(text, encoding=encoding, newline="\r\n")
    assert ids(StreamingDataset(local=hundred)) == list(range(100))


def test_a_megatron_prefix_gives_its_sequences(tmp_path):
    writer = MegatronWriter(tmp_path / "text_document", np.uint16)
    for document in ([1, 2, 3], [4, 5]):
        writer.write(np.array(document))
    writer.finish()
    dataset = StreamingDataset(local=tmp_path / "text_document", shuffle=True)
    assert sorted(sample["tokens"].tolist() for sample in dataset) == [[1, 2, 3], [4, 5]]


def test_a_jpeg_that_was_changed_in_place_is_not_stored_as_its_file(tmp_path):
    Image.new("RGB", (8, 8), "black").save(path := tmp_path / "a.jpg", quality=33)
    columns, image = get_columns(("image",), ("jpeg",)), Image.open(path)
    image.load()
    assert columns.encode({"image": image}).endswith(path.read_bytes())
    image.paste("white", (0, 0, 8, 8))
    assert columns.decode(columns.encode({"image": image}))["image"].getpixel((0, 0))[0] == 255


@pytest.mark.parametrize(
    ("mode", "clear"), [("P", None), ("P", 1), ("P", b"\0\x80"), ("RGB", (9, 9, 9)), ("L", 0)]
)
@pytest.mark.parametrize("palette", ["RGB", "RGBA"])
def test_pil_keeps_a_palette_and_what_is_clear(mode, clear, palette):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette(range(9, 9 + 3 * len(palette)), palette)
    image = image if mode == "P" else image.convert(mode)
    if clear is not None:
        image.info["transparency"] = clear
    columns = get_columns(("image",), ("pil",))
    back = columns.decode(columns.encode({"image": image}))["image"]
    assert (back.mode, back.tobytes(), back.info) == (mode, image.tobytes(), image.info)
    assert back.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


@pytest.mark.parametrize(
    ("written", "named"), [("bytes", "uint8"), ("bytes", "np16"), ("int", "ndarray:mine")]
)
def test_a_custom_encoding_is_no_damage(written, named, tmp_path):
    with MDSWriter(columns={"x": written}, out=tmp_path, hashes=[]) as writer:
        writer.write({"x": b"8 bytes!"})
    with edited_index(tmp_path) as index:
        index["shards"][0]["column_encodings"] = [named]
    verify_shard(tmp_path, read_index(tmp_path)[0])
    with fails("config-invalid", "own encoding", named, '"bytes"'):
        StreamingDataset(local=tmp_path)
    with edited_index(tmp_path) as index:
        index["shards"][0]["column_encodings"] = ["bytes"]
    assert list(StreamingDataset(local=tmp_path)) == [{"x": b"8 bytes!"}]


def test_nor_is_one_that_only_a_right_hash_reveals(tmp_path):
    with MDSWriter(columns={"x": "ndarray"}, out=tmp_path) as writer:
        writer.write({"x": b"the writer's own"})
    with fails("input-invalid", "as it was written"):
        StreamingDataset(local=tmp_path)[0]
    with fails("input-invalid", "as it was written"):
        verify_shard(tmp_path, read_index(tmp_path)[0])
