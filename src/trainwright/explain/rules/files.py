"""Messages of checkpoints, data, hubs and settings."""

from trainwright.explain.rule import Role, Rule
from trainwright.findings import Fix

LOADS_WEIGHTS = (
    r"torch/serialization\.py|safetensors|distributed/checkpoint/|load_state_dict|load_checkpoint"
    r"|torch\.load|trainer_state|_load_from_checkpoint|load_from_json"
)
READS_DATA = (
    r"/datasets/|streaming/|webdataset|litdata|pyarrow|pandas/io|indexed_dataset|DataLoader worker"
    r"|utils/data/|__getitem__|data_?(set|loader)\w*\.py|tarfile\.py|gzip\.py|/PIL/"
)
ASKS_THE_HUB = r"huggingface_hub|huggingface\.co|hf\.co\b|utils/hub\.py|hf-mirror"
GARBLED = [
    r"Ran out of input",
    r"pickle data was truncated",
    r"invalid load key",
    r"\bEOFError\b",
    r"\bJSONDecodeError\b",
    r"\bUnicodeDecodeError\b",
    r"\bBadZipFile\b",
]

RULES = (
    Rule(
        "checkpoint-corrupt",
        [
            r"PytorchStreamReader failed (reading|locating) ",
            r"failed finding central directory",
            r"Error while deserializing header",
            r"\b(HeaderTooLarge|MetadataIncompleteBuffer|InvalidHeaderDeserialization)\b",
            r"incomplete metadata, file not fully covered",
            r"unexpected EOF\b.* The file might be corrupted",
            r"storage has wrong (byte )?size",
            r"Invalid magic number; corrupt file",
            r"Expected hasRecord\(.version.\) to be true",
            r"Unable to load weights from pytorch checkpoint file",
            r"cloned a repository without having git-lfs installed",
            r"Consistency check failed: file should be of size",
        ],
        example="RuntimeError: PytorchStreamReader failed reading zip archive: failed finding "
        "central directory",
        unless=r"Weights only load failed|__getitem__|No such file|Permission denied",
        alternatives=("disk-full",),
    ),
    Rule(
        "data-corrupt",
        [r"PytorchStreamReader failed (reading|locating) ", *GARBLED],
        example='  File "/app/data.py", line 31, in __getitem__\nEOFError: Ran out of input',
        confidence="likely",
        within=r"in __getitem__",
        unless=r"multiprocess\w*/(connection|managers|reduction)",
    ),
    Rule(
        "checkpoint-corrupt",
        [*GARBLED, r"\[Errno 22\] Invalid argument"],
        example='  File "/site-packages/torch/serialization.py", line 1246, in _legacy_load\n'
        "_pickle.UnpicklingError: invalid load key, 'v'.",
        confidence="likely",
        within=LOADS_WEIGHTS,
        unless=r"in (_?save|_object_to_tensor|_tensor_to_object)\b|multiprocess\w*/connection",
    ),
    Rule(
        "checkpoint-mismatch",
        [r"copying a param with shape torch\.Size\(\[0\]\) from checkpoint"],
        example="RuntimeError: size mismatch for norm.weight: copying a param with shape "
        "torch.Size([0]) from checkpoint, the shape in current model is torch.Size([2560]).",
        says="the checkpoint holds empty tensors, as when a sharded model is saved ungathered",
        confidence="likely",
        fix=Fix(
            "rebuild it from ZeRO's shards with zero_to_fp32.py, or gather the model to save it"
        ),
    ),
    Rule(
        "checkpoint-mismatch",
        [
            r"size mismatch for (?P<it>\S+): copying a param",
            r"Error\(s\) in loading state_dict for",
            r"(Missing|Unexpected) key\(s\) in state_dict",
            r"Missing key in checkpoint state_dict",
            r"Size mismatch between saved .* and current",
            r"loaded state dict (contains a parameter group|has a different number)",
            r"The checkpoint being loaded used a DP world size of",
            r"Trying to set a tensor of shape .* this looks? incorrect",
            r"You set `ignore_mismatched_sizes` to `False`",
            r"Loading a checkpoint for MP=\d+ but world size is",
            r"value from checkpoint \(.*\) is not equal to the input argument",
            r"class input value \S+ and checkpoint ?value \S+ for .* do not match",
            r"Global shape mismatch for loaded",
            r"Missing optimizer state for parameter",
            r"checkpoint count \d+ is different from saved mp_world_size",
            r"Load checkpoint \S+ dst numel \d+ != src numel",
            r"Resuming further into the dataset \(\d+\) than it has samples",
            r"state dictionary of the model you are trying to load is corrupted",
            r"checkpoint .*(was )?saved with (a different )?world.size",
        ],
        example="RuntimeError: Error(s) in loading state_dict for LlamaForCausalLM:",
    ),
    Rule(
        "checkpoint-mismatch",
        [r"Weights only load failed"],
        example="_pickle.UnpicklingError: Weights only load failed. In PyTorch 2.6, we changed the "
        "default value of the `weights_only` argument",
        says="the checkpoint holds Python objects, which torch 2.6 and later refuse by default",
        confidence="likely",
        unless=r"Unsupported operand",
        fix=Fix("if you trust the file, load it with `weights_only=False`"),
    ),
    Rule(
        "checkpoint-corrupt",
        [r"Weights only load failed"],
        example="_pickle.UnpicklingError: Weights only load failed. WeightsUnpickler error: "
        "Unsupported operand 60",
        says="the file is no checkpoint, or is one that torch's safe loader cannot read",
        confidence="possible",
        within=r"Unsupported operand",
        alternatives=("checkpoint-mismatch",),
        fix=Fix("see whether it is a web page or a Git LFS pointer:", "head -c 200 FILE"),
    ),
    Rule(
        "checkpoint-corrupt",
        [r"with files saved in the legacy \.tar format"],
        example="RuntimeError: Cannot use ``weights_only=True`` with files saved in the legacy "
        ".tar format.",
        says="torch took the file for a tar archive, as it does one that is all zeros",
        confidence="possible",
        alternatives=("checkpoint-mismatch",),
        fix=Fix("see whether a write that was cut short left zeros:", "od -A d -N 4096 FILE"),
    ),
    Rule(
        "data-corrupt",
        [
            r"Checksum failure: (?P<it>\S+)",
            r"Relative sample index \d+ is not present in",
            r"Index file at \S+ is empty or corrupted",
            r"Parquet magic bytes not found",
            r"Parquet file size is \d+ bytes",
            r"Couldn't deserialize thrift",
            r"Corrupt snappy compressed data",
            r"Expected to (be able to )?read \d+ (metadata )?bytes",
            r"Tried reading schema message, was null or length 0",
            r"Not an Arrow file",
            r"Compressed file ended before the end-of-stream marker",
            r"Not a gzipped file",
            r"CRC check failed",
            r"Bad CRC-32",
            r"Error -\d while decompressing data",
            r"\bzstd\.Error\b",
            r"\bZstdError\b",
            r"Decompression error",
            r"ReadError: .*(unexpected end of data|truncated|invalid header|empty (file|header))",
            r"image file is truncated",
            r"cannot identify image file",
            r"broken data stream when reading image",
            r"Index file doesn't match expected format",
            r"bad header, cannot read",
            r"mmap length is greater than file size",
            r"cannot mmap an empty file",
            r"Failed to read all data for array",
            r"\bNonMatching(Checksum|SplitsSizes)Error\b",
            r"JSON parse error(?!.*changed from)",
            r"(corrupted|truncated) record at \d+",
            r"truncated file: eof =",
            r"file signature not found",
            r"Invalid data found when processing input",
        ],
        example="pyarrow.lib.ArrowInvalid: Parquet magic bytes not found in footer. Either the "
        "file is corrupted or this is not a parquet file.",
        confidence="likely",
    ),
    Rule(
        "data-corrupt",
        [
            *GARBLED,
            r"buffer size must be a multiple of element size",
            r"buffer is smaller than requested size",
            r"offset must be non-negative and no greater than buffer length",
            r"unpack requires a buffer of \d+ bytes",
        ],
        example='  File "/site-packages/streaming/base/format/mds/reader.py", line 110, in decode\n'
        "ValueError: buffer size must be a multiple of element size",
        confidence="likely",
        within=READS_DATA,
        unless=r"multiprocess\w*/(connection|managers|reduction|spawn)|requests/models",
    ),
    Rule(
        "input-invalid",
        [
            r"JSON parse error: Column.* changed from",
            r"All the data files must have the same columns",
            r"straddling object straddles two block boundaries",
            r"Couldn't cast (array of type|$)",
            r"Error tokenizing data\. C error",
        ],
        example="pyarrow.lib.ArrowInvalid: JSON parse error: Column(/id) changed from number to "
        "string in row 7",
        says="the records of a dataset do not all have the same fields and types",
        confidence="likely",
    ),
    Rule(
        "file-not-found",
        [
            r"Repo id must be in the form .*: '(?P<it>[^']*)'",
            r"Repo id must use alphanumeric chars.*: '(?P<it>[/.~][^']*)'",
            r"Incorrect path_or_model_id: '(?P<it>[^']*)'",
        ],
        example="huggingface_hub.errors.HFValidationError: Repo id must be in the form 'repo_name' "
        "or 'namespace/repo_name': '/models/llama'.",
        says="a local model folder does not exist, so its path was taken for a name on the hub",
        confidence="likely",
    ),
    Rule(
        "file-not-found",
        [r"path to an existing deepspeed config.* Received: (?P<it>\S+\.json)$"],
        example="ValueError: Expected a string path to an existing deepspeed config, or a "
        "dictionary, or a base64 encoded string. Received: configs/zero3.json",
        confidence="likely",
    ),
    Rule(
        "file-not-found",
        [r"No such file or directory: '(?P<it>\S*/(\.metadata|trainer_state\.json))'"],
        example="FileNotFoundError: [Errno 2] No such file or directory: 'out/step-400/.metadata'",
        says="the file that a save writes last is missing",
        confidence="possible",
        alternatives=("checkpoint-corrupt",),
        fix=Fix("list that folder: if it holds other files, the save was cut short"),
    ),
    Rule(
        "hub-access",
        [
            r"\bGatedRepoError\b",
            r"(Cannot|trying to) access (a )?gated repo",
            r"is a gated dataset on the Hub",
            r"(?P<it>\S+) is a gated repository",
            r"Access to (model|dataset) (?P<it>\S+) is restricted",
            r"\bRepositoryNotFoundError\b",
            r"\bRevisionNotFoundError\b",
            r"\bLocalTokenNotFoundError\b",
            r"(?P<it>\S+) is not a local folder and is not a valid model identifier",
            r"doesn't exist on the Hub",
            r"is not a valid git identifier",
            r"Invalid user token",
            r"Invalid token passed",
            r"Token is required \(`token=True`\)",
        ],
        example="huggingface_hub.errors.GatedRepoError: 401 Client Error. Cannot access gated repo",
        says="the hub refused the repository: it is gated, private or misspelt",
    ),
    Rule(
        "hub-access",
        [
            r"We couldn't connect to '(?P<it>[^']+)' to load",
            r"\bLocalEntryNotFoundError\b",
            r"Couldn't find cache for \S+ for config",
            r"\bOfflineModeIsEnabled\b",
            r"Couldn't reach \S+ on the Hub",
            r"\bHfHubHTTPError\b",
            r"\bCAS service error\b",
        ],
        example="OSError: We couldn't connect to 'https://huggingface.co' to load this file",
    ),
    Rule(
        "hub-access",
        [
            r"\b(401|403|429|5\d\d) (Client|Server) Error",
            r"(Client|Server) error '(401|403|429|5\d\d) ",
            r"Max retries exceeded",
            r"Read timed out",
            r"Couldn't reach",
            r"\bConnectionError\b",
            r"\bConnectError\b",
            r"\bChunkedEncodingError\b",
            r"CERTIFICATE_VERIFY_FAILED",
        ],
        example="requests.exceptions.HTTPError: 429 Client Error: Too Many Requests for url: "
        "https://huggingface.co/api/models/gpt2",
        within=ASKS_THE_HUB,
    ),
    Rule(
        "config-invalid",
        [
            r"Check batch related parameters",
            r"Please correct the following DeepSpeed config values",
            r"Either train_batch_size or train_micro_batch_size_per_gpu needs to be provided",
            r"Expected a string path to an existing deepspeed config",
            r"Some specified arguments are not used by the HfArgumentParser",
            r"Some keys are not used by the HfArgumentParser",
            r"\b(omegaconf|hydra)\.errors\.(?!Instantiation|MissingConfig)\w+",
            r"\byaml\.(scanner|parser|constructor|composer)\.\w+",
            r"\bvalidation errors? for \w+",
            r"\bMisconfigurationException\b",
            r"\bDeepSpeedConfigError\b",
            r"\bZeRORuntimeException\b",
            r"\b(global.)?batch.size\b.* (not|must be) divisible by",
            r"world.size\b.* (is not|must be) divisible by",
            r"(\b|_)(heads|layers|hidden.size)\b.* (not|must be"
            r"|should be) (divisible by|a multiple of)",
            r"Key '\S+' is not in struct",
            r"Missing mandatory value",
            r"Unused parameters \[.*\] found in cfg",
            r"NeoXArgs\b.* unexpected keyword",
            r"Conf file \S+ has the following duplicate keys",
            r"Hostfile (is empty or not formatted correctly|contains a bad entry)",
            r"You set `(devices|num_nodes)=\d+` .*in Lightning, but",
            r"At most one of fp16 and bf16 can be True",
            r"bfloat16 and fp16 modes cannot be simultaneously enabled",
            r"--load_best_model_at_end requires",
            r"(is not compatible|incompatible) with .*\b(ZeRO|Zero-3|device_map)",
            r"Invalid \S+ dim.*!= WORLD_SIZE",
            r"(larger than the cache limit|Cache limit \(\d+ bytes\) is too low)",
            r"at least 2 processes to use `--multi_gpu`",
            r"Hostname '\S+' not found in hostfile",
            r"no extra nodes available via hostfile",
        ],
        example="AssertionError: Check batch related parameters. train_batch_size is not equal to "
        "micro_batch_per_gpu * gradient_acc_step * world_size 32 != 4 * 1 * 4",
    ),
    Rule(
        "config-invalid",
        [
            r"\berror: (?P<it>(unrecognized arguments|the following arguments are required"
            r"|argument -\S+|ambiguous option|No such option|Parser key \S+):.*)",
            r"^Error: (?P<it>(Missing (option|argument)|Invalid value for) .*)",
            r"Could not override (?P<it>'[^']+')",
            r"^Error (parsing|merging) override",
        ],
        example="train.py: error: unrecognized arguments: --lr_decay cosine",
        says="the command line was refused",
        role=Role.FATAL,
    ),
    Rule(
        "config-invalid",
        [
            r"error: (Batch job submission failed|Application launch failed): (?P<it>.+)",
            r"error: Unable to (allocate resources|create step for job \d+): (?P<it>.+)",
            r"There are not enough slots available in the system",
        ],
        example="sbatch: error: Batch job submission failed: Requested node configuration is not "
        "available",
        says="the scheduler could not start what was asked for",
        role=Role.FATAL,
        confidence="possible",
        alternatives=("node-lost",),
        fix=Fix("compare the request with what the nodes have:", "sinfo -Nl"),
    ),
)
