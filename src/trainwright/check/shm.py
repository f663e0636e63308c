"""Is there room in /dev/shm for the job's loaders and for NCCL, and what did dead jobs leave?"""

from __future__ import annotations

import os
from collections.abc import Iterator

from trainwright.check.job import PlannedJob, job_gpus
from trainwright.check.limits import Shortage
from trainwright.check.nccl import NcclShm, nccl_shm
from trainwright.findings import Evidence, Finding, Fix
from trainwright.findings.fixes import CLEAN_FIX, Wanted
from trainwright.findings.text import counted, format_bytes, format_duration, format_list, printable
from trainwright.host import Host
from trainwright.host.disks import NO_SPACE
from trainwright.host.shm import Segment, SharedMemory, remove_leftover, survey

_SEMAPHORE_BYTES = 128 * 1024  # A loader makes a few dozen, of one page each.
_ROOMY_BYTES = 900 * 2**20  # With this much free, a mere guess at the loader is no cause for alarm.
_MOST_LISTED = 3

RUN_FIX = Fix(
    "or launch with trainwright in place of torchrun, which keeps batches out of /dev/shm:",
    "trainwright run ...",
)


def shm_free(host: Host) -> float:
    """A tmpfs that is mounted without a size is bounded only by memory."""
    if host.shm is None or not (host.shm.disk.size or host.shm.disk.write_errno):
        return host.memory_left
    return 0 if host.shm.disk.write_errno else host.shm.disk.free


def shm_is_full(host: Host) -> bool:
    return host.shm is not None and shm_free(host) < _SEMAPHORE_BYTES


def shm_space(host: Host, job: PlannedJob) -> Iterator[Finding]:
    if host.shm is None:
        return
    free, nccl = shm_free(host), nccl_shm(host, job)
    is_full = job.uses_shm and shm_is_full(host)
    loaders = job.loader_bytes if job.knows_loader or free < _ROOMY_BYTES else 0
    needed = loaders + nccl.total
    if needed <= free and not is_full:
        return
    certain = nccl.proxies if nccl.may_use_cumem else nccl.total
    is_error = is_full or certain + (loaders if job.knows_loader else 0) > free
    guessed = 0 if job.knows_loader else loaders
    claims = [_room(host.shm, free, is_full)]
    if needed > guessed:
        claims.append(
            f"the job {'needs' if is_error else 'may need'} {format_bytes(needed - guessed)}"
        )
    if guessed:
        more = " more" if needed > guessed else ""
        claims.append(f"a typical DataLoader needs {format_bytes(guessed)}{more}")
    yield Shortage(
        "shm-exhausted",
        ", and ".join(claims),
        severity="error" if is_error else "warning",
        confidence="proven" if is_error else "likely",
        evidence=tuple(map(Evidence, (*_needs(host, job, loaders, nccl), *_contents(host.shm)))),
        why=(
            "Python cannot make a lock or a queue without it, so no DataLoader worker can start"
            if is_full
            else "a process that overfills it dies, often with no more than `Bus error`"
        ),
        wanted=Wanted.shm(needed),
        fixes=(
            *([CLEAN_FIX] if _leftovers(host.shm) else []),
            *([RUN_FIX] if loaders and not is_full and certain <= free else []),
            *(_nccl_fixes(nccl, free) if nccl.total > free else []),
        ),
    )


def shm_leftovers(host: Host, job: PlannedJob) -> Iterator[Finding]:
    if not host.shm or not (leftovers := _leftovers(host.shm)):
        return
    size = sum(segment.size for segment in leftovers)
    makers = sorted({str(segment.maker) for segment in leftovers})
    blocks_streaming = job.uses_shm and "mosaicml-streaming" in makers
    yield Finding(
        "shm-stale",
        f"dead jobs left {counted(len(leftovers), 'segment')} ({format_bytes(size)}) in /dev/shm, "
        f"made by {format_list(makers)}",
        severity="warning" if blocks_streaming or size > shm_free(host) / 10 else "note",
        evidence=tuple(Evidence(_describe(segment)) for segment in leftovers[:_MOST_LISTED]),
        why="mosaicml-streaming can take them for those of a live job" if blocks_streaming else "",
        fixes=(CLEAN_FIX,),
    )


