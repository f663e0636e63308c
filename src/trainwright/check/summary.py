"""What was read of the machine, in words: for a terminal, and as Markdown for a bug report."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from trainwright import __version__
from trainwright.check.gpus import dotted, name_gpus
from trainwright.check.job import PlannedJob, job_links
from trainwright.check.shm import shm_free
from trainwright.findings import Report
from trainwright.findings.secrets import is_secret_name
from trainwright.findings.text import (
    MASK,
    counted,
    format_bytes,
    format_speed,
    mask_secrets,
    printable,
)
from trainwright.host import Host
from trainwright.host.gpus import Link
from trainwright.host.limits import Limit

_PACKAGES = re.compile(
    r"torch.*|pytorch-.*|nvidia-.*|cuda-.*|.*triton|numpy|transformers|tokenizers|datasets|peft|trl"
    r"|accelerate|deepspeed|lightning|flash-attn.*|xformers|bitsandbytes|apex|transformer-engine.*"
    r"|safetensors|huggingface-hub|mosaicml.*|composer|llm-foundry|megatron.*|ray|pyarrow"
)
_VARIABLES = re.compile(
    r"(?:NCCL|GLOO|TORCH|PYTORCH|CUDA|NVIDIA|OMP|MKL|FI|UCX|HF|TRAINWRIGHT)_.*|LD_LIBRARY_PATH"
    r"|LD_PRELOAD|TMPDIR|(?:LOCAL_)?(?:RANK|WORLD_SIZE)|MASTER_PORT"
)


def summarize(host: Host) -> dict[str, str]:
    """One line a subject."""
    return {label: _clean(text) for label, text in _rows(host)}


def summarize_probe(report: Report) -> dict[str, str]:
    if not (probe := report.extra.get("probe")):
        return {}
    parts = [f"{counted(probe['ranks'], 'rank')} on {probe['backend']}"]
    parts += [f"with {name}={value}" for name, value in probe["settings"].items()]
    parts.append("every value right" if probe["passed"] else "failed")
    if speed := probe["bus_bytes_per_second"]:
        parts.append(f"all-reduce at {format_speed(speed)}")
    parts += [f"via {name}" for name in probe["transports"]]
    rows = {"probe": ", ".join(parts), "slowest node": probe["slowest_node"]}
    return {label: _clean(text) for label, text in rows.items() if text}


def environment(host: Host) -> dict[str, dict[str, str]]:
    """What maintainers ask for, by section, with secrets and the home folder's name removed."""
    packages = host.install.packages if host.install else {}
    variables = {
        name: MASK if is_secret_name(name) else _clean(value)
        for name, value in sorted(host.env.items())
        if _VARIABLES.fullmatch(name)
    }
    return {
        "machine": {"trainwright": __version__, "OS": _operating_system(), **summarize(host)},
        "packages": {
            name: packages[name] for name in sorted(packages) if _PACKAGES.fullmatch(name)
        },
        "variables": variables,
    }


def markdown(host: Host, report: Report) -> str:
    sections = environment(host) | {
        "probe": summarize_probe(report),
        "findings": {
            f"{number}. {finding.severity}[{finding.cause}]": _clean(finding.summary)
            for number, finding in enumerate(report.findings, 1)
        },
    }
    return "\n\n".join(
        f"### {title.capitalize()}\n\n| Name | Value |\n|---|---|\n"
        + "\n".join(f"| {_code(name)} | {_code(value)} |" for name, value in rows.items())
        for title, rows in sections.items()
        if rows
    )


def _code(text: str) -> str:
    """A table cell in which nothing is markup."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    cell = " ".join(printable(text).split()).replace("|", r"\|")
    return f"{fence} {cell} {fence}" if len(fence) > 1 else f"`{cell}`" if cell else ""


def _clean(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text) if home else text
    return mask_secrets(printable(text))


def _rows(host: Host) -> Iterator[tuple[str, str]]:
    yield "platform", host.platform.value
    if host.install:
        yield "python", f"{host.install.version} ({host.install.python})"
        yield "torch", _torch(host)
    yield from _gpu_rows(host)
    quota = f", with a quota of {host.cgroup.cpu_quota:g}" if host.cgroup.cpu_quota else ""
    yield "CPU", counted(host.cpus, "core") + quota
    if host.memory:
        total = min(host.memory.total, host.cgroup.memory_limit or math.inf)
        cgroup = " (the cgroup's limit)" if total < host.memory.total else ""
        yield "memory", _room(host.memory_left, total) + cgroup
    if host.shm:
        yield "/dev/shm", _room(shm_free(host), host.shm.disk.size)
    for disk in host.disks:
        yield f"{disk.role} folder", f"{_room(disk.free, disk.size)} ({disk.path})"
    yield "open files", _limit(host.limits.open_files, "{:,}".format)
    yield "locked memory", _limit(host.limits.memlock, format_bytes)
    tasks = f"; {host.cgroup.tasks_limit:,} in the cgroup" if host.cgroup.tasks_limit else ""
    yield "processes", _limit(host.limits.processes, "{:,}".format) + tasks
    if host.rdma_devices:
        yield "RDMA", ", ".join(host.rdma_devices)


def _room(free: float, size: float) -> str:
    return f"{format_bytes(free)} free of {format_bytes(size)}" if size else "no size limit"


def _limit(limit: Limit, words: Callable[[float], str]) -> str:
    soft, hard = ("unlimited" if n == math.inf else words(n) for n in (limit.soft, limit.hard))
    return soft if soft == hard else f"{soft} (hard limit {hard})"


def _torch(host: Host) -> str:
    if (torch := host.torch) is None:
        return "not installed"
    parts = {"CUDA": dotted(torch.cuda or ()), "NCCL": dotted(torch.nccl or ()), "ROCm": torch.hip}
    return ", ".join([torch.version, *(f"{name} {v}" for name, v in parts.items() if v)])


def _gpu_rows(host: Host) -> Iterator[tuple[str, str]]:
    driver, gpus = host.driver, host.gpus
    if "the GPUs" in host.unchecked:
        yield "GPUs", "not checked"
    elif driver is None or driver.error:
        yield "GPUs", f"none ({driver.error if driver else 'no NVIDIA driver'})"
    else:
        parts = [name_gpus(gpus) or "none visible"]
        parts += [format_bytes(gpu.memory_total) for gpu in gpus if gpu.memory_total]
        parts += [f"capability {dotted(gpu.capability)}" for gpu in gpus if gpu.capability]
        yield "GPUs", ", ".join(dict.fromkeys(parts))
        if links := job_links(host, PlannedJob(nproc=len(gpus))):
            paths = set(map(_link, links))
            yield "GPU links", ", ".join(sorted(paths))
        yield "driver", f"{driver.version} (CUDA {dotted(driver.cuda or ()) or 'unknown'})"


def _link(link: Link) -> str:
    if link.p2p is False:
        return "no peer-to-peer"
    return "NVLink" if link.path == "NVL" else f"PCIe ({link.path or 'path unknown'})"


def _operating_system() -> str:
    name = "Linux"
    with suppress(OSError):
        name = platform.freedesktop_os_release().get("PRETTY_NAME", name)
    return f"{name}, kernel {os.uname().release}, {os.uname().machine}"
