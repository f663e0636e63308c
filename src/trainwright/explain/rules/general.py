"""Messages of no one subject: common errors, mistakes in a job's code, and harmless noise."""

from trainwright.explain.rule import Role, Rule, errno
from trainwright.findings import Fix

# So common that any more specific reading of the same error comes first.
COMMON = (
    Rule(
        "permission-denied",
        [
            r"(Permission denied|Read-only file system|Operation not permitted): (?P<it>'[^']+')",
            r"Permission denied",
            r"Read-only file system",
            errno("13|30"),
            r"Access is denied",
            r"from shared object: Operation not permitted",
            r"\bPermission(Error|Denied)\b",
            r"An error occurred \((AccessDenied|403)\)",
            r"attempt to write a readonly database",
        ],
        example="PermissionError: [Errno 13] Permission denied: '/.cache'",
    ),
    Rule(
        "missing-module",
        [
            r"No module named (?P<it>\S+)",
            r"cannot import name (?P<it>\S+ from '[\w.]+')(?! \(most likely due to a circular)",
            r"No package metadata was found for (?P<it>\S+)",
            r"\bPackageNotFoundError\b",
            r"\bDistributionNotFound\b",
            r"requires the (?P<it>\S+) library but it was not found",
            r"(?P<it>\S+\.so[.\d]*): cannot open shared object file",
            r"but Transformers does not recognize this architecture",
            r"\bModuleNotFoundError\b",
            r"\bImportError\b(?!.*(circular|relative) import)",
            r"\b(requires?|need|please|must)\b.*\bpip install ",
        ],
        example="ModuleNotFoundError: No module named 'flash_attn'",
    ),
    Rule(
        "missing-module",
        [
            r"\b(?P<it>torchrun|deepspeed|accelerate|composer|python3?|pdsh): (command )?not found",
            r"execve\(\): (?P<it>torchrun|deepspeed|accelerate|composer|python3?): No such",
        ],
        example="job.sh: line 12: torchrun: command not found",
        says="the launcher is not on PATH",
        role=Role.FATAL,
    ),
    Rule(
        "file-not-found",
        [r"can't open file (?P<it>'[^']+')"],
        example="python: can't open file '/app/trian.py': [Errno 2] No such file or directory",
        role=Role.FATAL,
        unless=r"Permission denied",
    ),
    Rule(
        "file-not-found",
        [
            r"No such file or directory: (?P<it>['\"][^'\"]+['\"])",
            r"No such file or directory",
            r"\bFileNotFoundError\b",
            r"\bNotADirectoryError\b",
            r"\bIsADirectoryError\b",
            r"\bDataFilesNotFoundError\b",
            r"\bEmptyDatasetError\b",
            r"\bMissingConfigException\b",
            r"Cannot find primary config",
            r"\bEntryNotFoundError\b",
            r"does not appear to have a file named (?P<it>\S+)",
            r"\bno file named (?P<it>[\w.]+)",
            r"Can't load (the )?\w+ (for|of) '[/.~]",
            r"Can't find a valid checkpoint at",
            r"Can't find '\S+' at '",
            r"No valid checkpoint found in output directory",
            r"No `remote` provided, but local file (?P<it>\S+) does not exist",
            r"Parent directory \S+ does not exist",
            r"\b(file|path|directory|folder|checkpoint|dataset)\b(?! (column|key|field|split))"
            r".* does not exist",
            r"\bNoSuch(Key|Bucket)\b.* specified ",
            r"An error occurred \(404\)",
            r"\.idx and \.bin files cannot be found",
        ],
        example="FileNotFoundError: [Errno 2] No such file or directory: 'data/train.jsonl'",
        unless=r"' -> '",  # Ranks that race to rename one file are the code's fault.
    ),
    Rule(
        "file-not-found",
        [r"\bFile (?P<it>\S+) cannot be opened"],
        example="RuntimeError: File out/step-400/model.pt cannot be opened.",
        says="torch.save could not create its file",
        confidence="possible",
        alternatives=("disk-full", "permission-denied"),
        fix=Fix("create a file there by hand, as the job's user: the shell says why it cannot"),
    ),
    Rule(
        "output-exists",
        [r"already exists and is not empty", r"Directory is not empty: "],
        example="ValueError: Output directory (out) already exists and is not empty.",
    ),
    Rule(
        "hub-access",
        [r"Can't load (the )?\w+ (for|of) '(?P<it>[^']+)'"],
        example="OSError: Can't load tokenizer for 'gpt2'. If you were trying to load it from",
        confidence="possible",
        alternatives=("file-not-found",),
        fix=Fix("see whether that name is a folder where the job runs, or a repository on the hub"),
    ),
    Rule(
        "remote-unreachable",
        [
            r"Max retries exceeded with url",
            r"Could not connect to the endpoint URL",
            r"Unable to locate credentials",
            r"An error occurred \((ExpiredToken|InvalidAccessKeyId|SlowDown|50\d)",
            r"(Read|Connect) timeout on endpoint URL",
            r"\burlopen error\b",
            r"\bDefaultCredentialsError\b",
            r"wandb\.errors\.(errors\.)?CommError",
            r"Stale file handle",
            r"Transport endpoint is not connected",
            r"StreamingDataset repeatedly failed to download a shard",
            r"Failed to download index\.json",
        ],
        example="botocore.exceptions.EndpointConnectionError: Could not connect "
        "to the endpoint URL: "
        '"https://bucket.s3.amazonaws.com/index.json"',
        confidence="likely",
    ),
    Rule(
        "unknown-failure",
        [r"\bDistBackendError\b", r"\bDistNetworkError\b", r"\bDistStoreError\b", r"NCCL error"],
        example="torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:268",
        says="torch.distributed failed in a way that names no cause",
        confidence="possible",
    ),
    Rule(
        "native-crash",
        [
            r"\bwhat\(\): ",
            r"thread terminated with exception",
            r"terminate called without an",
            r"Fatal Python error: (Py\w+|\w+_\w+): ",
            r"^\S+: \S+:\d+: .*Assertion .* failed",
            r"^LLVM ERROR: ",
        ],
        example="  what():  vector::_M_range_check",
        says="an error in native code ended the process",
        role=Role.FATAL,
        confidence="possible",
        fix=Fix("see which call threw it:", "export TORCH_SHOW_CPP_STACKTRACES=1"),
    ),
)


