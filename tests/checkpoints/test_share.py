import io
import weakref

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from trainwright.checkpoints import save as share
from trainwright.checkpoints.folder import Checksum


class OnGpu:
    """Makes a copy on the host when it is asked for one, and notes how many are alive."""

    def __init__(self, value, copies):
        self.value, self.copies = value, copies

    def cpu(self):
        assert sum(copy() is not None for copy in self.copies) <= 1
        self.copies.append(weakref.ref(copy := torch.full((1000,), self.value)))
        return copy


def test_tensors_come_to_the_host_one_by_one_and_are_synced_as_they_go(tmp_path, monkeypatch):
    synced, copies, path = [], [], tmp_path / "file"
    monkeypatch.setattr(share, "_SYNC_EVERY", 1000)
    monkeypatch.setattr(share.os, "fsync", lambda _: synced.append(path.stat().st_size))
    tensors = {MetadataIndex(str(n)): OnGpu(float(n), copies) for n in range(5)}
    tensors[MetadataIndex("view")] = torch.full((10**6,), 5.0)[:1000]

    sizes, checksum = share.write_share(tensors, path)

    assert checksum == Checksum.of(path) and checksum.bytes == synced[-1] < 40_000
    assert max(torch.tensor(synced).diff()) < 2000
    with path.open("rb") as file:
        stored = [torch.load(io.BytesIO(file.read(size))).tolist() for size in sizes]
    assert stored == [[value] * 1000 for value in range(6)]
