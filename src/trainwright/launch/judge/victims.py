"""Judge a job in which every error is of the kind that follows another rank's fault."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainwright.agent import CONFIRMED_AFTER
from trainwright.findings import Finding
from trainwright.launch.evidence import History, Node, Rank, numbers_of, world_size_of
from trainwright.launch.judge import hang_findings
from trainwright.launch.judge.failures import from_whole_output, still_handling
from trainwright.launch.judge.hangs import Hang, find_hang
from trainwright.launch.judge.verdict import Verdict, as_error
from trainwright.launch.judge.waits import Rewound
from trainwright.launch.phrases import name_of
from trainwright.launch.stacks import is_point_to_point


def from_victims(victims: list[Rank], ranks: list[Rank], nodes: Sequence[Node]) -> Verdict:
    finding, is_settled = _best_explanation(victims, ranks, nodes)
    return Verdict((as_error(finding),), 1, is_settled)


def _best_explanation(
    victims: list[Rank], ranks: list[Rank], nodes: Sequence[Node]
) -> tuple[Finding, bool]:
    """The surest that applies, and whether more waiting could no longer change it."""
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
        replace(node, ranks=tuple(waiting.get(id(rank), rank) for rank in node.ranks))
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
        history = History(groups, history.complete)
    return replace(
        Rewound(**vars(rank)),
        phase="joined" if rank.phase == "left" else rank.phase,
        stack=stack,
        history=history,
        quiet=2 * CONFIRMED_AFTER,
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
