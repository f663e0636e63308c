"""Judge a job that has failed. Blame follows evidence: victims often die before the culprit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from trainwright.findings import Evidence, Finding, Fix, Platform
from trainwright.findings.catalogue import CAUSES, fixes_for
from trainwright.findings.text import excerpt, format_bytes
from trainwright.findings.vote import minority
from trainwright.launch.evidence import Node, Rank, grouped, hosts_of, numbers_of, ranks_of
from trainwright.launch.job import HANG_STATUS
from trainwright.launch.judge import hang_findings
from trainwright.launch.judge.failures import (
    SIGINT,
    SIGKILL,
    SIGTERM,
    diagnose,
    has_own_evidence,
    killing_signal,
    still_handling,
)
from trainwright.launch.judge.guilt import guilty_and_victims
from trainwright.launch.judge.verdict import Verdict, as_error
from trainwright.launch.judge.victims import from_victims
from trainwright.launch.phrases import gist, name_of, signal_name

_MOST_FINDINGS = 4
_BAD_NODE = ("gpu-hardware", "node-lost", "fabric-manager")
_NEAR_LIMIT = 0.9


def blame(nodes: Sequence[Node]) -> Verdict | None:
    """None if nothing has failed."""
    ranks = ranks_of(nodes)
    guilty, victims = guilty_and_victims(ranks)
    if not any(has_own_evidence(rank) or _was_killed_first(rank) for rank in guilty):
        if ended_for := next((node.verdict for node in nodes if node.verdict), None):
            behind = _exceptions_behind(ended_for, ranks, nodes)
            return Verdict((*behind, _for_platform(ended_for, nodes)), HANG_STATUS)
        if told_to_stop := [node for node in nodes if node.stopped_by]:
            return _told_to_stop(told_to_stop)
    if guilty:
        verdict = _own_failures(guilty, ranks, nodes)
    elif victims:
        verdict = from_victims(victims, ranks, nodes)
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


def can_restart_mend(finding: Finding) -> bool:
    """When in doubt, yes: the user asked for restarts."""
    cause = CAUSES.get(finding.cause)
    return cause is None or cause.transient or finding.confidence == "possible"


def _exceptions_behind(hang: Finding, ranks: list[Rank], nodes: Sequence[Node]) -> list[Finding]:
    """A rank that raises, and then meets a `finally: barrier()`, shows first as a mismatch."""
    unwinding = [rank for rank in ranks if rank.in_flight]
    if hang.cause != "collective-mismatch" or len(unwinding) == len(ranks):
        return []
    behind = still_handling([rank for rank in unwinding if rank.rank in hang.ranks], nodes)
    return [behind] if behind else []


def _was_killed_first(rank: Rank) -> bool:
    """As by the OOM killer, after which Slurm stops the rest of the job."""
    return killing_signal(rank) == SIGKILL and not rank.has_other_launcher


def _own_failures(guilty: list[Rank], ranks: list[Rank], nodes: Sequence[Node]) -> Verdict:
    homes = {id(rank): node for node in nodes for rank in node.ranks}
    left_others = len(guilty) < len(ranks)

    def judge(alike: list[Rank]) -> Finding:
        return diagnose(alike, homes[id(alike[0])], left_others)

    kinds = grouped(guilty, lambda rank: _kind(rank, judge([rank]).cause))
    findings = [_by_vote(judge(alike), ranks) for alike in kinds.values()]
    findings.sort(key=lambda finding: finding.confidence == "possible")
    first = guilty[0]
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


def _told_to_stop(nodes: list[Node]) -> Verdict:
    number = nodes[0].stopped_by or SIGTERM
    hosts = tuple(sorted({node.host for node in nodes}))
    finding = Finding(
        "terminated-externally",
        f"the launcher on {hosts[0]} was told to stop by {signal_name(number)}, and passed it on",
        hosts=hosts,
        fixes=() if number == SIGINT else fixes_for("terminated-externally", nodes[0].platform),
    )
    # A job that saved its work says so, and how to go on.
    own_words = (rank.finding for node in nodes for rank in node.ranks if rank.finding)
    finding = next((words for words in own_words if words.cause == finding.cause), finding)
    suspicions = (node.suspicion for node in nodes)
    deadlocks = [as_error(found) for found in suspicions if found and found.confidence == "proven"]
    return Verdict((*deadlocks[:1], finding), 128 + number)


def _never_ended(nodes: Sequence[Node]) -> Verdict | None:
    """No rank failed, but a launcher may have died together with its ranks."""
    lost = [node for node in nodes if node.is_lost]
    if not lost:
        return None
    finding = as_error(hang_findings.node_lost(lost))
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


def _for_platform(finding: Finding, nodes: Sequence[Node]) -> Finding:
    """Say how to keep the next job off a host with a hardware fault."""
    hosts = [host for host in finding.hosts if re.fullmatch(r"[\w.-]+", host)]
    if finding.cause not in _BAD_NODE or not hosts:
        return finding
    if nodes[0].platform is Platform.KUBERNETES:
        node_of_pod = f"kubectl get pod {hosts[0]} -o jsonpath='{{.spec.nodeName}}'"
        fix = Fix("keep new pods off that node:", f'kubectl cordon "$({node_of_pod})"')
    else:
        names = ",".join(host.partition(".")[0] for host in hosts)
        fix = Fix("run without that node; under Slurm:", f"sbatch --exclude={names} <your script>")
    return replace(finding, fixes=(*finding.fixes, fix))
