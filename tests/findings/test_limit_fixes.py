import json
import subprocess

import pytest
import yaml

from trainwright.findings import Platform
from trainwright.findings.catalogue import CAUSES
from trainwright.findings.fixes import SOFT_OPEN_FILES_FIX, Wanted, limit_fixes

EVERYTHING = Wanted(shm_gib=8, memory_gib=32, open_files=65536, memlock=True, processes=True)
EACH_LIMIT = ["shm-exhausted", "open-files-limit", "memlock-limit", "process-limit", "host-oom"]


@pytest.mark.parametrize("platform", Platform)
@pytest.mark.parametrize("cause", EACH_LIMIT)
def test_every_platform_has_a_fix_in_plain_ascii(platform, cause):
    fixes = limit_fixes(platform, CAUSES[cause].limit)
    text = "".join(f"{fix.text}{fix.command}" for fix in fixes)
    assert text.isascii() and text
    assert "ulimit -n unlimited" not in text


def test_container_flags_come_in_one_line():
    docker, compose = limit_fixes(Platform.DOCKER, EVERYTHING)
    assert docker.command == (
        "docker run --shm-size=8g --memory=32g --ulimit nofile=65536:65536 --ulimit memlock=-1 "
        "--pids-limit=-1 ..."
    )
    assert yaml.safe_load(compose.command) == {
        "shm_size": "8gb",
        "mem_limit": "32gb",
        "pids_limit": -1,
        "ulimits": {"nofile": 65536, "memlock": -1},
    }


def test_the_pod_mounts_the_volume_that_it_declares():
    spec = yaml.safe_load(limit_fixes(Platform.KUBERNETES, EVERYTHING)[0].command)
    assert spec["volumes"] == [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}
    ]
    assert spec["containers"][0]["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]


def test_ecs_settings_are_json_in_mebibytes():
    settings = json.loads("{" + limit_fixes(Platform.ECS, EVERYTHING)[0].command + "}")
    assert settings["linuxParameters"] == {"sharedMemorySize": 8192}
    assert {"name": "memlock", "softLimit": -1, "hardLimit": -1} in settings["ulimits"]


def test_the_line_for_limits_d_writes_one_limit_a_line():
    printing = limit_fixes(Platform.LINUX, EVERYTHING)[-1].command.partition("|")[0]
    lines = subprocess.check_output(["sh", "-c", f"USER=ada; {printing}"], text=True).splitlines()
    assert lines == ["ada - nofile 65536", "ada - memlock unlimited", "ada - nproc unlimited"]


def test_the_soft_limit_fix_works_in_a_shell():
    script = f"ulimit -Sn 64; {SOFT_OPEN_FILES_FIX.command}; ulimit -Sn; ulimit -Hn"
    soft, hard = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert soft == hard


@pytest.mark.parametrize(("needed_gib", "size"), [(0, 8), (4, 8), (4.1, 16), (20, 64)])
def test_the_suggested_shm_is_at_least_twice_the_need(needed_gib, size):
    assert Wanted.shm(int(needed_gib * 2**30)) == Wanted(shm_gib=size)


def test_wants_merge_to_the_larger():
    merged = Wanted(shm_gib=16) | Wanted(shm_gib=8, memlock=True)
    assert merged == Wanted(shm_gib=16, memlock=True)
