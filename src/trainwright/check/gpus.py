"""Can this torch drive these GPUs, and are they fit to be driven?"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator

from trainwright.check.job import PlannedJob, job_gpus
from trainwright.check.nccl import direct_links
from trainwright.findings import Evidence, Finding, Fix, Platform
from trainwright.findings.text import counted, format_bytes, format_list, format_ranks
from trainwright.host import Host
from trainwright.host.gpus import Gpu

_NVML_VERSION_MISMATCH = 18
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # By CUDA's major version.
# PyTorch's wheels, the newest first: their CUDA, and the compute capabilities to use them for.
_WHEELS = {(13, 0): (7.5, 12.9), (12, 8): (10, 12.9), (12, 6): (5, 9), (11, 8): (3.7, 9)}

_GIVE_GPUS = {
    Platform.DOCKER: Fix("recreate the container with its GPUs:", "docker run --gpus=all ..."),
    Platform.PODMAN: Fix("give the container GPUs:", "podman run --device nvidia.com/gpu=all ..."),
    Platform.KUBERNETES: Fix("ask for GPUs:", "resources: {limits: {nvidia.com/gpu: 1}}"),
    Platform.SLURM: Fix("ask Slurm for GPUs:", "#SBATCH --gpus-per-node=1"),
    Platform.SAGEMAKER: Fix("choose an instance type with GPUs"),
    Platform.ECS: Fix("ask for GPUs:", '"resourceRequirements": [{"type": "GPU", "value": "1"}]'),
}
_INSTALL_DRIVER = Fix("install or load NVIDIA's driver, until this lists the GPUs:", "nvidia-smi")
_PROBE = Fix("test real transfers, and find a setting that works:", "trainwright check --probe")


def gpu_access(host: Host, job: PlannedJob) -> Iterator[Finding]:
    driver, setting = host.driver, host.env.get("CUDA_VISIBLE_DEVICES")
    if job.uses_gpus is False or "the GPUs" in host.unchecked or (host.torch and host.torch.hip):
        return
    if driver and driver.error_code == _NVML_VERSION_MISMATCH:
        yield Finding(
            "driver-mismatch",
            "NVIDIA's libraries and the loaded kernel driver are of different versions",
            evidence=(Evidence(f"NVML: {driver.error}"),),
            why="the driver was updated under a running system",
            fixes=(Fix("reboot the machine; in an image, remove any driver that it installs"),),
        )
    elif driver and driver.gpus and setting is not None and len(host.gpus) < _entries(setting):
        yield _bad_selection(host, job, setting, len(driver.gpus))
    elif host.gpus:
        yield from _too_few(host, job)
    elif job.uses_gpus or host.undriven_gpus or (driver and driver.error):
        yield _none_visible(host, job)


def _entries(setting: str) -> int:
    """How many GPUs the user meant to select. An empty value hides all, and -1 all that follow."""
    return sum(bool(entry.strip()) for entry in re.split(r"(?<![\w-])-1", setting)[0].split(","))


def _bad_selection(host: Host, job: PlannedJob, setting: str, present: int) -> Finding:
    entries = [entry.strip() for entry in setting.split(",")]
    repeats = len(set(entries)) < len(entries)
    return Finding(
        "duplicate-gpu" if repeats else "invalid-device-ordinal",
        f"CUDA_VISIBLE_DEVICES={setting} names {counted(_entries(setting), 'GPU')}, but CUDA "
        f"will show {len(host.gpus)} of the {present} here",
        severity="error" if len(host.gpus) < job.nproc else "warning",
        why="CUDA stops at the first entry that it does not know, and refuses repeated ones",
        fixes=(
            Fix(
                "name each GPU once, counting from 0 inside this container or job:",
                f"export CUDA_VISIBLE_DEVICES={','.join(map(str, range(present)))}",
            ),
        ),
    )


def _too_few(host: Host, job: PlannedJob) -> Iterator[Finding]:
    if job.nproc > (visible := len(host.gpus)):
        yield Finding(
            "invalid-device-ordinal",
            f"the job starts {job.nproc} ranks on this node, but sees {counted(visible, 'GPU')}",
            evidence=_selection(host),
            why="each rank needs a GPU of its own",
            fixes=(Fix("start one rank for each GPU:", f"--nproc-per-node {visible}"),),
        )


def _none_visible(host: Host, job: PlannedJob) -> Finding:
    seen, fix = _selection(host), _GIVE_GPUS.get(host.platform, _INSTALL_DRIVER)
    if host.driver and host.driver.gpus:
        fix = Fix("stop hiding them:", "unset CUDA_VISIBLE_DEVICES")
    elif host.driver:
        seen += (Evidence(f"NVML: {host.driver.error or 'no device'}"),)
    else:
        cards = f"the PCI bus has {counted(host.undriven_gpus, 'NVIDIA GPU')}, and "
        seen += (Evidence(f"{cards * bool(host.undriven_gpus)}libnvidia-ml.so.1 is missing"),)
    return Finding(
        "gpu-not-visible",
        "no GPU is visible" + ("" if job.uses_gpus else ", so only a CPU job can run"),
        severity="error" if job.uses_gpus else "warning" if host.undriven_gpus else "note",
        confidence="proven" if job.uses_gpus else "possible",
        evidence=seen,
        fixes=(fix,),
    )


def _selection(host: Host) -> tuple[Evidence, ...]:
    setting = host.env.get("CUDA_VISIBLE_DEVICES")
    return () if setting is None else (Evidence(f"CUDA_VISIBLE_DEVICES={setting}"),)


def torch_build(host: Host, job: PlannedJob) -> Iterator[Finding]:
    torch, driver, gpus = host.torch, host.driver, job_gpus(host, job)
    if not (torch and driver and gpus):
        return
    if torch.cuda is None:
        yield Finding(
            "gpu-not-visible",
            f"torch {torch.version} is built without CUDA, so it cannot use {name_gpus(gpus)}",
            severity="error" if job.uses_gpus else "warning",
            fixes=_other_torch(host, gpus[0]),
        )
    # Within a major version, an older driver runs a newer build.
    elif driver.cuda and driver.cuda[0] < torch.cuda[0]:
        may_be_bridged = "compat" in host.env.get("LD_LIBRARY_PATH", "")
        newer = _driver_for(torch.cuda)
        yield Finding(
            "driver-mismatch",
            f"driver {driver.version} supports CUDA up to {dotted(driver.cuda)}, but torch "
            f"{torch.version} is built for CUDA {dotted(torch.cuda)}",
            severity="warning" if may_be_bridged else "error",
            confidence="possible" if may_be_bridged else "proven",
            evidence=(Evidence(name_gpus(gpus)),),
            fixes=_other_torch(host, gpus[0], Fix(f"or have the driver updated to {newer}")),
            notes=("CUDA's forward-compatibility libraries may bridge it",) * may_be_bridged,
        )
    if unfit := [gpu for gpu in gpus if not _has_kernels(gpu, torch.architectures)]:
        yield Finding(
            "gpu-arch-unsupported",
            f"torch {torch.version} has no kernels for {_name_with_capability(unfit)}",
            evidence=(Evidence(f"it is built for {format_list(torch.architectures)}"),),
            fixes=_other_torch(host, unfit[0]),
        )


def _has_kernels(gpu: Gpu, architectures: tuple[str, ...]) -> bool:
    if gpu.capability is None or not architectures:
        return True
    for kind, major, minor, suffix in re.findall(r"(\w+)_(\d+)(\d)(\w?)", " ".join(architectures)):
        built = (int(major), int(minor))
        # Machine code runs within its generation, PTX on all later ones, and `a` on just one GPU.
        reaches = built[0] == gpu.capability[0] or (kind == "compute" and not suffix)
        if built == gpu.capability or (reaches and built < gpu.capability and suffix != "a"):
            return True
    return False


def _other_torch(host: Host, gpu: Gpu, *otherwise: Fix) -> tuple[Fix, ...]:
    """The newest wheel that both the GPU and the driver can run."""
    capability = float(dotted(gpu.capability or (8, 0)))
    fitting = [cuda for cuda, (least, most) in _WHEELS.items() if least <= capability <= most]
    driven = host.driver.cuda[0] if host.driver and host.driver.cuda else 12
    if not (wheel := next((cuda for cuda in fitting if cuda[0] <= driven), None)):
        if fitting:
            return (Fix(f"have the driver updated to {_driver_for(fitting[-1])}, and check again"),)
        return (Fix("build torch from source, with this GPU in TORCH_CUDA_ARCH_LIST"), *otherwise)
    python = shlex.quote(host.install.python if host.install else "python")
    install = Fix(
        f"install a torch that is built for CUDA {dotted(wheel)} (no root needed):",
        f"{python} -m pip install --force-reinstall torch "
        f"--index-url https://download.pytorch.org/whl/cu{wheel[0]}{wheel[1]}",
    )
    return install, *otherwise


def _driver_for(cuda: tuple[int, ...]) -> str:
    return f"{_FIRST_DRIVER[cuda[0]]} or newer" if cuda[0] in _FIRST_DRIVER else "the newest"


def bf16(host: Host, job: PlannedJob) -> Iterator[Finding]:
    gpus = job_gpus(host, job) if job.bf16 else ()
    if old := [gpu for gpu in gpus if gpu.lacks_bf16]:
        yield Finding(
            "bf16-unsupported",
            f"bf16 needs compute capability 8.0, and the job has {_name_with_capability(old)}",
            why="kernels either refuse it or emulate it slowly",
            fixes=(Fix("train in fp16 or fp32, or on Ampere or newer (A10G, A100, L4, H100)"),),
        )


def gpu_memory(host: Host, job: PlannedJob) -> Iterator[Finding]:
    def held(gpu: Gpu) -> str:
        pids = f" by pid {format_list(map(str, gpu.pids))}" if gpu.pids else ""
        used, total = (format_bytes(n) for n in (_used(gpu), gpu.memory_total))
        return f"GPU {gpu.index}: {used} of {total} is held{pids}"

    # The driver itself keeps some hundreds of MiB.
    busy = [gpu for gpu in job_gpus(host, job) if _used(gpu) > max(gpu.memory_total / 10, 2**30)]
    if busy:
        yield Finding(
            "gpu-oom",
            f"other processes hold {format_bytes(sum(map(_used, busy)))} of the "
            f"{format_bytes(sum(gpu.memory_total for gpu in busy))} on {_numbered(busy)}",
            severity="warning",
            evidence=tuple(Evidence(held(gpu)) for gpu in busy),
            fixes=(
                Fix(
                    "end them if they are yours, or choose other GPUs with CUDA_VISIBLE_DEVICES:",
                    "nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv",
                ),
            ),
        )


def _used(gpu: Gpu) -> int:
    return gpu.memory_total - gpu.memory_free


def gpu_health(host: Host, job: PlannedJob) -> Iterator[Finding]:
    gpus = job_gpus(host, job)
    for gpu in gpus:
        if trouble := _trouble(gpu):
            yield Finding(
                "gpu-hardware",
                f"GPU {gpu.index} {trouble}",
                severity="error" if gpu.fault else "warning",
                fixes=(
                    Fix("use another node, or leave this GPU out with CUDA_VISIBLE_DEVICES"),
                    Fix("have it reset or replaced; its record is in:", "nvidia-smi -q -d ECC"),
                ),
            )
    if unjoined := [gpu for gpu in gpus if gpu.fabric_problem]:
        yield Finding(
            "fabric-manager",
            f"registration with the NVSwitch fabric {unjoined[0].fabric_problem} for "
            f"{_numbered(unjoined)}",
            why="CUDA does not start on such a machine until the fabric manager has set it up",
            fixes=(
                Fix(
                    "on the machine itself, start the fabric manager of the driver's version:",
                    "sudo systemctl restart nvidia-fabricmanager",
                ),
            ),
        )


def _trouble(gpu: Gpu) -> str | None:
    if gpu.fault:
        return f"does not answer: {gpu.fault}"
    if gpu.remap_failed:
        return "has run out of spare memory rows"
    if gpu.ecc_errors:
        return f"has had {counted(gpu.ecc_errors, 'uncorrected ECC error')} since the driver loaded"
    return "waits for a reset to retire faulty memory" if gpu.remap_pending else None


def peer_to_peer(host: Host, job: PlannedJob) -> Iterator[Finding]:
    """NVML calls a PCIe link fine even when transfers over it hang, so this can only suspect."""
    over_pcie = [link for link in direct_links(host, job) if link.p2p and link.path != "NVL"]
    indices = {index for link in over_pcie for index in link.gpus}
    if not (gpus := [gpu for gpu in job_gpus(host, job) if gpu.index in indices]):
        return
    obstacles = list(dict.fromkeys(text for gpu in gpus for text in gpu.p2p_obstacles))
    outlook = "and this machine reroutes such traffic" if obstacles else "which was not tested"
    avoid = Fix("or allow it over NVLink alone, which is slower:", "export NCCL_P2P_LEVEL=NVL")
    yield Finding(
        "p2p-broken",
        f"{_numbered(gpus)} offer peer-to-peer access over PCIe, {outlook}",
        severity="warning" if obstacles else "note",
        confidence="likely" if obstacles else "possible",
        evidence=tuple(map(Evidence, obstacles[:4])),
        why="ACS or an IOMMU can slow those transfers or hang the first collective",
        fixes=(_PROBE, avoid) if obstacles else (_PROBE,),
    )


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


def name_gpus(gpus: Iterable[Gpu]) -> str:
    """`4 x NVIDIA A10G`."""
    names = [gpu.name for gpu in gpus]
    return format_list(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def _name_with_capability(gpus: list[Gpu]) -> str:
    return f"{name_gpus(gpus)} (compute capability {dotted(gpus[0].capability or ())})"


def _numbered(gpus: list[Gpu]) -> str:
    return format_ranks((gpu.index for gpu in gpus), noun="GPU")
