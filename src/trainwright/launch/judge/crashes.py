"""Judge a job that has failed. Blame follows evidence: victims often die before the culprit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainwright.agent import PATIENCE
from trainwright.explain.exits import SIGINT, SIGKILL, SIGTERM
from trainwright.findings import Evidence, Finding, Fix, Platform
from trainwright.findings.catalogue import fixes_for
from trainwright.findings.text import excerpt, format_bytes
from trainwright.findings.vote import grouped, minority
from trainwright.launch.evidence import (
    Node,
    Rank,
    hosts_of,
    numbers_of,
    ranks_of,
    world_size_of,
)
from trainwright.launch.job import HANG_STATUS
from trainwright.launch.judge import hang_findings
from trainwright.launch.judge.failures import (
    diagnose,
    from_whole_output,
    has_own_evidence,
    is_victim,
    killing_signal,
    still_handling,
)
from trainwright.launch.judge.hangs import Hang, find_hang
from trainwright.launch.judge.waits import Rewound, last_issued
from trainwright.launch.stacks import communication, gist, is_point_to_point, name_of, signal_name

_MOST_FINDINGS = 4
_BAD_NODE = ("gpu-hardware", "node-lost", "fabric-manager")
_NEAR_LIMIT = 0.9


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]
    exit_status: int
    is_settled: bool = True  # False while a rank that still runs may yet show the real cause.


def blame(nodes: Sequence[Node]) -> Verdict | None:
    """None if nothing has failed."""
    ranks = ranks_of(nodes)
    culprits, victims = _culprits_and_victims(ranks)
    if not any(map(_failed_by_itself, culprits)):
        if ended_for := next((node.verdict for node in nodes if node.verdict), None):
            behind = _exceptions_behind(ended_for, ranks, nodes)
            return Verdict((*behind, _for_platform(ended_for, nodes)), HANG_STATUS)
        if told_to_stop := [node for node in nodes if node.stopped_by]:
            return _told_to_stop(told_to_stop, ranks)
    if culprits:
        verdict = _own_failures(culprits, ranks, nodes)
    elif victims:
        finding, is_settled = _from_victims(victims, ranks, nodes)
        verdict = Verdict((_as_error(finding),), 1, is_settled)
    else:
        return _never_ended(nodes)
    first, *others = (_for_platform(finding, nodes) for finding in verdict.findings)
    first = _with_victims(first, verdict, ranks, victims)
    return replace(verdict, findings=(first, *others))


def blame_or_admit(nodes: Sequence[Node]) -> Verdict:
    """For a job that has failed. A fault in the judging must not cost it its report."""
    try:
        if verdict := blame(nodes):
            return verdict
        trouble = "no rank shows why"
    except Exception as error:
        trouble = f"trainwright could not judge why: {error!r}"
    fix = Fix("read the logs, and report this with the run directory's evidence")
    summary = f"the job failed, and {trouble}"
    return Verdict((Finding("unknown-failure", summary, confidence="possible", fixes=(fix,)),), 1)


def _exceptions_behind(hang: Finding, ranks: list[Rank], nodes: Sequence[Node]) -> list[Finding]:
    """A rank that raises, and then meets a `finally: barrier()`, shows first as a mismatch."""
    unwinding = [rank for rank in ranks if rank.in_flight]
    if hang.cause != "collective-mismatch" or len(unwinding) == len(ranks):
        return []
    behind = still_handling([rank for rank in unwinding if rank.rank in hang.ranks], nodes)
    return [behind] if behind else []


def _failed_by_itself(rank: Rank) -> bool:
    """Also by the OOM killer, after which Slurm stops the rest of the job."""
    was_killed = killing_signal(rank) == SIGKILL and not rank.has_other_launcher
    return was_killed or (has_own_evidence(rank) and not _words_on_stopping(rank))


def _words_on_stopping(rank: Rank) -> Finding | None:
    """A job that saved its work says so, and how to go on, also where no signal came."""
    return rank.finding if rank.finding and rank.finding.cause == "terminated-externally" else None


def _own_failures(culprits: list[Rank], ranks: list[Rank], nodes: Sequence[Node]) -> Verdict:
    homes = {id(rank): node for node in nodes for rank in node.ranks}
    left_others = len(culprits) < len(ranks)

    def judge(alike: list[Rank]) -> Finding:
        return diagnose(alike, homes[id(alike[0])], left_others)

    kinds = grouped(culprits, lambda rank: _kind(rank, judge([rank]).cause))
    findings = [_by_vote(judge(alike), ranks) for alike in kinds.values()]
    findings.sort(key=lambda finding: finding.confidence == "possible")
    first = culprits[0]
    number = killing_signal(first) if first.error is None else None
    status = 128 + number if number else max(first.status or 1, 1)
    return Verdict(tuple(findings[:_MOST_FINDINGS]), status)


def _kind(rank: Rank, cause: str) -> object:
    """Failures of one kind make one finding. Within a catch-all cause, only numbers may differ."""
    if cause not in ("user-exception", "native-crash"):
        return cause
    said = f"{_last_error(rank)} {rank.error and rank.error.last_line} {rank.finding}"
    return cause, killing_signal(rank), re.sub(r"\d+", "", said)


def _by_vote(finding: Finding, ranks: list[Rank]) -> Finding:
    """The rank that notices a mismatch need not be the one that differs."""
    if finding.cause != "collective-mismatch":
        return finding

    def last_call(rank: Rank) -> str:
        return next((f"{call.operation} on {call.inputs}" for call in rank.pending), "")

    sides = grouped(ranks, last_call)
    unknown = sides.pop("", [])
    odd = minority(sides.values()) or unknown
    if not any(2 * len(side) > len(ranks) for side in sides.values()):
        odd = ranks if len(ranks) == 2 else []
    seen = [Evidence(f"{name_of(side)}: last called {call}") for call, side in sides.items()]
    evidence = (*finding.evidence, *seen[:_MOST_FINDINGS])
    return replace(finding, ranks=numbers_of(odd), hosts=hosts_of(odd), evidence=evidence)


def _told_to_stop(nodes: list[Node], ranks: list[Rank]) -> Verdict:
    number = nodes[0].stopped_by or SIGTERM
    hosts = tuple(sorted({node.host for node in nodes}))
    finding = Finding(
        "terminated-externally",
        f"the launcher on {hosts[0]} was told to stop by {signal_name(number)}, and passed it on",
        hosts=hosts,
        fixes=() if number == SIGINT else fixes_for("terminated-externally", nodes[0].platform),
    )
    if words := next(filter(None, map(_words_on_stopping, ranks)), None):
        finding = replace(words, ranks=(), hosts=hosts)
    # What had hung until a time limit is the cause, and the signal only its end.
    stalls = [_as_error(node.stall) for node in nodes if node.stall]
    return Verdict((*stalls[:1], finding), 128 + number)


def _never_ended(nodes: Sequence[Node]) -> Verdict | None:
    """No rank failed, but a launcher may have died together with its ranks."""
    lost = [node for node in nodes if node.is_lost]
    if not lost:
        return None
    finding = _as_error(hang_findings.node_lost(lost))
    node = lost[0]
    if node.memory_limit and node.memory_peak >= _NEAR_LIMIT * node.memory_limit:
        peak, limit = format_bytes(node.memory_peak), format_bytes(node.memory_limit)
        finding = replace(
            finding,
            cause="host-oom",
            summary=f"{node.host} went silent with {peak} of its {limit} of memory in use",
            why="Kubernetes kills a whole container at its memory limit, the launcher included",
            fixes=fixes_for("host-oom", node.platform),
        )
    return Verdict((_for_platform(finding, nodes),), 1)


def _with_victims(
    finding: Finding, verdict: Verdict, ranks: list[Rank], victims: list[Rank]
) -> Finding:
    blamed = {number for each in verdict.findings for number in each.ranks}
    others = [r for r in ranks if r.rank not in blamed and (r.has_failed or not r.has_exited)]
    if blamed and numbers_of(others):
        note = f"{name_of(others)} stopped only because of this"
        finding = replace(finding, notes=(*finding.notes, note))
    is_shown = any(has_own_evidence(rank) for rank in ranks if rank.rank in blamed)
    if victims and not is_shown and (error := _last_error(victims[0])):
        quoted = Evidence(f"{name_of(victims)} then failed: {error}")
        finding = replace(finding, evidence=(*finding.evidence, quoted))
    return finding


def _last_error(rank: Rank) -> str:
    lines = (rank.error.traceback if rank.error else rank.tail).splitlines()
    error = next((line.strip() for line in reversed(lines) if "rror" in line), "")
    return gist(excerpt(error))


def nodes_to_avoid(finding: Finding, nodes: Sequence[Node]) -> list[str]:
    """By the scheduler's names, if the fault is the machine's."""
    guilty = [node for node in nodes if {*numbers_of(node.ranks)} & {*finding.ranks}]
    names = [node.slurm_name for node in guilty if node.slurm_name]
    names = names or [host.partition(".")[0] for host in finding.hosts]
    is_bad = finding.cause in _BAD_NODE
    return sorted({name for name in names if is_bad and re.fullmatch(r"[\w.-]+", name)})


def _for_platform(finding: Finding, nodes: Sequence[Node]) -> Finding:
    """Say how to keep the next job off a host with a hardware fault."""
    hosts = [host for host in finding.hosts if re.fullmatch(r"[\w.-]+", host)]
    if finding.cause not in _BAD_NODE or not hosts:
        return finding
    if nodes[0].platform is Platform.KUBERNETES:
        node_of_pod = f"kubectl get pod {hosts[0]} -o jsonpath='{{.spec.nodeName}}'"
        fix = Fix("keep new pods off that node:", f'kubectl cordon "$({node_of_pod})"')
    else:
        names = ",".join(nodes_to_avoid(finding, nodes))
        fix = Fix("run without that node; under Slurm:", f"sbatch --exclude={names} <your script>")
    return replace(finding, fixes=(*finding.fixes, fix))


def _culprits_and_victims(ranks: list[Rank]) -> tuple[list[Rank], list[Rank]]:
    """Each in the order of failing. A rank that another launcher killed is in neither."""
    failed = sorted((rank for rank in ranks if rank.has_failed), key=lambda r: r.failed_at or 0.0)
    finished = [rank for rank in ranks if rank.final and rank.has_exited and not rank.has_failed]
    sides = grouped(failed, lambda rank: is_victim(rank) or _was_deserted(rank, finished))
    suspects, victims = sides[False], sides[True]
    return _culprits(suspects, failed) or ([] if victims else suspects), victims


def _culprits(suspects: list[Rank], failed: list[Rank]) -> list[Rank]:
    """Leave out those whose end has no evidence of its own, and followed another's."""
    if not suspects:
        return []
    first_exits: dict[str, float] = {}
    for rank in failed:
        exited_at = rank.exited_at or 0.0
        first_exits[rank.host] = min(exited_at, first_exits.get(rank.host, exited_at))
    first_proof = next(
        (rank for rank in suspects if has_own_evidence(rank) or killing_signal(rank)), None
    )
    any_not_terminated = any(killing_signal(rank) != SIGTERM for rank in failed)

    def followed_another(rank: Rank) -> bool:
        failed_at, number = rank.failed_at or 0.0, killing_signal(rank)
        if has_own_evidence(rank):
            # An error from inside a collective that no rule knows, after a real one elsewhere.
            in_collective = rank.error and not rank.finding and communication(rank.error.stack)
            return bool(in_collective) and not _is_like(rank, suspects[0])
        if rank.has_other_launcher:
            is_cleanup = number == SIGTERM and any_not_terminated
            return is_cleanup or first_exits[rank.host] < failed_at
        return not number and first_proof is not None and (first_proof.failed_at or 0) < failed_at

    return [rank for rank in suspects if not followed_another(rank)]


