"""No engine or cluster runs these files here, so they are held to what can be checked without."""

import re
import subprocess

import yaml

from tests.support import REPOSITORY
from trainwright.cli.flags import Parser
from trainwright.cli.launch_flags import add_launch_flags
from trainwright.findings import Platform
from trainwright.findings.fixes import OPEN_FILES, Wanted, limit_fixes
from trainwright.launch.arguments import job_from

EXAMPLES = REPOSITORY / "examples" / "containers"
WANTED = Wanted.shm() | Wanted(open_files=OPEN_FILES, memlock=True)


def test_the_dockerfile_copies_files_that_exist():
    copies = re.findall(r"(?m)^COPY (.*) \S+$", (EXAMPLES / "Dockerfile").read_text())
    assert copies and all((REPOSITORY / name).exists() for name in " ".join(copies).split())


def test_compose_has_the_settings_that_check_advises():
    service = yaml.safe_load((EXAMPLES / "compose.yaml").read_text())["services"]["train"]
    advised = yaml.safe_load(limit_fixes(Platform.DOCKER, WANTED)[1].command)
    assert {name: service[name] for name in advised} == advised


def test_the_second_pod_has_the_advised_volume_and_starts_the_last_eight_ranks():
    _, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    advised = yaml.safe_load(limit_fixes(Platform.KUBERNETES, WANTED)[0].command)
    assert advised["volumes"][0] in pod["volumes"]
    add_launch_flags(parser := Parser())
    words = [word.replace("$(NODE_INDEX)", "1") for word in pod["containers"][0]["args"][1:]]
    assert job_from(parser.parse(words, passes_through=True), []).layout.ranks == range(8, 16)


def test_the_batch_script_is_valid_shell():
    subprocess.run(["bash", "-n", EXAMPLES / "slurm.sbatch"], check=True)
