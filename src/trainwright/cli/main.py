"""Find the subcommand, run it, and turn a user's problem into a message and an exit status.

A subcommand is the module `trainwright.cli.NAME`, with `add_arguments(parser)` and
`main(args) -> int`. Its docstring is its help. It is imported only when it is asked for.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import io
import os
import shlex
import signal
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from trainwright import __version__
from trainwright.cli.flags import Parser
from trainwright.findings import Finding, Fix, Report, TrainwrightError
from trainwright.findings.errors import from_os_error, wrong_usage
from trainwright.findings.report import show
from trainwright.findings.text import did_you_mean

GUARD = {
    "check": "find what would make a job fail on this machine, before it does",
    "run": "launch a job as torchrun would, and say why it crashes or hangs",
    "explain": "find the root cause in a training log",
    "status": "show how each rank of a job is doing, and what is wrong",
    "history": "list past runs, the time they lost, and the hosts to avoid",
    "stacks": "show where every rank of a running job is",
    "clean": "list shared-memory segments that dead jobs left",
}
STACK = {
    "prepare": "turn documents into tokenized shards",
    "peek": "show a dataset's columns, counts and first batches",
    "verify": "check every file of a dataset or a checkpoint",
    "train": "pretrain or finetune a causal language model",
    "export": "write a checkpoint as a Hugging Face model",
    "eval": "score models on held-out data and on tasks",
    "generate": "continue or answer prompts with a model",
    "chat": "talk to a model",
    "demo": "prepare, train and diagnose a small job, with no download",
}
COMMANDS = GUARD | STACK

_HELP_WIDTH = 78


def program() -> int:
    """`main`, for a process of its own."""
    status = main()
    if sys.argv[1:2] == ["run"]:  # Python's shutdown would be a fifteenth of its CPU time.
        with contextlib.suppress(OSError, AttributeError):
            sys.stderr.flush()
        os._exit(status)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    _tolerate_any_stdout()
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:  # Standard output is full, or its reader left, as `head` does.
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            show(from_os_error(error).finding)
        return 1


def _tolerate_any_stdout() -> None:
    """It may be closed, or unable to spell a path or a sample."""
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _run(words: list[str]) -> int:
    if words[1:] and words[0] == "help":
        words = [words[1], "--help"]
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0 if words else 2
    name, *arguments = words
    if name == "--version":
        print(f"trainwright {__version__}")
        return 0
    if name in ("run", "explain"):  # Their imports never die, and the collector would walk them.
        gc.set_threshold(100_000)
    args = argparse.Namespace(json="--json" in arguments and name != "run")
    try:
        args = parse(name, arguments)
        return int(args.main(args))
    except BrokenPipeError:
        raise
    except OSError as error:
        sys.stdout.flush()  # If that is what failed, `main` says so once.
        finding = from_os_error(error).finding
    except TrainwrightError as error:
        finding = error.finding
    return _fail(finding, name, as_json=getattr(args, "json", False))


def parse(name: str, arguments: list[str]) -> argparse.Namespace:
    if name.startswith("-"):
        raise wrong_usage(f"a command must come first, before {name}")
    if name.endswith(".py") or name == "torchrun":
        job = arguments if name == "torchrun" else [name, *arguments]
        raise TrainwrightError(
            f"unknown command {name}",
            cause="wrong-usage",
            fix="to launch a job:",
            command=shlex.join(["trainwright", "run", *job]),
        )
    if name not in COMMANDS:
        raise wrong_usage(f"unknown command {name}{did_you_mean(name, COMMANDS)}")
    if sys.platform != "linux" and name != "explain":
        raise TrainwrightError(
            f"`trainwright {name}` needs Linux; only `explain` works on this system",
            cause="wrong-usage",
            fix="run it on the machine that trains, or in a Linux container",
        )
    command = importlib.import_module(f"trainwright.cli.{name}")
    parser = Parser(
        prog=f"trainwright {name}",
        description=_reflowed(command.__doc__ or ""),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(main=command.main)
    command.add_arguments(parser)
    return parser.parse(arguments, passes_through=getattr(command, "PASSES_THROUGH", False))


def _fail(finding: Finding, name: str, *, as_json: bool) -> int:
    is_usage = finding.cause == "wrong-usage"
    if is_usage and not finding.fixes:
        usage = f"trainwright {name} --help" if name in COMMANDS else "trainwright --help"
        finding = replace(finding, fixes=(Fix("see the usage:", usage),))
    if as_json:
        print(Report.of([finding]).to_json())
    else:
        show(finding)
    return 2 if is_usage else 1


def _reflowed(description: str) -> str:
    """Prose is wrapped for a narrow terminal, and examples stay as they are."""
    return "\n\n".join(
        part
        if part.startswith((" ", "trainwright "))
        else textwrap.fill(part, _HELP_WIDTH, break_on_hyphens=False)
        for part in description.split("\n\n")
    )


def _overview() -> str:
    def listed(commands: dict[str, str]) -> str:
        return "\n".join(f"  {name:9}{purpose}" for name, purpose in commands.items())

    return (
        "usage: trainwright COMMAND [ARG...]\n\n"
        "Training starts, or you get a specific error.\n\n"
        f"The guard, for any PyTorch job:\n{listed(GUARD)}\n\n"
        f"The stack:\n{listed(STACK)}\n\n"
        "`trainwright COMMAND --help` describes one."
    )
