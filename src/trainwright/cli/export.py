"""Write a checkpoint as a folder that `AutoModelForCausalLM.from_pretrained` loads.

CHECKPOINT is trainwright's, Composer's or GPT-NeoX's, a peft adapter or a Hugging Face model.
The tokenizer is included, and a LoRA adapter is merged unless --adapter is given.

    trainwright export runs/chat/checkpoints/step-300 my-model
    trainwright export runs/chat my-model --dtype bf16   # its latest
    trainwright export ep0-ba2000-rank0.pt my-model
    trainwright export s3://bucket/global_step9000 my-model --config 1-3B.yml
"""

from __future__ import annotations

import argparse
import signal
import sys

from trainwright.findings.errors import require_extra, wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.text import printable
from trainwright.storage.location import expanded, local_path
from trainwright.storage.remote import Remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a checkpoint, or a run's folder; or a URL")
    parser.add_argument("out", nargs="?", help="a new or empty folder, or a URL")
    parser.add_argument(
        *("--dtype", "--output-precision", "--precision"),
        choices=("auto", "fp32", "bf16", "fp16"),
        metavar="DTYPE",
        help="fp32, bf16 or fp16 (default: the model's own)",
    )
    parser.add_argument(
        *("--config", "--config-file"),
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="the config that another project's checkpoint was trained with",
    )
    parser.add_argument("--tokenizer", metavar="NAME", help="in place of the checkpoint's own")
    parser.add_argument(
        "--adapter", action="store_true", help="write the LoRA adapter alone, for peft to load"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own code, if it has any"
    )
    add = parser.add_argument_group("llm-foundry's and GPT-NeoX's spellings").add_argument
    add("--composer-path", "--input-dir", metavar="CHECKPOINT")
    add("--hf-output-path", "--output-dir", metavar="OUT")
    add("--local-checkpoint-save-location", help=argparse.SUPPRESS)  # The cache serves.
    add("--architecture", help="accepted, and not needed: the config says which")


def main(args: argparse.Namespace) -> int:
    places = [args.composer_path, args.checkpoint, args.out, args.hf_output_path]
    if len(places := list(filter(None, places))) != 2:
        raise wrong_usage("give one CHECKPOINT, and one OUT to write to")
    configs = [local_path(file, "--config") for file in args.config]
    require_extra("train", "export", "torch", "transformers", "safetensors", "xxhash")
    from trainwright.checkpoints.find import find_weights

    weights, out = find_weights(places[0]), expanded(places[1]).rstrip("/") or "/"
    if (
        args.composer_path and configs and weights.kind == "trainwright"
    ):  # NeoX's script needs them.
        note(f"{weights} describes its own model, so the config files are not read")
        configs = []
    import transformers

    from trainwright.config.schema import Tokenizer
    from trainwright.models.architecture import DTYPES
    from trainwright.models.convert import Options
    from trainwright.models.export import export

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    options = Options(
        dtype=DTYPES.get(args.dtype),
        trusted=args.trust_remote_code,
        merge_lora=not args.adapter,
        config=configs,
        tokenizer=Tokenizer(name=args.tokenizer),
    )
    # As an exception, SIGTERM lets the export remove its draft.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        export(weights, out, options)
    finally:
        signal.signal(signal.SIGTERM, usual)
    print(printable(f"exported {weights} to {Remote(out)}"))
    return 0
