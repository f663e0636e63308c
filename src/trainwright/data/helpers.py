"""mosaicml-streaming's functions for compressions, hashes, encodings, sizes and single shards."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwright.data.formats.compression import Compression, compressions
from trainwright.data.formats.encodings import encoding_names, get_encoding
from trainwright.data.formats.index import Entry
from trainwright.data.samples import Indexed, Samples
from trainwright.data.shard import Shard
from trainwright.data.stream import open_shard
from trainwright.storage.errors import InvalidValueError, require_choice
from trainwright.storage.hashing import HASHES, digest
from trainwright.storage.location import Location, normalize
from trainwright.storage.sizes import parse_bytes, parse_count


def get_compressions() -> set[str]:
    return set(compressions())


def is_compression(algo: str | None) -> bool:
    return algo in compressions()


def get_compression_extension(algo: str) -> str:
    return Compression(algo).suffix


def compress(algo: str | None, data: bytes) -> bytes:
    return data if algo is None else Compression(algo).compress(data)


def decompress(algo: str | None, data: bytes) -> bytes:
    return data if algo is None else b"".join(Compression(algo).unpack(io.BytesIO(data), None))


def get_hashes() -> set[str]:
    return set(HASHES)


def is_hash(algo: str) -> bool:
    return algo in HASHES


def get_hash(algo: str, data: bytes) -> str:
    require_choice("the hash", algo, HASHES)
    return digest(algo, [data])


def get_mds_encodings() -> set[str]:
    return set(encoding_names())


def is_mds_encoding(encoding: str) -> bool:
    try:
        return bool(get_encoding(encoding))
    except InvalidValueError:
        return False


def get_mds_encoded_size(encoding: str) -> int | None:
    return get_encoding(encoding).size


def mds_encode(encoding: str, obj: Any) -> bytes:
    return obj if isinstance(obj, bytes) else get_encoding(encoding).encode(obj)


def mds_decode(encoding: str, data: bytes) -> Any:
    return get_encoding(encoding).decode(data)


def bytes_to_int(bytes_str: int | str) -> int:
    return parse_bytes("the size", bytes_str)


def number_abbrev_to_int(abbrev_str: int | str) -> int:
    return parse_count("the count", abbrev_str)


def clean_stale_shared_memory() -> None:
    """Does nothing, since nothing here uses shared memory. `trainwright clean` removes others'."""


class ShardReader(Indexed):
    def __init__(self, shard: Shard) -> None:
        super().__init__(Samples([[shard]]))
        self.samples = shard.samples
        self.column_names = list(shard.columns.names)
        self.column_encodings = list(shard.columns.encodings)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[Any]:
        return map(self.get_item, range(self.num_samples))


def reader_from_json(
    dirname: Location, split: str | None, obj: Entry, *, allow_unsafe_types: bool = False
) -> ShardReader:
    """The shard that `obj`, an entry of an index's `shards`, describes."""
    return ShardReader(open_shard(Path(normalize(dirname), split or ""), obj, allow_unsafe_types))
