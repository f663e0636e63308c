import errno
import os
import socket
import subprocess
import sys
import threading
from importlib.metadata import version
from importlib.util import find_spec
from unittest.mock import Mock

from tests.host.trees import write_tree
from tests.support import container
from trainwright.host import read_host
from trainwright.host.install import TorchBuild
from trainwright.host.network import interface_towards

CUDA_WHEEL = {
    "torch/__init__.py": "raise SystemExit('torch must not be imported')",
    "torch/version.py": "__version__ = '2.7.1+cu126'\ncuda: Optional[str] = '12.6'\nhip = None",
    "torch/include/ATen/cuda/CUDAConfig.h": (
        '#define NVCC_FLAGS_EXTRA "-gencode;arch=compute_80,code=sm_80;'
        '-gencode;arch=compute_90a,code=sm_90a;-gencode;arch=compute_90,code=compute_90"'
    ),
    "nvidia_nccl_cu12-2.26.2.post1.dist-info/METADATA": "",
}


def test_reads_this_machine_whole():
    host = read_host()
    assert host.unchecked == {}
    if find_spec("torch"):
        assert host.torch.version.partition("+")[0] == version("torch").partition("+")[0]
    assert host.install.packages["nvidia-ml-py"] == version("nvidia-ml-py")
    assert 0 < host.memory_left <= host.memory.total
    assert [disk.role for disk in host.disks] == ["working", "temp", "cache"]


def test_reads_the_torch_that_the_job_would_import_without_importing_it(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(write_tree(tmp_path, CUDA_WHEEL))}
    assert read_host(env=env).torch == TorchBuild(
        version="2.7.1+cu126",
        cuda=(12, 6),
        nccl=(2, 26, 2),
        architectures=("sm_80", "sm_90a", "compute_90"),
    )


def test_what_cannot_be_read_is_named_and_the_rest_is_kept(tmp_path):
    broken = write_tree(tmp_path, {"torch/__init__.py": "", "torch/version.py/folder": ""})
    for python, path, why in [
        (sys.executable, broken, "Is a directory"),
        ("/bin/true", "", "does not answer as a Python 3 interpreter"),
        (str(tmp_path / "absent"), "", "No such file"),
    ]:
        host = read_host(python=python, env={**os.environ, "PYTHONPATH": str(path)})
        assert why in host.unchecked["the torch build"]
        assert host.shm and host.memory


def test_a_mount_that_hangs_is_given_up(tmp_path, monkeypatch):
    released, statvfs = threading.Event(), os.statvfs

    def statvfs_on_a_dead_mount(path):
        if path == tmp_path:
            released.wait()
        return statvfs(path)

    monkeypatch.setattr(os, "statvfs", statvfs_on_a_dead_mount)
    monkeypatch.setattr("trainwright.host._PATIENCE", 0.5)
    host = read_host(folders=[tmp_path])
    released.set()
    assert host.unchecked[f"the output folder {tmp_path}"] == "no answer within 0.5 s"


def test_the_room_in_shm_is_known_though_its_contents_take_too_long(monkeypatch):
    monkeypatch.setattr("trainwright.host.survey", Mock(side_effect=TimeoutError))
    host = read_host()
    assert host.shm.disk.path == "/dev/shm" and host.shm.contents is None
    assert "what fills /dev/shm" in host.unchecked


def test_folders_are_tried_by_a_write_that_leaves_nothing(tmp_path):
    (tmp_path / "file").touch()
    new, impossible = read_host(folders=[tmp_path / "a/b", tmp_path / "file/out"]).disks[:2]
    assert (new.write_errno, new.existing) == (None, str(tmp_path))
    assert impossible.write_errno == errno.ENOTDIR
    assert os.listdir(tmp_path) == ["file"]


def test_a_taken_port_names_its_listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = read_host(port=server.getsockname()[1]).port
    assert port.is_taken
    assert port.listener.pid == os.getpid()


def test_the_interface_towards_a_local_address_is_the_loopback():
    assert interface_towards("127.0.0.1") == "lo"


def test_only_interfaces_that_are_up_and_have_an_address_count():
    container()  # Skips where there are no namespaces.
    program = """
import fcntl, socket, struct
from trainwright.host.network import read_interfaces
down = read_interfaces()
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # Sets the flag UP.
up = read_interfaces()
address = struct.pack("HH4B16x", socket.AF_INET, 0, 127, 0, 1, 1)
fcntl.ioctl(socket.socket(), 0x8916, struct.pack("16s", b"lo:1") + address)  # Adds an alias.
print(down, up, read_interfaces())
"""
    command = ["unshare", "-rn", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True) == "() ('lo',) ('lo', 'lo:1')\n"


def test_variables_win_over_nccls_files(tmp_path):
    (conf := tmp_path / "nccl.conf").write_bytes(b"#NCCL_A=0\r\nNCCL_B=1\r\n\r\nNCCL_C=2\r\n")
    env = read_host(env={**os.environ, "NCCL_CONF_FILE": str(conf), "NCCL_C": "3"}).env
    assert [env.get(name) for name in ("#NCCL_A", "NCCL_B", "NCCL_C")] == [None, "1\r", "3"]
