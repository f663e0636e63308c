"""What the scripts that `make gpu-trial` runs have in common."""

import argparse
import json
import os
from pathlib import Path

import torch

HAS_GPU = torch.cuda.is_available()
LR = 1e-4  # Of each contender.


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--toy", action="store_true", help="sizes that only show that it runs")
    made.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    return made


def report(rows, file):
    """Print each row as it comes, as a table. The file is whole after each, in case one hangs."""
    done = []
    for row in rows:
        if not done or row.keys() != done[-1].keys():
            print(f"\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(_cell, row.values()))} |", flush=True)
        done.append(row)
        if file:
            file.write_text(json.dumps(done))
    return all(row.get("passed", True) for row in done)


def share_one_gpu(rank):
    """NCCL lets ranks share a GPU if it takes them for hosts of their own, joined by loopback."""
    os.environ.update(
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
        NCCL_HOSTID=f"host-{rank}",
        NCCL_IB_DISABLE="1",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
    )


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return str(value)
