"""Find the root cause in a training log, or say that the log does not show it.

Give all the output of one job together: files (plain, gzip, bzip2 or xz), folders of logs, or
the run directories of its nodes. With no argument, the log is read from standard input.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trainwright.explain import explain_files
from trainwright.findings import TrainwrightError
from trainwright.findings.report import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="*", type=Path, metavar="FILE|DIR|-", help="the job's output")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--cause", metavar="NAME", help="print this cause's page instead")


def main(args: argparse.Namespace) -> int:
    if args.cause is not None:
        from trainwright.explain.pages import describe

        print(describe(args.cause, as_json=args.json), end="")
        return 0
    if not args.logs and sys.stdin.isatty():
        raise TrainwrightError(
            "name a log, or pipe one in",
            cause="wrong-usage",
            fix="to paste one, give `-` and end with Ctrl-D:",
            command="trainwright explain -",
        )
    report = None
    if args.logs and all(map(Path.is_dir, args.logs)):
        from trainwright.launch.review import review

        report = review(args.logs)  # The launcher saw more than its logs show.
    report = report or explain_files(map(str, args.logs or ["-"]))
    if args.json:
        print(report.to_json())
    else:
        show(report, sys.stdout)
    return 0
