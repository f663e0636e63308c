"""The settings that route around a broken transport, and the search for the fewest needed."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trainwright.findings import Fix


@dataclass(frozen=True)
class Switch:
    variable: str
    value: str
    cause: str  # What is broken, if this switch is needed.
    suspect: str
    cost: str
    lasting_fix: Fix | None = None


_PCIE = "peer-to-peer transfers over PCIe"
_ACS = Fix(
    "for good, have ACS or the IOMMU turned off (not in a VM, which needs them: tell its "
    "provider); `SrcValid+` here shows ACS:",
    "sudo lspci -vvv | grep ACSCtl",
)
# From the least restrictive to the most.
_NCCL_SWITCHES = (
    Switch(
        "NCCL_NVLS_ENABLE",
        "0",
        "fabric-manager",
        "reductions inside the NVSwitch",
        "large all-reduces lose the switch's help, and are somewhat slower",
        Fix(
            "for good, have the GPUs reset and the fabric manager restarted:",
            "sudo systemctl restart nvidia-fabricmanager",
        ),
    ),
    *(
        Switch("NCCL_P2P_LEVEL", level, "p2p-broken", _PCIE, f"{who} go through host memory", _ACS)
        for level, who in (
            ("PIX", "GPUs that share neither NVLink nor one PCIe switch"),
            ("NVL", "NVLink is still used; GPUs without it"),
        )
    ),
    Switch(
        "NCCL_NET_GDR_LEVEL",
        "LOC",
        "infiniband-error",
        "direct transfers between GPUs and network cards",
        "network traffic is copied through host memory",
        Fix("for good, have the nvidia-peermem module and the ACS setting checked"),
    ),
    Switch(
        "NCCL_CUMEM_HOST_ENABLE",
        "0",
        "nccl-setting",
        "CUDA's host memory, which needs NUMA calls",
        "no speed, but NCCL's buffers go back to /dev/shm",
        Fix("for good, allow those calls in the container:", "docker run --cap-add SYS_NICE ..."),
    ),
    Switch(
        "NCCL_P2P_DISABLE",
        "1",
        "p2p-broken",
        "peer-to-peer transfers, NVLink included",
        "all traffic between GPUs goes through host memory, many times slower than NVLink",
        Fix("for good, have the links checked and the GPUs reset:", "nvidia-smi nvlink --status"),
    ),
    Switch(
        "NCCL_IB_DISABLE",
        "1",
        "infiniband-error",
        "InfiniBand or RoCE",
        "traffic between nodes uses TCP sockets, often ten times slower",
        Fix("for good, make locked memory unlimited and check the ports:", "ulimit -l; ibstat"),
    ),
    Switch(
        "NCCL_SHM_DISABLE",
        "1",
        "shm-exhausted",
        "NCCL's buffers in /dev/shm",
        "GPUs without peer-to-peer access talk through sockets, several times slower",
    ),
)


def switches_for(backend: str, interface: str | None) -> tuple[Switch, ...]:
    """The same list on every node, but for the name of its `interface` to the others."""
    naming = Switch(
        f"{backend.upper()}_SOCKET_IFNAME",
        interface or "",  # Both backends take an empty name as none.
        "network-interface",
        "the network interface that is chosen by default",
        "nothing, if that is the fastest network between the nodes",
    )
    return (naming, *_NCCL_SWITCHES)


def settings(chosen: Iterable[Switch]) -> dict[str, str]:
    """Of two values for one variable, the later and stricter one holds."""
    return {switch.variable: switch.value for switch in chosen}


def least_restrictive(
    candidates: Sequence[Switch], works: Callable[[tuple[Switch, ...]], bool]
) -> tuple[Switch, ...] | None:
    """Given that no switch at all fails, the mildest set that works, or None.

    Bisection finds the shortest run of the mildest switches that works. Its last one is needed, so
    it is kept, and the search goes on among the milder ones until the kept ones work alone.
    """
    kept: tuple[Switch, ...] = ()

    def works_up_to(last: int) -> bool:
        return works((*candidates[: last + 1], *kept))

    while not kept or not works(kept):
        last = bisect.bisect_left(range(len(candidates)), True, key=works_up_to)
        if last == len(candidates):
            return None
        candidates, kept = candidates[:last], (candidates[last], *kept)
    return kept
