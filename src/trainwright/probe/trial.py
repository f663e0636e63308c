"""Launch the ranks once with some settings, and read what came of it."""

from __future__ import annotations

import json
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainwright.check import PlannedJob
from trainwright.findings import Report
from trainwright.host.files import read_text
from trainwright.launch import run_job
from trainwright.launch.job import Job, Layout, Supervision

JOIN_SECONDS = 120.0  # Nodes may be started by hand, and each must import torch.

_PROGRAM = str(Path(__file__).with_name("rank.py"))
# NCCL then names the transport of each connection, in the rank's own log.
_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": ""}
_INTERRUPTED = (128 + signal.SIGINT, 128 + signal.SIGTERM)


@dataclass(frozen=True, kw_only=True)
class RankResult:
    stage: str = "start"  # The last that it entered; `done` at the end.
    error: str | None = None
    speeds: Mapping[str, float] = field(default_factory=dict)  # Bytes a second, by group.


@dataclass(frozen=True, kw_only=True)
class Member:
    node: int
    host: str


@dataclass(frozen=True, kw_only=True)
class Trial:
    """`members` and `results` go by rank, with None for a rank that was not heard from."""

    members: tuple[Member | None, ...] = ()
    results: tuple[RankResult | None, ...] = ()
    transports: tuple[str, ...] = ()  # Of this node's ranks: P2P, SHM, NET/IB, NET/Socket.
    report: Report = field(default_factory=Report)  # The launcher's.

    @property
    def met(self) -> bool:
        return bool(self.members) and all(self.members)

    @property
    def passed(self) -> bool:
        return bool(self.results) and all(r and r.stage == "done" for r in self.results)

    @property
    def errors(self) -> dict[int, RankResult]:
        return {rank: r for rank, r in enumerate(self.results) if r and r.error}

    @property
    def outcome(self) -> str:
        """`passed`, `hung in all_reduce`, and so on."""
        if self.passed:
            return "passed"
        if not self.met:
            return "did not start"
        if self.errors:
            return f"failed in {next(iter(self.errors.values())).stage}"
        stages = [r.stage for r in self.results if r and r.stage != "done"]
        return f"hung in {stages[0]}" if stages and all(self.results) else "lost a rank"


@dataclass(frozen=True, kw_only=True)
class TrialRunner:
    """What all the trials of one probe share."""

    layout: Layout
    python: str
    backend: str
    stage_seconds: float
    folder: Path
    remedies: bool = True

    def run(self, number: int, settings: Mapping[str, str]) -> Trial:
        arguments = (self.backend, number, self.layout.node_rank, JOIN_SECONDS, self.stage_seconds)
        job = Job(
            # Unbuffered, or NCCL's log would be lost when the rank exits abruptly.
            command=(self.python, "-u", _PROGRAM, *map(str, arguments)),
            layout=self.layout,
            env={**_LOGGING, **settings},
            python=self.python,
            needs=PlannedJob(uses_shm=False),
        )
        # The ranks time themselves; this deadline is for a rank that cannot even do that.
        deadline = 2 * JOIN_SECONDS + 6 * self.stage_seconds
        quiet = Supervision(quiet=True, check=False, kill=False, grace=2, remedies=self.remedies)
        run_dir = self.folder / f"trial-{number}"
        outcome = run_job(job, replace(quiet, run_dir=run_dir, deadline=deadline))
        if outcome.exit_status in _INTERRUPTED:
            raise KeyboardInterrupt
        logs = "\n".join(read_text(outcome.log(rank)) for rank in self.layout.ranks)
        return read_trial(logs, outcome.report)


def read_trial(logs: str, report: Report) -> Trial:
    def pooled(kind: str) -> list[Any]:
        lines = re.findall(rf"(?m)^probe {kind}: (\[.*\])", logs)
        return json.loads(lines[-1]) if lines else []

    return Trial(
        members=tuple(member and Member(**member) for member in pooled("members")),
        results=tuple(result and RankResult(**result) for result in pooled("results")),
        transports=tuple(sorted(set(re.findall(r" via (P2P|SHM|NET/[\w ]+?)/", logs)))),
        report=report,
    )
