"""Megatron-LM's and GPT-NeoX's token files: `PREFIX.bin` holds the tokens, `PREFIX.idx` the rest.

The index is a header, then each sequence's length in tokens (i32), each sequence's byte offset
in the `.bin` (i64), and the sequence at which each document starts (i64, and one for the end).
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.storage.files import draft_of, publish, sync
from trainwright.storage.location import local_path

_MAGIC = b"MMIDIDX\0\0"
_OLD_MAGIC = b"TNTIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")
# Codes 6 and 7 are floats, never tokens, and the two projects give them opposite meanings.
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_BLOCK = 1 << 18


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """The type that both projects store a vocabulary of this size in."""
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


def megatron_prefix(path: str | os.PathLike[str]) -> str | None:
    """The prefix that `path` means: itself, either of its files, or a folder with one pair."""
    name = os.fspath(path)
    if os.path.isdir(name) and len(indexes := token_indexes(Path(name))) == 1:
        name = str(indexes[0])
    for prefix in (name, name.removesuffix(".idx"), name.removesuffix(".bin")):
        if os.path.isfile(f"{prefix}.idx") or os.path.isfile(f"{prefix}.bin"):
            return prefix
    return None


def labels_beside(prefix: str) -> str:
    """As GPT-NeoX names them."""
    return f"{prefix.removesuffix('_document')}_label_document"


def token_indexes(folder: Path, pattern: str = "*.idx") -> list[Path]:
    """Without those of another pair's labels."""
    indexes = sorted(folder.glob(pattern))
    labels = {f"{labels_beside(str(index.with_suffix('')))}.idx" for index in indexes}
    return [index for index in indexes if str(index) not in labels]


