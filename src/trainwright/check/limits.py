"""Open files, locked memory, processes, memory, CPU and disks, against what the job needs."""

from __future__ import annotations

import errno
import math
import operator
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce

from trainwright.check.job import PlannedJob, job_gpus
from trainwright.findings import Evidence, Finding, Fix, Platform
from trainwright.findings.fixes import (
    CONTAINERS,
    OPEN_FILES,
    SOFT_MEMLOCK_FIX,
    SOFT_OPEN_FILES_FIX,
    SOFT_PROCESSES_FIX,
    Wanted,
    limit_fixes,
)
from trainwright.findings.text import counted, format_bytes, format_list
from trainwright.host import Host
from trainwright.host.disks import NO_SPACE, Disk

# Rough floors. A job that is judged short of them is short by any count.
_FILES_OF_A_RANK, _FILES_OF_A_WORKER, _FILES_OF_A_GPU = 64, 16, 16
_TASKS_OF_A_RANK, _TASKS_OF_A_WORKER = 12, 3
_BYTES_OF_A_RANK = 250 * 2**20  # What `import torch` takes.

_COMFORTABLE_FILES = 4096
_TINY_MEMLOCK = 2**20
_RDMA_MEMLOCK = 2**30

_LOW_BYTES = 2**30
_LOW_INODES = 1000
_ELSEWHERE = {
    "output": Fix("choose another output folder"),
    "working": Fix("start the job from another folder, or have it write elsewhere"),
    "temp": Fix("choose another temp folder:", "export TMPDIR=/path/with/room"),
    "cache": Fix("choose another cache folder:", "export HF_HOME=/path/with/room"),
}


@dataclass(frozen=True, kw_only=True)
class Shortage(Finding):
    """A finding whose first fixes, those that raise the `wanted` limits, are yet to be worded."""

    wanted: Wanted

    def with_fixes(self, fixes: tuple[Fix, ...]) -> Finding:
        plain = Finding(**{field.name: getattr(self, field.name) for field in fields(Finding)})
        return replace(plain, fixes=fixes + self.fixes)


def word_fixes(findings: Sequence[Finding], platform: Platform) -> Iterator[Finding]:
    """A container should be recreated once, so each of its shortages gets the same merged line."""
    shortages = [finding for finding in findings if isinstance(finding, Shortage)]
    everything = reduce(operator.or_, (shortage.wanted for shortage in shortages), Wanted())
    for finding in findings:
        if not isinstance(finding, Shortage):
            yield finding
        elif platform not in CONTAINERS:
            yield finding.with_fixes(limit_fixes(platform, finding.wanted))
        else:
            merged = limit_fixes(platform, everything)
            yield finding.with_fixes(merged if finding is shortages[0] else merged[:1])


def open_files(host: Host, job: PlannedJob) -> Iterator[Finding]:
    limit = host.limits.open_files
    needed = _FILES_OF_A_RANK + _FILES_OF_A_WORKER * job.likely_workers
    needed += _FILES_OF_A_GPU * len(job_gpus(host, job))
    wanted = max(needed, _COMFORTABLE_FILES) if job.uses_shm else needed
    if limit.soft >= wanted:
        return
    is_short = limit.soft < needed
    need = f"a rank needs about {needed:,}" if is_short else "a DataLoader can need thousands"
    finding = Finding(
        "open-files-limit",
        f"a process may open only {counted(limit.soft, 'file')}, and {need}",
        severity="warning",
        confidence="likely" if is_short else "possible",
        evidence=(Evidence(f"`ulimit -Sn` is {limit.soft:,} and `ulimit -Hn` is {limit.hard:,}"),),
        why="each tensor that a DataLoader worker sends holds a file open for as long as it lives",
        notes=_ulimit_notes(host),
    )
    if limit.hard < wanted:
        yield Shortage(**vars(finding), wanted=Wanted(open_files=OPEN_FILES))
    else:
        fixes = (SOFT_OPEN_FILES_FIX, Fix("`trainwright run` does that by itself"))
        yield replace(finding, severity="warning" if is_short else "note", fixes=fixes)


