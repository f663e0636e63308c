"""Show where every rank of a running job is, with equal stacks grouped."""

from __future__ import annotations

import argparse
from pathlib import Path

from trainwright.launch.review import stacks_in
from trainwright.launch.run_dir import DEFAULT_PARENT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    newest = f"default: the latest in {DEFAULT_PARENT}/"
    parser.add_argument("run_dir", nargs="?", type=Path, metavar="RUN_DIR", help=newest)


def main(args: argparse.Namespace) -> int:
    print(stacks_in(args.run_dir))
    return 0
