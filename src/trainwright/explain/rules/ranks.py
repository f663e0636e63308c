"""Messages of ranks that disagree, compute wrongly, or have lost a peer."""

from trainwright.explain.rule import Role, Rule
from trainwright.findings import Fix

RULES = (
    Rule(
        "collective-mismatch",
        [
            r"Detected mismatch between collectives on ranks",
            r"Collectives differ in the following aspects",
            r"\b(COLLECTIVE_(TYPE|DTYPE)|SIZE_OR_SYNTAX)_MISMATCH\b",
            r"op\.preamble\.length <= op\.nbytes",
            r"op\.nread == op\.preamble\.nbytes",
            r"Is there a distributed collective mismatch in your code",
            r"Cannot apply desired operation with different shapes",
            r"Cannot apply desired operation due to shape mismatches",
            r"Forward order differs across ranks",
            r"Detected a disagreement on list (length|contents) between rank",
            r"disagreement between rank\d+ and rank\d+",
        ],
        example="RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running "
        "collective: CollectiveFingerPrint(SequenceNumber=7, OpType=ALLREDUCE), but Rank 1 is "
        "running collective: CollectiveFingerPrint(SequenceNumber=7, OpType=BROADCAST).",
        role=Role.FATAL,
    ),
    Rule(
        "collective-mismatch",
        [
            r"DDP expects same model across all ranks(?!.* (has inconsistent 0|has 0) params)",
            r"appears not to match (sizes|strides) of the same param in process",
            r"message truncated ?: receiv\w+ \d+ bytes instead of",
            r"NET/IB ?: .*collective mismatch error",
        ],
        example="RuntimeError: DDP expects same model across all ranks, but Rank 1 has 291 params, "
        "while rank 0 has inconsistent 290 params.",
        says="the ranks disagree on the tensors of a collective",
        confidence="likely",
    ),
    Rule(
        "collective-mismatch",
        [
            r"Tried to allocate more than 1EB",
            r"Storage size calculation overflowed",
            r"\bUnpicklingError\b",
            r"Ran out of input",
        ],
        example='  File "/site-packages/torch/distributed/distributed_c10d.py", line 9, in '
        "all_gather_object\nEOFError: Ran out of input",
        says="a collective of Python objects delivered garbage, as when its peers are in another",
        confidence="possible",
        within=r"c10d\.py in \w*object|more than 1EB",
        alternatives=("p2p-broken",),
        fix=Fix("have each collective compared:", "export TORCH_DISTRIBUTED_DEBUG=DETAIL"),
    ),
    Rule(
        "ddp-unused-parameters",
        [
            r"Expected to have finished reduction in the prior iteration",
            r"Parameter indices which did not receive grad",
            r"Parameters which did not receive grad for rank",
            r"which particular parameters did not receive gradient",
            r"has parameters that were not used in producing (the )?loss",
            r"Your training graph has changed in this iteration",
            r"gradient which is undefined, but still allreduced by DDP",
        ],
        example="RuntimeError: Expected to have finished reduction in the prior iteration before "
        "starting a new one.",
        says="some parameters got no gradient, and DDP was waiting for them",
        alternatives=(
            "gpu-oom",
        ),  # A batch that is skipped for it leaves the reduction unfinished.
    ),
    Rule(
        "ddp-unused-parameters",
        [r"Expected to mark a variable ready only once", r"has been marked as ready twice"],
        example="RuntimeError: Expected to mark a variable ready only once.",
        says="a parameter got its gradient twice in one step, which DDP refuses",
        fix=Fix(
            "checkpoint with `use_reentrant=False`, and turn `find_unused_parameters` off if every "
            "parameter is used"
        ),
    ),
    Rule(
        "nan-loss",
        [
            r"Current loss scale already at minimum",
            r"Minimum loss scale reached",
            r"\b(found|detected|encountered|got) (a )?(NaN|Inf)\b.* in .*\b(loss"
            r"|grad|gradients?)\b",
            r"\bloss (is|was|became|becomes|has become|contains( a)?) (NaN|Inf"
            r"|not finite|infinite)",
            r"\b(NaN|non-finite|infinite)( or Inf|/Inf)? (training )?(loss|gradient|gradients)\b",
            r"\bNaN (detected|encountered|found) in (the )?(loss|grad|gradients?)",
            r"returned nan values in its \d+th output",
            r"gradients from `parameters` is non-finite",
            r"gradients are Nan/Inf",
            r"Unexpected result (nan|inf)\b",
            r"(?<!Assertion `)probability tensor contains either `inf`, `nan`",
        ],
        example="Exception: Current loss scale already at minimum - cannot decrease scale anymore. "
        "Exiting run.",
    ),
    Rule(
        "device-assert",
        [
            r"Assertion `(?P<it>srcIndex < srcSelectDimSize|t >= 0 && t < n_classes)` failed",
            r"block: \[[\d,]+\], thread: \[[\d,]+\]:? Assertion",
        ],
        example="Indexing.cu:1292: indexSelectLargeIndex: block: [42,0,0], thread: [96,0,0] "
        "Assertion `srcIndex < srcSelectDimSize` failed.",
        says="a GPU kernel's check of its input failed",
        role=Role.FATAL,
    ),
    Rule(
        "device-assert",
        [r"device-side assert triggered", r"\bcudaErrorAssert\b"],
        example="RuntimeError: CUDA error: device-side assert triggered",
        says="a GPU kernel's check of its input failed",
    ),
)

