"""The hang judge on NCCL's recorder: on a model of it, and on real ranks that are given one."""

import random
from dataclasses import replace

import pytest

from tests.launch.nccl import VERSIONS, Job, healthy_program
from tests.launch.running import FAST, cause_of, needs_recorder, run, script, seen, verdict_of
from trainwright.launch.judge.hangs import find_hang

SEEDS = range(300)


def job_of(seed, version):
    rng = random.Random(seed)
    groups, programs = healthy_program(rng, rng.randint(2, 6))
    return rng, Job(groups, programs, version, ahead=rng.choice([1, 3, 100]))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_healthy_job_is_never_ended_nor_called_a_mismatch(version):
    for seed in SEEDS:
        rng, job = job_of(seed, version)
        while any(job.moves()):
            job.run(rng, moves=rng.randint(1, 25))
            for buffer in (5, 2000):
                hang = find_hang([job.node(buffer)])
                assert not (hang and hang.is_deadlock), (seed, buffer)
            assert not (hang and hang.finding.summary.startswith("at collective")), seed
        assert find_hang([job.node()]) is None, seed


@pytest.mark.parametrize("version", VERSIONS)
def test_a_rank_that_stops_is_named(version):
    alone = hangs = 0
    for seed in SEEDS:
        rng, job = job_of(seed, version)
        culprit = rng.randrange(len(job.programs))
        job.run(rng, stuck=(culprit, rng.randint(0, len(job.programs[culprit]) // 2)))
        if job.issued != job.ended:
            finding = find_hang([job.node()]).finding
            assert (finding.cause, culprit in finding.ranks) == ("rank-stalled", True), seed
            # A rank that has ended its part of a batch cannot be told from one that is late.
            assert finding.ranks == (culprit,) or finding.confidence == "possible", seed
            alone, hangs = alone + (finding.ranks == (culprit,)), hangs + 1
    assert alone > 0.8 * hangs > 200


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_another_collective_on_one_rank_is_proven(version):
    proven = 0
    for seed in SEEDS:
        rng, job = job_of(seed, version)
        program = job.programs[culprit := rng.randrange(len(job.programs))]
        places = [n for n, each in enumerate(program) if each.name == "all_reduce"]
        if places and len(program[place := rng.choice(places)].needs) > 2:
            program[place] = replace(program[place], name="_reduce_scatter_base")
            job.run(rng)
            hang = find_hang([job.node()])
            blamed = hang.finding.ranks if hang.is_deadlock else (culprit,)
            assert culprit in blamed and len(blamed) <= 2, seed  # Two that differ are a tie.
            proven += hang.is_deadlock and len(blamed) == 1
    assert proven > 60


RECORDED = """
    import pickle, torch, torch.distributed as dist
    entries = []
    def record(name, number, is_done=False, is_p2p=False):
        entries.append({
            "record_id": len(entries), "process_group": ("0", ""), "collective_seq_id": number,
            "profiling_name": f"nccl:{name}", "time_created_ns": time.time_ns(), "is_p2p": is_p2p,
            "input_sizes": [] if name == "coalesced" else [[1]], "retired": is_done,
            "state": "completed" if is_done else "scheduled"})
    def dump(with_entries, *_):
        if with_entries:
            Path("entries were read").touch()
        return pickle.dumps({"pg_status": {"0": len(entries)}, "entries": entries * with_entries})
    torch._C._distributed_c10d._dump_nccl_trace = dump
    Path(f"imported{RANK}").touch()  # Or a slow import would be a stall of its own.
    for peer in range(int(os.environ["WORLD_SIZE"])):
        after(f"imported{peer}")
    dist.init_process_group("gloo")
"""


@needs_recorder
def test_a_pipeline_that_waits_for_a_slow_stage_is_left_alone(tmp_path):
    body = """
    if RANK == 0:
        record("broadcast", 1, is_done=True)
        record("send 0->1", 1, is_p2p=True), record("coalesced", 1)
    if RANK == 2:
        record("broadcast", 1)
    after("entries were read"), time.sleep(3), ready(), after("ready0"), after("ready1")
    after("ready2"), time.sleep(RANK * 0.3)  # It outlasts the rank that it seems to wait for.
    os._exit(0)
    """
    result = run(tmp_path, "-n", 3, "--stall-warn", 5, script(tmp_path, RECORDED + body), env=FAST)
    assert (result.returncode, verdict_of(tmp_path)) == (0, ("rank-stalled", [1]))


@needs_recorder
def test_a_recv_that_spins_names_its_peer(tmp_path):
    body = """
    if RANK == 0:
        record("recv 0<-1", 0, is_p2p=True)
        while True:
            torch.ones(1).item()
    time.sleep(1000)
    """
    result = run(tmp_path, "-n", 2, "--stall-kill", 6, script(tmp_path, RECORDED + body), env=FAST)
    assert (result.returncode, verdict_of(tmp_path)) == (124, ("rank-stalled", [1]))
    assert "rank 0: in recv with rank 1" in seen(cause_of(tmp_path))


@needs_recorder
def test_entries_are_not_read_under_a_blocking_wait(tmp_path):
    body = """
    record("all_reduce" if RANK else "broadcast", 1)
    time.sleep(3)
    """
    env = {**FAST, "TORCH_NCCL_BLOCKING_WAIT": "1"}
    assert run(tmp_path, "-n", 2, script(tmp_path, RECORDED + body), env=env).returncode == 0
    assert not (tmp_path / "entries were read").exists()
