"""examples/containers/slurm.sbatch on a real Slurm, whose three nodes are this machine."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launch.running import script, wait_for
from tests.support import REPOSITORY, read_report

pytestmark = pytest.mark.slurm

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MailProg=/bin/true
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
ReturnToService=2
NodeName=gpu[1-3] NodeHostname={host},{host},{host} NodeAddr={addresses} Port=[7001-7003] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""
JOB = """
    import torch.distributed as dist
    attempt, node = int(os.environ.get("SLURM_RESTART_COUNT", 0)), os.environ["SLURMD_NODENAME"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Path(f"saved{RANK}").touch()))
    dist.init_process_group("gloo")
    dist.barrier()
    Path(f"ran-{attempt}-{node}").touch()
"""


def call(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()][:1] == ["lo"] and os.getpid() == 1
    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Or Slurm resolves no address.
    root, folder = Path(os.environ["SLURM_ROOT"], "usr"), tmp_path_factory.mktemp("slurm")
    (plugins,) = root.glob("lib/*/slurm-wlm")
    fields = {"host": socket.gethostname(), "addresses": ",".join(["127.0.0.1"] * 3)}
    (folder / "slurm.conf").write_text(CONFIG.format(plugins=plugins, folder=folder, **fields))
    (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("LD_LIBRARY_PATH", f"{plugins}:{plugins.parent}")
        patch.setenv("PATH", f"{root}/bin:{Path(sys.executable).parent}", prepend=":")
        node = [root / "sbin/slurmd-wlm", "-D", "-d", root / "sbin/slurmstepd-wlm", "-N"]
        commands = [[root / "sbin/slurmctld-wlm", "-D"], *([*node, f"gpu{n}"] for n in (1, 2, 3))]
        daemons = [subprocess.Popen(command) for command in commands]
        wait_for(lambda: subprocess.getoutput("sinfo --noheader --format %t") == "idle", 60)
        yield
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def submit(folder, body, *flags):
    """Returns the job's number and its last state, once it has one."""
    script(folder, JOB + body).rename(folder / "train.py")
    recipe = (REPOSITORY / "examples/containers/slurm.sbatch").read_text()
    (folder / "job.sbatch").write_text(re.sub(r"#SBATCH --(gpus|cpus|mem).*\n", "", recipe))
    job = call("sbatch", "--parsable", f"--chdir={folder}", *flags, folder / "job.sbatch")

    def last_state():
        state, reason = call("squeue", "-h", "-t", "all", "-j", job, "-o", "%T %r").split()[:2]
        if (state, reason) == ("PENDING", "BeginTime"):  # It would wait for two minutes.
            time.sleep(3)  # Until then, the nodes refuse its credentials as revoked.
            call("scontrol", "update", f"JobId={job}", "StartTime=now")
        return state in ("COMPLETED", "FAILED", "TIMEOUT") and state

    return job, wait_for(last_state, 300)


def test_a_job_is_requeued_without_its_bad_node_and_finishes(tmp_path):
    body = """
    if (attempt, RANK) == (0, 1):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    dist.barrier()
    """
    job, state = submit(tmp_path, body)

    assert state == "COMPLETED", (tmp_path / f"slurm-{job}.out").read_text()
    first, second = (read_report(tmp_path / f"trainwright-runs/{job}-{n}") for n in (0, 1))
    assert (first["findings"][0]["cause"], first["findings"][0]["ranks"]) == ("gpu-hardware", [1])
    assert (first["retry"], second["job"]["exit_status"]) == (
        {"may_pass": True, "avoid": ["gpu2"]},
        0,
    )
    assert sorted(path.name for path in tmp_path.glob("ran-1-*")) == ["ran-1-gpu1", "ran-1-gpu3"]


def test_a_cause_that_would_recur_ends_the_job(tmp_path):
    job, state = submit(tmp_path, "    import no_such_module")

    assert state == "FAILED" and not list(tmp_path.glob("ran-1-*"))
    assert read_report(tmp_path / f"trainwright-runs/{job}-0")["retry"]["may_pass"] is False


def test_a_job_saves_before_its_time_limit_and_goes_on(tmp_path):
    job, state = submit(tmp_path, "    attempt or time.sleep(1000)", "--time=7")

    assert state == "COMPLETED", (tmp_path / f"slurm-{job}.out").read_text()
    assert (tmp_path / "saved0").exists() and (tmp_path / "saved1").exists()
    stop = read_report(tmp_path / f"trainwright-runs/{job}-0")["findings"]
    assert any(finding["summary"].endswith("exited cleanly") for finding in stop)