TIMED_OUT = Rule(
    "rank-stalled",
    [
        r"Watchdog caught collective operation timeout",
        r"Timed out waiting \d+ms for (recv|send) operation",
        r"gloo/transport/\S+ (Read|Write) timeout",
        r"Application timeout caused pair closure",
        r"failed to pass monitoredBarrier in",
        r"timed out in monitoredBarrier",
        r"Timeout at NCCL work",
        r"WorkNCCL\(.* timed out",
        r"ran for \d+ milliseconds before timing out",
        r"watchdog got stuck for \d+ seconds",
        r"Heartbeat monitor timed out",
        r"Operation timed out!",
        r"\b(wait|barrier) timeout after \d+ms",
        r"Socket Timeout",
        r"Timeout waiting for key",
        r"Wait timeout for key",
        r"NCCL timeout in ",
        r"Timed out waiting on barrier on rank",
        r"\bBroadcastCollectiveTimeoutError: The \w+ operation timed out",
    ],
    example="[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1841, "
    "OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600012 milliseconds "
    "before timing out.",
    says="a collective timed out",
    unless=r"Connection (closed|reset) by",
    role=Role.AFTERMATH,
    confidence="possible",
)

PEER_LEFT = Rule(
    "rank-exited-early",
    [
        r"Connection closed by (remote )?peer",
        r"gloo/transport/\S+ (Read error|writev|Socket (unexpectedly )?closed)",
        r"Gloo connectFullMesh failed",
        r"\bncclRemoteError\b",
        r"NET/OFI .*(Invalid receiver queue pair|Unresponsive receiver)",
        r"remote process exited or there was a network error",
        r"Failed to recv, got 0 bytes",
        r"(recv|send)(Value|Bytes|Vector)\w* failed on SocketImpl",
        r"NCCL WARN .*(Connection reset by peer|Broken pipe)",
        r"\bRendezvousConnectionError\b",
        r"\bRendezvousClosedError\b",
        r"failed to send a keep-alive heartbeat",
        r"TCPStore server has shut down too early",
        r"successfully reached monitoredBarrier, but received errors",
    ],
    example="RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed "
    "by peer [10.0.0.2]:44940",
    says="the connection to a peer broke",
    role=Role.AFTERMATH,
    confidence="possible",
)

STORE_LEFT = Rule(
    "rank-exited-early",
    [r"Connection reset by peer", r"Broken pipe", r"Connection refused"],
    example="torch.distributed.DistNetworkError: Connection reset by peer",
    says="the connection to a peer broke",
    role=Role.AFTERMATH,
    confidence="possible",
    within=r"torch[./]distributed[./]|c10d|gloo|nccl",
    unless=r"multiprocess\w*/(connection|resource_sharer)\.py|urllib3|http/client",
)

# What the survivors and the launcher say once something else has gone wrong.
AFTERMATH = (
    TIMED_OUT,
    Rule(
        "network-interface",
        [
            r"\bconnect to \S+<\d+> (failed|returned).*Connection refused",
            r"\bsocket(Start|Poll)Connect: exceeded (retries|timeouts)",
        ],
        example="NCCL WARN Net : Connect to 10.0.0.4<40121> failed : Connection refused",
        says="a peer refused NCCL's connection: it had died, or the address is not its own",
        role=Role.AFTERMATH,
        confidence="possible",
    ),
    PEER_LEFT,
    STORE_LEFT,
    Rule(
        "unknown-failure",
        [
            r"NCCL communicator was aborted",
            r"NCCL operations have failed or timed out",
            r"DDP expects same model across all ranks.* (has inconsistent 0|has 0) params",
            r"we are taking the entire process down",
            r"(Received|Observed) .*\bdump signal",
        ],
        example="[Rank 1] To avoid data inconsistency, we are taking the entire process down.",
        says="NCCL's watchdog ended the rank",
        role=Role.AFTERMATH,
        confidence="possible",
    ),
    Rule(
        "unknown-failure",
        [
            r"\bChildFailedError\b",
            r"\bProcessExitedException\b",
            r"\bProcessRaisedException\b",
            r"Exception: process \d+ terminated with",
            r"Command '.*(python|torchrun|deepspeed|accelerate|composer|mpirun|srun|pdsh).*' "
            r"(returned non-zero|died with)",
            r"\bTrainingFailedError\b",
            r"\bRayTaskError\b",
            r"\bExceptionGroup: ",
            r"\bCheckpointException ranks:",
            r"\bExecuteUserScriptError\b",
            r"\bSystemExit\b",
            r"^Exception:$",
            r"Background thread failed\. Check other traceback",
            r"background workers are no longer alive",
            r"\bSIGTERMException\b",
            r"'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
        ],
        example="torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
        says="the launcher reports that a rank failed, and the log does not show why",
        role=Role.ECHO,
        confidence="possible",
    ),
)
