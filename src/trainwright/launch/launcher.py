"""A run from start to end: the checks, the attempts, and the report."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import replace
from pathlib import Path

from trainwright.findings import Finding, Report, TrainwrightError
from trainwright.host import detect_platform
from trainwright.launch.attempt import Attempt, signal_pipe
from trainwright.launch.evidence import Node, numbers_of
from trainwright.launch.job import Job, Outcome, Supervision
from trainwright.launch.journal import Journal, run_hook, tell_platform
from trainwright.launch.preflight import preflight
from trainwright.launch.run_dir import REPORT, RunDir, read_report
from trainwright.launch.slurm import is_in_step, slurm_job_id


class Launcher:
    def __init__(self, job: Job, supervision: Supervision) -> None:
        self._job, self._supervision = job, supervision
        self._platform = detect_platform()
        self._run_dir = _open_run_dir(supervision.run_dir)
        self._journal = Journal(self._run_dir, supervision.quiet, job.report_extra)
        self._is_lowest_live_node = True

    def run(self) -> Outcome:
        self._run_dir.set_aside(REPORT)
        self._note_a_failed_write()
        checked = preflight(self._job, self._supervision)
        for finding in (*self._job.warnings, *checked.findings):
            if finding.severity != "error":
                self._journal.add(finding)
        if refusals := [finding for finding in checked.findings if finding.severity == "error"]:
            note = "the job was not started; --no-check starts it all the same"
            return self._finish([replace(refusals[0], notes=(note,)), *refusals[1:]], 1)
        job = replace(self._job, env={**checked.env, **self._job.env})
        try:
            with signal_pipe() as signals:
                errors, status = self._attempts(job, signals)
        except TrainwrightError as error:
            errors, status = [error.finding], 1
        return self._finish(errors, status)

    def _attempts(self, job: Job, signals: int) -> tuple[list[Finding], int]:
        """The errors of the last attempt, and the exit status."""
        restarts = 0
        while True:
            attempt = Attempt(
                job, self._supervision, self._identity(), self._run_dir, self._journal, signals
            )
            own, *peers = attempt.run(restarts)
            self._is_lowest_live_node = all(
                peer.is_lost or numbers_of(own.ranks) <= numbers_of(peer.ranks) for peer in peers
            )
            # An elastic job outlives its peers, and one of fixed size has failed with them.
            has_lost_peer = job.layout and any(peer.has_ended and peer.has_failed for peer in peers)
            has_succeeded = attempt.has_succeeded and not has_lost_peer
            if has_succeeded and not own.has_failed:
                return [], 0
            from trainwright.launch.judge.crashes import blame_or_admit, can_restart_mend

            verdict = blame_or_admit([own, *peers])
            cause, *others = verdict.findings
            if has_succeeded:
                self._warn(cause, "the command exited with 0 all the same")
                return [], 0
            if own.stopped_by:
                return [cause, *others], 128 + own.stopped_by
            may_restart = restarts < job.max_restarts
            if may_restart and not can_restart_mend(cause):
                note = "the job was not restarted, because it would fail in the same way"
                return [_noting(cause, note), *others], verdict.exit_status
            if not (may_restart and job.layout):
                return [cause, *others], verdict.exit_status
            restarts += 1
            self._warn(cause, f"the job was restarted ({restarts} of {job.max_restarts})")

    def _warn(self, survived: Finding, note: str) -> None:
        self._journal.add(replace(survived, severity="warning", notes=(note,)))

    def _identity(self) -> Node:
        host, layout = socket.gethostname(), self._job.layout
        rendezvous = f"{layout.world_size}:{layout.master_port}" if layout else ""
        return Node(
            name=f"ranks-from-{layout.base_rank}" if layout else f"{host}-{os.getpid()}",
            host=host,
            job=f"{slurm_job_id() or ''} {rendezvous}",
            attempt=os.urandom(8).hex(),
            platform=self._platform,
            world_size=layout.world_size if layout else None,
            started_at=time.time(),
        )

    def _finish(self, errors: list[Finding], status: int) -> Outcome:
        self._note_a_failed_write()
        came_true = {(error.cause, ranks) for error in errors for ranks in (error.ranks, ())}
        lesser = [
            finding
            for finding in self._journal.findings
            if finding.severity == "note" or (finding.cause, finding.ranks) not in came_true
        ]
        report = Report.of([*errors, *lesser], **self._job.report_extra)
        written = read_report(self._run_dir.path)
        if self._supersedes(report, written) and not self._run_dir.write_report(report) and errors:
            self._run_dir = _temporary_run_dir() or self._run_dir
            self._run_dir.write_report(report)
        if errors:
            self._announce(errors, written)
        return Outcome(report, status, self._run_dir.path)

    def _supersedes(self, report: Report, written: Report) -> bool:
        """Nodes share the file. The lowest live one writes it, unless another has more to tell."""
        has_outlived_peers = self._job.layout is None and report.status != "failed"
        if self._job.has_one_launcher or has_outlived_peers or not written.findings:
            return True
        ours, theirs = _weight(report), _weight(written)
        return ours > theirs or (ours == theirs and self._is_lowest_live_node)

    def _announce(self, errors: list[Finding], written: Report) -> None:
        cause, theirs = errors[0], written.findings[:1] if written.status == "failed" else ()
        is_repeat = any((told.cause, told.ranks) == (cause.cause, cause.ranks) for told in theirs)
        is_further_task = self._job.layout is not None and self._job.layout.first_local_rank > 0
        if not (is_repeat and is_further_task):
            self._notify(cause)
        note = f"logs and {REPORT} are in {self._run_dir.path}"
        if is_repeat and is_in_step():  # srun merges its tasks' output.
            self._journal.show(
                Finding(cause.cause, f"as another task has reported; {note}", "note")
            )
        else:
            self._journal.show(Report((*errors[:-1], _noting(errors[-1], note))))

    def _notify(self, cause: Finding) -> None:
        if not self._supervision.quiet:
            tell_platform(cause, self._platform)
        command = self._supervision.on_failure
        if command and (problem := run_hook(command, self._run_dir.path / REPORT)):
            self._journal.show(problem)

    def _note_a_failed_write(self) -> None:
        if problem := self._run_dir.problem:
            summary = f"logs and evidence are incomplete: {self._run_dir.path}: {problem.strerror}"
            self._journal.add(Finding("not-checked", summary, "note"))


def _weight(report: Report) -> tuple[bool, ...]:
    """In rising order: all is well, a warning, a guess, having been told to stop, a cause."""
    if report.status != "failed":
        return False, report.status == "warning"
    first = report.findings[0]
    is_sure = first.confidence != "possible"
    was_only_stopped = first.cause == "terminated-externally" and not first.ranks
    return True, is_sure, is_sure and not was_only_stopped


def _noting(finding: Finding, note: str) -> Finding:
    return replace(finding, notes=(*finding.notes, note))


def _open_run_dir(path: Path | None) -> RunDir:
    if path is not None:
        return RunDir(path)
    run_dir = RunDir.default(slurm_job_id(), is_shared=is_in_step())
    # The user asked for no folder in particular, and a container's own is often read-only.
    return (_temporary_run_dir() if run_dir.problem else None) or run_dir


def _temporary_run_dir() -> RunDir | None:
    import tempfile

    try:
        return RunDir(Path(tempfile.mkdtemp(prefix="trainwright-run-")))
    except OSError:
        return None
