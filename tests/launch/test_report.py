"""What a run's report holds besides its findings."""

import socket

import pytest

from tests.support import read_report
from trainwright.findings import Finding
from trainwright.launch import run_job
from trainwright.launch.job import Job, Layout, Supervision
from trainwright.launch.journal import Journal
from trainwright.launch.run_dir import RunDir

EXTRA = {"left_out": [{"what": "rows", "count": 3}]}


@pytest.mark.parametrize(
    ("program", "nproc", "status"),
    [("true", 1, 0), ("false", 1, 1), ("/no/such/program", 1, 1), ("true", 2, 1)],
    ids=["success", "crash", "no start", "refusal"],
)
def test_a_jobs_own_keys_are_in_the_report_however_it_ends(tmp_path, program, nproc, status):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if nproc > 1 else None
        layout = Layout(nproc=nproc, world_size=nproc, master_port=port)
        job = Job(command=(program,), layout=layout, report_extra=EXTRA)
        outcome = run_job(job, Supervision(run_dir=tmp_path, quiet=True, remedies=False))
    assert outcome.exit_status == status
    assert outcome.report.to_dict() == read_report(tmp_path)
    assert read_report(tmp_path)["left_out"] == EXTRA["left_out"]


def test_they_are_in_the_report_of_a_job_that_still_runs(tmp_path):
    stall = Finding("rank-stalled", "rank 1 is late", "warning")
    Journal(Job(command=(), report_extra=EXTRA), Supervision(quiet=True), RunDir(tmp_path)).add(
        stall, while_running="the job is still running"
    )
    assert read_report(tmp_path)["left_out"] == EXTRA["left_out"]


def test_the_journal_says_that_it_is_full(tmp_path):
    journal = Journal(Job(command=(), report_extra={}), Supervision(quiet=True), RunDir(tmp_path))
    for number in range(60):
        journal.add(Finding("not-checked", str(number), "warning"))
    summaries = [finding.summary for finding in journal.findings]
    assert summaries[49:] == ["49", "warnings past the first 50 are left out"]
