"""Show where every rank of a running job is, with equal stacks grouped."""

from __future__ import annotations

import argparse

from trainwright.cli.flags import path_for
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.findings.text import format_duration, format_list, mask_secrets, printable
from trainwright.findings.vote import grouped
from trainwright.launch.evidence import Node, Rank, Stack, hosts_of, ranks_of
from trainwright.launch.review import latest_attempt, latest_run
from trainwright.launch.run_dir import DEFAULT_PARENT
from trainwright.launch.stacks import doing, format_frame, gist, name_of, position, users_frame

_MOST_HOSTS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    newest = f"default: the latest in {DEFAULT_PARENT}/"
    parser.add_argument(
        "run_dir", nargs="?", type=path_for("`stacks`"), metavar="RUN_DIR", help=newest
    )


def main(args: argparse.Namespace) -> int:
    if args.run_dir and not args.run_dir.exists():
        raise missing_file(args.run_dir, "the run directory")
    run_dir = args.run_dir or DEFAULT_PARENT
    nodes = latest_attempt(run_dirs := latest_run(run_dir))
    if not nodes:
        raise TrainwrightError(
            f"found no job's evidence in {run_dir}",
            cause="file-not-found",
            fix="give the run directory of a job that `trainwright run` started",
        )
    groups = grouped(ranks_of(nodes), lambda rank: (_stack(rank), _state(rank)))
    # The odd ones out come last, where the eye is.
    blocks = map(_block, sorted(groups.values(), key=len, reverse=True))
    print(mask_secrets(printable("\n\n".join([f"{run_dirs[0]}: {_age(nodes)}", *blocks]))))
    return 0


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
    return next((f"waiting in {call.operation} {call.number}" for call in rank.pending), "")


def _stack(rank: Rank) -> Stack:
    if rank.has_exited or (rank.error and rank.final):
        return rank.error.stack if rank.error else ()
    return rank.stack


def _block(ranks: list[Rank]) -> str:
    first, hosts = ranks[0], hosts_of(ranks)
    where = format_list(hosts) if len(hosts) <= _MOST_HOSTS else f"{len(hosts)} hosts"
    state = _state(first) or doing(first).removeprefix("is ")
    stack = _stack(first)
    own = users_frame(stack)
    frames = [f"  {'>' if frame == own else ' '} {format_frame(frame)}" for frame in stack]
    return "\n".join([f"{name_of(ranks)} on {where}: {state}", *frames])
