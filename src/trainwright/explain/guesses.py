"""For an error in words that no rule knows: what its vocabulary and its frames suggest.

Few lines come this far, so these patterns are not indexed, and need no whole words.
"""

from trainwright.explain.patterns import AND
from trainwright.explain.rule import Role, Rule
from trainwright.explain.rules import FAMILIES, LEFTOVERS, SHAPES
from trainwright.findings import Fix

# A missing name says nothing of the task that it interrupted.
ANY_ERROR = r"^(?!(Attribute|Name)Error)\S*(Error|Exception|Timeout)\b"

GPU = r"gpus?|cuda|rocm|accelerators?|nvidia"
CHECKPOINT = r"checkpoints?|ckpt|state.dict|(saved|pretrained) (model|weights|state)|resum\w+"
ABSENT = (
    r"not (be )?(found|exist|present|detected)|\w+n't exist|no such|missing(?! \d)"
    r"|(not|\w+n't|cannot|to) (find|locate|detect)|no( \S+){1,4} (found|detected)"
)
PATH = (
    r"files?|path|directory|folder|(sub)?dir|checkpoints?|(?<=[ '\".]/)\w+|\w+/[\w.-]+/\w+"
    r"|\w+\.(jsonl?|ya?ml|txt|bin|idx|npy|pth?|ckpt|safetensors|model)"
)
LACKING = r"out.of|insufficient|not enough|exhausted|exceed\w*|too (little|small)|less than|full"
DAMAGED = (
    r"corrupt\w*|truncated|damaged|malformed|garbled|checksum|unexpected(ly)? (EOF|end)"
    r"|(invalid|bad|wrong|broken) (magic|header|offset|\w+ file)|not a valid \w+ (file|archive)"
    r"|(hash|crc|md5|sha\d+) (mismatch|check)|no data left|(file|shard) is (empty|incomplete)"
    r"|magic number|empty \w+ file|match (the )?header"
    r"|ran out of input|UnpicklingError"
)
DIFFERS = (
    r"mismatch\w*|(not|\w+n't) match|differ\w*|incompatible|(in|not )consistent"
    r"|but|missing|unexpected"
)
UNSUPPORTED = r"unsupported|support\w*|requires?|required|needs?|not available|only"

LOADS_A_CHECKPOINT = (
    r"torch/serialization\.py in (?!_?save)|safetensors/\S+ in load|in deepspeed_load"
    r"|in _?(load|restore|resume|reload)\w*(checkpoint|ckpt|state|optimizer|weights"
    r"|pretrained_model)|checkpoint/\w*load|in (_resume|_load_rng_state|load_from_json)\n"
)
DECODES_DATA = (
    r"raised in \S*(/streaming/base/format/\S*(reader|encodings)\.py in (?!encode)|indexed_dataset"
    r"|/(PIL/\w*(File|Plugin)|soundfile|av/|decord|h5py|pyarrow/ipc|torchvision/io)"
    r"|numpy/\S*(format|memmap|npyio)|/(tarfile|gzip|zipfile|lzma|bz2)\b)"
)


def says(*ideas: str) -> str:
    """A message with words for each idea, in any order. Python words its own errors otherwise."""
    return AND.join([r"^(?!(Type|Name|Attribute)Error)", *(rf"^(?=.*\b({i})\b)" for i in ideas)])


def guess(cause: str, patterns: list[str], example: str, step: str, within: str = "") -> Rule:
    return Rule(
        cause,
        patterns,
        example,
        role=Role.GUESS,
        confidence="possible",
        within=within,
        alternatives=("user-exception", "driver-mismatch", "fabric-manager"),
        step=Fix(step),
    )


