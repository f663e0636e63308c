"""The process of one rank: `python -m trainwright.train.rank OUT`."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from trainwright.checkpoints.bucket import bucket_of
from trainwright.config import load
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.launch import report_failure, report_finding
from trainwright.train.signals import Requests
from trainwright.train.supervise import NEEDS_GPU, RESOLVED_CONFIG, UNCLAIMED, claimed


def run(out: Path, requests: Requests) -> NoReturn:
    """Exits without tearing the interpreter down, which a gloo thread that is busy can abort."""
    # Inductor's pool of compilers needs a semaphore in /dev/shm.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        status = _train(out, requests)
    except Exception as error:
        print_crash(error)
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _train(out: Path, requests: Requests) -> int:
    # Imported late, so that a signal during these seconds is already handled. They make about a
    # million objects that never die, which the collector would otherwise walk again and again.
    gc.disable()
    import torch

    from trainwright.train.divergence import Diverged
    from trainwright.train.mesh import World
    from trainwright.train.session import conclude, stopped, train_rank

    gc.freeze()
    gc.enable()
    try:
        config = load(out / RESOLVED_CONFIG)
        world = World.join(needs_gpu=NEEDS_GPU in os.environ)
        _quiet_transformers(leads=world.leads)
        claims = world.leads and UNCLAIMED in os.environ
        with claimed(out, bucket_of(config.out)) if claims else nullcontext():
            ending = train_rank(config, out, world, requests)
            world.leave()
            if world.leads:
                conclude(config, out, ending)
    except TrainwrightError as error:
        report_failure(error)
    except Diverged as error:
        report_finding(error.finding)
    except torch.OutOfMemoryError as error:
        report_failure(_out_of_memory(error))
    except OSError as error:
        if error.filename is None:
            raise
        report_failure(from_os_error(error))
    else:
        if ending.stop_signal:
            report_finding(stopped(ending, world))
        return 128 + ending.stop_signal if ending.stop_signal else 0
    return 1


def _quiet_transformers(*, leads: bool) -> None:
    """Rank 0 warns for all, and draws progress bars only on a terminal."""
    from transformers import logging

    if not (leads and sys.stderr.isatty()):
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if not leads:
        logging.set_verbosity_error()  # type: ignore[no-untyped-call]


def print_crash(error: Exception) -> None:
    """A rank that only lost a peer keeps to one line: the peer's own message is what matters."""
    from trainwright.explain import is_aftermath

    line = f"{type(error).__name__}: {error}".splitlines()[0]
    if is_aftermath(line):
        print(line, file=sys.stderr)
    else:
        sys.excepthook(type(error), error, error.__traceback__)


def _out_of_memory(error: Exception) -> TrainwrightError:
    return TrainwrightError(
        ". ".join(str(error).split(". ")[:3]),
        cause="gpu-oom",
        fix="resume with a smaller batch.micro; if 1 is too many, add "
        "parallel.activation_checkpointing=true, or parallel.strategy=fsdp on several GPUs",
    )


if __name__ == "__main__":
    run(Path(sys.argv[1]), Requests.listen())
