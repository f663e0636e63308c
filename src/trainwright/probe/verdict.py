"""Run the trials, and say what they show of the links and of their speed."""

from __future__ import annotations

import shlex
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainwright.explain import own_failure
from trainwright.findings import Evidence, Finding, Fix, Report
from trainwright.findings.fixes import Wanted, limit_fixes
from trainwright.findings.text import excerpt, format_list, format_ranks, format_speed
from trainwright.findings.vote import grouped
from trainwright.host import Host
from trainwright.probe.switches import Switch, least_restrictive, settings
from trainwright.probe.trial import JOIN_SECONDS, RankResult, Trial

RunTrial = Callable[[int, Mapping[str, str]], Trial]

_SLOW = 0.6  # Of the speed of the other nodes.


@dataclass
class _Trials:
    """Runs each setting once, and keeps the record."""

    run: RunTrial
    tell: Callable[[str], None]
    record: list[tuple[dict[str, str], Trial]] = field(default_factory=list)

    def fresh(self, chosen: Sequence[Switch] = ()) -> Trial:
        trial = self.run(len(self.record), settings(chosen))
        self.record.append((settings(chosen), trial))
        self.tell(f"{trial.outcome} {_with(settings(chosen))}")
        return trial

    def of(self, chosen: Sequence[Switch]) -> Trial:
        known = (trial for tried, trial in self.record if tried == settings(chosen))
        return next(known, None) or self.fresh(chosen)


def run_trials(
    run: RunTrial, candidates: Sequence[Switch], host: Host, tell: Callable[[str], None]
) -> Report:
    """The report's `probe` key holds the measurements. `tell` hears of each trial as it ends."""
    trials = _Trials(run, tell)
    first = trials.fresh()
    if first.passed:
        return Report.of(_slow_links(first, host), probe=_measured(first, {}))
    if not first.met:
        return Report.of([_not_started(first)], probe=_measured(first, {}))
    needed = _search(trials, candidates)
    if needed is None:
        return Report.of([_unmended(trials, host)], probe=_measured(first, {}))
    # A fault that went away by itself would make any switch look like the cure.
    if (again := trials.fresh()).passed:
        return Report.of([_intermittent(first)], probe=_measured(again, {}))
    working = trials.of(needed)
    finding = _mended(first, needed, working, host)
    return Report.of([finding], probe=_measured(working, settings(needed)))


def _search(trials: _Trials, candidates: Sequence[Switch]) -> tuple[Switch, ...] | None:
    needed = least_restrictive(candidates, lambda chosen: trials.of(chosen).passed)
    first = trials.of(())
    # One switch can break what another mends, as when it moves traffic into a small /dev/shm.
    # Nodes may see a crash differently, so only a lone node can act on that sign.
    fails_anew = any(trial.outcome != first.outcome for _, trial in trials.record)
    if needed is None and fails_anew and not any(m and m.node for m in first.members):
        return next(((switch,) for switch in candidates if trials.of([switch]).passed), None)
    return needed


def _with(tried: Mapping[str, str]) -> str:
    return f"with {_assignments(tried)}" if tried else "with the present settings"


def _assignments(tried: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in tried.items())


def _measured(trial: Trial, needed: Mapping[str, str]) -> dict[str, Any]:
    return {
        "passed": trial.passed,
        "ranks": len(trial.members),
        "settings": dict(needed),
        "bus_bytes_per_second": _group_speeds(trial).get("all") if trial.passed else None,
        "slowest_node": _slowest_node(trial) if trial.passed else None,
        "transports": list(trial.transports),
    }


def _mended(first: Trial, needed: Sequence[Switch], working: Trial, host: Host) -> Finding:
    exports, cause = _assignments(settings(needed)), needed[-1].cause
    speed = _group_speeds(working).get("all")
    at_speed = f", at {format_speed(speed)}" if speed else ""
    lasting = dict.fromkeys(switch.lasting_fix for switch in needed if switch.lasting_fix)
    return Finding(
        cause,
        f"the ranks {first.outcome}, and pass with {exports}",
        confidence="likely",
        evidence=(*_failure(first), Evidence(f"with {exports} every value is right{at_speed}")),
        why=f"the fault lies in {format_list(switch.suspect for switch in needed)}",
        fixes=(
            Fix("set this wherever the job starts:", f"export {exports}"),
            *lasting,
            *(limit_fixes(host.platform, Wanted.shm()) if cause == "shm-exhausted" else ()),
        ),
        notes=tuple(f"{switch.variable}={switch.value} costs: {switch.cost}" for switch in needed),
    )


def _unmended(trials: _Trials, host: Host) -> Finding:
    first = trials.of(())
    tried = (f"none of the {len(trials.record) - 1} settings that were tried helps",)
    if known := _known_cause(first, host):
        return replace(known, notes=known.notes + tried)
    return Finding(
        "unknown-failure",
        f"the ranks {first.outcome}, whichever transport they use",
        confidence="possible",
        evidence=_failure(first),
        fixes=(
            Fix("probe each node alone, then in pairs, to find the one at fault"),
            Fix("between nodes, see that no firewall closes the ports above 1023"),
        ),
        notes=tried,
    )


