"""The judges on described jobs, among them those that need GPUs, a cgroup or a cluster."""

import pytest

from trainwright.findings import Finding, Platform, TrainwrightError
from trainwright.findings.vote import minority
from trainwright.launch.evidence import (
    Activity,
    Call,
    Frame,
    Group,
    History,
    Node,
    Raised,
    Rank,
    one_world,
)
from trainwright.launch.job import Job, Supervision
from trainwright.launch.journal import PLATFORM_FILES, Journal, tell_platform
from trainwright.launch.judge.crashes import blame
from trainwright.launch.judge.hangs import find_hang
from trainwright.launch.review import review
from trainwright.launch.run_dir import Peers, RunDir
from trainwright.launch.watch import Watch

HERE = (Frame("/job/train.py", 88, "step"),)
IN_RECV = (Frame("/x/site-packages/torch/distributed/distributed_c10d.py", 1, "recv"), *HERE)
RESET = "RuntimeError: [pair.cc:553] Connection closed by peer [127.0.0.1]:201"


def calls(*operations, waits_at=None, members=None, inputs="Float[4]"):
    recent = tuple(Call(n, operation, inputs) for n, operation in enumerate(operations, 1))
    return Group(recent, waits_at and recent[waits_at - 1], members)


def member(rank, group=None, *, sub=None, **fields):
    groups = {key: view for key, view in (("nccl:0", group), ("nccl:1", sub)) if view}
    defaults = {"quiet": 20.0, "still": 20.0, "stack": HERE, "history": History(groups)}
    defaults |= {"host": "a", "phase": "joined", "generation": 1, "has_recorder": True}
    return Rank(rank=rank, **defaults | fields)


def node(*ranks, **fields):
    return Node(**{"name": "n", "host": "a", "world_size": len(ranks), "ranks": ranks} | fields)


def judged(*ranks):
    hang = find_hang([node(*ranks)])
    return hang and (hang.finding.cause, hang.finding.ranks, hang.is_deadlock)


def raised(error):
    return Raised(
        f'Traceback (most recent call last):\n  File "t.py", line 1, in f\n{error}\n', HERE
    )


def died(rank, status, at, **fields):
    return member(rank, status=status, exited_at=at, failed_at=at, **fields)


WAITING = calls("all_reduce", "all_reduce", waits_at=2)
BEHIND = calls("all_reduce")
OTHER_CALL = calls("all_reduce", "broadcast", waits_at=2)
EXITED = {"exited_at": 1.0, "status": 0, "final": True}


def test_the_minority_is_guilty_of_a_mismatch():
    ranks = member(0, WAITING), member(1, OTHER_CALL), member(2, WAITING)
    assert judged(*ranks) == ("collective-mismatch", (1,), True)


def test_names_of_one_nccl_operation_are_no_mismatch():
    names = ("all_gather", "_all_gather_base")
    ranks = [member(n, calls(name, waits_at=1)) for n, name in enumerate(names)]
    assert judged(*ranks, member(2)) == ("rank-stalled", (2,), False)


def test_one_snapshot_is_no_proof():
    assert not judged(member(0, WAITING), member(1, OTHER_CALL, quiet=1.0))[2]


def test_different_sizes_are_a_warning_and_no_proof():
    longer = calls("all_reduce", "all_reduce", waits_at=2, inputs="Float[5]")
    ranks = member(0, WAITING), member(1, WAITING), member(2, longer)
    assert judged(*ranks) == ("collective-mismatch", (2,), False)


def test_all_to_all_may_differ_in_size():
    ranks = [member(n, calls("all_to_all", waits_at=1, inputs=f"Float[{n}]")) for n in (0, 1)]
    assert judged(*ranks) == ("p2p-broken", (), False)


def test_rank_0_at_collective_2_and_rank_1_at_collective_1_is_the_transport():
    ahead, stuck = calls("all_reduce", "broadcast", waits_at=2), calls("all_reduce", waits_at=1)
    assert judged(member(0, ahead), member(1, stuck)) == ("p2p-broken", (), False)
    assert judged(member(0, ahead), member(1, stuck, host="b")) == ("network-interface", (), False)


def test_groups_of_an_earlier_init_are_not_compared():
    assert judged(member(0, WAITING, generation=2), member(1, OTHER_CALL))[2] is False


def test_an_exit_without_the_collective_is_proof():
    assert judged(member(0, WAITING), member(1, BEHIND, **EXITED)) == (
        "rank-exited-early",
        (1,),
        True,
    )