def _leftovers(shm: SharedMemory) -> list[Segment]:
    return shm.contents.leftovers if shm.contents else []


def _room(shm: SharedMemory, free: float, is_full: bool) -> str:
    size = format_bytes(shm.disk.size)
    if shm.disk.write_errno and shm.disk.write_errno not in NO_SPACE:
        return f"/dev/shm cannot be written ({os.strerror(shm.disk.write_errno)})"
    if is_full:
        return f"/dev/shm is full ({format_bytes(free)} free of {size})"
    if free > shm.disk.size * 0.99:
        return f"/dev/shm holds only {size}"
    return f"/dev/shm has {format_bytes(free)} free of {size}"


def _needs(host: Host, job: PlannedJob, loaders: int, nccl: NcclShm) -> Iterator[str]:
    if loaders:
        yield f"{job.describe_loaders()} can hold {format_bytes(loaders)}"
    if loaders and not job.knows_loader:
        yield "`trainwright check --workers N --batch-bytes B` judges your own loader"
    gpus = counted(len(job_gpus(host, job)), "GPU")
    if nccl.buffers:
        doubt = ", unless it can use CUDA's host memory" if nccl.may_use_cumem else ""
        size = format_bytes(nccl.buffers)
        yield f"NCCL needs at least {size} for {gpus} without peer-to-peer access{doubt}"
    if nccl.proxies:
        yield f"NCCL's proxies take {format_bytes(nccl.proxies)} for {gpus}, in each process group"


def _contents(shm: SharedMemory) -> Iterator[str]:
    if shm.contents is None:
        return
    segments, notable = shm.contents.segments, shm.disk.size / 20
    yield from (_describe(item) for item in segments[:_MOST_LISTED] if item.size > notable)
    unlisted = shm.disk.size - shm.disk.free - sum(segment.size for segment in segments)
    if unlisted > notable:
        holders = format_list(map(str, shm.contents.unlisted_holders[:_MOST_LISTED]))
        held = f", held by {holders}" if holders else ""
        yield f"{format_bytes(unlisted)} is in folders, or in deleted files still open{held}"


def _describe(segment: Segment) -> str:
    if segment.holders:
        state = f"held by {format_list(map(str, segment.holders[:_MOST_LISTED]))}"
    elif segment.in_use:
        state = "still in use"
    else:
        state = "no visible process holds it" if segment.is_mine else "another user's"
    return f"/dev/shm/{segment.name} takes {format_bytes(segment.size)}; {state}"


def _nccl_fixes(nccl: NcclShm, free: float) -> Iterator[Fix]:
    if not nccl.buffers:
        return
    if nccl.proxies_on_network <= free:
        yield Fix(
            "or send the GPUs' traffic over sockets, which is several times slower:",
            "export NCCL_SHM_DISABLE=1",
        )
    else:
        yield Fix(
            "NCCL_SHM_DISABLE=1 avoids the buffers, but helps only with more room or fewer GPUs: "
            f"this NCCL then takes {format_bytes(nccl.proxies_on_network)} for its proxies"
        )
    if nccl.may_use_cumem:
        yield Fix("or let NCCL use CUDA's host memory, which in Docker takes --cap-add SYS_NICE")


def clean(*, remove: bool) -> None:
    """List what dead jobs left, or remove it."""
    contents = survey()
    leftovers = contents.leftovers
    if remove:
        leftovers = list(filter(remove_leftover, leftovers))
    for segment in leftovers:
        size, age = format_bytes(segment.size), format_duration(segment.age)
        print(f"{size:>10}  {age:>7} old  /dev/shm/{printable(segment.name)}  ({segment.maker})")
    if not leftovers:
        print("dead jobs of yours left nothing in /dev/shm")
    elif remove:
        print(f"removed {_total(leftovers)}")
    else:
        print(f"dead jobs left {_total(leftovers)}; to remove them: trainwright clean --yes")
    if others := [segment for segment in contents.segments if not segment.is_leftover]:
        print(f"left alone: {_total(others)} in use, another user's or of unknown origin")


def _total(segments: list[Segment]) -> str:
    size = format_bytes(sum(segment.size for segment in segments))
    return f"{counted(len(segments), 'segment')} ({size})"
