"""The flags of every command that launches ranks: our own, torchrun's and composer's."""

from __future__ import annotations

import argparse
import math
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from trainwright.cli.flags import path_for, positive_int, whole_number
from trainwright.findings.errors import missing_file
from trainwright.launch import torchrun
from trainwright.launch.job import Job, Supervision
from trainwright.launch.layout import layout_from
from trainwright.launch.routes import routes_from
from trainwright.storage.location import local_path

# The destinations of the flags that serve a command which starts its own ranks.
WATCHING = (
    *("run_dir", "stall_warn", "stall_kill", "no_kill", "no_check", "no_remedies", "on_failure"),
    *("python", "shutdown_timeout", "verbose"),
)


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("watching").add_argument
    add("--run-dir", type=path_for("--run-dir"), metavar="DIR", help="for logs and report.json")
    add(
        "--stall-warn",
        type=_seconds,
        default=Supervision.stall_warn,
        metavar="S",
        help="warn of a stall (60 s)",
    )
    add("--stall-kill", type=_seconds, metavar="S", help="end a stalled job (never)")
    add("--no-kill", action="store_true", help="leave even a deadlocked job running")
    add("--no-check", action="store_true", help="start even if the job is certain to fail")
    add("--no-remedies", action="store_true", help="change no limit and patch nothing")
    add("--on-failure", metavar="CMD", help="shell command that gets the report's path")
    add("--python", metavar="P", help="the job's interpreter")

    ranks = parser.add_argument_group("ranks, as for torchrun (which also reads PET_<FLAG>)")
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}

    def preset(*flags: str, **options: Any) -> None:
        long_flag = next(flag for flag in flags if flag.startswith("--"))
        value = os.environ.get("PET_" + torchrun.destination(long_flag).upper())
        if value is not None:
            options["default"] = value == "1" if "action" in options else value
        ranks.add_argument(*flags, **options)

    preset("-n", "--nproc-per-node", "--nproc", metavar="N", help="N, gpu, cpu or auto (1)")
    preset("--nnodes", metavar="N", help="N, or MIN:MAX for an elastic job")
    preset("--node-rank", type=whole_number, metavar="R", help="this node's number, from 0")
    preset("--master-addr", metavar="HOST", help="the address of node 0")
    preset("--master-port", type=_port, metavar="PORT", help="a free one on one node")
    preset("--standalone", action="store_true", help="one node, whatever the environment says")
    preset(
        "--max-restarts",
        type=whole_number,
        default=0,
        metavar="N",
        help="after a failure that may pass (0)",
    )
    preset(
        "--shutdown-timeout",
        "--grace",
        type=_seconds,
        default=Supervision.grace,
        metavar="S",
        help="from asking the ranks to stop to killing them (30 s)",
    )
    preset(
        "--log-dir",
        type=path_for("--log-dir"),
        metavar="DIR",
        help="for the files of --redirects and --tee",
    )
    preset(
        "-r",
        "--redirects",
        metavar="STREAMS",
        help="to files: 1 stdout, 2 stderr, 3 both; by rank, 0:1,1:3",
    )
    preset("-t", "--tee", metavar="STREAMS", help="the same, but to the console too")
    preset("--local-ranks-filter", metavar="RANKS", help="show only these, such as 0,1")
    preset("--role", default="default", **hidden)
    for flag in (*torchrun.OWN_FLAGS, *torchrun.TUNING):
        preset(flag, **hidden)
    for flag in torchrun.OWN_SWITCHES:
        preset(flag, action="store_true", **hidden)

    add = parser.add_argument_group("ranks, as for composer").add_argument
    add("--world-size", type=positive_int, metavar="N", help="the ranks on all nodes")
    add("--base-rank", type=whole_number, metavar="R", help="this node's first rank")
    add(
        "--stdout",
        type=path_for("--stdout"),
        metavar="FILE",
        help="for the other ranks, such as out_{rank}.txt",
    )
    add("--stderr", type=path_for("--stderr"), metavar="FILE", help="the same, for standard error")
    add("-v", "--verbose", action="store_true", **hidden)


def job_from(
    args: argparse.Namespace,
    python_args: Sequence[str],
    default_nproc: str = "1",
    *,
    is_python: bool = True,
) -> Job:
    """The job that runs `python python_args...` on each rank, or those words alone."""
    python = python_from(args)
    command = (python, "-u", *python_args) if is_python else tuple(python_args)
    layout = None if torchrun.is_needed(args) else layout_from(args, default_nproc)
    if layout is None or (layout.nnodes > 1 and args.max_restarts):
        flags = torchrun.flags(args, default_nproc, layout)
        command = (python, "-m", "torch.distributed.run", *flags, "--no-python", *command)
        layout = None
    return Job(command=command, layout=layout, python=python, max_restarts=args.max_restarts)


def supervision_from(args: argparse.Namespace, job: Job | None = None) -> Supervision:
    """With `job`, the log flags apply to its ranks."""
    return Supervision(
        run_dir=args.run_dir,
        stall_warn=args.stall_warn,
        stall_kill=args.stall_kill,
        kill=not args.no_kill,
        check=not args.no_check,
        remedies=not args.no_remedies,
        grace=args.shutdown_timeout,
        on_failure=args.on_failure,
        routes=routes_from(args, job.layout) if job and job.layout else {},
    )


def python_from(args: argparse.Namespace) -> str:
    """Ours, unless it has no torch: then trainwright was installed apart from the job."""
    if chosen := args.python or os.environ.get("PYTHON_EXEC"):
        local_path(chosen, "--python")
        if found := shutil.which(os.path.expanduser(chosen)):
            return found
        raise missing_file(chosen, "the interpreter")
    if find_spec("torch") is None:
        return shutil.which("python") or shutil.which("python3") or sys.executable
    return sys.executable


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")
    return seconds


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port up to 65535, not {text!r}")
    return int(text)