# Messages that refuse what a job's code asked for, on any machine.
MISTAKES = (
    Rule(
        "user-exception",
        [
            r"mat1 and mat2 shapes cannot be multiplied",
            r"mat1 dim \d must match mat2 dim \d",
            r"The (expanded )?size of (the )?tensor .*must match",
            r"Sizes of tensors must match",
            r"stack expects each tensor to be equal size",
            r"shape '.*' is invalid for input of size",
            r"Dimension out of range \(expected",
            r"Expected input batch_size .* to match target",
            r"operands could not be broadcast together",
            r"Expected all tensors to be on the same device",
            r"must have the same dtype",
            r"expected scalar type \w+ but found",
            r"Input type \(.*\) and (weight|bias) type .* should be the same",
            r"does not require grad and does not have a grad_fn",
            r"Trying to backward through the graph a second time",
            r"has been modified by an inplace operation",
            r"grad can be implicitly created only for scalar outputs",
            r"default_collate: batch must contain",
            r"\(\): argument '\w+' .*must be .*, not ",
        ],
        example="RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x512 and 768x3072)",
        confidence="likely",
        # In these calls the tensors came from a checkpoint, which may be the one at fault.
        unless=r" in _?(load|restore|resume)\w*(state|checkpoint|ckpt|weights)|torch/optim/",
    ),
    Rule(
        "user-exception",
        [r"No such device or address: '/dev/tty'", r"\bEOF when reading a line"],
        example="EOFError: EOF when reading a line",
        says="the job asked a question, and has no terminal to answer from",
        confidence="likely",
        fix=Fix("give the answer beforehand, as an argument or in the environment"),
    ),
)

# Lines that look like errors, and that healthy jobs print.
NOISE = (
    Rule(
        "unknown-failure",
        [
            r"Failed to load image Python extension",
            r"Could not load dynamic library",
            r"failed call to cuInit",
            r"Unable to register \w+ factory",
            r"\blibnccl-(net|tuner|profiler|gin|env)\b.*\.so\b",
            r"(Failed to open|couldn't load driver) .*\blib(ibverbs|mlx5|\w+-rdmav)",
            r"libibverbs: Warning: couldn't (load driver|open config)",
            r"\bdf: .*: No such file or directory",
            r"\bld: cannot find -l(aio|cufile)\b",
            r"/libcufile\.so: undefined reference to",
            r"fatal error: (libaio|cufile)\.h: No such file",
            r"TORCHELASTIC_USE_AGENT_STORE is enabled so ignoring the error",
            r"Address family not supported by protocol",
            r"\[Service thread\] Accept failed",
            r"no version information available",
            r"cannot set terminal process group",
            r"from LD_PRELOAD cannot be preloaded",
        ],
        example="df: /root/.triton/autotune: No such file or directory",
        role=Role.NOISE,
    ),
    Rule(
        "unknown-failure",
        [r"\b(OS|Runtime|Assertion|DistStore|DistNetwork|FileNotFound|Key)Error\b"],
        example='  File "/usr/lib/python3.10/multiprocessing/util.py", line 300, '
        "in _run_finalizers\n"
        "OSError: [Errno 16] Device or resource busy: '.nfs0000000b41c77e20'",
        role=Role.NOISE,
        within=r"busy: '\.nfs| in (_run_finalizers|_exit_barrier)\n"
        r"|raised in \S*resource_tracker\.py in main",
        unless=r" in <module>\n",  # A crash that is interleaved with it.
    ),
)
