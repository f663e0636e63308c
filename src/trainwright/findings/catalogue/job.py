"""The causes that lie in the job: its files, its launch and its ranks."""

from trainwright.findings.fixes import Cause
from trainwright.findings.report import Fix

# Something that the job reads or writes is missing, forbidden or wrong.
FILES = (
    Cause(
        "file-not-found",
        "a file is missing",
        why="a relative path starts from the job's working directory, and a container or another "
        "node sees only what is mounted there",
        details="If only some ranks fail, the path is not shared between nodes, or they read it "
        "before rank 0 had written it. transformers takes a local path that does not exist for "
        "the name of a model on the hub.",
        fixes=(
            Fix("check the path from where the job runs, on every node, and make it absolute"),
            Fix("if an earlier step downloads or writes it, run that step first"),
        ),
        transient=False,
    ),
    Cause(
        "permission-denied",
        "a path may not be used",
        why="the job's user lacks the right to it, or the file system is read-only",
        details="A container often runs as another user than the one who owns the mounted "
        "folders, and with a home that it cannot write to, where libraries keep their caches.",
        fixes=(
            Fix("grant this user access, or choose a path that it can write to"),
            Fix("for a cache, set HF_HOME, XDG_CACHE_HOME or TRITON_CACHE_DIR to such a path"),
        ),
        transient=False,
    ),
    Cause(
        "hub-access",
        "a model or dataset could not be fetched from the hub",
        why="it is gated or private and the job has no token for it, its name is wrong, or this "
        "machine cannot reach the hub",
        details="The hub answers a wrong name and a private repository alike. A login on your own "
        "machine does not reach a container or a compute node. Many ranks that download at once "
        "can be rate-limited.",
        fixes=(
            Fix(
                "check the name, accept the licence on the model's page, and give the job a token "
                "in HF_TOKEN"
            ),
            Fix(
                "if the hub is out of reach, use a proxy or a mirror (HF_ENDPOINT), or download "
                "it beforehand and give its folder or set HF_HUB_OFFLINE=1:",
                "hf download NAME",
            ),
        ),
    ),
    Cause(
        "remote-unreachable",
        "remote storage or a service did not answer",
        why="the endpoint is wrong or down, the network is closed, or the credentials are missing "
        "or expired",
        details="Compute nodes often have no route out, or need a proxy. Temporary credentials "
        "can expire in the middle of a long job.",
        fixes=(Fix("check the address, the credentials and any proxy, from where the job runs"),),
    ),
    Cause(
        "checkpoint-corrupt",
        "a checkpoint is incomplete or damaged",
        why="its write or download was cut short, or the file is a Git LFS pointer and not the "
        "weights",
        details="A job that is killed, or that fills the disk, while it saves leaves a short file. "
        "So do several ranks that write to one path.",
        fixes=(
            Fix(
                "resume from the checkpoint before it, or download it again (`git lfs pull` in a "
                "clone); a size unlike its neighbours' gives it away"
            ),
        ),
        transient=False,
    ),
    Cause(
        "checkpoint-mismatch",
        "a checkpoint does not fit this job",
        why="it was saved from another architecture, vocabulary, wrapper or number of ranks",
        details="Keys that differ only by `module.` or `_orig_mod.` come from saving a model "
        "inside DDP or torch.compile. An embedding of another size means that tokens were added. "
        "ZeRO's and other per-rank optimizer states fit only the world size that saved them.",
        fixes=(
            Fix(
                "build the model with the config, tokenizer and parallel layout that saved it, or "
                "load only the weights"
            ),
        ),
        transient=False,
    ),
    Cause(
        "data-corrupt",
        "a data file is incomplete or damaged",
        why="a download, a copy or a conversion was cut short, or the file is not in the format "
        "that its name says",
        details="A damaged copy in a cache keeps failing after the source is mended. It shows "
        "only when a rank reaches that shard, which can be hours into a job.",
        fixes=(
            Fix("delete the damaged file and its cached copy, then fetch or write it again"),
            Fix("for MDS or Megatron data, find every bad shard:", "trainwright verify DATASET"),
        ),
    ),
    Cause(
        "input-invalid",
        "a record or a source file cannot be used",
        why="it does not have the format, the fields or the encoding that was expected",
        details="The message names the file and, where there is one, the line.",
        fixes=(Fix("mend or remove the record, or name the field that holds the text"),),
        transient=False,
    ),
    Cause(
        "config-invalid",
        "a setting is wrong",
        why="the program refused an argument or a config value, or two that contradict each other",
        details="A config that was written for another version of the program, or for another "
        "number of GPUs, is the usual reason. The global batch must equal the micro-batch x the "
        "accumulation steps x the data-parallel ranks.",
        fixes=(Fix("correct or remove that setting, or use the release that it was written for"),),
        transient=False,
    ),
    Cause(
        "config-notice",
        "a training config was read in a way that you should know of",
        why="",
        details="A default applied, or something was assumed, such as the number of GPUs or the "
        "size of the vocabulary. It is never an error.",
        fixes=(Fix("see what became of every key:", "trainwright train CONFIG --dry-run"),),
    ),
    Cause(
        "output-exists",
        "the output is already there",
        why="writing would overwrite or mix with the results of an earlier run",
        details="Nothing was changed.",
        fixes=(Fix("choose another path, or move away what is there"),),
        transient=False,
    ),
)

