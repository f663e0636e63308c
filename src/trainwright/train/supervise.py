"""Start the ranks of a training run under the launcher. This process needs no torch."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from trainwright import launch
from trainwright.check import PlannedJob
from trainwright.checkpoints.bucket import bucket_of, upload_files
from trainwright.checkpoints.folder import CHECKPOINTS, bytes_being_saved
from trainwright.config import Config, save
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.findings.notices import note
from trainwright.host.cgroup import read_cgroup
from trainwright.launch.job import Job, Layout, Outcome, Supervision
from trainwright.storage.files import explained, locked
from trainwright.storage.remote import Remote, leased_in_store

RESOLVED_CONFIG = "run-config.json"
NEEDS_GPU = "TRAINWRIGHT_NEEDS_GPU"  # Tells a rank that the CPU will not do.
UNCLAIMED = "TRAINWRIGHT_UNCLAIMED"  # No node of an elastic job is the first, so rank 0 claims OUT.


def rank_arguments(out: Path) -> list[str]:
    """What follows `python` in the command of each rank."""
    return ["-m", "trainwright.train.rank", str(out.absolute())]


def train(config: Config, out: Path, job: Job, supervision: Supervision) -> Outcome:
    """Train, or resume, in `out`. The command of `job` ends with `rank_arguments(out)`."""
    _require_writable(out)
    bucket = bucket_of(config.out)
    with claimed(out, bucket) if job.layout and job.layout.node_rank == 0 else nullcontext():
        env = save(config, out / RESOLVED_CONFIG) | ({} if job.layout else {UNCLAIMED: "1"})
        needs = replace(
            job.needs or PlannedJob(),
            nproc=job.layout.nproc if job.layout else 1,
            nnodes=job.layout.nnodes if job.layout else 1,
            workers=0,
            uses_shm=False,
            bf16=config.precision.dtype == "bf16",
            folders=(out,),
        )
        supervision = replace(
            supervision,
            run_dir=supervision.run_dir or out,
            saved_so_far=partial(bytes_being_saved, out / CHECKPOINTS),
        )
        device = {NEEDS_GPU: "1"} if needs.uses_gpus else _huge_pages()
        job = replace(
            job, needs=needs, env={**thread_share(job.layout), **device, **env, **job.env}
        )
        outcome = launch.run_job(job, supervision)
        if bucket:
            _upload_logs(out, outcome.run_dir, bucket, job.layout)
        return outcome


def _upload_logs(out: Path, run_dir: Path, bucket: Remote, layout: Layout | None) -> None:
    """With no patience, since the store may be why the run has ended."""
    bucket = replace(bucket, retries=0, timeout=10)
    try:
        upload_files(run_dir, bucket, "rank*.log")
        if layout is None or layout.node_rank == 0:
            upload_files(run_dir, bucket, "report.json")
            upload_files(out, bucket, RESOLVED_CONFIG)
    except (TrainwrightError, OSError) as error:
        note(f"the logs are only in {run_dir}: {error}")


def thread_share(layout: Layout | None) -> dict[str, str]:
    """Share out the cores. torchrun gives each of several ranks one, and torch ignores a quota."""
    if layout is None or "OMP_NUM_THREADS" in os.environ:
        return {}
    limits = (
        len(os.sched_getaffinity(0)),
        psutil.cpu_count(logical=False),
        read_cgroup().cpu_quota,
    )
    ranks = layout.local_world_size or layout.nproc
    return {"OMP_NUM_THREADS": str(max(1, int(min(filter(None, limits)) // ranks)))}


def _huge_pages() -> dict[str, str]:
    """Large products on a CPU otherwise lose a twentieth of their time to address translation."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}


def _require_writable(out: Path) -> None:
    try:
        (out / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        for folder in (out, out / CHECKPOINTS):
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise from_os_error(OSError(error.errno, error.strerror, out), "write to") from error


@contextmanager
def claimed(out: Path, bucket: Remote | None = None) -> Iterator[None]:
    """Keep a second run out, since it would delete this one's checkpoints."""
    with ExitStack() as stack:
        with explained("write to", out):
            try:
                stack.enter_context(locked(out / ".lock", wait=False, among_hosts=True))
                if bucket:
                    stack.enter_context(leased_in_store(bucket / ".lock"))
            except BlockingIOError:
                raise TrainwrightError(
                    f"another run is training in {bucket or out} right now",
                    cause="output-exists",
                    fix="stop that run, or choose another --out",
                ) from None
        yield
