"""`trainwright train` as a function.

The command runs as a process of its own. A notebook's kernel has threads, maybe CUDA and no
terminal, so the supervisor could neither fork nor print there.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from trainwright.findings import Finding, Report, TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.storage.errors import invalid

ENDING = "ending.json"

_CALLER = "TRAINWRIGHT_CALLER"
_PR_SET_PDEATHSIG = 1
_PLACE_IN_A_DICT = re.compile(r" \(\S+/trainwright-call-\w+/python\.json:\d+\)")


@dataclass(frozen=True)
class Result:
    report: Report
    """As in report.json, with any warnings. A dry run's has the plan in `extra`."""
    metrics: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The lines of metrics.jsonl."""
    model: str | None = None
    """The exported model's folder or URL. None if the run has paused, or exports nothing."""
    out: Path | None = None
    """The run's folder on this machine."""


def train(
    config: Mapping[str, Any] | str | os.PathLike[str] | None,
    *overrides: str,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Train or resume, as `trainwright train CONFIG OVERRIDES... --out OUT` does.

    `overrides` are that command's words: `key=value`, or flags such as `--nproc-per-node=2`.
    With `--model=ID` and `--data=PATH` among them, `config` is None.
    Raises TrainwrightError if the run is refused or fails.
    """
    if _CALLER in os.environ:
        raise wrong_usage(
            "`train` was called within a run, by a module that the config names",
            'put the call under `if __name__ == "__main__":`, or the classes in another file',
        )
    if wrong := [word for word in overrides if not isinstance(word, str)]:
        raise wrong_usage(f"an override is text, not {wrong[0]!r}", 'write it as "key=value"')
    with ExitStack() as stack:
        inherited = []
        if isinstance(config, Mapping):
            # It may hold secrets, so its file has no name that could outlast this process.
            file = stack.enter_context(TemporaryFile())
            file.write(json.dumps(config, default=_plain, ensure_ascii=False).encode())
            file.flush()
            folder = stack.enter_context(TemporaryDirectory(prefix="trainwright-call-"))
            (config := Path(folder, "python.json")).symlink_to(f"/dev/fd/{file.fileno()}")
            inherited.append(file.fileno())
        elif not isinstance(config, str | os.PathLike | None):
            fix = "give a dict or a file's path, and further files as overrides"
            raise wrong_usage(f"the config is a {type(config).__name__}", fix)
        words = [*([] if config is None else [os.fspath(config)]), *overrides]
        words += [] if out is None else [f"--out={os.fspath(out)}"]
        report = _run(words, stack.enter_context(TemporaryFile()), inherited)
    if report.status == "failed":
        raise _error(report.findings[0])
    if "out" not in report.extra:
        return Result(report)
    folder_of_run, metrics, model = Path(report.extra["out"]), [], None
    with suppress(FileNotFoundError):  # Only the first node is sure to have them.
        metrics = list(map(json.loads, (folder_of_run / "metrics.jsonl").read_text().splitlines()))
        model = json.loads((folder_of_run / ENDING).read_bytes())["model"]
    return Result(report, metrics, model, folder_of_run)


def end_with_caller() -> None:
    """In the command: if `train` started it, save and stop when that process dies."""
    if _CALLER in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _plain(value: object) -> object:
    """For what JSON has no word for."""
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if callable(tolist := getattr(value, "tolist", None)):  # numpy's numbers.
        return tolist()
    raise invalid(
        f"the config holds a {type(value).__name__}, which cannot reach the ranks",
        "use text, numbers, lists and dicts: save a model or data and give its path, and name "
        "code as module:name",
    )


def _run(words: list[str], printed: IO[bytes], inherited: list[int]) -> Report:
    # The ranks import a user's modules from wherever the caller would.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        subprocess.Popen(
            [sys.executable, "-m", "trainwright", "train", "--json", *words],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path, _CALLER: "1"},
            pass_fds=inherited,
            start_new_session=True,  # Or Ctrl-C would reach it twice, which forgoes the save.
            errors="replace",
        ) as command,
        _forwarding_signals(command),
    ):
        for line in command.stderr or ():
            print(line, end="", file=sys.stderr, flush=True)
        command.wait()
    printed.seek(0)
    with suppress(ValueError):
        return Report.from_dict(json.load(printed))
    summary = f"`trainwright train` ended with status {command.returncode}, and gave no report"
    raise TrainwrightError(summary, cause="unknown-failure", fix="see what it printed above")


@contextmanager
def _forwarding_signals(command: subprocess.Popen[str]) -> Iterator[None]:
    """The run saves and ends first, and then a signal to stop has its usual effect here."""
    stops: list[int] = []

    def forward(number: int, _: object) -> None:
        command.send_signal(number)
        stops.extend([number] * (number != signal.SIGUSR1))

    with ExitStack() as undo:
        undo.callback(command.terminate)  # Only after an exception is it still running.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                undo.callback(
                    signal.signal, number, signal.signal(number, forward) or signal.SIG_DFL
                )
        yield
    if stops:
        signal.raise_signal(stops[0])


def _error(finding: Finding) -> TrainwrightError:
    finding = replace(finding, summary=_PLACE_IN_A_DICT.sub("", finding.summary))
    fix, command = next(((each.text, each.command) for each in finding.fixes), ("", None))
    error = TrainwrightError(finding.summary, cause=finding.cause, fix=fix, command=command)
    error.finding = finding
    return error