def test_an_exit_after_its_part_is_innocent():
    done = calls("all_reduce", "all_reduce")
    ranks = member(0, WAITING), member(1, done, **EXITED), member(2, BEHIND)
    assert judged(*ranks) == ("rank-stalled", (2,), False)


@pytest.mark.parametrize("doubt", [{"final": False}, {"history": History({}, complete=False)}])
def test_an_exit_with_an_incomplete_record_is_no_proof(doubt):
    assert not judged(member(0, WAITING), member(1, BEHIND, **EXITED | doubt))[2]


def test_a_wait_is_followed_through_a_subgroup():
    sub = calls("all_reduce", waits_at=1, members=(1, 2))
    ranks = member(0, WAITING), member(1, BEHIND, sub=sub), member(2, BEHIND)
    assert judged(*ranks) == ("rank-stalled", (2,), False)


def test_a_circle_of_waits_is_likely_a_mismatch():
    sub = calls("all_reduce", waits_at=1, members=(0, 1))
    assert judged(member(0, WAITING), member(1, BEHIND, sub=sub)) == (
        "collective-mismatch",
        (0, 1),
        False,
    )


def test_a_server_in_recv_is_not_stalled_while_its_clients_work():
    hang = find_hang([node(member(0, stack=IN_RECV), member(1, quiet=0.0, still=0.0))])
    assert hang.waited == 0


def test_a_batch_that_a_worker_could_not_send_explains_the_stall():
    printed = (
        'Traceback (most recent call last):\n  File "queues.py", line 244, in _feed\n'
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_0>: "
        "No space left on device (28)\n"
    )
    assert judged(member(0, WAITING), member(1, BEHIND, tail=printed)) == (
        "shm-exhausted",
        (1,),
        False,
    )


NO_RECORDER = {"has_recorder": False, "history": None}


def test_stacks_alone_warn_and_never_end_a_job(tmp_path):
    stuck = node(member(0, stack=IN_RECV, **NO_RECORDER), member(1, **NO_RECORDER))
    run_dir, limits = RunDir(tmp_path), Supervision(stall_warn=5, stall_kill=10)
    journal = Journal(Job(command=()), Supervision(quiet=True), run_dir)
    watch = Watch(Job(command=("job",)), limits, stuck, run_dir, journal)
    assert not watch.look(stuck, clock=20.0)
    assert journal.findings[0].ranks == (1,)


@pytest.mark.parametrize(("cores", "is_hang"), [(1.0, False), (0.0, True)])
def test_by_stacks_alone_ranks_that_compute_in_backward_are_not_waiting(cores, is_hang):
    stack = (Frame("/x/site-packages/torch/autograd/graph.py", 1, "_engine_run_backward"), *HERE)
    ranks = [member(n, stack=stack, activity=Activity(cores, 0), **NO_RECORDER) for n in (0, 1)]
    assert bool(judged(*ranks)) == is_hang


def test_by_stacks_alone_a_rank_that_exited_has_not_stalled():
    ranks = member(0, stack=IN_RECV, **NO_RECORDER), member(1, **NO_RECORDER, **EXITED)
    assert judged(*ranks) == ("rank-exited-early", (1,), False)


@pytest.mark.parametrize(("file", "is_debugger"), [("/lib/bdb.py", True), ("/job/lmdb.py", False)])
def test_a_rank_in_a_debugger_is_left_to_it(file, is_debugger):
    rank = member(0, stack=(Frame(file, 1, "wait"), *HERE), idle=20.0, error=raised("KeyError"))
    assert rank.has_failed != is_debugger
    assert ("debugger" in find_hang([node(rank)]).finding.fixes[0].text) == is_debugger


def test_a_crash_in_a_library_that_is_loading_is_put_at_the_import():
    loading = (Frame("<frozen importlib._bootstrap>", 1, "_call_with_frames_removed"), *HERE)
    (crash,) = blame([node(died(0, -11, 1.0, stack=loading))]).findings
    assert crash.evidence[0].text.endswith("train.py:88, in step (inside an import)")


def test_ranks_that_die_alike_share_a_sentence_and_others_do_not():
    crashed = blame([node(died(0, -11, 1.0), died(1, -11, 1.0), died(2, -4, 1.0))])
    summaries = [finding.summary for finding in crashed.findings]
    assert summaries == ["ranks 0 and 1 died of SIGSEGV", "rank 2 died of SIGILL"]
    killed = blame([node(died(0, -15, 1.0), died(1, -15, 1.0))])
    assert killed.findings[0].summary.startswith("ranks 0 and 1 were killed by SIGTERM")


