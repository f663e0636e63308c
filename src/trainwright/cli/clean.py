"""List the segments in /dev/shm that your dead jobs left, and remove them with --yes.

A segment is listed only if it is yours, is named as NCCL, PyTorch, mosaicml-streaming or Python's
multiprocessing name theirs, and no process has it open or mapped.
"""

from __future__ import annotations

import argparse

from trainwright.check.shm import clean


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="remove them")


def main(args: argparse.Namespace) -> int:
    clean(remove=args.yes)
    return 0
