"""Decide, once a second, whether to warn about the job or to end it."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from trainwright.findings import Evidence, Finding
from trainwright.findings.text import format_bytes, format_duration
from trainwright.launch.evidence import Node, Rank, one_world, world_size_of
from trainwright.launch.job import Job, Supervision
from trainwright.launch.journal import Journal
from trainwright.launch.run_dir import Peers, RunDir

if TYPE_CHECKING:
    from trainwright.launch.judge.hangs import Hang

# The judges are imported where they are used: a healthy job never needs them.

_QUIET = 2.0
_LEAST_SETTLING = 0.9  # For ranks that fail of the same cause at nearly the same moment.
_MOST_SETTLING = 15.0  # For a culprit that dies after its victims.
_SUSPICION_LASTS = 3.0
_MEMORY_NEARLY_FULL = 0.95


class Watch:
    def __init__(
        self, job: Job, supervision: Supervision, identity: Node, run_dir: RunDir, journal: Journal
    ) -> None:
        self.verdict: Finding | None = None
        self.suspicion: Finding | None = None
        self.stall: Finding | None = None
        self.wants_restart = False
        """Whether the ranks alone are to be ended, so that torchrun starts them again."""
        self._job, self._supervision, self._journal = job, supervision, journal
        self._stacks_command = shlex.join(["trainwright", "stacks", str(run_dir.path)])
        self._peers = Peers(run_dir, identity)
        self._suspected_at = 0.0
        self._failed_at: float | None = None
        self._warned: dict[object, float] = {}  # How long each hang had lasted at its last warning.
        self._warned_of_memory = False
        self._untold: tuple[Node, float] | None = None  # A round that has failed, and when.

    def look(self, node: Node, clock: float) -> bool:
        """Whether the job must be ended now."""
        self._warn_about_memory(node)
        self.tell_of_restart(node, clock)
        deadline = self._supervision.deadline
        if deadline is not None and clock >= deadline:
            summary = f"the job did not finish within {format_duration(deadline)}"
            late = self.suspicion or Finding("rank-stalled", summary, confidence="possible")
            self.verdict = replace(late, severity="error")
            return True
        has_failed = any(rank.has_failed or (rank.error and rank.final) for rank in node.ranks)
        is_quiet = any(map(self._may_be_stuck, node.ranks))
        if not (has_failed or is_quiet):
            self._suspect(None, clock)
            self._failed_at = None
            return False

        nodes = self._with_peers(node, clock)
        peers = self._peers.nodes if len(nodes) > 1 and self._job.restarts_together else []
        if any(peer.restarts > node.restarts and peer.is_running for peer in peers):
            self.wants_restart = not has_failed  # On NCCL, they would wait for the timeout.
            return self.wants_restart
        is_ours_to_end = self._job.layout is not None and any(map(_has_failed_for_good, nodes))
        is_ours_to_end |= any(peer.has_ended and peer.has_failed for peer in peers)
        if is_ours_to_end or any(rank.is_stuck_exiting for rank in node.ranks):
            return self._has_settled(nodes, clock)
        if has_failed and self._is_restart_useless(nodes, clock):
            return True
        from trainwright.launch.judge.hangs import find_hang

        hang = find_hang(nodes)
        if not has_failed:
            self._suspect(hang, clock)
        if hang is None or (hang.is_deadlock and any(map(_has_fresh_exit, nodes))):
            return False
        is_stranded = peers and node.restarts and all(r.phase != "joined" for r in node.ranks)
        is_lost = any(peer.is_lost for peer in peers)
        if is_stranded and is_lost and hang.waited >= self._supervision.stall_warn:
            note = "the restarted ranks cannot go on without it, so the job was ended"
            self.verdict = replace(hang.finding, severity="error", notes=(note,))
            return True
        if not self._act_on(hang):
            return False
        has_restarts = self._job.layout is None and node.restarts < self._job.max_restarts
        self.wants_restart = has_restarts and hang.finding.cause != "node-lost"
        return True

    def restarted(self, ended: Node, clock: float) -> None:
        """torchrun has started the ranks again. `ended` is how their last round ended."""
        self.tell_of_restart(ended, clock, at_once=True)
        self._untold, self.wants_restart = (ended, clock), False
        self.verdict = self.suspicion = self.stall = self._failed_at = None
        self._warned.clear()

    def tell_of_restart(self, node: Node, clock: float, *, at_once: bool = False) -> None:
        """Once the other nodes have seen the end of that round too."""
        if self._untold is None:
            return
        ended, since = self._untold
        nodes = self._with_peers(ended, clock, at_once)
        if at_once or all(each.has_ended for each in nodes) or clock - since > _MOST_SETTLING:
            from trainwright.launch.judge.crashes import blame
            from trainwright.launch.restarts import assess

            self._untold = None
            # torchrun starts the ranks at once, even where the job is about to be ended.
            goes_on = not any(each.stopped_by or each.is_lost for each in nodes)
            if goes_on and (verdict := blame(nodes)) and assess(verdict.findings[0])[1]:
                self._journal.restarted(verdict.findings[0], ended.restarts + 1)

    @property
    def was_peer_stopped(self) -> bool:
        return any(peer.stopped_by for peer in self._peers.nodes)

    def is_any_peer_running(self, node: Node, clock: float) -> bool:
        return any(peer.is_running for peer in self._with_peers(node, clock)[1:])

    def awaits_peers(self, node: Node, clock: float) -> bool:
        if not node.has_failed:
            return False
        nodes = self._with_peers(node, clock)
        is_any_running = any(peer.is_running for peer in nodes[1:])
        return is_any_running and not self._has_settled(nodes, clock)

    def last_look(self, node: Node, clock: float) -> list[Node]:
        return self._with_peers(node, clock, at_once=True)

    def _may_be_stuck(self, rank: Rank) -> bool:
        """Outside a process group there is no deadlock to prove and no timeout to forestall."""
        limits = (self._supervision.stall_warn, self._supervision.stall_kill)
        soonest = min(limit for limit in limits if limit is not None)
        is_alone = rank.generation == 0 and self._job.has_one_launcher
        return rank.quiet + rank.silent >= (soonest if is_alone else min(soonest, _QUIET))

    def _with_peers(self, node: Node, clock: float, at_once: bool = False) -> list[Node]:
        if len(node.ranks) >= world_size_of([node]):
            return [node]
        self._peers.refresh(clock, at_once)
        peers = self._peers.nodes
        if self._job.restarts_together:
            peers = [same for peer in peers if (same := _in_round(peer, node.restarts))]
        live_first = sorted(peers, key=lambda peer: (peer.is_lost, peer.has_ended))
        return one_world([node, *live_first])

    def _has_settled(self, nodes: list[Node], clock: float) -> bool:
        from trainwright.launch.judge.crashes import blame

        self._failed_at = clock if self._failed_at is None else self._failed_at
        waited = clock - self._failed_at
        # A peer that has just fallen silent is about to be found lost.
        running = [peer for peer in nodes[1:] if peer.is_running]
        is_in_doubt = any(waited < _QUIET or peer.silent >= _QUIET for peer in running)
        if waited < _LEAST_SETTLING or (is_in_doubt and waited < _MOST_SETTLING):
            return False
        verdict = blame([nodes[0]._replace(suspicion=self.suspicion), *nodes[1:]])
        return verdict is None or verdict.is_settled or waited >= _MOST_SETTLING

    def _is_restart_useless(self, nodes: list[Node], clock: float) -> bool:
        """torchrun would restart the job, and it would fail in the same way."""
        if self._job.layout is not None or not self._job.max_restarts:
            return False
        from trainwright.launch.judge.crashes import blame
        from trainwright.launch.restarts import assess

        verdict = blame(nodes)
        return verdict is not None and not assess(verdict.findings[0])[1]

    def _suspect(self, hang: Hang | None, clock: float) -> None:
        """Keep a hang in mind briefly: a timeout clears it just before a rank fails."""
        if hang is not None and hang.waited >= _QUIET:
            self.suspicion, self._suspected_at = hang.finding, clock
            is_long = hang.is_deadlock or hang.waited >= self._supervision.stall_warn
            self.stall = hang.finding if is_long else None
        elif clock - self._suspected_at > _SUSPICION_LASTS:
            self.suspicion = self.stall = None
            self._resolve()

    def _resolve(self) -> None:
        for key in self._warned:
            self._journal.resolve(key)
        self._warned.clear()

    def _act_on(self, hang: Hang) -> bool:
        limits = self._supervision
        is_overdue = limits.stall_kill is not None and hang.stagnant >= limits.stall_kill
        if hang.is_deadlock and limits.kill:
            ended = "the job could never have gone on, so it was ended; --no-kill leaves it running"
        elif is_overdue and hang.may_end_job and limits.kill:
            ended = f"the job was ended after --stall-kill {limits.stall_kill:g} seconds"
        else:
            if hang.is_deadlock or hang.waited >= limits.stall_warn:
                self._warn(hang)
            return False
        self.verdict = replace(hang.finding, severity="error", notes=(ended,))
        return True

    def _warn(self, hang: Hang) -> None:
        finding = hang.finding
        key = (finding.cause, finding.ranks, finding.confidence)
        # Say it again only when it has lasted four times as long.
        if hang.waited < 4 * self._warned.get(key, 0.0):
            return
        self._warned[key] = max(hang.waited, 1.0)
        note = f"the job is still running; `{self._stacks_command}` shows every rank"
        if not hang.may_end_job:
            note += ". This torch records no collectives, and stacks alone never end a job"
        self._journal.add(finding, key=key, while_running=note)

    def _warn_about_memory(self, node: Node) -> None:
        """At the limit Kubernetes kills the launcher too, so this may be the only word."""
        limit = node.memory_limit
        if limit and node.memory_peak >= _MEMORY_NEARLY_FULL * limit and not self._warned_of_memory:
            from trainwright.findings.catalogue import fixes_for

            self._warned_of_memory = True
            used = f"{format_bytes(node.memory_peak)} of the {format_bytes(limit)} allowed"
            finding = Finding(
                "host-oom",
                f"memory on {node.host} is nearly used up, and the kernel may kill the job",
                "warning",
                "possible",
                hosts=(node.host,),
                evidence=(Evidence(f"{used} is in use, not counting the page cache"),),
                fixes=fixes_for("host-oom", node.platform),
            )
            self._journal.add(finding, while_running="the job is still running")


def _has_fresh_exit(node: Node) -> bool:
    """The ranks that seem to wait for one may be about to end as well."""
    now = node.updated_at + node.silent
    return any(r.exited_at and not r.has_failed and now - r.exited_at < _QUIET for r in node.ranks)


def _in_round(peer: Node, restarts: int) -> Node | None:
    """What a peer knows of the ranks that ran beside ours after so many restarts."""
    if peer.restarts == restarts or not peer.is_running:
        return peer
    return peer.previous if peer.previous and peer.previous.restarts == restarts else None


def _has_failed_for_good(node: Node) -> bool:
    """Under another launcher a rank's failure is that launcher's to act on."""
    has_failed = any(rank.status and not rank.has_other_launcher for rank in node.ranks)
    return has_failed or (node.has_ended and node.has_failed)
