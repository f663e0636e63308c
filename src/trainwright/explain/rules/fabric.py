"""Messages of GPUs, their driver, and the links between them."""

from trainwright.explain.rule import Role, Rule
from trainwright.findings import Fix

RULES = (
    Rule(
        "gpu-hardware",
        [
            r"NVRM: Xid \(.*?\): (?P<it>(48|62|64|74|79|95|119|120|140|14[3-9]|155),.*)",
            r"GPU has fallen off the bus",
            r"uncorrectable ECC error",
            r"uncorrectable NVLink error",
            r"\bcudaErrorECCUncorrectable\b",
            r"CUDA_ERROR_ECC_UNCORRECTABLE",
            r"\bGPU is lost\b",
            r"\bNVMLError_GpuIsLost\b",
            r"GPU requires reset",
            r"nvmlDeviceGetHandleByIndex\(\d+\) failed: Unknown Error",
            r"Unable to determine the device handle for GPU",
            r"SXid \(.*\): \d+, Fatal",
            r"RmInitAdapter failed",
            r"HW Exception by GPU node",
            r"Invalid access of peer GPU memory over nvlink or a hardware error",
        ],
        example="NVRM: Xid (PCI:0000:3b:00): 79, pid=2211, GPU has fallen off the bus.",
        role=Role.FATAL,
    ),
    Rule(
        "gpu-hardware",
        [r"NVRM: Xid \(.*?\): (61|63|92|94|109|154),"],
        example="NVRM: Xid (PCI:0000:07:00): 94, pid=7062, Contained: SM (0x1). RST: No",
        role=Role.HINT,
    ),
    Rule(
        "device-assert",
        [r"NVRM: Xid \(.*?\): (13|31|43),"],
        example="NVRM: Xid (PCI:0000:07:00): 31, pid=7062, name=python, MMU Fault: ENGINE GRAPHICS",
        role=Role.HINT,
    ),
    Rule(
        "fabric-manager",
        [
            r"\bsystem not yet initialized",
            r"\bcudaErrorSystemNotReady\b",
            r"CUDA_ERROR_SYSTEM_NOT_READY",
            r"CUDA error: system not ready",
            r"\bCUDA (error|failure)\W+802\b",
            r"fabric ?manager .*(don't|does not|doesn't) match with driver version",
            r"Failed to start NVIDIA fabric manager",
            r"fabric ?manager (service )?(is not running|is inactive|failed to start)",
            r"nvidia-fabricmanager\.service: (Failed|Main process exited)",
        ],
        example="RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not "
        "yet initialized",
    ),
    Rule(
        "fabric-manager",
        [
            r"Failed to bind NVLink SHARP",
            r"MNNVL .*is available but not (working|supported)",
            r"transport/nvls\.cc:\d+ (\(\w+\) )?NCCL WARN Cuda failure(?!.*out of memory)",
        ],
        example="NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : "
        "CUDA error 1 'invalid argument'.",
        says="NCCL could not set up NVLink SHARP, which the fabric manager provides",
        role=Role.FATAL,
        confidence="likely",
    ),
    Rule(
        "p2p-broken",
        [
            r"peer access is not supported between these two devices",
            r"peer mapping resources exhausted",
            r"failed to peer with device",
            r"\bcudaErrorPeerAccessUnsupported\b",
            r"P2P is disabled between NVLINK connected GPUs",
            r"doesn't support faster communication broadband via P2P",
            r"failed to open CUDA IPC handle",
            r"cudaIpcGetMemHandle failed",
            r"mapping of buffer object failed",
        ],
        example="transport/p2p.cc:287 NCCL WARN Cuda failure 217 'peer access is not supported "
        "between these two devices'",
        confidence="likely",
    ),
    Rule(
        "p2p-broken",
        [
            r"AMD-Vi: Event logged \[IO_PAGE_FAULT",
            r"\bnvidia .*IO_PAGE_FAULT",
            r"DMAR: \[DMA (Read|Write).*fault",
            r"ACSCtl:\s+SrcValid\+",
        ],
        example="nvidia 0000:41:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0021]",
        says="the IOMMU or ACS stands between the GPUs",
        role=Role.HINT,
    ),
    Rule(
        "infiniband-error",
        [
            r"NET/IB ?: Got completion (from peer|with error)",
            r"NET/IB ?: Got CQE with error",
            r"NET/IB ?: .*async fatal event",
            r"NET/IB ?: .*incompatible (devices|with the local)",
            r"NET/IB ?: (Fatal error|The error is fatal)",
            r"NET/IB ?: Unable to (open|query) device",
            r"Call to ibv_\w+ failed",
            r"NET/OFI Request .*completed with error(?!.* receiver)",
            r"NCCL WARN NET/OFI (Unable to register|Couldn't (enable|open))",
            r"EFA provider has encountered an internal error",
            r"\bIBV_WC_(RETRY_EXC|RNR_RETRY_EXC|REM_ACCESS|LOC_PROT)_ERR\b",
            r"Transport retry count(er)? exceeded",
            r"communicator encountered a fatal error \(detected in ncclIb\w+",
        ],
        example="NCCL WARN NET/IB : Got completion from peer 10.0.0.12<40521> "
        "with error 12, opcode "
        "0, len 0, vendor err 129",
        confidence="likely",
        alternatives=("node-lost", "gpu-hardware", "host-oom", "memlock-limit"),
    ),
    Rule(
        "infiniband-error",
        [
            r"NET/IB ?: .*Got (non-fatal )?async (error )?event ?: (port error|local)",
            r"\bmlx5\w*\b.* got completion with error",
            r"\bmlx5_core\b.*Link down",
        ],
        example="NCCL WARN NET/IB : mlx5_2:1 Got async event : port error",
        role=Role.HINT,
    ),
    Rule(
        "network-interface",
        [
            r"no socket interface found",
            r"NET/Socket ?: no interface found",
            r"No usable listening interface found",
            r"NET/IB ?: No IP interface found",
            r"Unable to find (address|interface) for",
            r"Net ?: No interface found in the same subnet",
            r"no device found .*verify NCCL_OOB_NET_IFNAME",
        ],
        example="bootstrap.cc:45 NCCL WARN Bootstrap : no socket interface found",
        says="the network interface that was asked for is not there",
    ),
    Rule(
        "network-interface",
        [
            r"\bconnect (to|returned) .*(No route to host|Network is unreachable)",
            r"\bconnect to (?P<it>(127\.|172\.17\.|169\.254\.|192\.168\.122\.|fe80:)\S*).* "
            r"(failed|returned)",
            r"Call to connect (returned|failed ?:) (No route|Network is unreachable"
            r"|Connection timed out)",
            r"\bconnect to \S+<\d+> (failed|returned).*(timed out|caused connection abort)",
            r"socketPollConnect\b.*(No route to host|Connection timed out|returned 11[03])",
        ],
        example="NCCL WARN socketStartConnect: Connect to 172.17.0.1<45813> failed : Software "
        "caused connection abort",
        says="NCCL could not connect to the address that a peer gave",
        confidence="likely",
        within=r"nccl|<\d+>|socket\w+Connect",
        unless=r"client socket",
    ),
    Rule(
        "network-interface",
        [
            r"Gloo connectFullMesh failed.*(no error|refused|timed out|No route|unreachable)",
            r"gloo/transport/tcp/\S+ (connect|Connect timeout|timed out connecting)",
            r"timed out connecting: SO_ERROR",
        ],
        example="RuntimeError: Gloo connectFullMesh failed with [../third_party/gloo/gloo/transport"
        "/tcp/pair.cc:144] no error",
        says="gloo could not connect to the address that a peer gave",
        role=Role.AFTERMATH,
        confidence="likely",
    ),
    Rule(
        "network-interface",
        [
            r"(Bootstrap|NET/Socket) ?: Using (\[0\])?(docker|virbr|br-|veth\w*|tun|tailscale)",
            r"Unable to resolve hostname to a \(local\) address",
        ],
        example="node1:81:81 [0] NCCL INFO Bootstrap : Using docker0:172.17.0.1<0>",
        role=Role.HINT,
        confidence="possible",
    ),
    Rule(
        "nccl-setting",
        [
            r"Error: network \S+ not found",
            r"No algorithm/protocol available for function",
            r"no algorithm/protocol available",
            r"Failed to initialize any NET plugin",
            r"NCCL WARN Unrecognized (element|prefix) token",
            r"No transport found for rank \d+",
            r"Detected mixed local \w+ device counts across ranks",
        ],
        example="NCCL WARN Error: network IB not found.",
        confidence="likely",
        fix=Fix("see what is set, and unset what this cluster lacks:", "env | grep NCCL_"),
    ),
)