# The ranks did not start, find each other or get their GPUs.
LAUNCH = (
    Cause(
        "node-lost",
        "a node dropped out of the job",
        why="it crashed, rebooted, was reclaimed or lost its network, and took its ranks with it",
        details="The lost node writes nothing, so the logs hold only the other nodes' broken "
        "connections and timeouts. Its own kernel log and the scheduler's record say why it went.",
        fixes=(
            Fix(
                "read the scheduler's record of that node (`scontrol show node`, `kubectl describe "
                "node`), then resume from the last checkpoint without it"
            ),
        ),
    ),
    Cause(
        "launch-env-missing",
        "the job was not started the way that it expects",
        why="torch.distributed reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which a "
        "launcher sets and plain `python` does not",
        details="The same happens when code uses a process group before `init_process_group`. "
        "The old `torch.distributed.launch` passes `--local-rank` as an argument, where torchrun "
        "sets LOCAL_RANK.",
        fixes=(
            Fix("start it with a launcher:", "trainwright run --nproc-per-node N SCRIPT"),
            Fix(
                'in the script, read `os.environ["LOCAL_RANK"]` and call `init_process_group` '
                "before any other distributed call"
            ),
            Fix(
                "for one process, turn the script's distributed option off, or:",
                "export RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500",
            ),
        ),
        transient=False,
    ),
    Cause(
        "port-in-use",
        "a port is already taken",
        why="another job on this machine, or a rank left over from the last one, listens on it; "
        "most launchers default to 29500",
        details="Two nodes or tasks that both believe they are rank 0 collide in the same way, as "
        "when srun starts one torchrun a GPU instead of one a node.",
        fixes=(
            Fix("see who holds it:", "ss -ltnp"),
            Fix(
                "choose another with `--master-port` (accelerate: `--main_process_port`); on one "
                "node, `trainwright run` picks a free one"
            ),
        ),
    ),
    Cause(
        "rendezvous-unreachable",
        "the ranks could not meet at the master address",
        why="every rank must reach MASTER_ADDR:MASTER_PORT, and the job starts only when as many "
        "have come as it was told to expect",
        details="The address may not resolve or may be a loopback one, a firewall may close the "
        "port, a node may never have started, or the nodes may disagree on their count and ranks.",
        fixes=(
            Fix(
                "while the first node waits, try its port from each of the others:",
                'nc -vz "$MASTER_ADDR" "$MASTER_PORT"',
            ),
            Fix("start every node, with the same `--nnodes` and its own `--node-rank`"),
            Fix(
                "give the first node's IP address in place of its name, or put the nodes' names in "
                "/etc/hosts, and open the port; on one machine use 127.0.0.1, or torchrun's "
                "`--standalone`"
            ),
        ),
    ),
    Cause(
        "duplicate-gpu",
        "two ranks are using one GPU",
        why="NCCL needs a GPU for each rank, and a rank that never chooses one uses GPU 0",
        details="It also happens with more ranks than GPUs, or when every task sees the same "
        "single device. Slices of one GPU (MIG) can count as one.",
        fixes=(
            Fix(
                "start no more ranks than there are GPUs, and before any collective call:",
                'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
            ),
        ),
        transient=False,
    ),
    Cause(
        "invalid-device-ordinal",
        "a rank asked for a GPU that does not exist",
        why="there are more ranks on this node than visible GPUs, or the code picks its GPU by "
        "global rank; visible GPUs are always numbered from 0",
        details="With CUDA_VISIBLE_DEVICES=4,5 the devices are `cuda:0` and `cuda:1`. Under "
        "Slurm's `--gpus-per-task=1`, each task sees only `cuda:0`.",
        fixes=(
            Fix(
                "start no more ranks a node than this prints, and pick the GPU by LOCAL_RANK; "
                "visible GPUs are numbered from 0:",
                'python -c "import torch; print(torch.cuda.device_count())"',
            ),
            Fix("correct a GPU number that the code, its config or CUDA_VISIBLE_DEVICES names"),
        ),
        transient=False,
    ),
    Cause(
        "fork-cuda",
        "a forked process tried to use CUDA",
        why="CUDA does not survive a fork, and DataLoader workers and `multiprocessing` fork",
        details="The usual source is a dataset, a collate function or a `datasets.map` that "
        "touches the GPU. In a notebook, any CUDA call before `notebook_launcher` does it.",
        fixes=(
            Fix("keep workers on the CPU, and move each batch to the GPU in the training loop"),
            Fix(
                'or start them afresh, with `DataLoader(..., multiprocessing_context="spawn")` or '
                '`multiprocessing.set_start_method("spawn")`; or use none (`num_workers=0`)'
            ),
        ),
        transient=False,
    ),
)

