"""Launch a job as torchrun or composer would, and name the cause if it crashes or hangs.

trainwright run [FLAG...] SCRIPT [ARG...]     start the ranks
trainwright run [FLAG...] -- COMMAND...       watch another launcher

A job with --rdzv-* flags or a range of nodes runs on torchrun, watched.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys

from trainwright.cli.flags import usage_error
from trainwright.cli.launch_flags import (
    WATCHING,
    add_launch_flags,
    job_from,
    python_from,
    supervision_from,
)
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file, wrong_usage
from trainwright.findings.text import format_list
from trainwright.host.gpus import visible_gpu_count
from trainwright.launch import run_job
from trainwright.launch.job import Job, Layout
from trainwright.storage.location import local_path

PASSES_THROUGH = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAG...] (SCRIPT [ARG...] | -- COMMAND...)"
    add = parser.add_argument_group("what SCRIPT is").add_argument
    add("-m", "--module", "--module-mode", action="store_true", help="a module, as for python -m")
    add("-c", "--no-python", "--command-mode", action="store_true", help="a program of its own")
    add("--run-path", action="store_true", help=argparse.SUPPRESS)
    add_launch_flags(parser)


def main(args: argparse.Namespace) -> int:
    job = _job(args)
    if args.nproc_per_node is None and job.layout and job.layout.world_size == 1:
        _mention_unused_gpus()
    if job.layout and job.layout.nnodes > 1 and not args.master_addr:
        _mention_loopback(job.layout.master_addr)
    return run_job(job, supervision_from(args, job)).exit_status


def _mention_unused_gpus() -> None:
    """One rank is torchrun's default, but composer's users expect one for each GPU."""
    with contextlib.suppress(TrainwrightError):
        if (gpus := visible_gpu_count()) > 1:
            print(f"note: starting 1 rank; `-n gpu` starts {gpus}, one a GPU", file=sys.stderr)


def _mention_loopback(address: str) -> None:
    if address == Layout.master_addr:
        print(f"note: with no --master-addr, the nodes can meet only on {address}", file=sys.stderr)


def _job(args: argparse.Namespace) -> Job:
    has_separator = args.command[:1] == ["--"]
    words = args.command[has_separator:]
    if not words:
        raise usage_error("name the script to run, or a command after --")
    local_path(words[0], "`trainwright run`")
    if args.module and args.no_python:
        raise usage_error("--module and --no-python exclude each other")
    if args.module:
        return job_from(args, ["-m", *words])
    # torchrun takes `-- train.py` for a script, and so do we.
    is_program = args.no_python or (has_separator and not words[0].endswith(".py"))
    if not is_program:
        _require_script(words[0])
        return job_from(args, words)
    _require_program(words[0])
    # With neither flag, the PET_ variables are for the command, which may be torchrun.
    if args.no_python or {"nproc_per_node", "nnodes"} & args.given.keys():
        return job_from(args, words, is_python=False)
    if unserved := [flag for name, flag in args.given.items() if name not in WATCHING]:
        raise wrong_usage(
            f"{format_list(unserved)} cannot apply to {words[0]}, which starts its own ranks",
            "give that to the command itself, or add --no-python to start it for each rank",
        )
    return Job(command=tuple(words), python=python_from(args))


def _require_script(script: str) -> None:
    if os.path.exists(script):
        return
    if shutil.which(script):
        summary = f"{script} is a program, not a Python script"
        raise TrainwrightError(summary, cause="wrong-usage", fix=_instead_of(script))
    raise missing_file(script, "the script")


def _instead_of(program: str) -> str:
    if program.startswith("python"):
        return f"leave out {program}, and name the script alone"
    if program in ("torchrun", "composer"):
        return f"leave out {program}: `trainwright run` takes its place, and its flags"
    return f"put `--` before {program} to watch it, or --no-python to start it for each rank"


def _require_program(program: str) -> None:
    if shutil.which(program) or (os.path.exists(program) and os.sep in program):
        return
    if os.sep in program:
        raise missing_file(program, "the program")
    raise TrainwrightError(
        f"there is no program {program} on PATH",
        cause="file-not-found",
        fix="activate the job's environment, or give the program's path",
    )
