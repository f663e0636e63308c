"""How launchers, shells and schedulers report that a process ended, and what a signal means."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from trainwright.explain.lines import Line
from trainwright.explain.patterns import Patterns, lazy
from trainwright.explain.rule import Role, Rule
from trainwright.findings import Fix
from trainwright.findings.catalogue import CAUSES
from trainwright.findings.fixes import KERNEL_LOG_FIX

# Linux's numbers, wherever the log is read.
SIGHUP, SIGINT, SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGKILL = 1, 2, 4, 6, 7, 8, 9
SIGUSR1, SIGSEGV, SIGUSR2, SIGTERM, SIGXCPU = 10, 11, 12, 15, 24
_NAMES = {
    SIGHUP: ("SIGHUP", "Hangup"),
    SIGINT: ("SIGINT", "Interrupt"),
    SIGILL: ("SIGILL", "Illegal instruction"),
    SIGABRT: ("SIGABRT", "Aborted"),
    SIGBUS: ("SIGBUS", "Bus error"),
    SIGFPE: ("SIGFPE", "Floating point exception"),
    SIGKILL: ("SIGKILL", "Killed"),
    SIGSEGV: ("SIGSEGV", "Segmentation fault"),
    SIGTERM: ("SIGTERM", "Terminated"),
    SIGUSR1: ("SIGUSR1", "User defined signal 1"),
    SIGUSR2: ("SIGUSR2", "User defined signal 2"),
    SIGXCPU: ("SIGXCPU", "CPU time limit exceeded"),
}
_NUMBERS = {name.lower(): number for number, names in _NAMES.items() for name in names}
_SAID = "(?P<name>" + "|".join(said for _, said in _NAMES.values()) + ")"
_CODE = r"(?P<code>-?\d{1,10})\b"
_RANK = r"(?P<rank>\d{1,7})"
_PID = r"(?P<pid>\d{1,10})"
_TRAINS = lazy(r"python|run\b|deepspeed|accelerate|composer|train|\.(py|sh)\b|\$")

REPORTS = Patterns.of(
    # torchrun
    rf"failed \(exitcode: {_CODE}\) local_rank: (?P<local>\d{{1,7}}) \(pid: {_PID}\)",
    rf"^\W*\bexitcode\b *: {_CODE} \(pid: {_PID}\)",
    rf"\bfailed \(exitcode: {_CODE}\)",
    r"\bSignal \d+ \((?P<name>SIG(?!FPE)\w+)\) received by PID",  # SIGFPE has a rule.
    # composer
    rf"Rank {_RANK} crashed with exit code {_CODE}",
    rf"Global rank {_RANK} \(PID {_PID}\) exited with code {_CODE}",
    # deepspeed, torch.multiprocessing, Lightning, subprocess
    rf"exits with return code = {_CODE}",
    rf"process (?P<local>\d{{1,7}}) terminated with "
    rf"(exit code {_CODE}|signal (?P<name>SIG\w+))",
    rf"\[rank: {_RANK}\] Child process with PID {_PID} terminated with code {_CODE}",
    r"died with <Signals\.(?P<name>SIG\w+)",
    rf"(python|torchrun|deepspeed)\b.* returned non-zero exit status {_CODE}",
    # Slurm and MPI
    rf"srun: error: (?P<host>\S+): tasks? (?P<local>[\d,-]+): (Exited with exit code {_CODE}"
    rf"|{_SAID})",
    rf"process rank {_RANK} with PID \d+ on node (?P<host>\S+) exited on signal "
    r"(?P<signal>\d{1,2})",
    r"(Caught|KILLED BY|Fatal) signal:? (?P<signal>\d{1,2})\b",
    # Shells, Python and containers
    rf"Fatal Python error: {_SAID}",
    rf"\bSignal: {_SAID} \(\d+\)",
    r"\*\*\* (?P<name>SIG\w+) received",
    rf"(^|line \d+: +\d+ |^\S*sh: |\d\]\+? +|\]|\] ){_SAID}"
    r"( +\(core dumped\)|$|  +(?P<command>\S.*))",
    r"\d+ (?P<name>Killed|Bus error|Segmentation fault|Illegal instruction) ",
    r"(?P<name>Bus error|Segmentation fault|Illegal instruction) \(core dumped\)",
    r"\b(?P<plain>exited|failed|terminated|finished|ended) with "
    rf"(exit |return )?(code|status):? {_CODE}",
    rf"^\W*\b(exit code|exit status|exitcode|return code)\W{{1,12}}?{_CODE}\W*$",
)


@dataclass(frozen=True, slots=True)
class Exit:
    line: Line
    status: int  # Minus the signal's number, for a process that one ended.
    ranks: tuple[int, ...] = ()
    scope: Literal["global", "local"] = "global"  # Local ones are the launcher's own numbers.
    pid: int | None = None
    host: str | None = None

    @property
    def signal_name(self) -> str | None:
        return _NAMES.get(-self.status, (None,))[0]


def exit_in(line: Line, *, is_exception: bool) -> Exit | None:
    """The failure that `line` reports. An exception's plain status is that of some tool."""
    match = REPORTS.first(line.text)
    fields = {name: value for name, value in match.groupdict().items() if value} if match else {}
    if not fields or (is_exception and "plain" in fields) or not (status := _status(fields)):
        return None
    if status == -SIGTERM and not _TRAINS.search(fields.get("command", "python")):
        return None  # A script ended its own monitor.
    ranks = expanded(fields.get("rank") or fields.get("local") or "")
    if not ranks and "pid" in fields and line.rank is not None:  # Under torchrun's heading.
        ranks = (line.rank,)
    scope: Literal["global", "local"] = "local" if "local" in fields else "global"
    pid = int(fields["pid"]) if "pid" in fields else None
    return Exit(line, status, ranks, scope, pid, fields.get("host"))


