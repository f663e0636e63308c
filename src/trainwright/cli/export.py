"""Write a checkpoint as a folder that `AutoModelForCausalLM.from_pretrained` loads.

The tokenizer is included, and a LoRA adapter is merged unless --adapter is given.

    trainwright export runs/chat/checkpoints/step-300 my-model
    trainwright export runs/chat my-model --dtype bf16   # its latest
"""

from __future__ import annotations

import argparse
import signal
import sys

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import require_extra
from trainwright.findings.text import printable
from trainwright.storage.location import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a run's folder")
    parser.add_argument("out", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32"
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write the LoRA adapter alone, for peft to load"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own code, if it has any"
    )


def main(args: argparse.Namespace) -> int:
    source, out = local_path(args.checkpoint, "CHECKPOINT"), local_path(args.out, "OUT")
    require_extra("train", "export", "torch", "transformers", "safetensors", "xxhash")
    from trainwright.checkpoints.folder import find_damage, latest_checkpoint, refuse_damaged
    from trainwright.checkpoints.state import MODEL_FILES, RunState

    checkpoint = latest_checkpoint(source)
    refuse_damaged(checkpoint, find_damage(checkpoint))
    if any(checkpoint.glob(f"{MODEL_FILES}/*.py")) and not args.trust_remote_code:
        raise TrainwrightError(
            f"{checkpoint} holds a model with code of its own, which runs only on request",
            cause="config-invalid",
            fix="if you trust that code, add --trust-remote-code",
        )
    if args.adapter and RunState.read(checkpoint).config.model.lora is None:
        raise TrainwrightError(
            f"{checkpoint} was not trained with LoRA, so it has no adapter",
            cause="wrong-usage",
            fix="leave out --adapter",
        )
    import transformers

    from trainwright.models.export import export

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    trusted = args.trust_remote_code
    # As an exception, SIGTERM lets the export remove its draft.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        export(checkpoint, out, dtype=args.dtype, merge_lora=not args.adapter, trusted=trusted)
    finally:
        signal.signal(signal.SIGTERM, usual)
    print(printable(f"exported {checkpoint} to {out}"))
    return 0