def test_errors_that_differ_only_in_numbers_share_a_finding():
    errors = ["KeyError: 3", "KeyError: 41", "KeyError: 'lr'"]
    errors += [f"    raise Halt(why)\nHalt: {why}" for why in ("full", "empty")]
    ranks = [died(rank, 1, 1.0, error=raised(error)) for rank, error in enumerate(errors)]
    assert [found.ranks for found in blame([node(*ranks)]).findings] == [(0, 1), (2,), (3,), (4,)]


@pytest.mark.parametrize(
    ("sides", "odd"), [(["ab"], ""), (["ab", "c", "d"], "cd"), (["ab", "cd", "e"], "abcde")]
)
def test_the_vote_spares_only_a_side_that_is_the_largest_alone(sides, odd):
    assert minority(sides) == list(odd)


def test_equal_errors_are_quoted_from_each_ranks_own_log():
    for number in (0, 1):
        rank = died(number, 1, 1.0, error=raised("KeyError: 3"), log=f"rank{number}.log")
        sources = {item.source for item in blame([node(rank)]).findings[0].evidence}
        assert sources - {None} == {rank.log}


def test_a_stall_that_is_seen_only_afterwards_is_given_no_length():
    victim = member(0, WAITING, error=raised(RESET))._replace(status=1, exited_at=2.0)
    summary = blame([node(victim, member(1, BEHIND))]).findings[0].summary
    assert summary == "rank 1 has kept rank 0 waiting in all_reduce until the call failed"


@pytest.mark.parametrize(
    ("counter", "cause", "confidence"),
    [
        ({"oom_kills": 1, "oom_killed_at": 100.0}, "host-oom", "proven"),
        ({"oom_kills": 1, "oom_killed_at": 5.0}, "terminated-externally", "proven"),
        ({"oom_kills": 0}, "terminated-externally", "proven"),
        ({"oom_kills": None}, "host-oom", "possible"),
    ],
)
def test_sigkill_is_an_oom_kill_only_if_the_counter_rose_then(counter, cause, confidence):
    verdict = blame([node(died(0, 1, 99.0, error=raised(RESET)), died(1, -9, 100.0), **counter)])
    (finding,) = verdict.findings
    assert (finding.cause, finding.confidence, finding.ranks) == (cause, confidence, (1,))
    assert verdict.exit_status == 137


def test_ranks_that_another_launcher_killed_are_not_guilty():
    ranks = died(0, -15, 2.0), died(1, 1, 1.0, error=raised("KeyError: 3")), died(2, -9, 30.0)
    verdict = blame([node(*(rank._replace(has_other_launcher=True) for rank in ranks))])
    assert [finding.ranks for finding in verdict.findings] == [(1,)]


def test_a_stop_signal_hides_neither_an_oom_kill_nor_a_proven_deadlock():
    killed = node(died(0, -9, 1.0), member(1), oom_kills=1, oom_killed_at=1.0, stopped_by=15)
    assert blame([killed]).findings[0].cause == "host-oom"
    stuck = node(member(0, WAITING), member(1, OTHER_CALL), stopped_by=2)
    verdict = blame([stuck._replace(stall=find_hang([stuck]).finding)])
    assert [f.cause for f in verdict.findings] == ["collective-mismatch", "terminated-externally"]


def test_ranks_that_save_and_stop_with_another_node_are_not_blamed():
    saved = Finding("terminated-externally", "SIGTERM to rank 1 stopped the run", ranks=(1,))
    first = node(died(0, 143, 1.0, finding=saved, final=True), world_size=2)
    told = node(member(1, host="b"), name="m", host="b", world_size=2, stopped_by=15)
    (found,) = blame([first, told]).findings
    assert (found.summary, found.ranks, found.hosts) == (saved.summary, (), ("b",))
    assert blame([first]).findings[0].ranks == (1,)  # With no folder in common.


def test_unlike_errors_are_separate_findings_in_order():
    ranks = (
        died(0, 1, 2.0, error=raised("KeyError: 3")),
        died(1, 1, 1.0, error=raised("OSError: x")),
    )
    assert [finding.ranks for finding in blame([node(*ranks)]).findings] == [(1,), (0,)]


def test_a_watchdog_abort_blames_the_rank_that_was_stalling():
    timeout = (
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, "
        "OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600020 milliseconds before timing out."
    )
    suspicion = find_hang([node(member(0, WAITING), member(1, BEHIND))]).finding
    after = node(died(0, -6, 1.0, tail=timeout), member(1, BEHIND), suspicion=suspicion)
    finding = blame([after]).findings[0]
    assert (finding.cause, finding.ranks, finding.severity) == ("rank-stalled", (1,), "error")


