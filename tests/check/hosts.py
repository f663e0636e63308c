"""Described machines. `roomy()` has nothing wrong with it; tests change one thing at a time."""

import itertools
from dataclasses import replace

from trainwright.check import PlannedJob, check
from trainwright.findings import Platform
from trainwright.findings.report import render
from trainwright.host import Host
from trainwright.host.disks import Disk
from trainwright.host.gpus import Driver, Gpu, Link
from trainwright.host.install import Install, TorchBuild
from trainwright.host.limits import Limit, Limits, Memory
from trainwright.host.shm import Contents, SharedMemory

MIB, GIB = 2**20, 2**30


def roomy(**changes):
    host = Host(
        platform=Platform.DOCKER,
        cpus=64,
        memory=Memory(512 * GIB, 500 * GIB),
        limits=Limits(open_files=Limit(2**20, 2**20), memlock=Limit(8 * MIB, 8 * MIB)),
        shm=shm(256 * GIB),
        disks=(disk("working"), disk("temp"), disk("cache")),
        install=torch(),
        interfaces=("lo", "docker0", "ens5"),
    )
    return replace(host, **changes)


def shm(size, free=None, segments=(), **fields):
    free = size if free is None else free
    room = Disk(path="/dev/shm", size=size, free=free, **fields)
    return SharedMemory(room, Contents(tuple(segments)))


def disk(role, **fields):
    return Disk(**{"path": f"/{role}", "role": role, "size": 900 * GIB, "free": 500 * GIB} | fields)


def torch(version="2.7.1", cuda=(12, 6), nccl=(2, 26, 2), architectures="sm_75 sm_80 sm_86 sm_90"):
    build = TorchBuild(
        version=version, cuda=cuda, nccl=nccl, architectures=tuple(architectures.split())
    )
    return Install(python="/usr/bin/python3", version="3.11.9", torch=build)


def gpus(
    count, name="NVIDIA H100", capability=(9, 0), *, path="NVL", p2p=True, cuda=(12, 8), **gpu
):
    gpu = {"memory_total": 80 * GIB, "memory_free": 79.5 * GIB} | gpu
    pairs = itertools.combinations(range(count), 2)
    return Driver(
        version={11: "470.82", 12: "535.104", 13: "580.65"}[cuda[0]],
        cuda=cuda,
        count=count,
        gpus=tuple(Gpu(index=i, name=name, capability=capability, **gpu) for i in range(count)),
        links=tuple(Link(gpus=pair, p2p=p2p, path=path) for pair in pairs),
    )


def verdicts(host, **job):
    """Such as `["error shm-exhausted", "note memlock-limit"]`."""
    return [f"{found.severity} {found.cause}" for found in check(host, PlannedJob(**job))]


def said(host, **job):
    """All that the user reads, on one line."""
    return " ".join(" ".join(map(render, check(host, PlannedJob(**job)))).split())
