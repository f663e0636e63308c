"""The causes that lie in the machine: its limits, what is installed, its GPUs and links."""

from trainwright.findings.fixes import CLEAN_FIX, OPEN_FILES, Cause, Wanted
from trainwright.findings.report import Fix

# The machine or the container ran out of something.
LIMITS = (
    Cause(
        "shm-exhausted",
        "/dev/shm is full",
        why="DataLoader workers, NCCL and mosaicml-streaming pass data through /dev/shm, and a "
        "container gets 64 MiB of it unless it asks for more",
        details="A process that writes to shared memory for which there is no room is killed by "
        "SIGBUS (`Bus error`, exit code -7 or 135), often with no other message. The space is "
        "freed as it dies, so `df` shows nothing afterwards. A DataLoader needs ranks x workers x "
        "prefetch_factor x the bytes of a batch. NCCL needs 9 MiB a connection between GPUs "
        "without peer-to-peer access, and from 2.12 to 2.18 it crashes instead of saying so. "
        "Changing torch's sharing strategy does not help: both strategies use /dev/shm.",
        fixes=(
            Fix(
                "where it cannot grow, use fewer DataLoader workers; the memfd remedy of "
                "`trainwright run` moves their batches out of /dev/shm"
            ),
        ),
        limit=Wanted.shm(),
    ),
    Cause(
        "shm-stale",
        "shared memory left by another job is in the way",
        why="a job that is killed leaves its named segments in /dev/shm, and the next one that "
        "wants the same names finds them taken",
        details="mosaicml-streaming records its local directories in shared memory and refuses "
        "one that seems to be in use. It says the same when two datasets of one live job share a "
        "`local` directory. Never delete segments blindly: /dev/shm may be shared with other jobs.",
        fixes=(
            CLEAN_FIX,
            Fix("give each StreamingDataset, and each job on a machine, its own `local` directory"),
        ),
        transient=False,
    ),
    Cause(
        "open-files-limit",
        "too many files are open",
        why="a process may hold only so many files, sockets and shared tensors open, often 1,024; "
        "a bare `ulimit` prints the limit on file size, not this one",
        details="Every tensor that a DataLoader worker sends holds a file descriptor for as long "
        "as it lives, so keeping batches, or parts of them, in a list reaches any limit in the "
        "end. `ulimit -n unlimited` fails even for root. Any process may lift its soft limit to "
        "the hard one, and `trainwright run` does.",
        fixes=(
            Fix(
                "if the count grows with every step, something keeps files or a DataLoader's "
                "tensors: close them, or keep `tensor.clone()`"
            ),
            Fix(
                "for a DataLoader, lower `num_workers`, or share its tensors by name:",
                'torch.multiprocessing.set_sharing_strategy("file_system")',
            ),
        ),
        limit=Wanted(open_files=OPEN_FILES),
    ),
    Cause(
        "memlock-limit",
        "too little memory may be locked",
        why="InfiniBand, RoCE and EFA pin their buffers in memory, and the limit on locked memory "
        "is often 64 KiB or 8 MiB",
        details="The network driver reports it as `Cannot allocate memory` when NCCL registers "
        "memory or creates a queue. Slurm hands the submitting shell's limit on to the job, so it "
        "can be low even where the nodes allow more.",
        fixes=(Fix("see the limit from inside the job; it should be unlimited:", "ulimit -l"),),
        limit=Wanted(memlock=True),
        transient=False,
    ),
    Cause(
        "process-limit",
        "no more processes or threads can be started",
        why="threads count toward both the container's pids limit and `ulimit -u`, and every rank "
        "and worker starts thread pools as large as the machine",
        details="OpenMP, OpenBLAS and tokenizers each start a thread a core, in every process. "
        "Docker before 20.10.10 refuses the `clone3` call that newer images use, which gives the "
        "same errors with no limit reached: upgrade Docker there.",
        fixes=(
            Fix(
                "start fewer threads:",
                "export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false",
            ),
        ),
        limit=Wanted(processes=True),
    ),
    Cause(
        "host-oom",
        "main memory ran out",
        why="every rank and every DataLoader worker holds its own copy of what it loads, and "
        "together they passed the memory of the machine or the container",
        details="The kernel ends the largest process with SIGKILL (`Killed`, exit code -9 or 137) "
        "and tells only its own log. SIGKILL alone does not prove this: schedulers, launchers and "
        "people send it too. The usual moments are loading a model on every rank at once, "
        "gathering a checkpoint, and workers whose memory grows. Files in /dev/shm count as well.",
        fixes=(
            Fix(
                "use less: fewer workers, a streamed dataset, less CPU offload, or weights loaded "
                "in bf16 straight onto the GPU"
            ),
        ),
        limit=Wanted(memory_gib=64),
    ),
    Cause(
        "gpu-oom",
        "GPU memory ran out",
        why="weights, gradients, optimizer state and activations must all fit on the GPU, beside "
        "whatever else runs there",
        details="AdamW in mixed precision takes about 16 bytes a parameter before any activation. "
        "cuBLAS, cuDNN and NCCL allocate outside torch's pool, so they report a full GPU as a "
        "failure of their own. If little is allocated by torch and little is free, another process "
        "holds the memory, or every rank is loading onto GPU 0.",
        fixes=(
            Fix(
                "lower the batch size a GPU or the sequence length, turn on activation "
                "checkpointing, shard or offload the model (FSDP, ZeRO), or train adapters on "
                "16-bit or 4-bit weights"
            ),
            Fix("see whether another process holds the memory:", "nvidia-smi"),
            Fix(
                "if it comes in evaluation, on a resume or only after a while: evaluate under "
                '`torch.no_grad()` in smaller batches, load with `map_location="cpu"`, and keep '
                "`loss.item()`, not the loss"
            ),
            Fix(
                "if much is reserved but unallocated, reduce fragmentation:",
                "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            ),
        ),
    ),
    Cause(
        "disk-full",
        "a disk or a quota is full",
        why="checkpoints, caches and temporary files often land on a small root or home file "
        "system, not on the large disk",
        details="A file system can also run out of inodes, and a quota can be full on a disk with "
        "room. `torch.save` reports a failed write as `unexpected pos`. A checkpoint that was "
        "being written is incomplete: resume from the one before it.",
        fixes=(
            Fix(
                "find the full file system, then free space or keep fewer checkpoints:",
                "df -h . /tmp ~/.cache; df -i . /tmp ~/.cache",
            ),
            Fix("or point HF_HOME, TMPDIR and the output folder at a larger disk"),
        ),
    ),
    Cause(
        "storage-error",
        "a disk or a network file system failed to read or write",
        why="the kernel answers with an I/O error when a device fails or a mount loses its server",
        details="The job's code is not at fault. Printing to a terminal that has gone away gives "
        "the same error: start such a job under `nohup` or `tmux`.",
        fixes=(
            Fix(
                "on that node, see what the kernel says of the disk or mount:",
                "dmesg -T | tail -40",
            ),
            Fix("if other nodes can read the same file, run without this one"),
        ),
    ),
    Cause(
        "cpu-quota",
        "the job has fewer CPUs than it uses",
        why="a container sees all of the machine's cores but is throttled to its quota, so ranks, "
        "workers and threads wait for each other",
        details="Nothing fails. The GPUs idle while data loading crawls.",
        fixes=(Fix("ask for more CPUs, or lower `num_workers` and OMP_NUM_THREADS"),),
    ),
)

# The driver, the packages and the GPU do not fit together.
INSTALL = (
    Cause(
        "driver-mismatch",
        "the NVIDIA driver does not fit the CUDA libraries",
        why="a build of torch needs a driver at least as new as its major CUDA version, and the "
        "driver's libraries must match the kernel module that is loaded",
        details="CUDA 11 needs driver 450, CUDA 12 needs 525 and CUDA 13 needs 580. A container "
        "brings its own CUDA libraries but uses the host's driver. A driver that was upgraded "
        "without a reboot gives `Driver/library version mismatch`.",
        fixes=(
            Fix(
                "compare the two, then upgrade the driver or install a torch built for its CUDA:",
                'nvidia-smi; python -c "import torch; print(torch.version.cuda)"',
            ),
            Fix("if the driver was just upgraded, reboot the host"),
        ),
        transient=False,
    ),
    Cause(
        "gpu-arch-unsupported",
        "this build has no code for this GPU",
        why="torch and its extensions are compiled for a list of GPU generations, and this GPU is "
        "newer or older than those",
        details="Blackwell (sm_100, sm_120) needs a torch built for CUDA 12.8 or later. Recent "
        "builds drop Maxwell, Pascal and Volta. FlashAttention 2 needs Ampere or newer.",
        fixes=(
            Fix(
                "install a torch whose list holds this GPU's capability (for Blackwell, a build "
                "for CUDA 12.8 or later):",
                'python -c "import torch; '
                'print(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())"',
            ),
            Fix(
                "if an extension failed, rebuild it with TORCH_CUDA_ARCH_LIST set for this GPU, or "
                'do without it (`attn_implementation="sdpa"` replaces FlashAttention)'
            ),
        ),
        transient=False,
    ),
    Cause(
        "bf16-unsupported",
        "bfloat16 is not supported here",
        why="bfloat16 needs a GPU of compute capability 8.0 (Ampere) or later; V100, T4 and RTX 20 "
        "cards lack it",
        details="Most published configs ask for bf16. transformers gives the same refusal when "
        "torch sees no GPU at all, and an old torch lacks bf16 for some operations.",
        fixes=(
            Fix(
                "train in fp16 with loss scaling, or in fp32: `--fp16` for `--bf16`, or "
                "`precision: amp_fp16` for `amp_bf16`"
            ),
            Fix("if one operation is `not implemented`, upgrade torch or run it in float32"),
            Fix("if the GPU is new enough, see that torch can use it:", "trainwright check"),
        ),
        transient=False,
    ),
    Cause(
        "gpu-not-visible",
        "torch sees no GPU",
        why="the container or the job was given no GPU, CUDA_VISIBLE_DEVICES hides it, or this "
        "torch was built without CUDA",
        details="If `nvidia-smi` fails where the job runs, the GPU or its driver is missing there. "
        "If it works, the torch build or the environment is at fault.",
        fixes=(
            Fix("see which it is, where the job runs:", "trainwright check"),
            Fix(
                "ask for GPUs: `docker run --gpus all`, `nvidia.com/gpu` in a pod's limits, or "
                "`sbatch --gpus-per-node`; and see that CUDA_VISIBLE_DEVICES names one that exists"
            ),
            Fix("if torch's version ends in `+cpu`, install a CUDA build that the driver supports"),
        ),
        transient=False,
    ),
    Cause(
        "extension-abi-mismatch",
        "a compiled library was built for another torch or CUDA",
        why="compiled packages (flash-attn, apex, torchvision, xformers) work only with the torch, "
        "CUDA and C++ library that they were built against",
        details="It usually begins when installing something else upgrades torch. pip then reuses "
        "the wheel that it built before, unless it is told not to. LD_LIBRARY_PATH can also put "
        "the system's CUDA, cuDNN or NCCL ahead of those that torch came with.",
        fixes=(
            Fix(
                "reinstall the package that fails, built for the torch that you have:",
                "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation "
                "PACKAGE",
            ),
            Fix("or install the torch that it was built for, or uninstall it if it is not used"),
            Fix("if torch itself fails to load, try it without LD_LIBRARY_PATH"),
        ),
        transient=False,
    ),
    Cause(
        "build-toolchain",
        "native code could not be compiled",
        why="DeepSpeed, Triton, torch.compile and fused kernels compile at first use, and need a "
        "C++ compiler, Python's headers, ninja, and an nvcc that matches torch's CUDA",
        details="`runtime` images and pip's CUDA packages have no compiler. The first `error` line "
        "of the compiler's output says what is missing. After one failed build, the other ranks "
        "only report a missing `.so` file.",
        fixes=(
            Fix(
                "use a `devel` image, or install the tools:",
                "apt-get install build-essential python3-dev ninja-build",
            ),
            Fix(
                "point CUDA_HOME at a toolkit of torch's CUDA version:",
                'nvcc --version; python -c "import torch; print(torch.version.cuda)"',
            ),
        ),
        transient=False,
    ),
    Cause(
        "missing-module",
        "a package is missing, or is the wrong version",
        why="the job's interpreter does not have what the code imports",
        details="The launcher on PATH may belong to another environment than the one that you "
        "installed into, and other nodes may have another image. A name that cannot be imported "
        "from a package that is there means that its version is not the one the code was written "
        "for.",
        fixes=(
            Fix(
                "install it, at the version that the project pins, with the job's own interpreter "
                "(`python -m pip install`) and on every node"
            ),
        ),
        transient=False,
    ),
)

PROBE = "trainwright check --probe"

# The GPUs, or the links between them, are at fault.
FABRIC = (
    Cause(
        "p2p-broken",
        "peer-to-peer traffic between GPUs does not work",
        why="PCIe ACS, the IOMMU or a virtual machine can block direct copies between GPUs while "
        "the driver still offers them, and NCCL does not try another way",
        details="The job hangs at its first collective with every GPU at 100%, and works on one "
        "GPU. Ranks may time out at different sequence numbers, which is no mismatch: NCCL's calls "
        "return before they finish. GeForce cards from the RTX 40 series on have no peer-to-peer.",
        fixes=(
            Fix("try real collectives, and find the switch that mends them:", PROBE),
            Fix(
                "go around it, which takes more /dev/shm:",
                "export NCCL_P2P_DISABLE=1",
            ),
            Fix("on bare metal, have an administrator turn off ACS or the IOMMU"),
        ),
        transient=False,
    ),
    Cause(
        "network-interface",
        "the ranks chose a network interface that does not connect them",
        why="NCCL and gloo pick an interface by themselves, and may take a Docker bridge, a VPN or "
        "loopback, or be told one that does not exist",
        details="The rendezvous works, because it uses MASTER_ADDR. The ranks then connect to each "
        "other on other addresses and on random ports, which a firewall may also close.",
        fixes=(
            Fix("find the interface on which the nodes reach each other:", "ip -brief address"),
            Fix(
                "name it on every node, and open all ports between them:",
                "export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0",
            ),
        ),
    ),
    Cause(
        "infiniband-error",
        "the InfiniBand, RoCE or EFA network failed",
        why="a link is down or flapping, or NCCL chose the wrong adapter or GID",
        details="Completion status 12 means that the peer never answered. At the start of a job "
        "that points at the settings (NCCL_IB_HCA, NCCL_IB_GID_INDEX). Later it points at a link, "
        "or at a peer that died first: read that peer's log.",
        fixes=(
            Fix("check the ports on both nodes that the message names:", "ibstat; ibv_devinfo"),
            Fix("to confirm it, run over plain sockets:", "export NCCL_IB_DISABLE=1"),
        ),
    ),
    Cause(
        "fabric-manager",
        "the NVSwitch fabric is not ready",
        why="on NVSwitch machines (DGX, HGX) CUDA needs nvidia-fabricmanager running on the host, "
        "at exactly the driver's version",
        details="`nvidia-smi` lists the GPUs as usual. An automatic upgrade of one of the two "
        "packages is the usual beginning.",
        fixes=(
            Fix(
                "on the host, install the version that matches the driver, and start it:",
                "sudo systemctl restart nvidia-fabricmanager",
            ),
            Fix("if only NVLink SHARP fails, do without it:", "export NCCL_NVLS_ENABLE=0"),
        ),
        transient=False,
    ),
    Cause(
        "gpu-hardware",
        "a GPU or its link failed",
        why="the driver reported a fault of the hardware, such as an uncorrectable memory error or "
        "a GPU that left the bus",
        details="The kernel log has the Xid number: 48, 94 and 95 are memory errors, 74 is NVLink, "
        "79 a GPU lost from the bus, and 119 and 120 its firmware. 13, 31 and 43 are usually the "
        "program's own bad memory access.",
        fixes=(
            Fix("on that node, read the driver's account:", "sudo dmesg -T | grep -i xid"),
            Fix("resume on another node, and have this one reset or repaired"),
        ),
    ),
    Cause(
        "nccl-setting",
        "an NCCL setting does not suit this machine",
        why="NCCL reads NCCL_* variables, ~/.nccl.conf and /etc/nccl.conf, and one that suits "
        "another cluster can stop or slow it here",
        details="From 2.24 NCCL allocates host memory with NUMA calls that Docker blocks without "
        "`--cap-add SYS_NICE`; NCCL_CUMEM_HOST_ENABLE=0 turns that off.",
        fixes=(Fix("find the switch that matters:", PROBE),),
        transient=False,
    ),
    Cause(
        "slow-link",
        "a link between ranks is slower than it should be",
        why="traffic takes a slower path than the hardware offers, or a link has degraded",
        details="Every collective runs at the pace of its slowest link.",
        fixes=(Fix("see how the GPUs are connected:", "nvidia-smi topo -m"),),
    ),
)
