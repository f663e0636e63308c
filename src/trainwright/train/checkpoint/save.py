"""Write DCP checkpoints in the background.

DCP's own background save ends in a collective, where every rank waits for the slowest disk. Here
the ranks agree on DCP's plan first, which touches no disk, and from then on speak through files:

    checkpoints/.step-N.<attempt>/
        checkpoint/    each rank writes its share here
        receipt-R      and then says what it wrote. With all of them in, rank 0 adds the
                       manifest, renames `checkpoint` to checkpoints/step-N, and removes the rest.
"""

from __future__ import annotations

import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from trainwright.findings.errors import from_os_error
from trainwright.host.limits import read_usable_memory
from trainwright.train.checkpoint.folder import checkpoint_name, list_checkpoints
from trainwright.train.checkpoint.manifest import MANIFEST, Seal, encode_manifest
from trainwright.train.checkpoint.share import write_share
from trainwright.train.world import World

_FAILED = "failed"
_LONGEST_POLL = 0.5
_COPY_SHARE = 0.8  # Of the host's free memory, at most.


class _PeerFailed(Exception):
    """Another rank could not write its share. It says why, and its exit ends the run."""


@dataclass(frozen=True)
class _Receipt:
    results: list[WriteResult]
    seals: dict[str, Seal]


class Saver:
    """Every rank makes the same calls. One save runs at a time, which bounds its memory."""

    def __init__(self, folder: Path, world: World, keep: int | None) -> None:
        self._folder = folder
        self._world = world
        self._keep = keep
        self._attempt = world.gather(os.urandom(4).hex())[0]
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self.streamed = False  # Whether the latest save did.
        if world.leads:
            for leftover in folder.glob(".step-*"):
                shutil.rmtree(leftover, ignore_errors=True)

    def save(
        self,
        step: int,
        tensors: Mapping[str, torch.Tensor],
        files: Mapping[str, bytes],
        *,
        in_background: bool,
    ) -> Path:
        """In the background, this rank's share is first copied, so that training can go on.

        Otherwise, or where the host has no room for that, it streams a tensor at a time.
        """
        self.wait()
        target = self._folder / checkpoint_name(step)
        staging = self._folder / f".{target.name}.{self._attempt}"
        write = _Write(self._world, tensors, staging)
        self.streamed = not (in_background and write.copy_if_room())

        def work() -> None:
            try:
                write.run(files, target, self._keep)
            except _PeerFailed:
                write.abandon()
            except Exception as error:
                self._error = _explained(error, target)
                write.abandon()

        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()
        if self.streamed:
            self.wait()
        return target

    def wait(self) -> None:
        """Until the save in progress is complete on all ranks."""
        if self._thread:
            self._thread.join()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error


class _Write:
    """One rank's part in one save. Only the constructor uses collectives."""

    def __init__(self, world: World, tensors: Mapping[str, torch.Tensor], staging: Path) -> None:
        self._world = world
        self._staging = staging
        self._draft = staging / "checkpoint"
        self._writer = FileSystemWriter(self._draft)
        self._writer.set_up_storage_writer(world.leads)
        self._planner = DefaultSavePlanner()
        self._planner.set_up_planner(dict(tensors), is_coordinator=world.leads)
        self._metadata = Metadata({})
        # Before the collective, so that no rank of this node has begun to copy.
        self._room = _free_memory() * _COPY_SHARE / world.node_size
        plan = world.decide(self._planner.create_local_plan(), self._share_out)
        self._share = {
            item.index: self._planner.lookup_object(item.index).detach() for item in plan.items
        }

    def copy_if_room(self) -> bool:
        has_room = sum(tensor.nbytes for tensor in self._share.values()) <= self._room
        if has_room:
            self._share = {index: t.to("cpu", copy=True) for index, t in self._share.items()}
        return has_room

    def run(self, files: Mapping[str, bytes], target: Path, keep: int | None) -> None:
        receipt = self._write_share()
        if self._world.leads:
            self._seal(self._collect_receipts(), files)
            self._publish(target, keep)
        else:
            self._wait_for(lambda names: receipt not in names)

    def abandon(self) -> None:
        """Give the space back, and release the ranks that wait for this one."""
        for path in self._draft.glob(f"__{self._world.rank}_*"):
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            (self._staging / _FAILED).touch()

    def _share_out(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans, self._metadata = self._planner.create_global_plan(plans)
        return plans

    def _write_share(self) -> str:
        self._draft.mkdir(parents=True, exist_ok=True)
        path = self._draft / f"__{self._world.rank}_0.distcp"
        results, seal = write_share(self._share, path)
        receipt = _Receipt(results, {path.name: seal})
        name = f"receipt-{self._world.rank}"
        _write_durably(self._staging / f".{name}", pickle.dumps(receipt))
        (self._staging / f".{name}").rename(self._staging / name)
        return name

    def _collect_receipts(self) -> list[_Receipt]:
        names = [f"receipt-{rank}" for rank in range(self._world.size)]
        self._wait_for(lambda present: present.issuperset(names))
        return [pickle.loads((self._staging / name).read_bytes()) for name in names]

    def _seal(self, receipts: list[_Receipt], files: Mapping[str, bytes]) -> None:
        self._writer.finish(self._metadata, [receipt.results for receipt in receipts])
        for name, content in files.items():
            _write_durably(self._draft / name, content)
        seals = {name: Seal.of(self._draft / name) for name in (".metadata", *files)}
        for receipt in receipts:
            seals.update(receipt.seals)
        _write_durably(self._draft / MANIFEST, encode_manifest(seals))
        for folder in {(self._draft / name).parent for name in seals}:
            _sync(folder)

    def _publish(self, target: Path, keep: int | None) -> None:
        self._draft.rename(target)
        _sync(target.parent)
        for old in list_checkpoints(target.parent)[:-keep] if keep else []:
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            shutil.rmtree(old.rename(self._staging / old.name), ignore_errors=True)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _wait_for(self, condition: Callable[[set[str]], bool]) -> None:
        pause = 0.002
        while True:
            try:
                names = set(os.listdir(self._staging))  # Unlike a stat, never cached on NFS.
            except FileNotFoundError:
                if self._world.leads:
                    raise
                return
            if _FAILED in names:
                raise _PeerFailed
            if condition(names):
                return
            time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_POLL)


def _free_memory() -> float:
    with suppress(OSError):
        return read_usable_memory().available
    return 0


def _explained(error: Exception, target: Path) -> Exception:
    """torch.save answers a failed write with a RuntimeError of its own, on top of the OSError."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    if cause is None:
        return error
    return from_os_error(OSError(cause.errno, cause.strerror, target), "write the checkpoint")


def _write_durably(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