def _ulimit_notes(host: Host) -> tuple[str, ...]:
    says = ' says "unlimited" because it' if host.limits.file_size.soft == math.inf else ""
    return (
        f"a bare `ulimit`{says} means `ulimit -f`, the size of a file, not the number of open ones",
        "`ulimit -n unlimited` fails even for root: the kernel wants a number",
    )


def locked_memory(host: Host, job: PlannedJob) -> Iterator[Finding]:
    limit = host.limits.memlock
    uses_rdma = bool(host.rdma_devices) and job.nnodes > 1
    if uses_rdma and host.limits.may_lock_any_memory:
        return
    enough = _RDMA_MEMLOCK if host.rdma_devices else _TINY_MEMLOCK
    if limit.soft >= enough:
        return
    devices = format_list(host.rdma_devices)
    finding = Finding(
        "memlock-limit",
        f"a process may lock only {format_bytes(limit.soft)} of memory, and NCCL over InfiniBand "
        "or RoCE needs it unlimited",
        severity="warning" if uses_rdma else "note",
        evidence=(Evidence(f"RDMA devices: {devices}"),) if devices else (),
        notes=() if uses_rdma else ("only jobs on several nodes use those",),
    )
    if limit.hard < enough:
        yield Shortage(**vars(finding), wanted=Wanted(memlock=True))
    else:
        yield replace(finding, fixes=(SOFT_MEMLOCK_FIX,))


def processes(host: Host, job: PlannedJob) -> Iterator[Finding]:
    needed = job.nproc * (_TASKS_OF_A_RANK + _TASKS_OF_A_WORKER * job.likely_workers)
    cgroup, limit = host.cgroup, host.limits.processes
    left = (cgroup.tasks_limit or math.inf) - (cgroup.tasks_used or 0)
    if left < needed:
        room, seen = max(left, 0), f"the cgroup allows {cgroup.tasks_limit:,} in all (pids.max)"
    elif limit.soft < needed and not host.limits.is_root:
        room, seen = (
            limit.soft,
            f"`ulimit -Su` is {limit.soft:,} and `ulimit -Hu` is {limit.hard:,}",
        )
    else:
        return
    finding = Finding(
        "process-limit",
        f"only {room:,} more processes and threads may start, and the job needs about {needed:,}",
        severity="warning",
        confidence="likely",
        evidence=(Evidence(seen),),
    )
    if min(left, limit.hard) < needed:
        yield Shortage(**vars(finding), wanted=Wanted(processes=True))
    else:
        yield replace(finding, fixes=(SOFT_PROCESSES_FIX,))


def memory(host: Host, job: PlannedJob) -> Iterator[Finding]:
    ranks = job.nproc * (job.memory_bytes or _BYTES_OF_A_RANK)
    batches = job.loader_bytes if job.knows_loader else 0
    if ranks + batches <= host.memory_left:
        return
    seen = [f"{counted(job.nproc, 'rank')} will take at least {format_bytes(ranks)}"]
    if batches:
        seen.append(f"{job.describe_loaders()} can hold {format_bytes(batches)} more")
    is_cgroup = host.cgroup_memory_left == host.memory_left
    if is_cgroup and host.cgroup.memory_limit:
        seen.append(f"the cgroup's limit is {format_bytes(host.cgroup.memory_limit)}")
    finding = Finding(
        "host-oom",
        f"{format_bytes(host.memory_left)} of memory is available, and the job needs "
        f"{format_bytes(ranks + batches)}",
        severity="warning",
        confidence="likely",
        evidence=tuple(map(Evidence, seen)),
        why="the kernel ends a process that outgrows it with SIGKILL (exit status 137)",
        fixes=(Fix("use fewer ranks or loader workers, or end other programs"),),
    )
    wanted = Wanted.memory(2 * (ranks + batches) + (host.cgroup.memory_used or 0))
    yield Shortage(**vars(finding), wanted=wanted) if is_cgroup else finding


