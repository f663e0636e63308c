"""From torchrun's and composer's flags to a job, and to where each rank's output goes.

Where only torchrun can do what the flags ask, the job is torchrun, watched.
"""

from __future__ import annotations

import argparse
import math
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

from trainwright.agent import ONE_STORE_VARIABLE
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file, wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.text import format_list
from trainwright.host.gpus import visible_gpu_count
from trainwright.launch.job import Job, Layout, Route, Supervision
from trainwright.launch.layout import (
    is_in_step,
    layout_from,
    node_range,
    read_step,
    resolve_nproc,
    slurm_job_id,
)
from trainwright.storage.location import local_path

# The destinations of the flags that serve a command which starts its own ranks.
_WATCHING = (
    *("run_dir", "stall_warn", "stall_kill", "no_kill", "no_check", "no_remedies", "on_failure"),
    *("python", "shutdown_timeout", "verbose", "on_event", "notify", "no_retry_status"),
    *("stop_on", "no_health"),
)

# torchrun's flags, with the default of each that only torchrun itself can honour otherwise.
TORCHRUN_FLAGS = {
    "--rdzv-backend": "static",
    "--rdzv-endpoint": "",
    "--rdzv-id": "none",
    "--rdzv-conf": "",
    "--event-log-handler": "null",
    "--logs-specs": None,
    "--signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    "--numa-binding": None,
    "--duplicate-stdout-filters": "",
    "--duplicate-stderr-filters": "",
}
TORCHRUN_SWITCHES = ("--virtual-local-rank",)
# They tune torchrun's own process, and change nothing for the ranks.
TORCHRUN_TUNING = ("--monitor-interval", "--start-method", "--local-addr")
_PLACE = ("--nnodes", "--node-rank", "--master-addr", "--master-port")
_SHARED = ("--max-restarts", "--role", "--log-dir", "--redirects", "--tee", "--local-ranks-filter")

_STREAMS = {1: "stdout", 2: "stderr"}


def job_to_run(args: argparse.Namespace) -> Job:
    """From the words after `run`'s flags: a script, a module, a program or another launcher."""
    has_separator = args.command[:1] == ["--"]
    words = args.command[has_separator:]
    if not words:
        raise wrong_usage("name the script to run, or a command after --")
    local_path(words[0], "`trainwright run`")
    if args.module and args.no_python:
        raise wrong_usage("--module and --no-python exclude each other")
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
    if unserved := [flag for name, flag in args.given.items() if name not in _WATCHING]:
        raise wrong_usage(
            f"{format_list(unserved)} cannot apply to {words[0]}, which starts its own ranks",
            "give that to the command itself, or add --no-python to start it for each rank",
        )
    step = read_step()
    node = os.environ.get("NODE_RANK") or os.environ.get("PET_NODE_RANK") or str(step and step.task)
    node_rank = int(node) if node.isdecimal() else None
    return Job(command=tuple(words), python=_python(args), node_rank=node_rank, id=_job_id())


def job_from(
    args: argparse.Namespace,
    python_args: Sequence[str],
    default_nproc: str = "1",
    *,
    is_python: bool = True,
) -> Job:
    """The job that runs `python python_args...` on each rank, or those words alone."""
    python = _python(args)
    command = (python, "-u", *python_args) if is_python else tuple(python_args)
    layout = None if _needs_torchrun(args) else layout_from(args, default_nproc)
    job = Job(command=command, layout=layout, python=python, max_restarts=args.max_restarts)
    if layout is None or (layout.nnodes > 1 and args.max_restarts):
        flags = _torchrun_flags(args, default_nproc, layout)
        least, most = node_range(args.nnodes or "1")
        is_static = args.rdzv_backend in (None, "static") and not args.standalone
        job = replace(
            job,
            command=(python, "-m", "torch.distributed.run", *flags, "--no-python", *command),
            layout=None,
            node_rank=layout.node_rank if layout else None,
            is_elastic=least < most,
            env={ONE_STORE_VARIABLE: "1"} if is_static else {},
        )
    return replace(job, id=_job_id(layout, args.rdzv_id))


def _job_id(layout: Layout | None = None, rdzv_id: str | None = None) -> str:
    """Nodes agree on it without speaking: by the scheduler's, or else by where they meet."""
    if given := (rdzv_id != "none" and rdzv_id) or slurm_job_id():
        return given
    if layout and layout.nproc < layout.world_size:
        return f"{layout.master_addr}-{layout.master_port}"
    return os.urandom(8).hex()


def supervision_from(args: argparse.Namespace, job: Job | None = None) -> Supervision:
    """With `job`, the log flags apply to its ranks."""
    if args.stop_on and args.no_health:
        raise wrong_usage("--stop-on needs the findings that --no-health turns off")
    return Supervision(
        health=not args.no_health,
        stop_on=tuple(args.stop_on),
        run_dir=args.run_dir,
        stall_warn=args.stall_warn,
        stall_kill=args.stall_kill,
        kill=not args.no_kill,
        check=not args.no_check,
        remedies=not args.no_remedies,
        grace=args.shutdown_timeout,
        on_failure=args.on_failure,
        on_event=args.on_event,
        notify=args.notify,
        no_retry_status=args.no_retry_status,
        routes=_routes(args, job.layout) if job and job.layout else {},
    )


