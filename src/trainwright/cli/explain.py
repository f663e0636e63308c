"""Find the root cause in a training log, or say that the log does not show it.

Give all the output of one job together: files (plain, gzip, bzip2 or xz), folders of logs, or
the run directories of its nodes. With no argument, the log is read from standard input.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from trainwright.explain import explain_files
from trainwright.findings import Platform, Report, TrainwrightError
from trainwright.findings.catalogue import CAUSES, fixes_for
from trainwright.findings.render import show
from trainwright.findings.text import did_you_mean
from trainwright.storage.location import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="*", metavar="FILE|DIR|-", help="the job's output")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--cause", metavar="NAME", help="print this cause's page instead")


def main(args: argparse.Namespace) -> int:
    if args.cause is not None:
        _print_cause(args.cause, as_json=args.json)
        return 0
    if not args.logs and sys.stdin.isatty():
        raise TrainwrightError(
            "name a log, or pipe one in",
            cause="wrong-usage",
            fix="to paste one, give `-` and end with Ctrl-D:",
            command="trainwright explain -",
        )
    logs = [str(local_path(name, "`explain`")) for name in args.logs] or ["-"]
    report = _review(logs) or explain_files(logs)
    if args.json:
        print(report.to_json())
    else:
        show(report, sys.stdout)
    return 0


def _review(names: list[str]) -> Report | None:
    """The launcher's verdict, if these are its run directories: it saw more than the logs show."""
    folders = [Path(name) for name in names]
    if not all(folder.is_dir() for folder in folders):
        return None
    from trainwright import launch

    if len(folders) == 1 and all(map(launch.is_run_dir, folders[0].iterdir())):
        folders = launch.latest_run(folders[0]) or folders
    return launch.review(folders) if all(map(launch.is_run_dir, folders)) else None


def _print_cause(name: str, *, as_json: bool) -> None:
    from trainwright.explain.pages import page

    if (cause := CAUSES.get(name.lower().replace("_", "-"))) is None:
        raise TrainwrightError(
            f"there is no cause named {name!r}{did_you_mean(name, CAUSES)}",
            cause="wrong-usage",
            fix=f"choose one of: {', '.join(CAUSES)}",
        )
    if as_json:
        fixes = [asdict(fix) for fix in fixes_for(cause.name, Platform.UNKNOWN)]
        texts = {"title": cause.title, "why": cause.why, "details": cause.details}
        about = {"name": cause.name, **texts, "fixes": fixes}
        print(json.dumps(Report(extra={"cause": about}).to_dict(), indent=2))
    else:
        print(page(cause, width=min(shutil.get_terminal_size().columns, 100)), end="")
