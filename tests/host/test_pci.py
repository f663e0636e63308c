import struct

import pytest

from tests.host.trees import write_tree
from trainwright.host.gpus import count_nvidia_gpus, p2p_obstacles, rdma_devices


def bridge_config(acs_control):
    """Error reporting at 0x100, which links to ACS at 0x140."""
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x0001 | 1 << 16 | 0x140 << 20)
    struct.pack_into("<IHH", config, 0x140, 0x000D | 1 << 16, 0x5F, acs_control)
    return bytes(config)


@pytest.mark.parametrize(
    ("config", "iommu", "expected"),
    [
        (bridge_config(0x1D), "identity", ["ACS is on at the PCIe bridge 0000:3a:00.0"]),
        (bridge_config(0), "DMA-FQ", ["the IOMMU translates the GPUs' memory accesses"]),
        (bridge_config(0), "identity", []),
        (bridge_config(0x1D)[:64], "", []),
        (bytes(256) + struct.pack("<I", 1 | 0x100 << 20) + bytes(64), "", []),
    ],
    ids=["acs", "iommu", "clear", "read without root", "a list that loops"],
)
def test_obstacles_to_peer_traffic(tmp_path, config, iommu, expected):
    bridge = "sys/devices/pci0000:3a/0000:3a:00.0"
    gpu = f"{bridge}/0000:3b:00.0"
    write_tree(tmp_path, {f"{bridge}/config": config, f"{gpu}/iommu_group/type": iommu})
    (devices := tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (devices / "0000:3b:00.0").symlink_to(tmp_path / gpu)
    assert list(p2p_obstacles("00000000:3B:00.0", tmp_path)) == expected


def test_counts_gpus_but_not_their_audio_and_only_active_rdma_ports(tmp_path):
    files = {
        "sys/bus/pci/devices/a/vendor": "0x10de",
        "sys/bus/pci/devices/a/class": "0x030200",
        "sys/bus/pci/devices/b/vendor": "0x10de",
        "sys/bus/pci/devices/b/class": "0x040300",
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
        "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN",
    }
    assert count_nvidia_gpus(write_tree(tmp_path, files)) == 1
    assert rdma_devices(tmp_path) == ("mlx5_0",)
