"""Write one rank's file of a DCP checkpoint. DCP's own writer keeps every tensor until its end."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from trainwright.train.checkpoint.manifest import Seal

_SYNC_EVERY = 128 << 20


def write_share(
    share: dict[MetadataIndex, torch.Tensor], path: Path
) -> tuple[list[WriteResult], Seal]:
    """Empties `share` as it goes, and brings one tensor at a time to the host."""
    results = []
    with path.open("wb") as file:
        stream: Any = _Stream(file)
        for index in list(share):
            tensor, start = share.pop(index).cpu(), file.tell()
            # torch.save writes all that a view is part of.
            is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
            torch.save(tensor.clone() if is_view else tensor, stream)
            size = file.tell() - start
            results.append(WriteResult(index, size, _StorageInfo(path.name, start, size)))
        stream.sync()
        return results, Seal(file.tell(), stream.digest.hexdigest())


class _Stream:
    """Hashes and syncs as it goes, so the file grows for as long as the save lasts.

    That is how the launcher tells a slow save from a stuck one.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.digest = xxhash.xxh3_128()
        self.flush = file.flush
        self._file = file
        self._synced = 0

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _SYNC_EVERY):
            self.digest.update(piece := view[start : start + _SYNC_EVERY])
            self._file.write(piece)
            if self._file.tell() - self._synced >= _SYNC_EVERY:
                self.sync()

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = self._file.tell()
