"""Start `trainwright run` on a script, in the foreground or beside the test."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support import TRAINWRIGHT, read_report, trainwright

JOBS = Path(__file__).parent / "jobs"
SHAPES = JOBS / "shapes.py"
FAST = {"TRAINWRIGHT_CLOCK_SPEED": "3"}
PRELUDE = """\
import os, signal, subprocess, sys, time
from pathlib import Path
RANK = int(os.environ.get("RANK", -1))
def ready(name=None, pid=os.getpid()):
    Path(f"ready{RANK}.tmp").write_text(str(pid))
    os.rename(f"ready{RANK}.tmp", name or f"ready{RANK}")
def after(name):
    while not Path(name).exists():
        time.sleep(0.02)
"""


def needs_torch(least, what):
    release = version("torch") if find_spec("torch") else "0.0"
    installed = tuple(map(int, release.split(".")[:2]))
    return pytest.mark.skipif(installed < least, reason=f"this torch has no {what}")


needs_recorder = needs_torch((2, 8), "Flight Recorder for gloo")
needs_imports_without_shm = pytest.mark.skipif(
    Path(sys.prefix, "lib/libomp.so").exists(),
    reason="conda's torch and numpy load LLVM's OpenMP, which dies in a full /dev/shm",
)


def needs_package(name):
    return pytest.mark.skipif(find_spec(name) is None, reason=f"needs {name}")


def script(folder, body):
    path = folder / "job.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def run(folder, *arguments, **options):
    return trainwright("run", "--run-dir", "run", *arguments, cwd=folder, **options)


@contextmanager
def started(folder, *arguments, run_dir="run", name="console", env=None):
    with open(folder / name, "wb") as console:
        launcher = subprocess.Popen(
            [*TRAINWRIGHT, "run", "--run-dir", run_dir, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
        )
    try:
        yield launcher
    finally:
        launcher.kill()
        launcher.wait()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def pid_in(path):
    wait_for(path.exists)
    return int(path.read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cause_of(folder, run_dir="run"):
    return read_report(folder / run_dir)["findings"][0]


def verdict_of(folder, run_dir="run"):
    finding = cause_of(folder, run_dir)
    return finding["cause"], finding["ranks"]


def seen(finding):
    return "\n".join(item["text"] for item in finding["evidence"])


def line_of(path, text):
    """`name.py:N` for the first line that holds `text`."""
    lines = Path(path).read_text().splitlines()
    return f"{Path(path).name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"
