"""Messages of ranks that start, meet and pick their GPUs, and of whatever stops them."""

from trainwright.explain.rule import Role, Rule, errno
from trainwright.findings import Fix

NO_GROUP = Rule(
    "launch-env-missing",
    [r"Default process group (has not been|is not) initialized"],
    example="ValueError: Default process group has not been initialized, please make sure to "
    "call init_process_group.",
    says="it used torch.distributed with no process group",
    role=Role.FATAL,
    confidence="likely",
)

RULES = (
    Rule(
        "port-in-use",
        [
            r"(?P<it>port: \d+).*Address already in use",
            r"Address already in use",
            r"\bEADDRINUSE\b",
            r"port: \d+ already in use",
            errno("98"),
            r"another process is (already )?(using that port|utilizing it)",
            r"Only one usage of each socket address",
        ],
        example="torch.distributed.DistNetworkError: The server socket has failed to listen on any "
        "local network address. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: "
        "address already in use",
    ),
    Rule(
        "launch-env-missing",
        [
            r"environment variable (?P<it>\w+) expected, but not set",
            r"KeyError: ?\W(?P<it>(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
            r"|SLURM_(PROCID|LOCALID|NTASKS|NODELIST)|OMPI_COMM_WORLD_\w+)\b",
            r"(?P<it>RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) environment variable.* not set",
            r"environment variable (?P<it>(LOCAL_|NODE_)?(RANK|WORLD_SIZE)) is not set",
            r"(?P<it>LOCAL_RANK) is not in the environment",
            r"requires the (?P<it>LOCAL_RANK) environment variable",
            r"`(?P<it>MASTER_ADDR)` env was not set",
            r"Error initializing torch\.distributed using \w+:// rendezvous",
            r"of the rendezvous endpoint '(?P<it>\S*:(None)?|(None)?:\S*)' must be",
        ],
        example="ValueError: Error initializing torch.distributed using env:// rendezvous: "
        "environment variable RANK expected, but not set",
        says="a variable that a launcher sets is missing",
    ),
    Rule(
        "launch-env-missing",
        [r"No module named 'mpi4py'"],
        example='  File "/site-packages/deepspeed/comm/comm.py", line 691, in mpi_discovery\n'
        "ModuleNotFoundError: No module named 'mpi4py'",
        says="DeepSpeed found no launcher's variables, and so looked for MPI",
        confidence="possible",
        within=r"in mpi_discovery",
        alternatives=("missing-module",),
        fix=Fix("start it with `deepspeed` or `torchrun`; only under mpirun does it need mpi4py"),
    ),
    Rule(
        "launch-env-missing",
        [
            r"unrecognized arguments: .*--local[-_]rank",
            r"not used by the HfArgumentParser: \['--local.rank",
            r"Using fsdp only works in distributed training",
            r"Please (launch|use) .*`?(torchrun|accelerate launch|llamafactory-cli)",
            r"The world_size\(\d+\) > 1, but the distributed package is not",
            r"When the world size is > 1, ``torch\.distributed`` must be used",
            r"Mismatch in local rank setting",
            r"error: argument --(node.rank|nnodes|master.port|machine.rank)\S*: "
            r"(invalid int value: ''|expected one)",
            r"DeepSpeed backend not set, please initialize it",
        ],
        example="train.py: error: unrecognized arguments: --local-rank=0",
        role=Role.FATAL,
        confidence="likely",
    ),
    NO_GROUP,
    Rule(
        "launch-env-missing",
        [r"rank \d+ of \d+ ranks has already checked in", r"Bootstrap Root ?: mismatch in "],
        example="NCCL WARN Bootstrap Root : rank 1 of 8 ranks has already checked in",
        says="two processes took the same rank, or they disagree on the world size",
        role=Role.FATAL,
        confidence="likely",
        fix=Fix("give each node its own --node-rank, and all of them the same --nnodes"),
    ),
    Rule(
        "duplicate-gpu",
        [
            r"Duplicate GPU detected( ?: (?P<ranks>rank \d+ and rank \d+))?",
            r"Multiple Ranks are using the same GPU",
        ],
        example="NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
        role=Role.FATAL,
    ),
    Rule(
        "invalid-device-ordinal",
        [
            r"invalid device ordinal",
            r"\bInvalid device id\b",
            r"device >= 0 && device < num_gpus",
            r"Attempting to deserialize object on CUDA device \d+ but torch\.cuda\.device_count",
            r"But your machine only has: \[\d",
            r"Device index \d+ is out of range",
            r"device_id \S+ is out of range",
            r"No slot '\d+' specified on host",
            r"local_rank \d+ exceeds available GPUs",
            r"device \d+ is not visible \(CUDA_VISIBLE_DEVICES",
        ],
        example="RuntimeError: CUDA error: invalid device ordinal",
        unless=r"cudaGetDeviceCount",
    ),
    Rule(
        "fork-cuda",
        [
            r"Cannot re-initialize (CUDA|XPU) in forked subprocess",
            r"CUDA has been initialized before the `notebook_launcher`",
            r"the `Accelerator` should only be initialized inside your training function",
            r"can't create new processes if CUDA is already initialized",
            r"initialized before the `notebook_launcher` could create a forked subprocess",
            r"in a forked subprocess where CUDA has already",
        ],
        example="RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
        "multiprocessing, you must use the 'spawn' start method",
    ),
    Rule(
        "fork-cuda",
        [r"CUDA (runtime )?error.{0,10} initialization error", r"\bcudaErrorInitializationError\b"],
        example="RuntimeError: Caught RuntimeError in DataLoader worker process 0.\n"
        "RuntimeError: CUDA error: initialization error",
        confidence="likely",
        within=r"DataLoader worker|_worker_loop|multiprocess|what\(\)",
    ),
    Rule(
        "node-lost",
        [
            r"DUE TO NODE FAIL(URE)?",
            r"Node failure on (?P<it>\S+)",
            r"error: (?P<it>\S+): tasks? [\d,-]+: Node failure",
            r"(ORTE|PRTE) daemon has unexpectedly failed",
            r"\bNODE_FAIL\b",
            r"\bNodeNotReady\b",
            r"\bNodeLost\b",
            r"Node \S+ which was running pod \S+ is unresponsive",
            r"Pod was terminated in response to imminent node shutdown",
            r"(ORTE|PRTE) has lost communication with a remote daemon",
        ],
        example="slurmstepd: error: *** JOB 4021 ON gpu-01 CANCELLED AT 2025-03-01T02:11:09 DUE TO "
        "NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***",
        role=Role.FATAL,
    ),
    Rule(
        "node-lost",
        [
            r"has been marked dead because the detector has missed too many heartbeats",
            r"The actor (is dead|died) because its node (has died|was)",
            r"\bNodeDiedError\b",
        ],
        example="The actor is dead because its node has died. Node Id: 5c1e",
        says="Ray lost contact with a node",
        role=Role.FATAL,
        confidence="likely",
        alternatives=("host-oom", "open-files-limit", "process-limit", "disk-full"),
    ),
    Rule(
        "node-lost",
        [
            r"\bNodes? (?P<it>\S+) (is )?not responding",
            r"Connection to (?P<it>\S+) closed by remote host",
            r"client_loop: send disconnect",
            r"removed from the rendezvous .* no heartbeat",
        ],
        example="srun: error: Node gpu-07 not responding",
        role=Role.HINT,
    ),
    Rule(
        "terminated-externally",
        [
            r"DUE TO TIME LIMIT",
            r"\bTERM_RUNLIMIT\b",
            r"job killed: walltime \d+ exceeded",
            r"active (on the node )?longer than (the )?specified deadline",
            r"\bMaxRuntimeExceeded\b",
            r"Job attempt duration exceeded timeout",
            r"this job is timed-out",
            r"Job not requeued because: timed-out",
        ],
        example="slurmstepd: error: *** STEP 4021.0 ON gpu-01 CANCELLED AT 2025-03-01T02:11:09 DUE "
        "TO TIME LIMIT ***",
        says="the job reached its time limit",
        role=Role.FATAL,
        fix=Fix("ask for more time, or save often and resume in the next job"),
    ),
    Rule(
        "terminated-externally",
        [
            r"DUE TO (JOB )?(PREEMPTION|REQUEUE)\b",
            r"\bTERM_(PREEMPT|OWNER|ADMIN)\b.* job killed",
            r"Preempted (by|in order to) ",
            r"Spot (instance )?(interruption|termination) (notice|warning)",
            r"Host EC2 \(instance \S+\) terminated",
            r"Reason: +(Evicted|Preempt\w+)",
        ],
        example="slurmstepd: error: *** JOB 4021 ON gpu-01 CANCELLED AT 2025-03-01T02:11:09 DUE TO "
        "PREEMPTION ***",
        says="the job was preempted or evicted",
        role=Role.FATAL,
        alternatives=("host-oom", "disk-full", "node-lost"),
    ),
    Rule(
        "terminated-externally",
        [
            r"Received (1|Signals\.SIGHUP) death signal",
            r"Process \d+ got signal: 1\b",
        ],
        example="torch.distributed.elastic.multiprocessing.api.SignalException: Process 4102 got "
        "signal: 1",
        says="the launcher got SIGHUP, as it does when its terminal closes",
        role=Role.FATAL,
        fix=Fix("start it inside tmux, or with `setsid`: torchrun acts on SIGHUP even under nohup"),
    ),
    Rule(
        "terminated-externally",
        [
            r"Received (Signals\.(?P<it>\w+)|\d+) death signal",
            r"Process \d+ got (?P<it>signal: \d+)",
            r"Main process received (?P<it>SIG\w+), exiting",
            r"\b(JOB|STEP) \S+ ON \S+ CANCELLED AT\b(?!.*DUE TO TASK FAIL)",
            r"Received SIGTERM: 15",
            r"Ctrl-C received",
            r"Detected KeyboardInterrupt",
        ],
        example="W0301 02:11:09.120000 4102 torch/distributed/elastic/agent/server/api.py:719] "
        "Received 15 death signal, shutting down workers",
        role=Role.FATAL,
        confidence="likely",
        alternatives=("host-oom", "node-lost", "disk-full"),
    ),
    Rule(
        "rendezvous-unreachable",
        [
            r"client socket has timed out after .* connect to (?P<it>\(.*?\))",
            r"client socket has failed to connect to any network address of (?P<it>\(.*?\))",
            r"TCP client failed to connect/validate to host (?P<it>\S+) - timed out",
            r"connect\(\) timed out",
            r"The connection to the C10d store has failed",
            r"network addresses of (?P<it>\(.*?\)) cannot be retrieved",
        ],
        example="torch.distributed.DistNetworkError: The client socket has timed out after 60000ms "
        "while trying to connect to (10.0.0.5, 29500).",
        says="the master address did not answer",
        role=Role.AFTERMATH,
        confidence="likely",
        unless=r"_keep_alive|in (get_state|set_state|_call_store|num_nodes_waiting)\b",
    ),
    Rule(
        "rendezvous-unreachable",
        [
            r"waiting for clients\. (?P<it>\d+/\d+ clients joined)",
            r"Timed out initializing process group in store based barrier",
            r"\bRendezvousTimeoutError\b",
            r"timed out waiting for all \d+ members to join",
        ],
        example="torch.distributed.DistStoreError: Timed out after 601 seconds waiting for "
        "clients. 1/2 clients joined.",
        says="not every rank came to the rendezvous",
        role=Role.AFTERMATH,
        confidence="likely",
        alternatives=("launch-env-missing",),
        fix=Fix("see that as many ranks were started as the world size says, and read their logs"),
    ),
    Rule(
        "launch-env-missing",
        [r"The `srun` command is available on your system but is not used"],
        example="The `srun` command is available on your system but is not used. HINT: If your",
        says="Lightning expects Slurm to start its ranks, and `srun` was not used",
        role=Role.HINT,
    ),
    Rule(
        "rendezvous-unreachable",
        [
            r"Name or service not known",
            r"Temporary failure in name resolution",
            r"nodename nor servname provided",
            r"No route to host",
            r"Network is unreachable",
            r"Connection (refused|timed out)",
            r"(failed|unable) to connect",
            r"Socket Timeout",
            r"wait timeout after \d+",
        ],
        example='  File "/site-packages/torch/distributed/rendezvous.py", line '
        "177, in _create_c10d\n"
        "RuntimeError: No route to host",
        role=Role.AFTERMATH,
        confidence="likely",
        within=r"distributed/rendezvous\.py|in (next_rendezvous|_rendezvous|_create_tcp_store)\b"
        r"|raised in \S+ in init_process_group",
    ),
    Rule(
        "rendezvous-unreachable",
        [
            r"ssh: (connect to host|Could not resolve hostname) (?P<it>\S+)",
            r"host=(?P<it>\S+) was not reachable via ssh",
        ],
        example="worker-1: ssh: connect to host worker-1 port 22: Connection refused",
        says="the launcher could not reach a node over ssh",
        role=Role.FATAL,
        confidence="likely",
    ),
)
