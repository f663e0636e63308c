"""The peer's command, Hugging Face's Trainer: `trainer_support.py BATCH default|tuned OUT`.

The tuned one has our own chunked loss, passes of the size that suits it, and transformers' packing
for uneven rows. On a GPU it also has Liger and flash-attn, where they are installed.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from trial_support import HAS_GPU, LR

from trainwright.models.kernels.vocabulary import CPU_CHUNK, GPU_CHUNK, head_cross_entropy

HAS_FLASH_ATTN = HAS_GPU and find_spec("flash_attn") is not None


class Metrics(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            with Path(args.output_dir, "metrics.jsonl").open("a") as file:
                print(json.dumps(logs), file=file)


class Tuned(transformers.Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        targets = inputs.pop("labels")[:, 1:]
        trained, chunk = targets != -100, GPU_CHUNK if HAS_GPU else CPU_CHUNK
        with self.accelerator.autocast():
            states = model.model(**inputs, use_cache=False).last_hidden_state[:, :-1][trained]
            loss = head_cross_entropy(states, model.lm_head.weight, None, targets[trained], chunk)
        return loss / num_items_in_batch


def padded(rows):
    def column(name, filler):
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    mask = pad_sequence([torch.ones(len(row["labels"]), dtype=int) for row in rows], True)
    columns = {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}
    return {**columns, "attention_mask": mask}


def passes(batch, rows):
    micro = max(size for size in range(1, max(1, int(rows)) + 1) if batch % size == 0)
    return {"per_device_train_batch_size": micro, "gradient_accumulation_steps": batch // micro}


def main(batch, kind, out):
    rows, batch = json.loads(Path("rows.json").read_text()), int(batch)
    lengths = [len(row["input_ids"]) for row in rows]
    trainer, collator, loading = transformers.Trainer, padded, {}
    # On a GPU, about what fits beside the 1 B model. Whole logits take half of it.
    tokens = 215 * (torch.cuda.mem_get_info()[1] >> 30) if HAS_GPU else 1024
    settings = passes(batch, tokens / 2 / max(lengths) if HAS_GPU else batch)
    if kind == "tuned":
        trainer = Tuned
        if len(set(lengths)) > 1:
            collator = transformers.DataCollatorWithFlattening()
            if HAS_FLASH_ATTN:
                loading = {"attn_implementation": "flash_attention_2"}
            elif HAS_GPU:  # The mask over a pass costs the square of its length.
                tokens = min(tokens, 5000)
                torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape.
        settings = passes(batch, tokens * len(rows) / sum(lengths))
        if HAS_GPU and find_spec("liger_kernel"):
            own_loss = {"fused_linear_cross_entropy": False}
            settings |= {"use_liger_kernel": True, "liger_kernel_config": own_loss}
    if HAS_GPU:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        settings |= {"bf16": has_bf16, "fp16": not has_bf16, "save_strategy": "no"}
    trainer(
        transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32, **loading),
        transformers.TrainingArguments(
            out,
            num_train_epochs=1,
            learning_rate=LR,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            **settings,
        ),
        train_dataset=rows,
        data_collator=collator,
        callbacks=[Metrics()],
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
