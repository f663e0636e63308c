"""Which ranks this node starts: from flags, else from Slurm, else from composer's variables."""

from __future__ import annotations

import argparse
import os
import re
import socket
import subprocess
from contextlib import suppress
from os import environ
from typing import NamedTuple

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.findings.text import format_ranks
from trainwright.host.gpus import visible_gpu_count
from trainwright.host.network import TORCHRUN_PORT
from trainwright.launch.job import Layout

_MOST_RANKS_A_NODE = 4096
# Steps from this number up are Slurm's own: the batch script, the interactive shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def layout_from(args: argparse.Namespace, default_nproc: str) -> Layout:
    step = None if args.standalone else read_step()
    if args.standalone:
        layout = _standalone(args, default_nproc)
    elif _is_for_composer(args, step):
        layout = _as_composer(args)
    elif step and args.nnodes is None and step.tasks > step.nodes:
        layout = _one_rank_a_task(args, step)
    else:
        layout = _as_torchrun(args, default_nproc, step)

    if layout.base_rank + layout.nproc > layout.world_size:
        raise wrong_usage(
            f"this node would start {format_ranks(layout.ranks)} of a job of "
            f"{layout.world_size}; the first node has --node-rank 0"
        )
    address, port = args.master_addr, args.master_port
    if not args.standalone:
        port = port or _number("MASTER_PORT")
    if layout.nproc < layout.world_size:
        address = address or environ.get("MASTER_ADDR") or (step and address_of(step.first_host))
        port = port or (step.port if step else TORCHRUN_PORT)
    return layout._replace(
        master_addr=address or "127.0.0.1", master_port=port or None, role=args.role
    )


def resolve_nproc(text: str) -> int:
    if re.fullmatch(r"\d{1,9}", text) and 0 < int(text) <= _MOST_RANKS_A_NODE:
        return int(text)
    if text not in ("gpu", "cpu", "auto"):
        raise wrong_usage(
            f"--nproc-per-node takes 1 to {_MOST_RANKS_A_NODE}, gpu, cpu or auto, not {text!r}"
        )
    gpus = 0 if text == "cpu" else visible_gpu_count()
    if text == "gpu" and not gpus:
        raise TrainwrightError(
            "--nproc-per-node gpu finds no GPU",
            cause="gpu-not-visible",
            fix="see why with `trainwright check`, or give a number to run on CPUs",
        )
    return gpus or len(os.sched_getaffinity(0))


def node_range(text: str) -> tuple[int, int]:
    """The least and the most nodes that `--nnodes` allows."""
    if match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if 0 < least <= most:
            return least, most
    raise wrong_usage(f"--nnodes takes a number above 0, or MIN:MAX, not {text!r}")


def _standalone(args: argparse.Namespace, default_nproc: str) -> Layout:
    layout = Layout.single_node(resolve_nproc(args.nproc_per_node or default_nproc))
    for name in ("nnodes", "node_rank", "world_size", "base_rank"):
        value = getattr(args, name)
        if name in args.given and set(str(value).split(":")) != {str(getattr(layout, name))}:
            raise wrong_usage(f"{args.given[name]} {value} does not fit --standalone's one node")
    return layout


def _as_torchrun(args: argparse.Namespace, default_nproc: str, step: Step | None) -> Layout:
    nnodes, _ = node_range(args.nnodes or str(step.nodes if step else 1))
    nproc = resolve_nproc(args.nproc_per_node or str((step and step.gpus) or default_nproc))
    node_rank = args.node_rank
    if node_rank is None:
        node_rank = step.node if step and nnodes > 1 else 0
    return Layout(
        nproc=nproc,
        world_size=nnodes * nproc,
        base_rank=node_rank * nproc,
        nnodes=nnodes,
        node_rank=node_rank,
    )


def _one_rank_a_task(args: argparse.Namespace, step: Step) -> Layout:
    if args.nproc_per_node not in (None, "1"):
        raise wrong_usage(
            f"srun starts {step.tasks} tasks on {step.nodes} nodes, and each would start "
            f"{args.nproc_per_node} ranks; give srun --ntasks-per-node=1, or drop --nproc-per-node"
        )
    return Layout(
        world_size=step.tasks,
        base_rank=step.task,
        nnodes=step.nodes,
        node_rank=step.node,
        first_local_rank=step.local_task,
        local_world_size=step.local_tasks,
    )