# Something ran out, or the install does not fit.
_OF_THE_MACHINE = (
    guess(
        "shm-exhausted",
        [
            says(r"shm|shared.memory", rf"{LACKING}|space|(resize|allocate)")
            + r"(?!.*(hardware|device|kernel|block))"
        ],
        example="RuntimeError: insufficient shared memory for the batch queue",
        step="see how much room `df -h /dev/shm` shows where the job runs",
    ),
    guess(
        "memlock-limit",
        [says(r"mlock|memlock|locked memory|ulimit -l")],
        example="RuntimeError: mlock failed for 1073741824 bytes",
        step="see what `ulimit -l` prints where the job runs",
    ),
    guess(
        "open-files-limit",
        [
            says(r"file ?descriptors?|open files|ulimit -n", rf"{LACKING}|limit|too many|increase"),
            r"not allowed to raise maximum limit",
        ],
        example="ValueError: filedescriptor out of range in select()",
        step="compare `ls /proc/PID/fd | wc -l` with `ulimit -n` while the job runs",
    ),
    guess(
        "process-limit",
        [
            r"Resource temporarily unavailable",
            says(r"(cannot|can't|not|to) (create|start|spawn|launch)( \w+){0,3} threads?"),
        ],
        example="RuntimeError: Resource temporarily unavailable",
        step="compare the job's threads with `ulimit -u` and the container's pids limit",
    ),
    guess(
        "gpu-oom",
        [
            says(rf"{GPU}|device|cupy|vram|hbm|kv cache", r"memory|vram|oom", rf"{LACKING}|oom"),
            r"\bCU\w+_ALLOC(ATION)?_FAILED|handles_\.at\(|offload the whole model"
            r"|stored in KV cache",
            r"out.of.memory.*batch.size",
        ],
        example="ValueError: not enough memory on the GPU for one sequence",
        step="watch `nvidia-smi` while it runs, or try half the batch",
    ),
    guess(
        "host-oom",
        [
            says(r"memory|ram", rf"{LACKING}|limit|(cannot|not|to) allocate|allocation.* failed")
            + r"(?!.*shared memory)",
            r"OutOfMemory|\bOOM\b",
        ],
        example="RuntimeError: the buffer pool is out of memory",
        step="watch the job's main memory against its limit while it runs",
    ),
    guess(
        "disk-full",
        [says(r"disk|quota|volume|file ?system", rf"{LACKING}|no space"), r"File too large"],
        example="OSError: the local disk is full",
        step="run `df -h` and `quota` on the folder that it writes to",
    ),
    guess(
        "bf16-unsupported",
        [
            says(r"bf16|bfloat16", rf"{UNSUPPORTED}|ampere") + r"(?!.*fp16 (and|or) bf16)",
            r"cutlass\w: no kernel found",
        ],
        example="NotImplementedError: this device has no support for bfloat16",
        step="try it in fp32: if it then runs, bfloat16 was the trouble",
    ),
    guess(
        "gpu-arch-unsupported",
        [
            r"\b(compute|CUDA|device) capabilit|\bsm_?\d\d|\bgfx\d|_ARCH_MISMATCH",
            r"out of resource: shared memory|named symbol not found|cublasLt ran into an error",
            says(r"Ampere|Hopper|Turing|Volta|Blackwell|[AH]100|gpu arch\w*", UNSUPPORTED),
        ],
        example="AssertionError: this kernel needs compute capability 9.0",
        step="compare the GPU's capability with the one that the message asks for",
    ),
    guess(
        "driver-mismatch",
        [
            says(r"driver", r"version|old|outdated|update|upgrade|newer|mismatch"),
            r"INSUFFICIENT_DRIVER|DRIVER_MISMATCH|NVMLError_FunctionNotFound",
        ],
        example="RuntimeError: this build needs a newer driver",
        step="compare the CUDA version in `nvidia-smi` with `torch.version.cuda`",
    ),
    guess(
        "build-toolchain",
        [
            says(r"nvcc|ptxas|ninja|gcc|cmake|compiler|cuda.(home|toolkit)", rf"{ABSENT}|failed"),
            r"\.(cu|cuh|cpp|h)[(:][\d:)]+ (fatal )?error: (?!\(-\d)",  # OpenCV's have a code.
        ],
        example="RuntimeError: cannot find ptxas",
        step="see whether that tool runs where the job does",
    ),
    guess(
        "build-toolchain",
        [r"^(?!(Attribute|Name|Type)Error)\S*(Error|Exception)\b"],
        example='  File "/site-packages/triton/runtime/build.py", line 50, in _build\n'
        "subprocess.CalledProcessError: Command 'tcc main.c' returned non-zero exit status 1.",
        step="read the compiler's first error, above the traceback",
        within=r"utils/cpp_extension\.py|/op_builder/|triton/\S*build\.py|_inductor/cpp_builder",
    ),
    guess(
        "extension-abi-mismatch",
        [
            says(r"(compiled|built) (with|against|for|using)", r"but|different|version"),
            says(r"ABI|binary incompatib\w+"),
            r"'_OpNamespace' .*has no attribute|operator \w+::\w+ does not exist",
            r"not compiled with (GPU|CUDA)|implementation for device \S+ not found",
            r"\b(\w+_)?(fwd|bwd)\(\): incompatible function arguments",
        ],
        example="RuntimeError: mmcv was compiled against PyTorch 2.0, but this is 2.1",
        step="compare the torch and CUDA that the package was built for with those installed",
    ),
    guess(
        "duplicate-gpu",
        [says(r"ranks|processes", r"(same|duplicate|share an?) (gpu|cuda device)")],
        example="RuntimeError: two ranks were given the same GPU",
        step="print each rank's `torch.cuda.current_device()`",
    ),
    guess(
        "invalid-device-ordinal",
        [
            says(
                r"local.rank|world.size|requested|required|desired|device (\d+"
                r"|id|index)|processes|nproc\w*",
                r"gpus|cuda_visible_devices|(device|gpu).count",
                r"exceeds?|(larger|greater|more|less) than|only (has|\d+)|out of range|not visible",
            )
        ],
        example="RuntimeError: the local rank is larger than the number of available GPUs",
        step="compare the ranks on each node with the GPUs that it shows",
    ),
    guess(
        "invalid-device-ordinal",
        [r"\bIndexError\b|\binvalid device\b"],
        example='  File "/site-packages/torch/cuda/random.py", line 74, in cb\n'
        "IndexError: tuple index out of range",
        step="compare the ranks on each node with the GPUs that it shows",
        within=r"raised in \S*torch/cuda/|\[\w*\.?local_rank\]|invalid device",
    ),
    guess(
        "fork-cuda",
        [says(r"cuda", r"fork|forked|forking")],
        example="RuntimeError: CUDA cannot start in a forked process",
        step="start the workers with `spawn`, or run it with none",
    ),
    guess(
        "gpu-not-visible",
        [
            says(rf"(no|find|detect|requires?|needs?|only works on|least one)( \w+){{0,2}} ({GPU})")
            + r"(?!.*(tensor|kernel|backend|\d\.\d))",
            says(rf"({GPU})( \w+){{0,2}} (not|un) ?(available|found|detected|visible)"),
            r"Invalid CUDA 'device=|NVML Shared Library Not Found|available GPUs 0\b",
            says(r"cpu", r"training|mode|only", r"not (allowed|supported)"),
        ],
        example="RuntimeError: could not find any GPU",
        step="run `nvidia-smi` where the job runs",
    ),
    guess(
        "gpu-not-visible",
        [ANY_ERROR],
        example='  File "/app/train.py", line 9, in main\n'
        "    assert torch.cuda.is_available()\nAssertionError",
        step="run `nvidia-smi` where the job runs",
        within=r"\nassert\W(?!.*(is_cuda|\.device\b)).*(cuda|gpu)"
        r"|[%/] *(torch\.cuda\.device_count|[\w.]*n(um)?_?gpus?\b)(?s:.*)ZeroDivision",
    ),
    guess(
        "gpu-hardware",
        [says(r"ECC|Xid|row remap\w*|hardware (error|fault|failure)")],
        example="RuntimeError: the health check found ECC errors on device 3",
        step="look for Xid lines in `dmesg` on that node",
    ),
)


