"""Messages of something that ran out."""

from trainwright.explain.rule import Role, Rule, errno
from trainwright.findings import Fix

NO_SPACE = r"No space left on device"
PINS_MEMORY = r"pin_memory(?!\W+False)|cudaHostAlloc|CachingHostAllocator"

RULES = (
    Rule(
        "open-files-limit",
        [
            r"Too many open files",
            errno("23|24"),
            r"Too many references: cannot splice",
            r"\bEMFILE\b",
            r"unable to open shared memory object .*\(24\)",
        ],
        example="OSError: [Errno 24] Too many open files",
        unless=r"inotify",
    ),
    Rule(
        "open-files-limit",
        [r"received \d+ items of ancdata"],
        example="RuntimeError: received 0 items of ancdata",
        says="a DataLoader had no file descriptor left to receive a tensor with",
        confidence="likely",
    ),
    Rule(
        "shm-exhausted",
        [
            r"unable to allocate shared memory\(shm\) for file",
            r"unable to (write to|resize) file </?torch_",
            r"unable to (open|mmap) .*</?torch_.*No space left",
            r"Couldn't allocate shared memory segment",
        ],
        example="RuntimeError: unable to write to file </torch_18693_1954506624_0>: No space left "
        "on device (28)",
        says="/dev/shm had no room for a tensor that is shared between processes",
        unless=r"Cannot allocate memory|Permission denied|Read-only",
    ),
    Rule(
        "shm-exhausted",
        [
            r"Unexpected bus error encountered in worker",
            r"DataLoader worker \(pid \d+\) is killed by signal: Bus error",
            r"workers are out of shared memory",
        ],
        example="ERROR: Unexpected bus error encountered in worker. This might be caused by "
        "insufficient shared memory (shm).",
        says="a DataLoader worker was killed by SIGBUS, as happens when /dev/shm is full",
        role=Role.FATAL,
        confidence="likely",
        alternatives=("host-oom",),
    ),
    Rule(
        "shm-exhausted",
        [
            r"failed to extend /dev/shm/nccl",
            r"Call to posix_fallocate failed",
            r"posix_fallocate failed ?: No space",
            r"Error while creating shared memory segment .*No space left",
            r"failed to create shared memory file .*No space left",
        ],
        example="misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-Xk3q1Z to "
        "9637892 bytes",
        says="/dev/shm had no room for NCCL's buffers",
        role=Role.FATAL,
    ),
    Rule(
        "shm-exhausted",
        [r"Error while creating shared memory segment"],
        example="NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Ab12Cd (size "
        "9637888)",
        says="NCCL could not create its buffers in /dev/shm",
        role=Role.FATAL,
        confidence="likely",
        unless=r"Permission denied|Read-only|No such file",
        alternatives=("open-files-limit", "permission-denied"),
    ),
    Rule(
        "shm-exhausted",
        [NO_SPACE, errno("28")],
        example='  File "/usr/lib/python3.10/multiprocessing/synchronize.py", '
        "line 57, in __init__\n"
        "OSError: [Errno 28] No space left on device",
        says="/dev/shm had no room for a semaphore or a shared segment",
        within=r"/dev/shm|multiprocess\w*/(synchronize|shared_memory|heap|sharedctypes)\.py|SemLock"
        r"|shm_open|sem_open|_share_(fd|filename)_|_new_shared|shared[ _]memory|/shared/memory\.py"
        r"|multiprocessing/reductions\.py",
        unless=r"on device: '/(?!dev/shm)[^/']+/",  # A segment's name has no folder.
    ),
    Rule(
        "shm-exhausted",
        [
            r"(Not enough|insufficient) (free )?space (in|on) /dev/shm",
            r"object store size .* exceeds .*/dev/shm",
            r"not enough space for .*/dev/shm",
            r"Not enough memory to write .* check that /dev/shm",
        ],
        example="ValueError: The configured object store size (20 GB) exceeds /dev/shm size (0.06 "
        "GB).",
    ),
    Rule(
        "shm-exhausted",
        [
            r"SHMEM allocation limit is set to the default of 64MB",
            r"/dev/shm has only \d+ bytes",
            r"^(shm|tmpfs) +64M .*/dev/shm",
            r"\b(100|9\d)% +/dev/shm",
            r"ShmSize\W+67108864",
        ],
        example="NOTE: The SHMEM allocation limit is set to the default of 64MB.  This may be",
        role=Role.HINT,
    ),
    Rule(
        "shm-stale",
        [
            r"Reused local directory",
            r"clean_stale_shared_memory\(\)`",
            r"File exists: '/(\d{6}_\w+|psm_\w+|\w*shm\w*)'",
            r"shared memory registered does not match local leader",
            r"shared memory prefix\S* was not registered by local leader",
            r"Permission denied: '/\d{6}_locals'",
            r"Could not create a temporary local directory \S+ because it already exists",
        ],
        example="ValueError: Reused local directory: ['/tmp/c4/train'] vs ['/tmp/c4/train']. "
        "Provide a different one.",
        confidence="likely",
    ),
    Rule(
        "shm-stale",
        [
            r"buffer is too small for requested array",
            r"File exists",
            r"cannot mmap an empty file",
            r"mmap length is greater than file size",
        ],
        example='  File "/site-packages/streaming/base/shared/array.py", line 38, in numpy\n'
        "TypeError: buffer is too small for requested array",
        confidence="likely",
        within=r"streaming/base/shared/|multiprocessing/shared_memory\.py",
    ),
    Rule(
        "memlock-limit",
        [
            r"\bibv_(reg_\w+|create_(cq|qp)\w*) failed.*"
            r"(Cannot allocate memory|Resource temporarily)",
            r"\bibv_(reg_mr\w*|create_cq|create_qp)\(.*failed.*Cannot allocate memory",
            r"\b(NET/OFI|Libfabric error)\b.*Cannot allocate memory",
            r"Failed to register mr \[-12\]",
            r"Please set max locked memory",
            r"mlock failed to allocate \d+ bytes",
            r"Failed to create (a )?(completion queue|CQ).*Cannot allocate memory",
            r"The OpenFabrics .* failed .* locked memory",
        ],
        example="misc/ibvwrap.cc:262 NCCL WARN Call to ibv_reg_mr failed with "
        "error Cannot allocate "
        "memory",
        says="memory could not be pinned, for the network adapter or for offloading",
        role=Role.FATAL,
        confidence="likely",
    ),
    Rule(
        "memlock-limit",
        [r"Call to ibv_(reg_mr\w*|create_cq|create_qp) failed\s*$"],
        example="misc/ibvwrap.cc:284 NCCL WARN Call to ibv_create_qp failed",
        says="the network adapter could not set up its buffers, as when too little memory may be "
        "locked",
        role=Role.FATAL,
        confidence="likely",
    ),
    Rule(
        "memlock-limit",
        [
            r"RLIMIT_MEMLOCK is \d+",
            r"max locked memory +\(kbytes, -l\) \d{1,5}\b",
            r"memlock limit\W+\d+",
            r"(increase|increasing|raise) .*\bRLIMIT_MEMLOCK\b",
        ],
        example="libibverbs: Warning: RLIMIT_MEMLOCK is 65536 bytes.",
        role=Role.HINT,
    ),
    Rule(
        "process-limit",
        [
            r"can't start new thread",
            r"Thread creation failed",
            r"\bpthread_create\b.*(failed|Resource temporarily unavailable)",
            r"\bfork\b.*Resource temporarily unavailable",
            r"\bfork: retry: No child processes",
            r"OMP: Error #34",
            r"ThreadPoolBuildError\b.*(WouldBlock|Resource temporarily)",
            r"failed to spawn thread",
            r"failed to create new OS thread",
            r"what\(\): +Resource temporarily unavailable",
            r"fork rejected by pids controller",
        ],
        example="libgomp: Thread creation failed: Resource temporarily unavailable",
        role=Role.FATAL,
        confidence="likely",
    ),
    Rule(
        "process-limit",
        [r"Resource temporarily unavailable"],
        example='  File "/usr/lib/python3.10/multiprocessing/popen_fork.py", line 66, in _launch\n'
        "BlockingIOError: [Errno 11] Resource temporarily unavailable",
        confidence="likely",
        within=r"popen_\w+\.py|os\.fork|_execute_child|fork_exec|spawnv_passfds|thread",
        unless=r"flock|lockf|TCPStore|store->get|ncclUniqueId",
    ),
    Rule(
        "gpu-oom",
        [r"CUDA out of memory\..* Process \d+ has [\d.]+ GiB .* Process \d+ has [\d.]+ GiB "],
        example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 86.00 MiB. Process "
        "4127 has 9.91 GiB memory in use. Process 4128 has 9.83 GiB memory in use. Including",
        says="GPU memory ran out, on a GPU that several processes were using",
        fix=Fix(
            "if those processes are the job's other ranks, give each its own GPU with "
            "`torch.cuda.set_device(local_rank)`; if not, see whose they are:",
            "nvidia-smi",
        ),
    ),
    Rule(
        "gpu-oom",
        [
            r"\b(CUDA|HIP|XPU|NPU|MPS backend) out of memory\.? *(?P<it>Tried to "
            r"allocate [\d.]+ \w+)?",
            r"\b(CUDA|HIP)( runtime| driver)? (error|failure)\b.{0,30}\bout of memory",
            r"torch\.(cuda\.)?OutOfMemoryError",
            r"\bcudaErrorMemoryAllocation\b",
            r"CUDA_ERROR_OUT_OF_MEMORY",
            r"Failed to CUDA (calloc|malloc)",
            r"\[CUDA\]: out of memory",
            r"RESOURCE_EXHAUSTED: .*(Out of memory|OOM when allocating)",
            r"OOM when allocating tensor",
            r"No executable batch size found",
            r"Evaluation hit an out-of-memory error",
            r"ran out of memory\W+(skipping|retrying) batch",
            r"cupy\.cuda\.memory\.OutOfMemoryError",
            r"Free memory on device .* is less than desired",
            r"No available memory for the cache blocks",
            r"Some modules are dispatched on the CPU or the disk",
            r"Error out of memory at line \d+ in file",
        ],
        example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has "
        "a total capacity of 79.15 GiB of which 1.02 GiB is free.",
        unless=rf"{PINS_MEMORY}|CUDA host alloc|cudaGetDeviceCount|more than 1EB",
    ),
    Rule(
        "gpu-oom",
        [r"NVML_SUCCESS == r INTERNAL ASSERT FAILED at .*/CUDACachingAllocator\.cpp"],
        example='RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/'
        'CUDACachingAllocator.cpp":838',
        says="GPU memory ran out, and torch could not ask NVML who holds it, as on a MIG slice",
        confidence="likely",
    ),
    Rule(
        "host-oom",
        [
            r"Detected \d+ oom[-_]kill events?",
            r"\b(Memory cgroup )?out of memory: Kill(ed)? process",
            r"invoked oom-killer",
            r"oom-kill:constraint",
            r"\bOOMKilled\b(?!\W+false)",
            r"tasks? (?P<ranks>[\d,-]+): Out Of Memory",
            r"\bOUT_OF_ME(MORY|\+) +\d+:\d+",
            r"State\W+OUT_OF_MEMORY",
            r"Exceeded (job|step) memory limit",
            r"exceeded (virtual )?memory limit \(\d+",
            r"TERM_MEMLIMIT",
            r"job killed: v?mem \w+ exceeded limit",
            r"killed due to the node running low on memory",
            r"\b[1-9]\d* Workers \(tasks / actors\) killed due to memory pressure",
            r"The node was low on resource: memory",
            r"Container killed due to memory usage",
            r"killed by the OOM killer(?!.*\(2\))",  # Not in Ray's list of what may have happened.
            r"earlyoom\b.* sending SIG\w+ to process",
            r"systemd-oomd\b.* Killed ",
            r"Please use an instance type with more memory",
            r"session crashed after using all available RAM",
            r"notebook tried to allocate more memory than is available",
            r"Replica \S+ ran out-of-memory",
            r"gone over (cgroup )?memory limit",
            r"\bray\.exceptions\.OutOfMemoryError",
            r"\bRayOutOfMemoryError\b",
        ],
        example="slurmstepd: error: Detected 1 oom_kill event in StepId=4021.0. Some of the step "
        "tasks have been OOM Killed.",
        says="the job was killed for using too much main memory",
        role=Role.FATAL,
    ),
    Rule(
        "open-files-limit",
        [r"unable to mmap \d{1,6} bytes from file .*Cannot allocate memory"],
        example="RuntimeError: unable to mmap 128 bytes from file </torch_4_1_9>: Cannot allocate "
        "memory (12)",
        says="a small shared tensor could not be mapped, as when too many are kept alive",
        confidence="possible",
        alternatives=("host-oom", "shm-exhausted"),
        fix=Fix(
            "compare a rank's mappings with their limit:",
            "wc -l /proc/PID/maps; sysctl vm.max_map_count",
        ),
    ),
    Rule(
        "host-oom",
        [
            r"DefaultCPUAllocator: (can't allocate|not enough) memory",
            r"Unable to allocate (?P<it>[\d.]+ \w+) for an array",
            r"\bMemoryError\b",
            r"\bArrowMemoryError\b",
            r"std::bad_alloc",
            errno("12"),
            r"unable to mmap .*Cannot allocate memory",
            r"Cannot allocate memory \((os error )?12\)",
            r"fork: Cannot allocate memory",
            r"memory allocation of \d+ bytes failed",
            r"Failed to CUDA host alloc",
            r"NCCL WARN .*Failed to (malloc|realloc) \d+ bytes",
            r"unable to mmap memory: you tried to mmap",
            r"The paging file is too small",
            r"not enough memory: you tried to allocate",
            r"(Memory mapping file|mmap) failed: Cannot allocate memory",
            r"Memory allocation still failed after",
            r"Insufficient memory\) Failed to allocate",
        ],
        example="RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: "
        "can't allocate memory: you tried to allocate 68719476736 bytes.",
        says="main memory could not be allocated",
        unless=r"\bmlock\b",
    ),
    Rule(
        "host-oom",
        [r"CUDA error: out of memory"],
        example='  File "/site-packages/torch/utils/data/_utils/pin_memory.py", line 58, in pin\n'
        "RuntimeError: CUDA error: out of memory",
        says="pinned main memory could not be allocated",
        confidence="possible",
        alternatives=("gpu-oom", "memlock-limit"),
        within=PINS_MEMORY,
        fix=Fix("turn `pin_memory` off: if it then runs, main memory was short, not the GPU's"),
    ),
    Rule(
        "host-oom",
        [r"CPU Virtual Memory: +used = [\d.]+ GB, percent = (9[3-9]|100)"],
        example="CPU Virtual Memory:  used = 243.1 GB, percent = 96.6%",
        role=Role.HINT,
    ),
    Rule(
        "storage-error",
        [r"\[Errno 5\] Input/output error", r"Input/output error \(os error 5\)"],
        example="OSError: [Errno 5] Input/output error: '/mnt/data/shard.00012.mds'",
    ),
    Rule(
        "disk-full",
        [
            NO_SPACE,
            r"Disk quota exceeded",
            r"\bOutOfDiskError\b",
            errno("28|122"),
            r"\bENOSPC\b",
            r"\bStorageFull\b",
            r"Not enough (free )?disk space",
            r"database or disk is full",
            r"There is not enough space on the disk",
        ],
        example="OSError: [Errno 28] No space left on device: '/out/checkpoint-500'",
        unless=r"inotify",
    ),
    Rule(
        "disk-full",
        [
            r"low on resource: ephemeral-storage",
            r"ephemeral local storage usage exceeds",
            r"Usage of EmptyDir volume .* exceeds the limit",
        ],
        example="The node was low on resource: ephemeral-storage.",
        says="the pod was evicted for using too much local disk",
        role=Role.FATAL,
    ),
    Rule(
        "disk-full",
        [
            r"PytorchStreamWriter failed writing file",
            r"unexpected pos \d+ vs \d+",
            r"basic_ios::clear: iostream error",
            r"No usable temporary directory found",
            r"\b\d+ requested and \d+ written",
        ],
        example="RuntimeError: [enforce fail at inline_container.cc:595] . "
        "unexpected pos 704 vs 598",
        says="a write failed, as happens when the disk or the quota is full",
        confidence="likely",
    ),
)
