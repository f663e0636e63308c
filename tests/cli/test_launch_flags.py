import pytest

from trainwright.cli import run
from trainwright.cli.flags import Parser
from trainwright.cli.main import main
from trainwright.findings import TrainwrightError
from trainwright.launch.arguments import job_from
from trainwright.launch.layout import first_host

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[03-05]",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_NODEID": "1",
}
ONE_TASK_A_GPU = SRUN | {
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def job(monkeypatch):
    def parse(line, **env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        parser = Parser(prog="trainwright run")
        run.add_arguments(parser)
        args = parser.parse([*line.split(), "train.py"], passes_through=True)
        return job_from(args, args.command)

    return parse


def place(job):
    layout = job.layout
    return list(layout.ranks), layout.world_size, layout.master_addr, layout.master_port


def test_torchruns_flags(job):
    line = "--nproc_per_node=2 --nnodes 3 --node_rank 1 --master-addr head --monitor-interval 1"
    assert place(job(line)) == ([2, 3], 6, "head", 29500)


def test_kubeflows_variables(job):
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "4", "PET_NODE_RANK": "1"}
    env |= {"PET_MASTER_ADDR": "head", "PET_MASTER_PORT": "23456", "WORLD_SIZE": "2", "RANK": "1"}
    assert place(job("", **env)) == ([4, 5, 6, 7], 8, "head", 23456)


def test_composers_flags_allow_uneven_nodes(job):
    line = "-n 2 --world_size 5 --base_rank 3 --node_rank 1 --master_addr head --master_port 7501"
    assert place(job(line)) == ([3, 4], 5, "head", 7501)


def test_composers_variables(job):
    env = {"WORLD_SIZE": "4", "NODE_RANK": "1", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "head"}
    assert place(job("", MASTER_PORT="7501", **env)) == ([2, 3], 4, "head", 7501)


def test_slurm_with_one_launcher_a_node(job):
    ranks, world_size, address, port = place(job("", SLURM_GPUS_ON_NODE="2", **SRUN))
    assert (ranks, world_size, address) == ([2, 3], 6, "gpu03")
    assert port == place(job("", SLURM_NODEID="2"))[3] != place(job("", SLURM_JOB_ID="78"))[3]


def test_slurm_with_one_task_a_gpu(job):
    layout = job("", **ONE_TASK_A_GPU).layout
    assert (list(layout.ranks), layout.world_size) == ([3], 5)
    assert (layout.first_local_rank, layout.local_world_size) == (1, 2)
    with pytest.raises(TrainwrightError, match="--ntasks-per-node=1"):
        job("--nproc-per-node 8")


def test_a_batch_script_is_not_a_step(job):
    env = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
    assert place(job("-n 2", **env)) == ([0, 1], 2, "127.0.0.1", None)


def test_standalone_ignores_the_environment_and_the_rendezvous(job):
    line = "--standalone --nproc 2 --rdzv-backend c10d"
    assert place(job(line, **ONE_TASK_A_GPU)) == ([0, 1], 2, "127.0.0.1", None)


@pytest.mark.parametrize(
    "flag",
    [
        *("--nnodes=1:4", "--rdzv-endpoint=head:1", "--numa-binding=node", "--virtual-local-rank"),
        "--signals-to-handle=SIGTERM,SIGUSR1",
    ],
)
def test_what_only_torchrun_can_do_runs_on_torchrun(job, flag):
    delegated = job(f"{flag} -n 2")
    assert delegated.layout is None
    assert {"torch.distributed.run", flag, "--nproc-per-node=2"} <= set(delegated.command)


def test_restarts_across_nodes_run_on_torchrun_at_slurms_place(job):
    command = job("--max-restarts 2", **SRUN).command
    assert {"--nnodes=3", "--node-rank=1", "--master-addr=gpu03", "--max-restarts=2"} <= set(
        command
    )


@pytest.mark.parametrize(
    ("hosts", "first"), [("a,b", "a"), ("r[1-2]n[08,10]-ib,x", "r1n08-ib"), ("x,gpu[1-4]", "x")]
)
def test_first_host(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize("flag", ["--nnodes 2", "--node-rank 1", "--world-size 4", "--base-rank 2"])
def test_standalone_refuses_a_flag_for_more_nodes(job, flag):
    with pytest.raises(TrainwrightError, match=f"{flag} does not fit --standalone"):
        job(f"--standalone -n 2 {flag}")
    assert place(job("--standalone -n2 --nnodes 1:1 --node-rank 0", PET_NNODES="2"))[1] == 2


@pytest.mark.parametrize("flag", ["--max-restarts=3", "--master-port=29400", "--tee=3", "-r3"])
def test_a_flag_that_a_watched_command_would_not_get_is_refused(flag, tmp_path, capsys):
    assert main(["run", flag, "--stall-warn=9", "--", "touch", str(tmp_path / "ran")]) == 2
    assert f"{flag.partition('=')[0]} cannot apply to touch" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_kubeflows_variables_are_left_to_a_watched_command(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    flags = ["--run-dir", str(tmp_path), "--no-check", "--no-remedies"]
    assert main(["run", *flags, "--", "printenv", "PET_NPROC_PER_NODE"]) == 0
    assert capfd.readouterr().out == "2\n"


@pytest.mark.parametrize(
    "line",
    [
        *(f"run --{flag} URL -m json" for flag in ("run-dir", "log-dir", "stdout", "stderr")),
        *("run --python URL -m json", "run --nnodes 1:2 --log-dir URL -m json", "run URL"),
        *("check --out URL", "check --probe --run-dir URL", "demo --out URL"),
        *("explain URL", "stacks URL"),
    ],
)
def test_no_url_becomes_a_path(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(line.replace("URL", "s3://me:hunter2@bucket/run").split()) == 1
    assert "s3://me:***@bucket/run is a URL" in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())