def cpu_quota(host: Host, job: PlannedJob) -> Iterator[Finding]:
    quota = host.cgroup.cpu_quota
    if quota is None or quota >= host.cpus:
        return
    busy = job.nproc * (1 + (job.workers or 0))
    allowed = f"the cgroup allows {quota:g} of this machine's {host.cpus} cores"
    # Workers wait much of the time, so two can share a core.
    if max(job.nproc, busy / 2) > math.ceil(quota):
        yield Finding(
            "cpu-quota",
            f"{allowed}, and the job runs {busy} processes",
            severity="warning",
            why="past its quota the whole group is paused, so ranks keep each other waiting",
            fixes=(Fix(f"raise the CPU limit (`--cpus={busy}` in Docker), or use fewer workers"),),
        )
    elif "OMP_NUM_THREADS" not in host.env and job.nproc == 1 and host.cpus > 2 * quota:
        yield Finding(
            "cpu-quota",
            f"{allowed}, but torch sizes its thread pool by the machine",
            severity="note",
            fixes=(Fix("size it by the quota:", f"export OMP_NUM_THREADS={math.ceil(quota)}"),),
        )


def unusable_outputs(host: Host, job: PlannedJob) -> Iterator[Finding]:
    """The job said that it will write there, and a real write has just failed."""
    return (_unusable(disk) for disk in host.disks if disk.role == "output" and disk.write_errno)


def disk_space(host: Host, job: PlannedJob) -> Iterator[Finding]:
    reported = set()
    for index, disk in enumerate(host.disks):
        if disk.device in reported:
            continue
        if disk.write_errno is None:
            finding = _low_space(disk, job.output_bytes if index == 0 else 0)
        else:
            finding = None if disk.role == "output" else _unusable(disk)
        if finding:
            yield finding
        if disk.write_errno in NO_SPACE or (finding and finding.cause == "disk-full"):
            reported.add(disk.device)


def _unusable(disk: Disk) -> Finding:
    folder, reason = f"the {disk.role} folder {disk.path}", os.strerror(disk.write_errno or 0)
    if disk.write_errno in NO_SPACE:
        lacks_inodes = disk.free_inodes == 0 and disk.free > 0
        state = "has no inode left" if lacks_inodes else f"is full ({reason})"
        room = f"{format_bytes(disk.free)} free of {format_bytes(disk.size)}"
        return Finding(
            "disk-full", f"{folder} {state}: {room}", fixes=_disk_fixes(disk, lacks_inodes)
        )
    return Finding(
        "file-not-found" if disk.write_errno == errno.ENOTDIR else "permission-denied",
        f"cannot write in {folder}: {reason}",
        severity="error" if disk.role == "output" else "warning",
        confidence="proven" if disk.role == "output" else "possible",
        fixes=(_ELSEWHERE[disk.role],),
    )


def _low_space(disk: Disk, planned: int) -> Finding | None:
    folder = f"the {disk.role} folder {disk.path}"
    lacks_inodes = disk.free_inodes is not None and disk.free_inodes < _LOW_INODES
    if disk.size and disk.free < (planned or _LOW_BYTES):
        need = "the job will write" if planned else "downloads and checkpoints often pass"
        summary = (
            f"{format_bytes(disk.free)} free, and {need} {format_bytes(planned or _LOW_BYTES)}"
        )
        lacks_inodes = False
    elif lacks_inodes:
        summary = f"{disk.free_inodes:,} inodes left, and a job can make over {_LOW_INODES:,} files"
    else:
        return None
    return Finding(
        "disk-full",
        f"{folder} has {summary}",
        severity="warning",
        confidence="likely" if planned else "possible",
        fixes=_disk_fixes(disk, lacks_inodes),
    )


def _disk_fixes(disk: Disk, lacks_inodes: bool) -> tuple[Fix, ...]:
    command = f"df {'-i' if lacks_inodes else '-h'} {shlex.quote(disk.existing or disk.path)}"
    return _ELSEWHERE[disk.role], Fix("or delete files on the disk that this names:", command)
