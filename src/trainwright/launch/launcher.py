"""A run from start to end: the checks, the attempts, and the report."""

from __future__ import annotations

import os
import socket
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from trainwright.findings import Finding, Report, TrainwrightError
from trainwright.health.track import format_account
from trainwright.host import detect_platform
from trainwright.launch.attempt import Attempt, signal_pipe
from trainwright.launch.evidence import Node, numbers_of
from trainwright.launch.job import Job, Outcome, Supervision
from trainwright.launch.journal import Journal, run_hook, tell_platform
from trainwright.launch.layout import is_in_step, slurm_job_id
from trainwright.launch.monitor import Monitor
from trainwright.launch.preflight import preflight
from trainwright.launch.run_dir import REPORT, RunDir, read_report


class Launcher:
    def __init__(self, job: Job, supervision: Supervision) -> None:
        self._job, self._supervision = job, supervision
        self._platform = detect_platform()
        self._run_dir = _open_run_dir(supervision.run_dir)
        self._journal = Journal(job, supervision, self._run_dir)
        watches = job, supervision, self._run_dir, self._journal
        self._monitor = Monitor(*watches) if supervision.health else None
        self._nodes: list[Node] = []
        self._is_lowest_live_node = True

    def run(self) -> Outcome:
        self._run_dir.set_aside(REPORT)
        self._note_a_failed_write()
        if self._job.refusal:
            return self._finish([self._job.refusal], 1)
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
            keepers = self._run_dir, self._journal, self._monitor
            attempt = Attempt(job, self._supervision, self._identity(), *keepers, signals)
            own, *peers = self._nodes = attempt.run(restarts)
            hosts = sorted({node.host for node in self._nodes})
            self._journal.about.update(attempts=1 + restarts + attempt.restarts, hosts=hosts)
            self._is_lowest_live_node = all(
                peer.is_lost or numbers_of(own.ranks) <= numbers_of(peer.ranks) for peer in peers
            )
            # An elastic job outlives its peers, and one of fixed size has failed with them.
            is_fixed = job.layout or job.restarts_together
            has_lost_peer = is_fixed and any(peer.has_ended and peer.has_failed for peer in peers)
            has_succeeded = attempt.has_succeeded and not has_lost_peer
            if has_succeeded and not own.has_failed:
                return [], 0
            from trainwright.launch.judge.crashes import blame_or_admit
            from trainwright.launch.restarts import assess

            verdict = blame_or_admit([own, *peers])
            cause, *others = verdict.findings
            if has_succeeded:
                note = "the command exited with 0 all the same"
                self._journal.add(replace(cause, severity="warning", notes=(note,)))
                return [], 0
            if own.stopped_by:
                *earlier, stop = verdict.findings
                if (
                    attempt.has_exited_cleanly
                    and stop.cause == "terminated-externally"
                    and not any(rank.finding for rank in own.ranks)
                ):
                    stop = replace(stop, summary=f"{stop.summary}; every rank then exited cleanly")
                return [*earlier, stop], 128 + own.stopped_by
            was_asked_for = any(
                node.verdict and node.verdict.cause in self._supervision.stop_on
                for node in self._nodes
            )
            may_restart = restarts + attempt.restarts < job.max_restarts and not was_asked_for
            cause, may_pass = assess(cause)
            if may_restart and not may_pass:
                note = "the job was not restarted, because it would fail in the same way"
                return [_noting(cause, note), *others], verdict.exit_status
            if not (may_restart and job.layout):
                return [cause, *others], verdict.exit_status
            restarts += 1
            self._journal.restarted(cause, restarts)

    def _identity(self) -> Node:
        host, layout = socket.gethostname(), self._job.layout
        rendezvous = f"{layout.world_size}:{layout.master_port}" if layout else ""
        return Node(
            name=f"ranks-from-{layout.base_rank}" if layout else f"{host}-{os.getpid()}",
            host=host,
            slurm_name=os.environ.get("SLURMD_NODENAME", ""),
            job=f"{slurm_job_id() or ''} {rendezvous}",
            attempt=os.urandom(8).hex(),
            platform=self._platform,
            world_size=layout.world_size if layout else None,
            started_at=time.time(),
        )

    def _finish(self, errors: list[Finding], status: int) -> Outcome:
        extra: dict[str, object] = {}
        if account := self._monitor and self._monitor.close():
            extra["time"] = account
            if self._job.is_first_node is not False:
                self._journal.show(f"trainwright: {format_account(account)}")
        self._note_a_failed_write()
        came_true = {(error.cause, ranks) for error in errors for ranks in (error.ranks, ())}
        lesser = [
            finding
            for finding in self._journal.findings
            if finding.severity == "note"
            or finding in self._journal.restarts
            or (finding.cause, finding.ranks) not in came_true
        ]
        retry = self._retry(errors[0]) if errors else None
        if retry and not retry["may_pass"]:
            status = self._supervision.no_retry_status or status
        self._journal.about.update(ended=time.time(), exit_status=status)
        extra |= {"retry": retry} if retry else {}
        report = self._journal.report([*errors, *lesser], **extra)
        written = read_report(self._run_dir.path)
        if self._supersedes(report, written) and not self._run_dir.write_report(report) and errors:
            self._run_dir = _temporary_run_dir() or self._run_dir
            self._run_dir.write_report(report)
        if errors:
            was_stopped = any(node.stopped_by for node in self._nodes)
            was_healthy = was_stopped and errors[0].cause == "terminated-externally"
            is_local = not self._nodes or self._nodes[0].verdict is not None
            event = "preempted" if was_healthy else "failure"
            self._journal.tell(event, errors[0], is_local=is_local)
            self._announce(errors, written)
        else:
            self._journal.tell("finish")
        self._journal.close()
        return Outcome(report, status, self._run_dir.path)

    def _retry(self, cause: Finding) -> dict[str, object]:
        """What a scheduler needs to know, to decide whether and where to run the job again."""
        from trainwright.launch.judge.crashes import nodes_to_avoid
        from trainwright.launch.restarts import assess

        was_refused = not self._nodes
        may_pass = not was_refused and assess(cause)[1]
        return {"may_pass": may_pass, "avoid": nodes_to_avoid(cause, self._nodes)}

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
    """In rising order: all is well, a warning, a guess, a stop, a stall and a stop, a cause."""
    if report.status != "failed":
        return False, report.status == "warning"
    first = report.findings[0]
    is_sure = first.confidence != "possible"
    stops = [each.cause == "terminated-externally" and not each.ranks for each in report.findings]
    return True, is_sure, is_sure and not any(stops), not stops[0]


def _noting(finding: Finding, note: str) -> Finding:
    return replace(finding, notes=(*finding.notes, note))


def _open_run_dir(path: Path | None) -> RunDir:
    if path is not None:
        return RunDir(path)
    run_dir = RunDir.default(slurm_job_id(), is_shared=is_in_step())
    # The user asked for no folder in particular, and a container's own is often read-only.
    return (_temporary_run_dir() if run_dir.problem else None) or run_dir


def _temporary_run_dir() -> RunDir | None:
    try:
        return RunDir(Path(tempfile.mkdtemp(prefix="trainwright-run-")))
    except OSError:
        return None
