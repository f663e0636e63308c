"""A sample's columns to its bytes, and back."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from numpy import ndarray

from trainwright.data.formats.encodings import get_encoding, is_built_in
from trainwright.storage.errors import InvalidValueError

Sample = dict[str, Any]
Sizes = tuple[int | None, ...]

READ_AS_BYTES = (
    'change that column\'s entry in the "column_encodings" of index.json to "bytes", and decode it'
    " in a subclass's __getitem__"
)


class Columns:
    """A sample is the lengths of its variable-size columns, then every column's bytes.

    With the `sizes` that an index states, a column in its writer's own encoding is read as bytes.
    """

    def __init__(self, names: tuple[str, ...], encodings: tuple[str, ...], sizes: Sizes) -> None:
        self.names = names
        self.encodings = encodings
        self.custom: dict[str, str] = {}
        self._columns = []
        for name, encoding, size in zip(names, encodings, sizes, strict=True):
            if encoding != "bytes" and not is_built_in(encoding, size):
                self.custom[name] = encoding
            encode, decode, _ = get_encoding("bytes" if name in self.custom else encoding)
            self._columns.append((name, encode, decode, size))
        self.sizes = list(sizes)
        self._lengths = struct.Struct(f"<{self.sizes.count(None)}I")

    def __reduce__(self) -> tuple[Any, ...]:
        return get_columns, (self.names, self.encodings, tuple(self.sizes))

    def encode(self, sample: Mapping[str, Any]) -> bytes:
        lengths, parts = [], [b""]
        for name, encode, _, size in self._columns:
            try:
                value = sample[name]
                # llm-foundry relies on this: bytes count as already encoded, under any encoding.
                data = value if isinstance(value, bytes) else encode(value)
                if size is None:
                    lengths.append(len(data))
                elif len(data) != size:
                    raise ValueError(f"expected {size} bytes, not {len(data)}")
            except (ImportError, MemoryError):
                raise
            except Exception as error:  # Encoders refuse a value in many ways.
                raise self._unfit(name, error) from None
            parts.append(data)
        parts[0] = self._lengths.pack(*lengths)
        return b"".join(parts)

    def decode(self, data: bytes) -> Sample:
        lengths = iter(self._lengths.unpack_from(data))
        sample, end = {}, self._lengths.size
        for name, _, decode, size in self._columns:
            start = end
            end += size or next(lengths)
            sample[name] = decode(data[start:end])
        if end != len(data):
            raise ValueError(f"its columns take {end} bytes of {len(data)}")
        return sample

    def _unfit(self, name: str, error: Exception) -> InvalidValueError:
        encoding = self.encodings[self.names.index(name)]
        problem = "the sample has no such key" if isinstance(error, KeyError) else error
        return InvalidValueError(
            f"column {name!r} cannot be written as {encoding}: {problem}",
            cause="input-invalid",
            fix="convert the value, or give the column another encoding",
        )


class _OneArray(Columns):
    """Token data, where a sample nearly always has the size and the header of the one before."""

    _last: tuple[int, bytes, tuple[int, ...], Any] = (-1, b"", (), None)

    def decode(self, data: bytes) -> Sample:
        size, header, shape, dtype = self._last
        if len(data) == size and data.startswith(header):
            return {self.names[0]: ndarray(shape, dtype, data, len(header)).copy()}
        sample = super().decode(data)
        array = sample[self.names[0]]
        self._last = len(data), data[: len(data) - array.nbytes], array.shape, array.dtype
        return sample


def encodings_of(layouts: Iterable[Columns]) -> list[tuple[str, str]]:
    """Each column's name and encoding, once."""
    pairs = (zip(one.names, one.encodings, strict=True) for one in dict.fromkeys(layouts))
    return list(dict.fromkeys(chain.from_iterable(pairs)))


@lru_cache(maxsize=1024)
def get_columns(
    names: tuple[str, ...], encodings: tuple[str, ...], sizes: Sizes | None = None
) -> Columns:
    if sizes is None:
        sizes = tuple(get_encoding(encoding).size for encoding in encodings)
    is_one_array = len(encodings) == 1 and str(encodings[0]).startswith("ndarray")
    kind = _OneArray if is_one_array and is_built_in(encodings[0], sizes[0]) else Columns
    return kind(names, encodings, sizes)


def foreign(path: object, number: int, error: object) -> InvalidValueError:
    """For a sample that cannot be decoded, in a shard whose hash is right."""
    return InvalidValueError(
        f"{path} is as it was written, but sample {number} is not in the encodings that the index"
        f" names ({error}): its writer may have had an encoding of its own",
        cause="input-invalid",
        fix=READ_AS_BYTES,
    )
