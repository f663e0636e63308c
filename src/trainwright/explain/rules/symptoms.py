"""Messages that several causes share. The rest of the log decides, or the report lists them."""

from trainwright.explain.rule import Role, Rule
from trainwright.findings import Fix
from trainwright.findings.fixes import KERNEL_LOG_FIX

NCCL_DEBUG = Fix(
    "run it again with NCCL's own account, whose first WARN line names the call that failed:",
    "export NCCL_DEBUG=INFO",
)
BREAKS_CUDA = ("gpu-hardware", "driver-mismatch", "gpu-arch-unsupported", "fabric-manager")

STACKS = Rule(
    "rank-stalled",
    [r'^Thread \w+ \((idle|active|active\+gil)\): "MainThread"', r"^Timeout \([\d:.]+\)!"],
    example='Thread 4127 (idle): "MainThread"',
    says="the log holds the stacks of a job that had stopped making progress",
    role=Role.FATAL,
    confidence="possible",
    alternatives=("collective-mismatch", "p2p-broken"),
    fix=Fix("compare the ranks' stacks: the one that is in no collective is the late one"),
)

RULES = (
    Rule(
        "host-oom",
        [
            r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
            r"Killed signal terminated program",
            r"internal compiler error: Killed",
        ],
        example="RuntimeError: DataLoader worker (pid 4127) is killed by signal: Killed.",
        says="a child process was killed by SIGKILL, which is how the kernel frees memory",
        confidence="likely",
    ),
    Rule(
        "native-crash",
        [
            r"DataLoader worker \(pid \d+\) is killed by signal: (Segmentation"
            r"|Aborted|Illegal|Floating)",
            r"Unexpected segmentation fault encountered in worker",
        ],
        example="RuntimeError: DataLoader worker (pid 4127) is killed by signal: "
        "Segmentation fault.",
        says="native code crashed in a DataLoader worker",
        role=Role.FATAL,
        alternatives=("fork-cuda", "process-limit", "open-files-limit", "host-oom"),
    ),
    Rule(
        "native-crash",
        [
            r"double free or corruption",
            r"free\(\): (invalid|double free|corrupted)",
            r"malloc(_consolidate)?\(\): "
            r"(invalid|corrupted|memory corruption|unaligned|mismatching)",
            r"munmap_chunk\(\): invalid pointer",
            r"corrupted (size vs\. prev_size|double-linked list)",
            r"stack smashing detected",
            r"Windows fatal exception",
            r"exit code (-1073741819|3221225477)",
        ],
        example="free(): invalid pointer",
        says="native code corrupted its memory",
        role=Role.FATAL,
    ),
    Rule(
        "host-oom",
        [
            r"DataLoader worker \(pid\(s\) [\d, ]+\) exited unexpectedly",
            r"One of the subprocesses has abruptly died",
            r"\bBrokenProcessPool\b",
            r"\bTerminatedWorkerError\b",
            r"The actor died unexpectedly",
            r"A worker died or was killed while executing a task",
            r"\bWorkerCrashedError\b",
            r"Pin memory thread exited unexpectedly",
        ],
        example="RuntimeError: DataLoader worker (pid(s) 4127) exited unexpectedly",
        says="a worker process died without a message",
        confidence="possible",
        alternatives=(
            "shm-exhausted",
            "native-crash",
            "open-files-limit",
            "fork-cuda",
            "process-limit",
            "node-lost",
        ),
        unless=r"signal: (Terminated|Interrupt|Hangup)",
        fix=Fix("run it with no workers (`num_workers=0`), so that the real error shows"),
    ),
    Rule(
        "host-oom",
        [
            r"\bEOFError\b",
            r"\bConnectionResetError\b",
            r"\bBrokenPipeError\b",
            r"\[Errno (2|111)\]",
        ],
        example='  File "/usr/lib/python3.10/multiprocessing/connection.py", line 383, in _recv\n'
        "EOFError",
        says="a worker process died without a message",
        confidence="possible",
        within=r"multiprocess\w*/connection\.py",
        alternatives=("shm-exhausted", "open-files-limit", "native-crash", "terminated-externally"),
        fix=KERNEL_LOG_FIX,
    ),
    Rule(
        "shm-exhausted",
        [r"Error while attaching to shared memory segment"],
        example="NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-Ab12Cd",
        says="a rank could not open the buffer that its peer made in /dev/shm",
        confidence="possible",
        alternatives=("shm-stale", "open-files-limit", "permission-denied"),
        fix=Fix(
            "see that the node's ranks share one /dev/shm, and that it has room:", "df -h /dev/shm"
        ),
    ),
    Rule(
        "host-oom",
        [r"failed to map segment from shared object"],
        example="ImportError: libtorch_cuda.so: failed to map segment from shared object",
        says="a library could not be mapped into memory",
        confidence="possible",
        unless=r"not permitted",
        alternatives=("permission-denied",),
        fix=Fix("see whether `ulimit -v` is set, or the library's folder is mounted noexec"),
    ),
    Rule(
        "port-in-use",
        [r"server socket has failed to listen on any local network address"],
        example="[E socket.cpp:472] [c10d] The server socket has failed to listen on any local "
        "network address.",
        says="the master's port could not be opened",
        confidence="possible",
        alternatives=("permission-denied",),
        fix=Fix("see who holds that port:", "ss -ltnp"),
    ),
    Rule(
        "shm-exhausted",
        [r"\bncclSystemError\b", r"NCCL.*\bunhandled system error"],
        example="RuntimeError: NCCL error in: ../torch/lib/c10d/ProcessGroupNCCL.cpp:825, "
        "unhandled system error, NCCL version 2.7.8",
        says="a system call failed inside NCCL",
        confidence="possible",
        alternatives=(
            "memlock-limit",
            "network-interface",
            "infiniband-error",
            "open-files-limit",
            "process-limit",
            "node-lost",
            "permission-denied",
            "driver-mismatch",
        ),
        fix=NCCL_DEBUG,
    ),
    Rule(
        "gpu-oom",
        [r"\bncclUnhandledCudaError\b", r"NCCL.*\bunhandled cuda error"],
        example="ncclUnhandledCudaError: Call to CUDA function failed.",
        says="a CUDA call failed inside NCCL",
        confidence="possible",
        alternatives=(
            "p2p-broken",
            "nccl-setting",
            *BREAKS_CUDA,
            "device-assert",
            "gpu-not-visible",
        ),
        unless=r"illegal memory access",
        fix=NCCL_DEBUG,
    ),
    Rule(
        "duplicate-gpu",
        [r"\bncclInvalidUsage\b", r"NCCL error.*\binvalid usage"],
        example="ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
        says="NCCL refused the way in which it was set up",
        confidence="possible",
        alternatives=("nccl-setting", "network-interface", "collective-mismatch"),
        fix=NCCL_DEBUG,
    ),
    Rule(
        "network-interface",
        [r"\bncclInternalError\b", r"NCCL error.*\binternal error"],
        example="ncclInternalError: Internal check failed.",
        says="one of NCCL's own checks failed",
        confidence="possible",
        alternatives=(
            "duplicate-gpu",
            "nccl-setting",
            "infiniband-error",
            "shm-exhausted",
            *BREAKS_CUDA,
        ),
        fix=NCCL_DEBUG,
    ),
    Rule(
        "device-assert",
        [
            r"an illegal memory access was encountered",
            r"CUDA error: (misaligned address|an illegal instruction|hardware stack error)",
            r"CUDA_ERROR_ILLEGAL_ADDRESS",
            r"Memory access fault by GPU",
        ],
        example="RuntimeError: CUDA error: an illegal memory access was encountered",
        says="a GPU kernel made a bad memory access",
        confidence="possible",
        alternatives=("gpu-hardware", "native-crash", "gpu-arch-unsupported", "p2p-broken"),
        fix=Fix(
            "make the traceback point at the kernel; a bug returns at the same step, on any GPU:",
            "export CUDA_LAUNCH_BLOCKING=1",
        ),
    ),
    Rule(
        "driver-mismatch",
        [
            r"Unexpected error from cudaGetDeviceCount",
            r"CUDA driver initialization failed",
            r"CUDA (runtime )?error\b.{0,10} initialization error",
            r"CUDA unknown error - this may be due to an incorrectly set up environment",
            r"THCudaCheck FAIL .* unknown error",
        ],
        example="RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.",
        says="CUDA could not start",
        confidence="possible",
        alternatives=("gpu-not-visible", "gpu-hardware", "fork-cuda", "fabric-manager"),
        fix=Fix("see what the driver says, where the job runs:", "trainwright check"),
    ),
    Rule(
        "gpu-hardware",
        [
            r"unspecified launch failure",
            r"CUDA (driver |runtime )?(error|failure)\b.{0,10}\bunknown error",
            r"the launch timed out and was terminated",
            r"CUDA-capable device.{1,3} (is/are|are) busy or unavailable",
        ],
        example="RuntimeError: CUDA error: unspecified launch failure",
        says="the GPU or its driver stopped answering",
        confidence="possible",
        alternatives=("device-assert", "driver-mismatch", "gpu-not-visible", "duplicate-gpu"),
        fix=Fix("see whether the driver logged a fault there:", "sudo dmesg -T | grep -i xid"),
    ),
    Rule(
        "gpu-oom",
        [
            r"(CUBLAS|CUSOLVER|CUSPARSE)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)",
            r"CUDNN_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)",
            r"CUDNN_STATUS_MAPPING_ERROR",
            r"CUFFT_(ALLOC_FAILED|INTERNAL_ERROR|EXEC_FAILED)",
            r"Unable to find a valid cuDNN algorithm",
            r"was unable to find an engine to execute this computation",
        ],
        example="RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling "
        "`cublasCreate(handle)`",
        says="a CUDA library failed, as it does on a full GPU or after an earlier kernel's error",
        confidence="possible",
        alternatives=("device-assert", "extension-abi-mismatch", *BREAKS_CUDA),
        fix=Fix(
            "run it with half the batch and synchronous kernels: the error goes, or moves to its "
            "source:",
            "export CUDA_LAUNCH_BLOCKING=1",
        ),
    ),
    Rule(
        "rank-stalled",
        [r"\bKeyboardInterrupt\b"],
        example='  File "/site-packages/torch/utils/file_baton.py", line 42, in wait\n'
        "KeyboardInterrupt",
        says="it was interrupted while it waited for the lock of an extension's build",
        confidence="likely",
        within=r"file_baton\.py",
        fix=Fix("delete the `lock` file that a killed build left in ~/.cache/torch_extensions"),
    ),
    Rule(
        "terminated-externally",
        [r"^KeyboardInterrupt\b"],
        example="KeyboardInterrupt",
        says="the job was interrupted by Ctrl-C or SIGINT",
        role=Role.FATAL,
        confidence="likely",
        alternatives=("process-limit",),
        fix=Fix(
            "if you stopped it because it hung, have the next hang diagnosed:",
            "trainwright run -- YOUR LAUNCH COMMAND",
        ),
    ),
    Rule(
        "terminated-externally",
        [r"DataLoader worker \(pid \d+\) is killed by signal: (Terminated|Interrupt|Hangup)"],
        example="RuntimeError: DataLoader worker (pid 4127) is killed by signal: Terminated.",
        says="a DataLoader worker was told to stop",
        confidence="possible",
        alternatives=("host-oom", "node-lost"),
        fix=Fix("look for an earlier error on another rank, and ask the scheduler about the job"),
    ),
    Rule(
        "open-files-limit",
        [r"unable to open shared memory object <\S+> in read-write mode(?!: (Perm|Read-only))"],
        example="RuntimeError: unable to open shared memory "
        "object </torch_4127_1> in read-write mode",
        says="a shared tensor could not be opened",
        confidence="possible",
        alternatives=("shm-exhausted", "permission-denied"),
        fix=Fix("see which limit is near, where the job runs:", "trainwright check"),
    ),
    STACKS,
    Rule(
        "rank-stalled",
        [r"DataLoader timed out after \d+"],
        example="RuntimeError: DataLoader timed out after 120 seconds",
        says="a DataLoader worker stopped delivering batches",
        confidence="likely",
        alternatives=("shm-exhausted", "open-files-limit"),
    ),
)
