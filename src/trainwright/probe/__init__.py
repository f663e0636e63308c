"""Run real collectives, and when they fail, find the least restrictive setting that works."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from trainwright.check import PlannedJob, certain_failures
from trainwright.findings import Report, TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.findings.text import counted
from trainwright.host import Host
from trainwright.host.network import interface_towards
from trainwright.launch.job import Job
from trainwright.probe.switches import switches_for
from trainwright.probe.trial import JOIN_SECONDS, TrialRunner
from trainwright.probe.verdict import run_trials

_STAGE_SECONDS = {"nccl": 30, "gloo": 15}  # NCCL sets up its rings inside the first collective.


def probe(
    checked: Report,
    job: Job,
    host: Host,
    seconds: float | None,
    folder: Path | None,
    remedies: bool,
) -> Report:
    """Add to what was `checked`. Every node calls this. If nothing ran, there is no `probe` key."""
    layout, python = job.layout, job.python
    if layout is None:
        raise wrong_usage(
            "the probe needs fixed ranks: give --nnodes N, --node-rank and --master-addr"
        )
    if host.install and not host.torch:
        raise TrainwrightError(
            f"the probe needs torch, which {python} does not have",
            cause="missing-module",
            fix="name the job's interpreter with --python, or install torch:",
            command=f"{shlex.quote(python)} -m pip install torch",
        )
    has_cuda = bool(host.gpus) and not (host.torch and host.torch.cuda is None)
    backend = "nccl" if has_cuda else "gloo"
    planned = PlannedJob(
        nproc=layout.nproc,
        uses_gpus=backend == "nccl",
        port=layout.master_port if layout.base_rank == 0 else None,
    )
    if obstacles := certain_failures(host, planned):
        _tell("not run, because its ranks could not start")
        return Report.of(dict.fromkeys([*obstacles, *checked.findings]))
    runner = TrialRunner(
        layout=layout,
        python=python,
        backend=backend,
        stage_seconds=seconds or _STAGE_SECONDS[backend],
        folder=folder or Path(tempfile.mkdtemp(prefix="trainwright-probe-")),
        remedies=remedies,
    )
    _tell(f"starting {counted(layout.world_size, 'rank')} on {backend}")
    interface: str | None = "lo"
    if layout.nnodes > 1:
        meeting = f"{layout.master_addr}:{layout.master_port}"
        _tell(f"waiting up to {JOIN_SECONDS:g} s for {layout.nnodes} nodes to meet at {meeting}")
        interface = interface_towards(layout.master_addr)
    report = run_trials(runner.run, switches_for(backend, interface), host, _tell)
    if not report.findings and folder is None:
        shutil.rmtree(runner.folder, ignore_errors=True)
    note = f"the logs of the probe are in {runner.folder}"
    findings = [replace(found, notes=(*found.notes, note)) for found in report.findings]
    # What the probe has tried replaces what was only suspected.
    findings += [found for found in checked.findings if found.cause != "p2p-broken"]
    return Report.of(findings, probe={"backend": backend, **report.extra["probe"]})


def _tell(news: str) -> None:
    print(f"probe: {news}", file=sys.stderr, flush=True)
