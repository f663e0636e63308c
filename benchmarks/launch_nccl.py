"""The guard's verdicts on two ranks of a real NCCL group, or without a GPU, of a gloo one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from trial_support import HAS_GPU, parser, report, share_one_gpu

# What rank 1 does, and the cause that the guard should give.
FAULTS = {
    "nothing": None,
    "raises": "user-exception",
    "exits": "rank-exited-early",
    "stalls": "rank-stalled",
}
STALL_WARN, STALL = 5, 15


def job(fault):
    rank = int(os.environ["RANK"])
    share_one_gpu(rank)
    device = torch.device("cuda:0" if HAS_GPU else "cpu")
    dist.init_process_group("nccl" if HAS_GPU else "gloo")
    values = torch.ones(1024, device=device)
    for step in range(8):
        if (rank, step) == (1, 4):
            if fault == "raises":
                raise ValueError("a fault on request")
            if fault == "exits":
                os._exit(0)
            time.sleep(STALL if fault == "stalls" else 0)
        dist.all_reduce(values)
        assert values[0].item() == 2 ** (step + 1)
    dist.destroy_process_group()


def verdict(fault):
    with tempfile.TemporaryDirectory() as folder:
        # Without --no-check, two ranks on one GPU would be refused.
        flags = ["--standalone", "--nproc-per-node=2", "--no-check", f"--stall-warn={STALL_WARN}"]
        command = [sys.executable, "-m", "trainwright", "run", *flags, f"--run-dir={folder}"]
        start = time.monotonic()
        ended = subprocess.run([*command, __file__, "--job", fault], capture_output=True)
        findings = json.loads(Path(folder, "report.json").read_text())["findings"]
    named = [(each["cause"], each["ranks"]) for each in findings if each["severity"] != "note"]
    is_right = (FAULTS[fault], [1]) in named or not FAULTS[fault]
    return {
        "backend": "nccl" if HAS_GPU else "gloo",
        "rank 1": fault,
        "named": named,
        "seconds": time.monotonic() - start,
        "passed": is_right and (ended.returncode == 0) == (fault in ("nothing", "stalls")),
    }


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--job", choices=FAULTS, help="be a rank")
    options = arguments.parse_args()
    if options.job:
        job(options.job)
    else:
        with ThreadPoolExecutor(len(FAULTS) if HAS_GPU else 1) as pool:
            sys.exit(not report(pool.map(verdict, FAULTS), options.json))
