"""Compare what a machine has with what a planned job needs.

A rule is a function from both to findings. They are told in the order of the lists below.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from trainwright.check import gpus, limits, nccl, shm
from trainwright.check.job import PlannedJob
from trainwright.check.limits import word_fixes
from trainwright.findings import Finding, Report
from trainwright.host import Host

__all__ = ["PlannedJob", "certain_failures", "check"]

Rule = Callable[[Host, PlannedJob], Iterable[Finding]]


def _not_checked(host: Host, job: PlannedJob) -> Iterator[Finding]:
    for what, why in host.unchecked.items():
        yield Finding("not-checked", f"could not check {what}: {why}", severity="warning")


# An error from one of these stops any job, whatever its code does.
_JOB_RULES: tuple[Rule, ...] = (limits.unusable_outputs, nccl.rendezvous_port)
# An error from one of these stops a job that uses the GPUs.
_GPU_RULES: tuple[Rule, ...] = (gpus.gpu_access, gpus.torch_build, gpus.gpu_health, gpus.bf16)
_OTHER_RULES: tuple[Rule, ...] = (
    shm.shm_space,
    shm.shm_leftovers,
    limits.open_files,
    limits.locked_memory,
    limits.processes,
    limits.memory,
    limits.cpu_quota,
    limits.disk_space,
    gpus.gpu_memory,
    gpus.peer_to_peer,
    nccl.interfaces,
    nccl.misspelt_settings,
    nccl.costly_settings,
    _not_checked,
)


def check(host: Host, job: PlannedJob) -> list[Finding]:
    """What would go wrong for this job on this machine, the gravest first."""
    findings = Report.of(_apply(_JOB_RULES + _GPU_RULES + _OTHER_RULES, host, job)).findings
    return list(word_fixes(findings, host.platform))


def certain_failures(host: Host, job: PlannedJob) -> list[Finding]:
    """Those errors of `check` that the job cannot survive."""
    rules = _JOB_RULES + _GPU_RULES if job.uses_gpus else _JOB_RULES
    return [finding for finding in _apply(rules, host, job) if finding.severity == "error"]


def _apply(rules: Iterable[Rule], host: Host, job: PlannedJob) -> Iterator[Finding]:
    return (finding for rule in rules for finding in rule(host, job))