# A rank's own code failed, or the ranks fell out of step.
RANKS = (
    Cause(
        "collective-mismatch",
        "the ranks issued different collectives",
        why="every rank of a group must make the same collective calls, in the same order and "
        "with tensors that fit",
        details="Look for a collective under `if rank == 0` (saving an FSDP model, logging a "
        "metric), a batch that only one rank skips, or ranks with different numbers of batches. "
        "Different sequence numbers in watchdog timeouts do not prove it. Different operations at "
        "the same number in the same group do.",
        fixes=(
            Fix(
                "make every rank take the same path to each collective, and as many steps; under "
                "FSDP or ZeRO-3 each must run the same modules, experts and vision towers too"
            ),
            Fix(
                "to have torch check each call as it is made:",
                "export TORCH_DISTRIBUTED_DEBUG=DETAIL",
            ),
        ),
    ),
    Cause(
        "rank-stalled",
        "a rank kept the others waiting",
        why="a collective finishes only when every rank has joined it, so the ranks that time out "
        "are the healthy ones",
        details="The late rank may be stuck on a read, a lock or a download, or busy with work "
        "that only it does, such as saving, evaluating or tokenizing. NCCL waits 10 minutes by "
        "default and gloo 30.",
        fixes=(
            Fix(
                "run it under the guard, which compares the ranks' collectives and shows the line "
                "at which the late rank stands, a minute into the wait:",
                "trainwright run -- YOUR LAUNCH COMMAND",
            ),
            Fix(
                "if its work is only slow, do it before the job or wait longer: "
                "`init_process_group(timeout=timedelta(hours=2))`, a trainer's `ddp_timeout`, or "
                "accelerate's `InitProcessGroupKwargs`"
            ),
        ),
    ),
    Cause(
        "rank-exited-early",
        "a rank left while the others still needed it",
        why="it returned or called `exit` before a collective that the others went on to make",
        details="The usual reasons are a rank with fewer batches, early stopping that each rank "
        "decides for itself, and an exception that is caught and dropped. It exits with status 0, "
        "so the launcher blames one of the ranks that it left behind.",
        fixes=(
            Fix(
                "give every rank as many steps (`drop_last`, or DDP's `join()`), decide on "
                "stopping together, and end with `barrier()` and `destroy_process_group()`"
            ),
        ),
    ),
    Cause(
        "ddp-unused-parameters",
        "DDP did not get exactly one gradient for each parameter",
        why="DDP waits for a gradient for every parameter that requires one, and some took no part "
        "in the loss, or took part twice through reentrant checkpointing",
        details="The error comes at the step after the one that skipped them. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL prints their names.",
        fixes=(
            Fix(
                "freeze the parameters that the loss does not use, or pass "
                "`find_unused_parameters=True`"
            ),
            Fix("with activation checkpointing, pass `use_reentrant=False`"),
        ),
        transient=False,
    ),
    Cause(
        "user-exception",
        "the job's code raised an exception",
        why="",
        details="The error is none of those that come from the machine or the launch. The report "
        "shows the last frame outside installed packages, which is where to start reading.",
        fixes=(Fix("mend the code or its input, starting from the line shown"),),
    ),
    Cause(
        "device-assert",
        "a GPU kernel was given an index or an address out of range",
        why="most often a token id or a label is beyond the embedding or the classes, or a "
        "sequence is longer than the model's positions",
        details="CUDA runs ahead of Python, so the traceback points at some later call, and cuBLAS "
        "or NCCL may be the one to complain. The kernel's own `Assertion` line names the "
        "operation. An illegal memory access that stays with one GPU may be the hardware.",
        fixes=(
            Fix(
                "compare the labels with the number of classes, the length with the model's, and "
                "the ids with the embedding's size; after adding tokens, call "
                "`model.resize_token_embeddings(len(tokenizer))`"
            ),
            Fix("to make the traceback point at the right line:", "export CUDA_LAUNCH_BLOCKING=1"),
        ),
    ),
    Cause(
        "nan-loss",
        "the loss or the gradients are no longer finite",
        why="fp16 overflowed, the learning rate is too high, or a batch has no label to learn from",
        details="A few skipped steps while fp16's loss scale settles are normal. A scale that "
        "falls to its minimum is not. Models that were trained in bf16 often overflow in fp16.",
        fixes=(
            Fix(
                "resume from before it, with bf16 in place of fp16, a lower learning rate and "
                "gradient clipping; if it returns at the same step, look at that batch"
            ),
            Fix(
                "if it is there from the start, look for NaN in the data, samples whose labels "
                "are all ignored or cut off, and a log, root or division of 0"
            ),
        ),
    ),
    Cause(
        "native-crash",
        "native code crashed",
        why="a C or C++ library made a bad memory access, aborted, or used an instruction that "
        "this CPU lacks",
        details="Python has no traceback for it unless faulthandler is on. Libraries from "
        "different builds in one environment, and libraries that do not survive a fork, are the "
        "usual reasons.",
        fixes=(
            Fix(
                "get the Python line of the crash, then upgrade or reinstall the library that it "
                "calls:",
                "export PYTHONFAULTHANDLER=1",
            ),
            Fix("rebuild compiled extensions for this torch, and try `num_workers=0`"),
        ),
    ),
    Cause(
        "terminated-externally",
        "the job was stopped from outside",
        why="a scheduler, a closed terminal or a person sent it a signal",
        details="SIGTERM comes from a time limit, a preemption or an eviction, and SIGKILL follows "
        "it. SIGHUP comes from a closed terminal; torchrun acts on it even under `nohup`. A "
        "launcher also sends SIGTERM to the other ranks when one fails, which is no cause.",
        fixes=(
            Fix(
                "ask the scheduler why (`sacct -j JOB`, `kubectl describe pod POD`), and resume "
                "from the last checkpoint"
            ),
            Fix("over ssh, start long jobs inside tmux, or with `setsid`"),
        ),
    ),
)

# What trainwright says when it has no cause to name.
OTHER = (
    Cause(
        "unknown-failure",
        "the job failed, and the evidence does not say why",
        why="",
        details="The first error is often in another place: another rank's or node's log, the "
        "standard error file, or further up than the part that was copied.",
        fixes=(
            Fix("explain the whole output of every node together:", "trainwright explain LOG..."),
            Fix(
                "or run it again with each rank's last moments recorded:",
                "trainwright run -- YOUR LAUNCH COMMAND",
            ),
        ),
    ),
    Cause(
        "wrong-usage",
        "a trainwright command was given wrong arguments",
        why="",
        details="The command did nothing, and exits with status 2.",
        fixes=(Fix("see the usage:", "trainwright --help"),),
        transient=False,
    ),
    Cause(
        "not-checked",
        "something could not be checked",
        why="",
        details="It may well be fine. trainwright says what it could not read rather than guess.",
        fixes=(Fix("run the check where the job will run, as the job's user"),),
    ),
)