def _is_for_composer(args: argparse.Namespace, step: Step | None) -> bool:
    """The flags say whose command it is: composer reads these variables, and torchrun does not."""
    if args.world_size is not None or args.base_rank is not None:
        return True
    is_short = args.given.get("nproc_per_node") in ("-n", "--nproc")
    is_for_torchrun = args.nnodes is not None or (args.nproc_per_node and not is_short)
    if is_for_torchrun or "LOCAL_RANK" in environ:  # Inside a rank, they are another job's.
        return False
    if step:  # A batch script may export WORLD_SIZE for the ranks' own use.
        return "WORLD_SIZE" in environ and ("NODE_RANK" in environ or "BASE_RANK" in environ)
    return bool(environ.get("WORLD_SIZE") or environ.get("LOCAL_WORLD_SIZE"))


def _as_composer(args: argparse.Namespace) -> Layout:
    given = args.nproc_per_node or environ.get("LOCAL_WORLD_SIZE")
    nproc = resolve_nproc(given) if given else visible_gpu_count() or 1
    is_one_node = environ.get("WORLD_SIZE") == environ.get(
        "LOCAL_WORLD_SIZE"
    )  # Then -n resizes it.
    world_size = args.world_size or (not is_one_node and _number("WORLD_SIZE")) or nproc
    node_rank = _number("NODE_RANK") if args.node_rank is None else args.node_rank
    base_rank = _number("BASE_RANK") if args.base_rank is None else args.base_rank
    if base_rank is None and node_rank is None and world_size > nproc:
        raise wrong_usage(
            f"a world of {world_size} with {nproc} on this node needs --node-rank or --base-rank",
            "add one; or to ignore WORLD_SIZE, as torchrun does, give --nproc-per-node",
        )
    is_uneven = world_size > nproc and (world_size % nproc or (base_rank or 0) % nproc)
    if is_uneven and None in (base_rank, node_rank):
        raise wrong_usage(
            f"a world of {world_size} does not divide into nodes of {nproc}",
            "give both --node-rank and --base-rank",
        )
    base_rank = (node_rank or 0) * nproc if base_rank is None else base_rank
    return Layout(
        nproc=nproc,
        world_size=world_size,
        base_rank=base_rank,
        nnodes=-(-world_size // nproc),
        node_rank=base_rank // nproc if node_rank is None else node_rank,
    )


def _number(name: str) -> int | None:
    text = environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise wrong_usage(f"the variable {name} must be a whole number, not {text!r}")
    return int(text) if text else None


class Step(NamedTuple):
    """One `srun`, as one of its tasks sees it."""

    task: int
    tasks: int
    local_task: int
    local_tasks: int
    node: int
    nodes: int
    first_host: str
    port: int
    gpus: int | None


def is_in_step() -> bool:
    """A batch script and a shell under `srun --pty` have such variables too, but run only once."""
    step = environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ


def read_step() -> Step | None:
    if not is_in_step():
        return None

    def number(*names: str, default: int = 0) -> int:
        return next((int(environ[name]) for name in names if name in environ), default)

    try:
        nodes = number("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", default=1)
        tasks = number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=nodes)
        node = number("SLURM_NODEID")
        per_node = environ.get("SLURM_STEP_TASKS_PER_NODE") or f"{-(-tasks // nodes)}(x{nodes})"
        hosts = (
            environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or "127.0.0.1"
        )
        return Step(
            task=number("SLURM_PROCID"),
            tasks=tasks,
            local_task=number("SLURM_LOCALID"),
            local_tasks=_expand_counts(per_node)[node],
            node=node,
            nodes=nodes,
            first_host=first_host(hosts),
            # Below the range from which the kernel gives out ports.
            port=15000 + (number("SLURM_JOB_ID") * 8 + number("SLURM_STEP_ID")) % 15000,
            gpus=number("SLURM_GPUS_ON_NODE") or None,
        )
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise TrainwrightError(
            f"Slurm's variables do not describe a job step: {error}",
            cause="launch-env-missing",
            fix="give --nnodes, --node-rank and --master-addr, or --standalone",
        ) from error


def slurm_job_id() -> str | None:
    parts = [environ.get("SLURM_JOB_ID"), environ.get("SLURM_STEP_ID")]
    return ".".join(filter(None, parts)) if parts[0] else None


def address_of(node: str) -> str:
    """A node's name in Slurm need not be one that resolves."""
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(
            ["scontrol", "show", "node", node], capture_output=True, text=True, timeout=10
        )
        if address := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return address[1]
    # A container has no scontrol. Under sbatch, srun runs on the first node.
    if "SLURM_LAUNCH_NODE_IPADDR" in environ:
        try:
            socket.getaddrinfo(node, None)
        except OSError:
            return environ["SLURM_LAUNCH_NODE_IPADDR"]
    return node


def first_host(hosts: str) -> str:
    """`gpu[03-07,11],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _expand_counts(counts: str) -> list[int]:
    """`2(x3),1` gives 2, 2, 2, 1."""
    pairs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in pairs for _ in range(int(times or 1))]
