"""The process of one rank: `python -m trainwright.train.rank OUT`."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from trainwright.checkpoints.bucket import bucket_of
from trainwright.config import load
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.launch import report_finding
from trainwright.train.signals import Requests
from trainwright.train.supervise import NEEDS_GPU, RESOLVED_CONFIG, UNCLAIMED, claimed

_TO_FIT = (
    "resume with a smaller batch.micro; if 1 is too many, add "
    "parallel.activation_checkpointing=true, or parallel.strategy=fsdp on several GPUs"
)


def run(out: Path, requests: Requests) -> NoReturn:
    """Exits without tearing the interpreter down, which a gloo thread that is busy can abort."""
    # Inductor's pool of compilers needs a semaphore in /dev/shm.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    status = reporting_failure(lambda: _train(out, requests))
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _train(out: Path, requests: Requests) -> int:
    # Imported late, so that a signal during these seconds is already handled. They make about a
    # million objects that never die, which the collector would otherwise walk again and again.
    gc.disable()
    from trainwright.infer.model import explaining_memory
    from trainwright.train.mesh import World
    from trainwright.train.session import conclude, stopped, train_rank

    gc.freeze()
    gc.enable()
    with explaining_memory(_TO_FIT):
        config = load(out / RESOLVED_CONFIG)
        world = World.join(needs_gpu=NEEDS_GPU in os.environ)
        _quiet_transformers(leads=world.leads)
        claims = world.leads and UNCLAIMED in os.environ
        with claimed(out, bucket_of(config.out)) if claims else nullcontext():
            ending = train_rank(config, out, world, requests)
            world.leave()
            if world.leads:
                conclude(config, out, ending)
    if ending.stop_signal:
        report_finding(stopped(ending, world))
    return 128 + ending.stop_signal if ending.stop_signal else 0


def reporting_failure(work: Callable[[], int]) -> int:
    """A rank's exit status. One that only lost a peer keeps to a line: the peer's matters."""
    try:
        return work()
    except TrainwrightError as error:
        report_finding(error.finding)
    except Exception as error:
        from trainwright.explain import is_aftermath

        if isinstance(error, OSError) and error.filename is not None:
            report_finding(from_os_error(error).finding)
        elif is_aftermath(line := f"{type(error).__name__}: {error}".splitlines()[0]):
            print(line, file=sys.stderr)
        else:
            sys.excepthook(type(error), error, error.__traceback__)
    return 1


def _quiet_transformers(*, leads: bool) -> None:
    """Rank 0 warns for all, and draws progress bars only on a terminal."""
    from transformers import logging

    if not (leads and sys.stderr.isatty()):
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if not leads:
        logging.set_verbosity_error()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    run(Path(sys.argv[1]), Requests.listen())
