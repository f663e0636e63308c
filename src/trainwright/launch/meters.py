"""Read what a rank uses from the kernel, and make its `Vitals` of that and its agent's word."""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from trainwright.agent import CLOCK_SPEED
from trainwright.findings.text import excerpt, mask_secrets
from trainwright.health.track import Series, Totals, Track
from trainwright.health.vitals import Growth, Vitals
from trainwright.host.limits import read_usable_memory
from trainwright.launch.evidence import Frame
from trainwright.launch.output import Log
from trainwright.launch.reaper import children_of, read_proc
from trainwright.launch.stacks import format_frame

_MEMORY = re.compile(rb"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)")  # Mapped files can be given back.
_WRITTEN = re.compile(rb"(?:wchar|\nwrite_bytes): (\d+)")
_IN_MEMORY = ("memory", "workers")
_NAN_LINES, _NAN_SECONDS = 3, 3.0
_OWN_SHARE = 0.25  # Of a disk's growth, at least, for it to be this node's doing.


class Watched(NamedTuple):
    """A rank's process, as the launcher's loop hands it over."""

    rank: int
    world_size: int
    stage: int | None
    pid: int
    is_alive: Callable[[], bool]
    workers: tuple[int, ...]
    messages: deque[dict[str, Any]]  # The agent's vitals, which the meter takes out.
    log: Log


class RankMeter:
    def __init__(self) -> None:
        self.track = Track()
        self.said: Mapping[str, Any] = {}
        self._pid = 0
        self._seat = ""
        self._busiest = 0  # The process with the most files open.

    def sample(self, process: Watched, now: float, throttled: float) -> None:
        if process.pid != self._pid:
            self._pid, self.said = process.pid, {}
        if process.is_alive():
            with contextlib.suppress(OSError):
                self._measure(process, now)
        while process.messages:
            self._take(process.messages.popleft(), now, throttled)

    def growth(self, now: float) -> list[Growth]:
        found = (
            self.track.growth(what, levels, now, partial(self._room, what))
            for what, levels in self.track.levels.items()
        )
        return [self._with_latest_file(each) for each in found if each]

    def vitals(self, process: Watched, host: str, **others: Any) -> Vitals:
        said, track = self.said, self.track
        latest = {what: int(series.values[-1]) for what, series in track.levels.items()}
        return Vitals(
            rank=process.rank,
            host=host,
            world_size=process.world_size,
            stage=process.stage,
            work=said.get("work", 1.0),
            steps=said.get("steps", 0),
            memory=latest["memory"] + latest["workers"] if "memory" in latest else None,
            gpu_memory=latest.get("gpu"),
            open_files=latest.get("files"),
            pace=track.pace() if said else None,
            seat=f"{host} {self._seat}",
            lines={_place(line): share for line, share in said.get("lines", ())},
            loader_line=_place(said.get("loader_line")),
            backward_line=_place(said.get("backward_line")),
            repeated_at=_place(said.get("repeated_at")),
            losses=said.get("losses", {}),
            rewrites=said.get("rewrites", 0),
            replicas=said.get("replicas", ()),
            probes=tuple(track.probes) if said else (),
            **others,
        )

    def _measure(self, process: Watched, now: float) -> None:
        pid = process.pid
        workers = {*process.workers, *children_of(pid)}
        if not (memory := _memory_of(pid)):  # It has just exited.
            return
        files = {each: count_open_files(each) for each in (pid, *workers)}
        self._busiest = max(files, key=files.__getitem__)
        self.track.measure("memory", now, memory)
        self.track.measure("workers", now, sum(map(_memory_of, workers)))
        self.track.measure("files", now, files[self._busiest])
        cores = hash(frozenset(os.sched_getaffinity(pid)))
        self._seat = f"{cores:x} {os.getpriority(os.PRIO_PROCESS, pid)}"

    def _take(self, said: Mapping[str, Any], now: float, throttled: float) -> None:
        self.said, last = said, self.track.counted
        schedule = read_proc(f"{self._pid}/schedstat").split()
        written = map(int, _WRITTEN.findall(read_proc(f"{self._pid}/io")))
        counted = Totals(
            steps=said["steps"],
            seconds=(said["last_at"] - said["first_at"]) * CLOCK_SPEED,
            **{name: said[name] * CLOCK_SPEED for name in ("sampled", "waiting", "loader", "gc")},
            cpu_wait=int(schedule[1]) / 1e9 * CLOCK_SPEED if schedule else last.cpu_wait,
            throttled=throttled * CLOCK_SPEED,
            written=max(written, default=last.written),
        )
        self.track.count((self._pid, said["clock"]), said["first_at"] * CLOCK_SPEED, counted)
        self.track.probed([each["name"] for each in said["replicas"]], said["probes"])
        if self.track.probes and "gpu_memory" in self.track.probes[-1]:
            self.track.measure("gpu", now, self.track.probes[-1]["gpu_memory"])

    def _room(self, what: str) -> float:
        if what in _IN_MEMORY:
            return read_usable_memory().available
        limit: float = self.said.get("gpu_limit", math.inf) if what == "gpu" else math.inf
        if what == "files":
            with contextlib.suppress(OSError):
                limit = resource.prlimit(self._busiest, resource.RLIMIT_NOFILE)[0]
        return limit - self.track.levels[what].values[-1]

    def _with_latest_file(self, growth: Growth) -> Growth:
        if growth.what != "files":
            return growth
        latest = ""
        with contextlib.suppress(OSError):
            latest = os.readlink(f"/proc/{self._busiest}/fd/{int(growth.level * 0.95)}")
        return growth._replace(where=str(self._busiest), line=excerpt(latest))


