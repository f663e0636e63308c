"""Start a job's ranks, watch them, and name the one to blame.

`observe` gathers `evidence`, `judge` turns it into findings, and `watch` decides when those end the
job. `launcher` runs one `attempt` after another, and writes the report.
"""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from trainwright import agent
from trainwright.findings import Finding
from trainwright.findings.report import show

if TYPE_CHECKING:
    from trainwright.launch.job import Job, Outcome, Supervision


def run_job(job: Job, supervision: Supervision) -> Outcome:
    """Check the machine, run `job` to its end, and write and print its report."""
    # Imported here because it needs Linux, and `explain` reviews run directories anywhere.
    from trainwright.launch.launcher import Launcher

    return Launcher(job, supervision).run()


def report_finding(finding: Finding) -> None:
    """From inside a rank, add to the launcher's report. An error explains this rank's failure."""
    hooks = sys.modules.get(f"{agent.PACKAGE}.hooks")
    if hooks is None or not hooks.send({"finding": asdict(finding)}):
        show(finding)
