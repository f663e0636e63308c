"""Show where every rank of a running job is, with equal stacks grouped.

trainwright stacks [RUN_DIR]     a job that `trainwright run` started
trainwright stacks --pid PID     any other: give its launcher, or one of its ranks
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trainwright.cli.flags import positive_int
from trainwright.findings.errors import wrong_usage
from trainwright.findings.report import show
from trainwright.launch.review import stacks_around, stacks_in
from trainwright.launch.run_dir import DEFAULT_PARENT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    newest = f"default: the latest in {DEFAULT_PARENT}/"
    parser.add_argument("run_dir", nargs="?", type=Path, metavar="RUN_DIR", help=newest)
    parser.add_argument("--pid", type=positive_int, help="of a job started without the guard")
    parser.add_argument("--json", action="store_true", help="print one report as JSON")


def main(args: argparse.Namespace) -> int:
    if args.pid and args.run_dir:
        raise wrong_usage("give either RUN_DIR or --pid")
    stacks = stacks_around(args.pid) if args.pid else stacks_in(args.run_dir)
    print(stacks.report().to_json() if args.json else stacks)
    for finding in () if args.json else stacks.findings:
        print(flush=True)
        show(finding, sys.stdout)
    return 0