class Disks:
    """Those that the ranks have written to, by device."""

    def __init__(self) -> None:
        self._used: dict[int, Series[float]] = {}
        self._free: dict[int, int] = {}
        self._folders: dict[int, str] = {}
        self._writers: dict[int, dict[int, str]] = {}  # Each rank's line.
        self._seen: set[tuple[int, str]] = set()

    def sample(self, meters: Mapping[int, RankMeter], now: float) -> None:
        written = {
            (rank, folder): line
            for rank, meter in meters.items()
            for folder, line in meter.said.get("folders", {}).items()
        }
        for (rank, folder), line in written.items():
            if (rank, folder) not in self._seen:
                with contextlib.suppress(OSError):
                    device = os.stat(_existing(folder)).st_dev
                    writers = self._writers.setdefault(device, {})
                    if line or not writers:
                        self._folders[device] = folder
                    writers[rank] = _place(line) or writers.get(rank, "")
        self._seen = set(written)
        for device, folder in self._folders.items():
            with contextlib.suppress(OSError):
                size, _, self._free[device] = shutil.disk_usage(_existing(folder))
                self._used.setdefault(device, Series(min)).add(now, size - self._free[device])

    def growth(
        self, meters: Mapping[int, RankMeter], now: float, nodes: float
    ) -> dict[int, Growth]:
        """By the ranks that wrote most of it. What others fill a shared disk with is theirs."""
        found = {}
        for device, used in self._used.items():
            tracks = {rank: meters[rank].track for rank in self._writers[device] if rank in meters}
            track = next(iter(tracks.values()), None)
            if track and (
                growth := track.growth("disk", used, now, partial(float, self._free[device]))
            ):
                wrote = {rank: each.written(now, growth.seconds) for rank, each in tracks.items()}
                if sum(wrote.values()) * nodes >= _OWN_SHARE * growth.rate * growth.seconds:
                    growth = growth._replace(where=mask_secrets(self._folders[device]))
                    for rank in (r for r in wrote if wrote[r] >= max(wrote.values()) / 2):
                        found[rank] = growth._replace(line=self._writers[device][rank])
        return found


class PrintedLoss:
    """Follows one log for a NaN loss that goes on, by the wordings that `explain` knows."""

    def __init__(self) -> None:
        self._read = 0
        self._first, self._count, self._since, self._until = "", 0, 0.0, 0.0

    @property
    def lasting_nan(self) -> str:
        has_lasted = self._count >= _NAN_LINES and self._until - self._since >= _NAN_SECONDS
        return self._first if has_lasted else ""

    def sample(self, log: Log, now: float) -> None:
        self._read, lines = log.lines_since(self._read)
        suspects = (line.lower() for line in lines if "loss" in line.lower())
        if not self._count and not any(re.search(r"\b(nan|inf)\b|scale", s) for s in suspects):
            return
        from trainwright.explain.progress import MARKS, Mark

        for line in lines:
            marks = dict(MARKS.matches(line[:1000]))
            if Mark.NAN in marks:
                if not self._count:
                    self._first, self._since = excerpt(line.strip(), 200), now
                self._count, self._until = self._count + 1, now
            elif Mark.LOSS in marks:
                self._count = 0


def share_memory(growths: Iterable[list[Growth]]) -> None:
    """A node's processes use up its memory together."""
    shared = [(each, i) for each in growths for i, g in enumerate(each) if g.what in _IN_MEMORY]
    rate = sum(each[index].rate for each, index in shared)
    for each, index in shared:
        each[index] = each[index]._replace(left=max(each[index].room, 0) / rate)


def _place(line: Any) -> str:
    """Code that was fetched and run has its URL for a file."""
    place = format_frame(Frame(*line)) if line else ""
    return mask_secrets(place) if line and ":" in line[0] else place


def _existing(folder: str) -> str:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return folder


def _memory_of(pid: int) -> int:
    return sum(map(int, _MEMORY.findall(read_proc(f"{pid}/status")))) * 1024


def count_open_files(pid: int) -> int:
    folder = f"/proc/{pid}/fd"
    with contextlib.suppress(OSError):
        return os.stat(folder).st_size or len(os.listdir(folder))  # The size needs Linux 6.2.
    return 0
