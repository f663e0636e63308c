"""All that only a GPU can show, on one card, offline and within 8 minutes, into one JSON file.

Without a GPU the same code runs at toy size. Each part is a process of its own, so one that fails
or hangs costs only its own results.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch
from trial_support import HAS_GPU

ROOT = Path(__file__).parents[1]
PACKAGES = {"torch", "transformers", "accelerate", "peft", "triton", "liger-kernel", "flash-attn"}
# Each part's script, and its seconds. Those of a stage run together; timed ones run alone.
STAGES = [
    ({"tests": None, "guard": "launch_nccl.py"}, 110),
    ({"kernels": "train_kernels.py"}, 35),
    ({"memory": "train_memory.py"}, 90),
    ({"pretraining": "train_pretrain.py"}, 115),
    ({"finetuning": "train_finetune.py"}, 115),
]


def command(script, results):
    if script:
        toy = [] if HAS_GPU else ["--toy"]
        return [sys.executable, ROOT / "benchmarks" / script, "--json", results, *toy]
    # Other files import packages that such a machine need not have.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    workers = f"--numprocesses={min(8, os.cpu_count() // 2) if HAS_GPU else 0}"
    return [sys.executable, "-m", "pytest", "-m", "gpu", workers, f"--junitxml={results}", *files]


def test_rows(results):
    for case in ElementTree.parse(results).iter("testcase"):
        outcome = next(iter(case), None)
        said = "passed" if outcome is None else f"{outcome.tag}: {outcome.get('message')}"[:2000]
        yield {"test": case.get("name"), "seconds": float(case.get("time")), "outcome": said}


def run_part(name, script, seconds):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "TMPDIR": folder}
        with log.open("w") as output:
            process = psutil.Popen(
                command(script, results), cwd=ROOT, env=env, stdout=output, stderr=output
            )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            status = f"stopped after {seconds:.0f} s"
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        rows = []
        with suppress(OSError, ValueError, ElementTree.ParseError):
            rows = json.loads(results.read_text()) if script else list(test_rows(results))
        said = log.read_text(errors="replace")[-6000:]
    print(f"== {name}: {status}\n{said}", flush=True)
    part = {"status": status, "seconds": round(time.monotonic() - start), "rows": rows}
    return part if status == "passed" else {**part, "output": said}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-trial.json"))
    parser.add_argument("--only", nargs="+", choices=[name for s, _ in STAGES for name in s])
    options = parser.parse_args()
    versions = {each.name.replace("_", "-"): each.version for each in distributions()}
    trial = {
        "device": torch.cuda.get_device_name() if HAS_GPU else "cpu",
        "versions": {name: versions[name] for name in sorted(PACKAGES & versions.keys())},
        "parts": {},
    }
    start, allowed = time.monotonic(), 0
    for parts, seconds in STAGES:
        allowed += seconds if HAS_GPU else 10 * seconds  # What a stage leaves goes to the next.
        left = start + allowed - time.monotonic()
        with ThreadPoolExecutor() as pool:
            chosen = [name for name in parts if name in (options.only or parts)]
            running = {name: pool.submit(run_part, name, parts[name], left) for name in chosen}
        trial["parts"] |= {name: future.result() for name, future in running.items()}
        trial["seconds"] = round(time.monotonic() - start)
        options.out.write_text(json.dumps(trial, indent=2) + "\n")
    failed = [name for name, part in trial["parts"].items() if part["status"] != "passed"]
    print(f"Wrote {options.out}. Failed: {', '.join(failed) or 'nothing'}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