def _python(args: argparse.Namespace) -> str:
    """Ours, unless it has no torch: then trainwright was installed apart from the job."""
    if chosen := args.python or os.environ.get("PYTHON_EXEC"):
        local_path(chosen, "--python")
        if found := shutil.which(os.path.expanduser(chosen)):
            return found
        raise missing_file(chosen, "the interpreter")
    if find_spec("torch") is None:
        return shutil.which("python") or shutil.which("python3") or sys.executable
    return sys.executable


def note_defaults(args: argparse.Namespace, layout: Layout | None) -> None:
    """torchrun's defaults hold, and two of them surprise composer's users."""
    if layout and layout.world_size == 1 and args.nproc_per_node is None:
        with suppress(TrainwrightError):
            if (gpus := visible_gpu_count()) > 1:
                note(f"starting 1 rank; `-n gpu` starts {gpus}, one a GPU")
    inherited = os.environ.get("WORLD_SIZE") if "LOCAL_RANK" not in os.environ else None
    if layout and inherited not in (None, "", str(layout.world_size)) and not args.nnodes:
        note(f"WORLD_SIZE={inherited} is ignored, as by torchrun: the job has {layout.world_size}")
    has_loopback = layout and layout.master_addr == Layout().master_addr and not args.master_addr
    if layout and layout.nnodes > 1 and has_loopback and not is_in_step():
        note(f"with no --master-addr, the nodes can meet only on {layout.master_addr}")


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


def _needs_torchrun(args: argparse.Namespace) -> bool:
    least, most = node_range(args.nnodes or "1")
    return least < most or any(
        getattr(args, destination(flag)) not in (None, default)
        for flag, default in {**TORCHRUN_FLAGS, **dict.fromkeys(TORCHRUN_SWITCHES, False)}.items()
        if not (args.standalone and flag.startswith("--rdzv"))
    )


def _torchrun_flags(
    args: argparse.Namespace, default_nproc: str, layout: Layout | None
) -> list[str]:
    """With a `layout`, this node's place comes from that."""
    if args.world_size or args.base_rank is not None or args.stdout or args.stderr:
        raise wrong_usage("composer's flags cannot be combined with an elastic job's")
    values = {flag: getattr(layout or args, destination(flag)) for flag in _PLACE}
    values |= {
        flag: getattr(args, destination(flag))
        for flag in (*_SHARED, *TORCHRUN_FLAGS, *TORCHRUN_TUNING)
    }
    values["--nproc-per-node"] = (
        layout.nproc if layout else resolve_nproc(args.nproc_per_node or default_nproc)
    )
    if args.shutdown_timeout != Supervision.grace:  # Older torchruns lack the flag.
        values["--shutdown-timeout"] = math.ceil(args.shutdown_timeout)
    switches = [
        flag for flag in ("--standalone", *TORCHRUN_SWITCHES) if vars(args)[destination(flag)]
    ]
    return [f"{flag}={value}" for flag, value in values.items() if value is not None] + switches


def destination(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _routes(args: argparse.Namespace, layout: Layout) -> dict[tuple[int, int], Route]:
    shown = _ranks_filter(args.local_ranks_filter)
    folder = args.log_dir and os.path.join(args.log_dir, f"none_{os.urandom(4).hex()}")
    routes = {}
    for local_rank, rank in enumerate(layout.ranks, layout.first_local_rank):
        redirected = _streams("--redirects", args.redirects, local_rank)
        teed = _streams("--tee", args.tee, local_rank)
        for stream, name in _STREAMS.items():
            if (template := getattr(args, name)) and local_rank:
                file = _filled(f"--{name}", str(template), layout, rank, local_rank)
                routes[rank, stream] = Route(console=False, file=file)
                continue
            is_kept = (redirected | teed) & stream
            is_shown = teed & stream or not redirected & stream
            routes[rank, stream] = Route(
                console=bool(is_shown) and (shown is None or local_rank in shown),
                prefix=f"[{layout.role}{local_rank}]:" if teed & stream else "",
                file=f"{folder}/attempt_{{attempt}}/{local_rank}/{name}.log"
                if folder and is_kept
                else None,
            )
    return routes


def _streams(flag: str, text: str | None, local_rank: int) -> int:
    """`3` is both streams of every rank; `0:1,1:2` is rank 0's first and rank 1's second."""
    if text is None or re.fullmatch("[0-3]", text):
        return int(text or 0)
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise wrong_usage(f"{flag} takes 0 to 3, or pairs such as 0:1,1:3, not {text!r}")
    pairs = (pair.split(":") for pair in text.split(","))
    return next((int(streams) for rank, streams in pairs if int(rank) == local_rank), 0)


def _ranks_filter(text: str | None) -> set[int] | None:
    if text and not re.fullmatch(r"\d+(,\d+)*", text):
        raise wrong_usage(f"--local-ranks-filter takes ranks such as 0,1, not {text!r}")
    return set(map(int, text.split(","))) if text else None


def _filled(flag: str, template: str, layout: Layout, rank: int, local_rank: int) -> str:
    names = {
        "rank": rank,
        "local_rank": local_rank,
        "world_size": layout.world_size,
        "local_world_size": layout.nproc,
        "node_rank": layout.node_rank,
    }
    try:
        return template.format(**names)
    except (KeyError, IndexError, ValueError, AttributeError) as error:
        known = ", ".join(f"{{{name}}}" for name in names)
        raise wrong_usage(f"{flag} {template} may use only {known}") from error