@pytest.mark.parametrize(
    ("platform", "command"),
    [(Platform.SLURM, "--exclude=gpu07"), (Platform.KUBERNETES, "kubectl cordon")],
)
def test_a_hardware_fault_comes_with_the_way_to_avoid_its_node(platform, command):
    ecc = raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    finding = blame([node(died(0, 1, 1.0, error=ecc, host="gpu07"), platform=platform)]).findings[0]
    assert (finding.cause, finding.hosts) == ("gpu-hardware", ("gpu07",))
    assert command in finding.fixes[-1].command


def test_a_container_killed_whole_at_its_memory_limit(tmp_path):
    RunDir(tmp_path).write_node(node(member(0), memory_limit=100 << 30, memory_peak=99 << 30))
    assert review([tmp_path]).findings[0].cause == "host-oom"


def test_evidence_survives_json_and_a_newer_format_is_refused():
    whole = node(member(0, WAITING, error=raised("E")), verdict=Finding("rank-stalled", "s"))
    assert Node.from_json(whole.to_json()) == whole
    with pytest.raises(TrainwrightError, match="upgrade"):
        Node.from_json(whole.to_json().replace('"format": 2', '"format": 3'))


def test_a_peer_counts_only_once_its_file_has_changed(tmp_path):
    run_dir, peer = RunDir(tmp_path), node(died(1, 1, 1.0), name="peer", attempt="old")
    run_dir.write_node(peer)
    peers = Peers(run_dir, node(member(0)))
    peers.refresh(1.0)
    assert peers.nodes == []
    run_dir.write_node(peer._replace(attempt="new"))
    peers.refresh(2.0)
    peers.refresh(12.0)
    assert [(peer.attempt, peer.is_lost) for peer in peers.nodes] == [("new", True)]


@pytest.mark.parametrize("platform", [Platform.KUBERNETES, Platform.SAGEMAKER])
def test_the_verdict_goes_where_the_platform_shows_it(tmp_path, monkeypatch, platform):
    monkeypatch.setitem(PLATFORM_FILES, platform, tmp_path / "file")
    tell_platform(Finding("gpu-oom", "rank 3 " + "\u00e9 " * 9000), platform)
    assert (tmp_path / "file").read_text().startswith("error[gpu-oom]: rank 3")
    assert (tmp_path / "file").stat().st_size <= 4096


def test_a_rank_that_left_is_not_missed_by_a_smaller_group():
    again = {"phase": "joining", "generation": 2, "world_size": 2, "history": None}
    ranks = member(0, **again), member(1, world_size=3), member(2, world_size=3, **EXITED)
    assert judged(*ranks) == ("rank-stalled", (1,), False)


def test_an_exception_behind_a_mismatch_comes_first():
    stuck = node(member(0, WAITING), member(1, OTHER_CALL, in_flight=raised("KeyError: 3")))
    findings = blame([stuck._replace(verdict=find_hang([stuck]).finding)]).findings
    assert [(f.cause, f.ranks) for f in findings] == [
        ("user-exception", (1,)),
        ("collective-mismatch", (0, 1)),
    ]


def test_a_victim_that_catches_its_error_is_still_a_victim():
    caught = died(0, 1, 2.0, history=History({"nccl:0": calls("a", "b")}), final=True)
    finding = blame([node(caught, member(1, BEHIND, failed_at=1.0, **EXITED))]).findings[0]
    assert (finding.cause, finding.ranks) == ("rank-exited-early", (1,))


def test_the_rank_that_notices_a_size_mismatch_need_not_be_the_odd_one():
    def victim(rank, inputs):
        group = calls("all_reduce", waits_at=1, inputs=inputs)
        return member(rank, group, error=raised(RESET))._replace(status=1, exited_at=2.0)

    abort = "what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 4000 vs 8"
    small = [victim(rank, "Float[4]") for rank in (0, 3, 4)]
    ranks = *small, died(1, -6, 1.0, tail=abort, history=None), victim(2, "Float[4000]")
    finding = blame([node(*ranks)]).findings[0]
    assert (finding.cause, finding.ranks) == ("collective-mismatch", (2,))


def test_nodes_of_another_job_or_round_are_left_out():
    ours, peer = node(member(0), world_size=2), node(member(1), world_size=2, name="peer")
    strangers = node(member(0), world_size=2), node(member(2), world_size=3), node(member(None))
    assert one_world([ours, *strangers, peer]) == [ours, peer]