def expanded(spans: str) -> tuple[int, ...]:
    """`0-2,5` as (0, 1, 2, 5)."""
    bounds = re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", spans[:100])
    return tuple(n for low, high in bounds for n in range(int(low), int(high or low) + 1)[:64])


def _status(fields: dict[str, str]) -> int:
    if "code" not in fields:
        return -int(fields.get("signal") or _NUMBERS.get(fields["name"].lower(), 0))
    # A shell adds the signal to 128, and a launcher that passes it on takes it from 256.
    code = int(fields["code"])
    return next((-n for n in _NAMES if code in (128 + n, 256 - n) and code != 255), code)


FAILED = Rule(
    "unknown-failure",
    example="train.py exits with return code = 1",
    says="the job failed, and this log does not show why",
    role=Role.FATAL,
    confidence="possible",
)
STOPPED = Rule(
    "terminated-externally",
    example="failed (exitcode: -15) local_rank: 0 (pid: 4127) of binary: /usr/bin/python",
    says="stopped by {signal}, with no error before it",
    role=Role.FATAL,
    confidence="likely",
    alternatives=("host-oom", "node-lost", "disk-full"),
)
CRASHED = Rule(
    "native-crash",
    example="Segmentation fault (core dumped)",
    says="killed by {signal}, a crash in native code",
    role=Role.FATAL,
    alternatives=("process-limit", "extension-abi-mismatch", "driver-mismatch", "gpu-hardware"),
)
DIVIDED = Rule(
    "native-crash",
    example="Floating point exception (core dumped)",
    says="killed by {signal}: native code divided an integer by zero",
    role=Role.FATAL,
    alternatives=CRASHED.alternatives,
    why="the cuBLAS of torch's CUDA 12.1 builds does so in 16-bit matrix products on an H20; "
    "elsewhere, look for a tensor or a batch of size 0",
    fixes=(
        Fix(
            "on an H20, install a torch built for CUDA 12.4 or later, or only its cuBLAS:",
            "pip install nvidia-cublas-cu12==12.4.5.8",
        ),
        *CAUSES["native-crash"].fixes,
    ),
    sources=("https://github.com/huggingface/diffusers/issues/11241",),
)
ABORTED = Rule(
    "native-crash",
    example="Aborted (core dumped)",
    says="aborted (SIGABRT), and this log does not show by what",
    role=Role.FATAL,
    confidence="possible",
    alternatives=(
        "rank-stalled",
        "device-assert",
        "gpu-hardware",
        "gpu-arch-unsupported",
        "gpu-oom",
    ),
    step=Fix("find what that rank printed just before: an abort nearly always says why"),
)
BUS_ERROR = Rule(
    "shm-exhausted",
    example="Bus error (core dumped)",
    says="killed by SIGBUS: it touched mapped memory that had no room or no file behind it",
    role=Role.FATAL,
    confidence="possible",
    alternatives=("data-corrupt", "disk-full"),
    step=Fix("where the job runs, see whether /dev/shm is small, such as 64M:", "df -h /dev/shm"),
)
KILLED = Rule(
    "host-oom",
    example="failed (exitcode: -9) local_rank: 1 (pid: 4127) of binary: /usr/bin/python",
    says="killed by SIGKILL, and the log does not show who sent it",
    role=Role.FATAL,
    confidence="possible",
    alternatives=("terminated-externally",),
    step=KERNEL_LOG_FIX,
)
BY_SIGNAL = {
    SIGBUS: BUS_ERROR,
    SIGKILL: KILLED,
    SIGABRT: ABORTED,
    SIGFPE: DIVIDED,
    **dict.fromkeys((SIGSEGV, SIGILL), CRASHED),
    **dict.fromkeys((SIGTERM, SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGXCPU), STOPPED),
}