def _known_cause(trial: Trial, host: Host) -> Finding | None:
    for rank, result in trial.errors.items():
        finding = own_failure(result.error or "", source=f"rank {rank}", platform=host.platform)
        if finding and finding.cause != "user-exception":
            return replace(finding, ranks=(rank,))
    return None if trial.results else _launchers_verdict(trial)


def _launchers_verdict(trial: Trial) -> Finding | None:
    return next((found for found in trial.report.findings if found.severity == "error"), None)


def _intermittent(first: Trial) -> Finding:
    return Finding(
        "unknown-failure",
        f"the ranks {first.outcome} once, and later passed with the same settings",
        severity="warning",
        confidence="possible",
        evidence=_failure(first),
        fixes=(Fix("probe again, with more patience:", "--probe-timeout 120"),),
    )


def _not_started(trial: Trial) -> Finding:
    absent = [rank for rank, member in enumerate(trial.members) if member is None]
    if not absent and (verdict := _launchers_verdict(trial)):
        return verdict
    return Finding(
        "rendezvous-unreachable",
        f"{format_ranks(absent) if absent else 'the ranks'} did not join the probe within "
        f"{JOIN_SECONDS:g} s",
        ranks=tuple(absent),
        fixes=(Fix("start the same command on every node, each with its own --node-rank"),),
    )


def _failure(trial: Trial) -> tuple[Evidence, ...]:
    """One line for each way in which ranks ended."""
    if not trial.results:
        verdict = _launchers_verdict(trial)
        return (Evidence(verdict.summary),) if verdict else ()
    ways = grouped(range(len(trial.results)), lambda rank: _ending(trial.results[rank]))
    return tuple(Evidence(f"{format_ranks(ranks)}: {way}") for way, ranks in [*ways.items()][:6])


def _ending(result: RankResult | None) -> str:
    if result is None:
        return "no answer"
    if result.error:
        return f"in {result.stage}, {_last_error(result.error)}"
    return "finished" if result.stage == "done" else f"still waiting in {result.stage}"


def _last_error(traceback: str) -> str:
    """The exception's message, which NCCL spreads over several lines."""
    after_frames = traceback.rpartition("\n  ")[2].partition("\n")[2]
    return excerpt(" ".join((after_frames or traceback).split()), 400)


def _group_speeds(trial: Trial) -> dict[str, float]:
    """By group (`all`, `node 0`, `nodes 0 1`), as its slowest member measured it."""
    speeds: dict[str, float] = {}
    for result in filter(None, trial.results):
        for group, speed in result.speeds.items():
            speeds[group] = min(speed, speeds.get(group, speed))
    return speeds


def _node_speeds(trial: Trial) -> dict[str, dict[int, float]]:
    """A node gets the better of its two neighbours' speeds, so only a slow node has a low one."""
    inside: dict[int, float] = {}
    across: dict[int, float] = {}
    for group, speed in _group_speeds(trial).items():
        kind, *nodes = group.split()
        for node in map(int, nodes):
            speeds = inside if kind == "node" else across
            speeds[node] = max(speed, speeds.get(node, 0))
    measured = {"to its neighbours": across, "among its own ranks": inside}
    return {where: speeds for where, speeds in measured.items() if len(speeds) > 1}


def _slowest_node(trial: Trial) -> str | None:
    for where, speeds in _node_speeds(trial).items():
        node = min(speeds, key=speeds.__getitem__)
        return f"node {node} ({_hostname(trial, node)}), {format_speed(speeds[node])} {where}"
    return None


def _slow_links(trial: Trial, host: Host) -> Iterator[Finding]:
    for where, speeds in _node_speeds(trial).items():
        for node, speed in speeds.items():
            usual = statistics.median(other for n, other in speeds.items() if n != node)
            if speed < _SLOW * usual:
                yield Finding(
                    "slow-link",
                    f"node {node} ({_hostname(trial, node)}) reaches {format_speed(speed)} "
                    f"{where}, and the others {format_speed(usual)}",
                    severity="warning",
                    confidence="likely",
                    hosts=(_hostname(trial, node),),
                    why="every collective runs at the pace of its slowest link",
                    fixes=(Fix("probe again, and if the same node is slow, leave it out"),),
                )
    on_many_nodes = any(member and member.node for member in trial.members)
    if on_many_nodes and host.rdma_devices and "NET/Socket" in trial.transports:
        yield Finding(
            "slow-link",
            f"NCCL fell back on TCP sockets, at {format_speed(_group_speeds(trial)['all'])}, "
            f"though this node has RDMA devices ({format_list(host.rdma_devices)})",
            severity="warning",
            evidence=(Evidence("NCCL's log shows connections `via NET/Socket`"),),
            fixes=(
                Fix(
                    "see that the job has the verbs library (on AWS EFA, aws-ofi-nccl) and "
                    "/dev/infiniband, and that no NCCL_IB_* variable hides the devices:",
                    "ibv_devinfo; ls /dev/infiniband; env | grep NCCL_",
                ),
            ),
        )


def _hostname(trial: Trial, node: int) -> str:
    return next(member.host for member in trial.members if member and member.node == node)