def _is_like(rank: Rank, other: Rank) -> bool:
    return bool(rank.error and other.error and rank.error.stack == other.error.stack)


def _was_deserted(rank: Rank, finished: list[Rank]) -> bool:
    """It exited with no error to show, having caught the one that a peer's exit gave it."""
    if has_own_evidence(rank) or killing_signal(rank) or rank.history is None:
        return False
    return any(
        (peer.failed_at or 0.0) <= (rank.failed_at or 0.0)
        and (key.endswith(":0") or last_issued(peer, key))
        and last_issued(peer, key) < last_issued(rank, key)
        for peer in finished
        for key in rank.history.groups
    )


def _from_victims(
    victims: list[Rank], ranks: list[Rank], nodes: Sequence[Node]
) -> tuple[Finding, bool]:
    """When all errors are those of victims: the surest explanation, and whether it is final."""
    gone = _gone_before(victims, ranks)
    if unwinding := still_handling(gone, nodes):
        return unwinding, False

    hang = _hang_before(victims, nodes)
    if hang and (hang.is_deadlock or hang.finding.cause == "node-lost"):
        return hang.finding, True
    suspicions = [node.suspicion for node in nodes if node.suspicion]
    if named := [finding for finding in suspicions if finding.ranks]:
        return named[0], True

    late = set(hang.finding.ranks if hang else ())
    if gone and late <= set(numbers_of(gone)):
        return hang_findings.deserted(gone, victims), all(rank.has_exited for rank in gone)
    if hang and late:
        return hang.finding, False
    if suspicions:
        return suspicions[0], False
    return _lost_contact(victims, len(ranks) < world_size_of(nodes)), False


