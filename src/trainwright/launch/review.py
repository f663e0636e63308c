"""Read run directories after the job or beside it, for `explain` and `stacks`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainwright.findings import Finding, Report, TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.findings.text import counted, format_duration, format_list, mask_secrets, printable
from trainwright.findings.vote import grouped
from trainwright.launch.evidence import Node, Rank, Stack, hosts_of, numbers_of, one_world, ranks_of
from trainwright.launch.run_dir import DEFAULT_PARENT, EVIDENCE, REPORT, read_nodes, read_report
from trainwright.launch.stacks import (
    communication,
    doing,
    format_frame,
    gist,
    name_of,
    position,
    users_frame,
)

_MOST_HOSTS = 4


def _is_run_dir(path: Path) -> bool:
    return (path / EVIDENCE).is_dir() and bool(read_nodes(path) or (path / REPORT).is_file())


def _latest_run(path: Path) -> list[Path]:
    """The run directory itself or, in a folder of them, those of the newest job's nodes."""
    if _is_run_dir(path):
        return [path]
    run_dirs = [evidence.parent for evidence in path.glob(f"*/{EVIDENCE}")]
    newest = {(node.name, node.started_at) for node in _latest_attempt(run_dirs)}
    return [
        run_dir
        for run_dir in sorted(run_dirs)
        if any((node.name, node.started_at) in newest for node in read_nodes(run_dir))
    ]


def _latest_attempt(run_dirs: Sequence[Path]) -> list[Node]:
    """The newest node, and the newest of the same job for each rank that it lacks."""
    nodes = [node for run_dir in run_dirs for node in read_nodes(run_dir)]
    nodes.sort(key=lambda node: -node.started_at)
    return [
        node if node.has_ended else replace(node, silent=max(time.time() - node.updated_at, 0.0))
        for node in (one_world(nodes) if nodes else [])
    ]


def review(run_dirs: Sequence[Path]) -> Report | None:
    """One verdict on a job's run directories, or on the latest in a folder. None for any other."""
    if len(run_dirs) == 1 and all(map(_is_run_dir, run_dirs[0].iterdir())):
        run_dirs = _latest_run(run_dirs[0]) or run_dirs
    if not all(map(_is_run_dir, run_dirs)):
        return None
    from trainwright.launch.judge.crashes import blame

    nodes = _latest_attempt(run_dirs)
    written = [finding for run_dir in run_dirs for finding in read_report(run_dir).findings]
    is_whole = len(run_dirs) == 1 and (run_dirs[0] / REPORT).is_file()
    verdict = None if is_whole and all(node.has_ended for node in nodes) else blame(nodes)
    if verdict is None:
        return Report.of(dict.fromkeys(written))
    lesser = (finding for finding in written if finding.severity == "note")
    return Report.of([*verdict.findings, *dict.fromkeys(lesser)])


@dataclass(frozen=True)
class Stacks:
    """Ranks with equal stacks, grouped. The odd ones out come last, where the eye is."""

    title: str
    groups: list[list[Rank]]
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, title: str, ranks: list[Rank]) -> Stacks:
        groups = grouped(ranks, lambda rank: (_stack(rank), _state(rank))).values()
        return cls(title, sorted(groups, key=len, reverse=True))

    def report(self) -> Report:
        stacks = [
            {
                "ranks": numbers_of(ranks),
                "pids": [rank.pid for rank in ranks],
                "frames": [frame._asdict() for frame in _stack(ranks[0])],
            }
            for ranks in self.groups
        ]
        return Report.of(self.findings, stacks=stacks)

    def __str__(self) -> str:
        return mask_secrets(printable("\n\n".join([self.title, *map(_block, self.groups)])))


def stacks_around(pid: int) -> Stacks:
    """Of a job that has no agents. One look cannot tell a hang from a wait, so it only suspects."""
    from trainwright.launch.attach import ranks_around
    from trainwright.launch.judge.hang_findings import odd_ones_out

    ranks = sorted(ranks_around(pid), key=lambda rank: rank.rank or 0)
    stacks = Stacks.of(f"process {pid}: {counted(len(ranks), 'rank')} on this node", ranks)
    return replace(stacks, findings=tuple(odd_ones_out(stacks.groups)))


def stacks_in(folder: Path | None) -> Stacks:
    """Of the latest run."""
    if folder and not folder.exists():
        raise missing_file(folder, "the run directory")
    folder = folder or DEFAULT_PARENT
    if not (nodes := _latest_attempt(run_dirs := _latest_run(folder))):
        raise TrainwrightError(
            f"found no job's evidence in {folder}",
            cause="file-not-found",
            fix="give the run directory of a job that `trainwright run` started",
        )
    return Stacks.of(f"{run_dirs[0]}: {_age(nodes)}", ranks_of(nodes))


def _age(nodes: list[Node]) -> str:
    if all(node.has_ended for node in nodes):
        return "the job has ended; this is where its ranks were last seen"
    if lost := [node for node in nodes if node.is_lost]:
        hosts = format_list(sorted({node.host for node in lost}))
        return f"nothing has come from {hosts} for {format_duration(lost[0].silent)}"
    return "the job is running"


def _state(rank: Rank) -> str:
    """Empty for a rank that is merely running, so that its use of CPU does not split a group."""
    if rank.error:
        return f"raised {gist(rank.error.last_line)}"
    if rank.has_exited:
        return position(rank)
    waits = [f"{call.operation} {call.number}" for call in rank.pending]
    waits += [call.operation for call in rank.exchanges]
    return f"waiting in {waits[0]}" if waits else ""


def _stack(rank: Rank) -> Stack:
    if rank.has_exited or (rank.error and rank.final):
        return rank.error.stack if rank.error else ()
    return rank.stack


def _block(ranks: list[Rank]) -> str:
    first, hosts = ranks[0], hosts_of(ranks)
    where = format_list(hosts) if len(hosts) <= _MOST_HOSTS else f"{len(hosts)} hosts"
    call = communication(first.stack)
    state = _state(first) or (call and f"in {call}") or doing(first).removeprefix("is ")
    stack = _stack(first)
    own = users_frame(stack)
    frames = [f"  {'>' if frame == own else ' '} {format_frame(frame)}" for frame in stack]
    workers = [
        f"  its worker (pid {worker.pid}) is at {format_frame(frame)}"
        for worker in first.workers
        if (frame := users_frame(worker.stack))
    ]
    return "\n".join([f"{name_of(ranks)} on {where}: {state}", *frames, *workers])