class MegatronDataset:
    """The sequences of one pair of files. It holds neither the index nor an open file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        local_path(path, "a Megatron prefix")
        self.prefix = megatron_prefix(path) or os.fspath(path)
        self._index, self._data = f"{self.prefix}.idx", f"{self.prefix}.bin"
        for file in (self._index, self._data):
            if not os.path.isfile(file):
                raise missing_file(file, "the token file")
        self.dtype, self._sequences, self._boundaries = self._read_header()
        self.num_tokens = self._count_tokens()

    def __len__(self) -> int:
        return self._sequences

    def __getitem__(self, sequence: int) -> NDArray[Any]:
        sequence = range(len(self))[sequence]
        span = sequence, sequence + 1
        return self.tokens(self.starts(*span).item(), self.lengths(*span).item())

    def lengths(self, start: int, stop: int) -> NDArray[np.int32]:
        """How many tokens each of these sequences has."""
        return self._column(_HEADER.size, _LENGTH, range(len(self))[start:stop])

    def starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """Where each of these sequences begins among all tokens."""
        first = _HEADER.size + len(self) * _LENGTH.itemsize
        offsets: NDArray[np.int64] = self._column(first, _OFFSET, range(len(self))[start:stop])
        return offsets // self.dtype.itemsize

    def tokens(self, start: int, count: int) -> NDArray[Any]:
        """`count` consecutive tokens, across the ends of sequences."""
        if not 0 <= start <= start + count <= self.num_tokens:
            raise _corrupt(self._index, f"points outside the {self.num_tokens:,} tokens it counts")
        return _read(self._data, start * self.dtype.itemsize, self.dtype, count)

    def check_index(self) -> None:
        """Raise unless the sequences lie back to back and the documents are in order."""
        end = 0
        for start in range(0, len(self), _BLOCK):
            lengths = self.lengths(start, start + _BLOCK)
            ends = end + np.cumsum(lengths, dtype=np.int64)
            wrong = (lengths < 0) | (self.starts(start, start + _BLOCK) != ends - lengths)
            if wrong.any():
                sequence = start + int(wrong.argmax())
                raise _corrupt(self._index, f"has a wrong length or offset at sequence {sequence}")
            end = int(ends[-1])
        first, previous = _HEADER.size + len(self) * (_LENGTH.itemsize + _OFFSET.itemsize), 0
        for start in range(0, self._boundaries, _BLOCK):
            documents = self._column(first, _OFFSET, range(self._boundaries)[start:][:_BLOCK])
            if (np.diff(documents, prepend=previous, append=len(self)) < 0).any():
                raise _corrupt(self._index, "lists documents out of order or past the end")
            previous = int(documents[-1])

    def _column(self, first_byte: int, dtype: np.dtype[Any], rows: range) -> NDArray[Any]:
        return _read(self._index, first_byte + rows.start * dtype.itemsize, dtype, len(rows))

    def _read_header(self) -> tuple[np.dtype[Any], int, int]:
        with open(self._index, "rb") as file:
            header = file.read(_HEADER.size)
        if header.startswith(_OLD_MAGIC):
            raise _corrupt(self._index, "has the old layout of `--dataset-impl lazy` or `cached`")
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise _corrupt(self._index, "does not begin as a Megatron index does")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != _VERSION:
            raise _corrupt(self._index, f"has format version {version}; only {_VERSION} is known")
        if code not in _DTYPES:
            raise _corrupt(self._index, f"has the type code {code}, which is no integer type")
        size = _HEADER.size + sequences * _LENGTH.itemsize
        size += (sequences + boundaries) * _OFFSET.itemsize
        # Multimodal sets add a byte a sequence, which the header does not announce.
        if (found := os.path.getsize(self._index)) not in (size, size + sequences):
            raise _corrupt(self._index, f"has {found:,} bytes where its header needs {size:,}")
        return np.dtype(_DTYPES[code]), sequences, boundaries

    def _count_tokens(self) -> int:
        count = int(self.starts(-1, len(self)).sum() + self.lengths(-1, len(self)).sum())
        size, found = count * self.dtype.itemsize, os.path.getsize(self._data)
        if found != size:
            raise _corrupt(self._data, f"has {found:,} bytes where its index needs {size:,}")
        return count


class MegatronWriter:
    """Writes one sequence a document. The `.idx` appears last, so a killed writer leaves no set.

    `resume_from` is what `checkpoint()` of an earlier writer of this prefix returned.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str],
        dtype: DTypeLike,
        resume_from: tuple[int, int] = (0, 0),
    ) -> None:
        self.prefix, self._dtype = str(local_path(prefix, "a Megatron prefix")), np.dtype(dtype)
        self._documents, self._tokens = resume_from
        Path(f"{self.prefix}.idx").unlink(missing_ok=True)
        self._data = _reopen(f"{self.prefix}.bin", self._tokens * self._dtype.itemsize)
        self._ends = _reopen(f"{self.prefix}.ends", self._documents * _OFFSET.itemsize)

    def write(self, tokens: NDArray[Any], ends_document: bool = True) -> None:
        """Add a document, or a part of one."""
        self._data.write(tokens.astype(self._dtype).tobytes())
        self._tokens += len(tokens)
        if ends_document:
            self._ends.write(struct.pack("<q", self._tokens))
            self._documents += 1

    def checkpoint(self) -> tuple[int, int]:
        """Put what was written on the disk; return how many documents and tokens that is."""
        for file in (self._data, self._ends):
            sync(file)
        return self._documents, self._tokens

    def finish(self) -> None:
        self.write_index()
        self.close()
        os.remove(self._ends.name)

    def write_index(self) -> None:
        """Make the pair readable, and stay able to resume."""
        self.checkpoint()
        count = self._documents
        with draft_of(path := Path(f"{self.prefix}.idx")) as index:
            index.truncate()
            index.write(_HEADER.pack(_MAGIC, _VERSION, _CODES[self._dtype], count, count + 1))
            for starts, ends in self._spans():
                if (ends - starts).max() > np.iinfo(_LENGTH).max:
                    raise TrainwrightError(
                        f"a document for {self.prefix}.bin has 2^31 tokens or more",
                        cause="input-invalid",
                        fix="split it into several documents",
                    )
                index.write((ends - starts).astype(_LENGTH).tobytes())
            for starts, _ in self._spans():
                index.write((starts * self._dtype.itemsize).tobytes())
            for start in range(0, count + 1, _BLOCK):
                stop = min(start + _BLOCK, count + 1)
                index.write(np.arange(start, stop, dtype=_OFFSET).tobytes())
            sync(index)
            publish(path)

    def close(self) -> None:
        self._data.close()
        self._ends.close()

    def _spans(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        self._ends.seek(0)
        previous = 0
        while block := self._ends.read(_BLOCK * _OFFSET.itemsize):
            ends = np.frombuffer(block, _OFFSET)
            yield np.insert(ends[:-1], 0, previous), ends
            previous = ends[-1]


def _reopen(path: str, size: int) -> BinaryIO:
    if size and os.path.getsize(path) < size:
        raise _corrupt(path, f"is shorter than the {size:,} bytes that were written to it")
    file = open(path, "a+b")  # noqa: SIM115  (the writer closes it)
    file.truncate(size)
    return file


def _read(path: str, offset: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    values = np.empty(count, dtype)
    unread = values.view(np.uint8).data
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while unread:
            if not (size := os.preadv(descriptor, [unread], offset)):
                raise _corrupt(path, f"ends before byte {offset + len(unread):,}")
            unread, offset = unread[size:], offset + size
    finally:
        os.close(descriptor)
    return values


def _corrupt(path: str, problem: str) -> TrainwrightError:
    return TrainwrightError(
        f"{path} {problem}",
        cause="data-corrupt",
        fix="copy both files again, or make them anew with `trainwright prepare --format megatron`",
    )
