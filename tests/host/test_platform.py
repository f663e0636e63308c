import pytest

from tests.host.trees import write_tree
from trainwright.findings import Platform
from trainwright.host import detect_platform


@pytest.mark.parametrize(
    ("env", "files", "platform"),
    [
        ({}, [], Platform.LINUX),
        ({"AWS_EXECUTION_ENV": "AWS_Lambda_python3.12", "SLURM_JOB_ID": ""}, [], Platform.LINUX),
        ({}, [".dockerenv"], Platform.DOCKER),
        ({}, ["run/.containerenv"], Platform.PODMAN),
        ({"container": "podman"}, [], Platform.PODMAN),
        ({"KUBERNETES_SERVICE_HOST": "10.0.0.1"}, [".dockerenv"], Platform.KUBERNETES),
        ({"KUBERNETES_SERVICE_HOST": "10.0.0.1", "AWS_BATCH_JOB_ID": "1"}, [], Platform.KUBERNETES),
        ({"SLURM_JOB_ID": "7"}, [".dockerenv"], Platform.SLURM),
        ({"SM_CURRENT_HOST": "algo-1"}, [".dockerenv"], Platform.SAGEMAKER),
        ({}, [".dockerenv", "opt/ml/input/config/resourceconfig.json"], Platform.SAGEMAKER),
        ({"AWS_BATCH_JOB_ID": "1"}, [".dockerenv"], Platform.ECS),
        ({"AWS_EXECUTION_ENV": "AWS_ECS_FARGATE"}, [], Platform.ECS),
    ],
)
def test_the_scheduler_wins_over_the_engine(tmp_path, env, files, platform):
    assert detect_platform(env, write_tree(tmp_path, dict.fromkeys(files, ""))) == platform