def _gone_before(victims: list[Rank], ranks: list[Rank]) -> list[Rank]:
    """The ranks that left the process group, or exited before the first victim failed."""
    hurt, first_failure = set(map(id, victims)), victims[0].failed_at or 0.0
    return [
        rank
        for rank in ranks
        if id(rank) not in hurt
        and (rank.phase == "left" or (rank.has_exited and (rank.failed_at or 0.0) <= first_failure))
    ]


def _hang_before(victims: list[Rank], nodes: Sequence[Node]) -> Hang | None:
    """Find whom they waited for, as if they still did."""
    waiting = {id(rank): _as_waiting(rank) for rank in victims}
    rewound = [
        node._replace(ranks=tuple(waiting.get(id(rank), rank) for rank in node.ranks))
        for node in nodes
    ]
    return find_hang(rewound)


def _as_waiting(rank: Rank) -> Rewound:
    stack = rank.error.stack if rank.error else rank.stack
    history = rank.history
    if history and not is_point_to_point(stack):
        groups = {
            key: group._replace(pending=group.pending and group.pending._replace(retired=False))
            for key, group in history.groups.items()
        }
        history = history._replace(groups=groups)
    return Rewound(*rank)._replace(
        phase="joined" if rank.phase == "left" else rank.phase,
        stack=stack,
        history=history,
        quiet=3 * PATIENCE,
        still=1.0,  # Enough to count as waiting, and too little to be quoted.
        silent=0.0,
        activity=None,
        exited_at=None,
        status=None,
    )


def _lost_contact(victims: list[Rank], has_unseen_ranks: bool) -> Finding:
    lost = f"{name_of(victims)} lost contact with a peer"
    if has_unseen_ranks:
        is_joining = all(rank.phase == "joining" for rank in victims)
        return Finding(
            "rendezvous-unreachable" if is_joining else "node-lost",
            f"{lost} on another node, where the cause must be",
            confidence="possible",
            fixes=(hang_findings.MERGE,),
        )
    if told := from_whole_output(victims[0]):
        return replace(told, ranks=(), confidence="possible")
    return Finding(
        "network-interface",
        f"{lost}, and no rank shows a fault of its own",
        confidence="possible",
        fixes=(hang_findings.PROBE,),
    )


def _as_error(finding: Finding) -> Finding:
    return replace(finding, severity="error")