# The ranks, their links, and the job's files and settings.
_OF_THE_JOB = (
    guess(
        "nan-loss",
        [
            says(r"nans?|non-?finite|not finite|diverg\w+|FloatingPointError"),
            says(r"loss|gradients?|grad.norm", r"inf|infinite|explod\w+|overflow"),
            says(r"overflows?", r"skipped|consecutive"),
        ],
        example="FloatingPointError: the scores contain Inf/NaN. Training has diverged.",
        step="see whether the loss or the gradient norm blew up in the steps before it",
    ),
    guess(
        "collective-mismatch",
        [
            says(
                r"(across|between|among|on other|on all) (the |all )?(ranks|processes)",
                rf"{DIFFERS}|same",
            ),
            r"\brank \d+ has .* rank \d+ has",
        ],
        example="RuntimeError: the batch shapes differ across ranks",
        step="run it with TORCH_DISTRIBUTED_DEBUG=DETAIL, which compares each collective",
    ),
    guess(
        "launch-env-missing",
        [
            says(r"torchrun|launcher|distributed\.launch", r"must|should|please|use"),
            says(r"(local_)?rank|world_size|master_(addr|port)", r"env\w*", r"not|missing|unset"),
            says(r"process group|distributed", r"not (been |yet )?initiali[sz]ed"),
            r"'Namespace' object has no attribute '(local_rank|rank|gpu|world_size)'",
        ],
        example="AssertionError: this script must be started with torchrun",
        step="print RANK and WORLD_SIZE in the job: a launcher sets them",
    ),
    guess(
        "launch-env-missing",
        [r"\bNoneType\b|\bKeyError\b|invalid literal for int"],
        example='  File "/app/train.py", line 9, in main\n    rank = int(os.getenv("RANK"))\n'
        "TypeError: int() argument must be a string or a real number, not 'NoneType'",
        step="print that variable in the job: a launcher sets it, and plain `python` does not",
        within=r"(environ|getenv)\b.*(RANK|WORLD_SIZE|MASTER_)"
        r"|raised in \S+ in _env_rendezvous_handler",
    ),
    guess(
        "infiniband-error",
        [r"\b(NET/IB|NET/OFI|infiniband|rdma|roce)\b|\b(ibv|mlx5)_"],
        example="RuntimeError: could not open mlx5_0",
        step="try it with NCCL_IB_DISABLE=1: if it then runs, the fault is in InfiniBand",
    ),
    guess(
        "p2p-broken",
        [r"\btransport/p2p\.cc|\bpeer.(access|to.peer)\b"],
        example="RuntimeError: could not enable peer access",
        step="try it with NCCL_P2P_DISABLE=1: if it then runs, the fault is in that path",
    ),
    guess(
        "network-interface",
        [r"gloo/transport/\w+/device\.cc|_SOCKET_IFNAME|\bnetwork interface"],
        example="RuntimeError: [gloo/transport/tcp/device.cc:211] ss1.ss_family == ss2.ss_family",
        step="set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface between the nodes",
    ),
    guess(
        "checkpoint-corrupt",
        [
            says(DAMAGED),
            r"SafetensorError.*deserializ|inline_container|'storages' not found|not resizable",
        ],
        example="RuntimeError: the checkpoint step-400.pt is damaged",
        step="load that checkpoint by itself, and compare its size with its neighbours'",
        within=rf"{LOADS_A_CHECKPOINT}|\b(checkpoint|ckpt|weights|SafetensorError)\b|torch\.load",
    ),
    guess(
        "data-corrupt",
        [says(DAMAGED), r"Invalid (IPC|flatbuffers)|moov atom|multiple of the data-type size"],
        example="ValueError: No data left in file",
        step="read that file by itself: if it fails at the same place, it is damaged",
    ),
    guess(
        "permission-denied",
        [says(r"not (writable|writeable|readable|permitted)|access (is )?denied|permissions?")],
        example="OSError: the folder /runs is not writable",
        step="create a file there by hand, as the job's user",
    ),
    guess(
        "hub-access",
        [ANY_ERROR],
        example='  File "/site-packages/huggingface_hub/file_download.py", line 9, in http_get\n'
        "OSError: the transfer stopped",
        step="fetch the repository by hand with `hf download`, from where the job runs",
        within=r"huggingface_hub/(file_download|hf_api|utils/_http)|utils/hub\.py in cached_"
        r"|huggingface_hub\.errors\.(?!HFVal)|huggingface\.co/(api|\S+/resolve)|\bon the Hub\b",
    ),
    guess(
        "file-not-found",
        [
            says(rf"({ABSENT}).{{0,60}}\b({PATH})|({PATH}).{{0,90}}\b({ABSENT})")
            + r"(?!.*\b(keys?|columns?|parameters?|fields?|tensors?)\b|.* -> |.*<module |.*_path=)",
            says(r"is not a (valid )?(file|directory|folder)|\w+n't contain any \w* ?files"),
            r"errno = 2\b|\bFound 0 (files|images)",
        ],
        example="AssertionError: data/train.bin not found",
        step="list that path from where the job runs",
    ),
    guess(
        "file-not-found",
        [r"^AssertionError"],
        example='  File "/app/train.py", line 9, in main\n'
        "    assert os.path.exists(args.data)\nAssertionError",
        step="list that path from where the job runs",
        within=r"assert (os\.path\.|osp\.|\S+\.)(exists|is_?file|is_?dir)\(|in check_ckpt_list",
    ),
    guess(
        "checkpoint-mismatch",
        [
            says(CHECKPOINT, rf"{DIFFERS}|not specified")
            + r"(?!.*(utils\.checkpoint|recomput|FSDP assumes|(gradient|activation).checkpoint))",
            r"^(Key|Assertion|Value)Error: .*'\w+\.[\w.]*\b(weight|bias)'",
        ],
        example="ValueError: the checkpoint has 32000 tokens, but the model has 32001",
        step="compare the model and the parallel layout with those that saved the checkpoint",
    ),
    guess(
        "checkpoint-mismatch",
        [r"^(?!(OS|Name|Attribute)Error|.*(CUDA|Input/output) error)\S*Error\b"],
        example="  File \"/app/ckpt.py\", line 40, in load_checkpoint\nKeyError: 'exp_avg'",
        step="compare the model and the parallel layout with those that saved the checkpoint",
        within=rf"{LOADS_A_CHECKPOINT}|raised in \S*torch/optim/.*\n(?s:.*)size of tensor",
    ),
    guess(
        "data-corrupt",
        [r"^(?!(Type|Name|Attribute|Key)Error)\S*(Error|error)\b"],
        example='  File "/site-packages/numpy/lib/format.py", line 839, in read_array\n'
        "ValueError: cannot reshape array of size 100 into shape (224,224,3)",
        step="read that file by itself: if it fails at the same place, it is damaged",
        within=rf"{DECODES_DATA}"
        r"|(jsonl|records|samples|dataset|corpus)(?s:.*)raised in \S*json/dec",
    ),
    guess(
        "config-invalid",
        [ANY_ERROR],
        example='  File "/app/arguments.py", line 77, in validate_args\n'
        "AssertionError: warmup must be shorter than the run",
        step="check the setting that the message or the line names",
        within=r"raised in (\S*(arguments|_args|config\w*|parser)\.py in "
        r"|\S+ in \w*(validate|parse|check|verify)_\w*(args|config|cfg)"
        r"|\S+ in (__post_init__|\w*sanity_check\n))|config\w*\.py(?s:.*)raised in \S*json/dec"
        r"|\nassert\W.*((args|cfg|config)\.\w|(?<!\.)batch_size)"
        r"|Error: .*(\s--[a-z][\w-]+|\bdivisible by|\b(in|from) (the |your )?config)",
    ),
    guess(
        "config-invalid",
        [
            says(
                r"(must|has to|needs? to|should) be (set|specified|provided|one of|enabled)"
                r"|((must|please) (specify|set|provide)|(cannot|can't) (specify|set|use))"
                r"|mutually exclusive"
                r"|not (\w+ )?compatible(?! with input)|incompatible with"
                r"|cannot be used (with|together)"
                r"|(invalid|unknown|unrecognized|unsupported|no such) (\w+ )?(value for|choice"
                r"|learning rate|(beta|epsilon|momentum|weight_decay) (value|parameter)"
                r"|option|setting|config(?!uration argument)\w*|optimizer|scheduler"
                r"|strategy)|available( \w+)?(?=: )"
                r"|is not a valid \w+Type|(select|choose) (one of|from|between)"
                r"|config (file|variables?|values?|keys?)|TOMLDecodeError"
                r"|target modules|layer class|(world|parallel).size|yaml"
            )
        ],
        example="ValueError: max_steps must be set when the dataset has no length",
        step="check the setting that the message names",
    ),
    guess(
        "config-invalid",
        [r"^(Value|Assertion)Error"],
        example='  File "/site-packages/accelerate/accelerator.py", line 9, in prepare\n'
        "ValueError: You can't train a model that was loaded like this",
        step="check the setting that the message names: a trainer refused how it was set up",
        within=r"raised in \S*(accelerat|deepspeed|composer|lightning|trainer|trl|peft|foundry"
        r"|megatron)\S* in _?(_init__|(prepare|configure|build|from|setup|initialize)\w*)\n",
    ),
    guess(
        "remote-unreachable",
        [
            r"Input/output error|Remote I/O error",
            says(r"reach|connect|download", r"(https?|s3|gs)(?=://)"),
        ],
        example="OSError: [Errno 121] Remote I/O error: '/mnt/runs'",
        step="try that path or address from where the job runs",
    ),
    guess(
        "remote-unreachable",
        [r"\b(ConnectionError|HTTPError|ClientError|TimeoutError|timed out)\b"],
        example='  File "/site-packages/botocore/client.py", line 9, in _make_api_call\n'
        "botocore.exceptions.ClientError: An error occurred (RequestTimeout)",
        step="try that address from where the job runs",
        within=r"/(botocore|urllib3|requests|httpx|aiohttp|s3fs|gcsfs|wandb)/",
    ),
)


GUESSES = (*_OF_THE_MACHINE, *FAMILIES, *_OF_THE_JOB, *LEFTOVERS, *SHAPES)
