"""Described trials, for what needs GPUs or a cluster to happen."""

from dataclasses import replace

from tests.check.hosts import roomy
from trainwright.findings import Finding, Report
from trainwright.probe.switches import switches_for
from trainwright.probe.trial import Member, RankResult, Trial, read_trial
from trainwright.probe.verdict import run_trials

ONE_NODE = (Member(node=0, host="a"),) * 2
TWO_NODES = (Member(node=0, host="a"), Member(node=1, host="b"))
PASS = Trial(members=ONE_NODE, results=(RankResult(stage="done", speeds={"all": 9e9}),) * 2)
HANG = Trial(members=ONE_NODE, results=(RankResult(stage="all_reduce"),) * 2)
SIGBUS = Trial(members=ONE_NODE, report=Report.of([Finding("shm-exhausted", "rank 1 got SIGBUS")]))


def verdict(outcome, host=None):
    """The report on a machine where `outcome(number, settings)` is what a trial gives."""
    return run_trials(outcome, switches_for("nccl", "lo"), host or roomy(), tell=lambda news: None)


def test_a_crash_in_small_shm_gets_the_switch_and_the_lasting_fix():
    report = verdict(lambda _, env: PASS if "NCCL_SHM_DISABLE" in env else SIGBUS)
    assert report.findings[0].cause == "shm-exhausted"
    assert "export NCCL_SHM_DISABLE=1\n" in str(report)
    assert "--shm-size=8g" in str(report) and "rank 1 got SIGBUS" in str(report)


def test_a_cure_is_found_though_a_milder_switch_breaks_something_else():
    def outcome(_, env):
        if "NCCL_P2P_LEVEL" in env:
            return SIGBUS
        return PASS if "NCCL_IB_DISABLE" in env else HANG

    assert verdict(outcome).extra["probe"]["settings"] == {"NCCL_IB_DISABLE": "1"}


def test_a_fault_that_passes_by_itself_is_not_credited_to_a_switch():
    report = verdict(lambda number, _: PASS if number else HANG)
    assert (report.status, report.findings[0].confidence) == ("warning", "possible")
    assert "export" not in str(report)


def test_a_hang_that_nothing_mends_claims_no_cause():
    (finding,) = verdict(lambda *_: HANG).findings
    assert (finding.cause, finding.confidence) == ("unknown-failure", "possible")
    assert finding.evidence[0].text == "ranks 0 and 1: still waiting in all_reduce"


def test_an_error_that_nothing_mends_keeps_its_own_cause():
    error = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    results = (RankResult(stage="all_reduce"), RankResult(stage="all_reduce", error=error))
    (finding,) = verdict(lambda *_: replace(HANG, results=results)).findings
    assert (finding.cause, finding.ranks) == ("gpu-hardware", (1,))


def test_ranks_that_never_came_are_named_and_nothing_is_bisected():
    def outcome(number, _):
        assert number == 0
        return Trial(members=(*ONE_NODE, None, None))

    (finding,) = verdict(outcome).findings
    assert (finding.cause, finding.ranks) == ("rendezvous-unreachable", (2, 3))


def test_sockets_are_a_warning_only_between_nodes_with_rdma():
    log = (
        "a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
        "a:7:9 [0] NCCL INFO Channel 00/0 : 1[1] -> 8[0] [send] via NET/Socket/0\n"
    )
    transports = read_trial(log, Report()).transports
    assert transports == ("NET/Socket", "P2P")
    local, rdma = replace(PASS, transports=transports), roomy(rdma_devices=("mlx5_0",))
    across = replace(local, members=TWO_NODES)
    assert "fell back on TCP sockets, at 9 GB/s" in str(verdict(lambda *_: across, rdma))
    assert verdict(lambda *_: across).findings == ()
    assert verdict(lambda *_: local, rdma).findings == ()


def test_the_neighbours_of_a_slow_node_are_not_blamed():
    def probe(slow):
        ring = {"nodes 0 1": 40e9, "nodes 1 2": slow, "nodes 2 3": slow, "nodes 3 0": 42e9}
        members = tuple(Member(node=node, host=f"gpu-{node}") for node in range(4))
        results = (RankResult(stage="done", speeds={"all": slow, **ring}),) * 4
        return verdict(lambda *_: Trial(members=members, results=results))

    assert [(f.cause, f.hosts) for f in probe(5e9).findings] == [("slow-link", ("gpu-2",))]
    assert probe(37e9).findings == ()
    assert probe(37e9).extra["probe"]["slowest_node"] == "node 2 (gpu-2), 37 GB/s to its neighbours"
