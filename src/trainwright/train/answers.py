"""Let the model answer a few prompts, to show what training changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, PreTrainedTokenizerBase

from trainwright.train.batches.questions import Question

_NEW_TOKENS = 64
_CUT = "..."
_GREEDY = {"do_sample": False}
_SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 40}  # Greedy free text runs in circles.
# All but cuDNN's, which would build a new plan for each token.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def generate(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    *,
    in_step: bool = False,
) -> list[str]:
    """Texts that depend on the weights alone. Training's random numbers are left as they were.

    With `in_step`, the number of forward passes does not depend on the answers, so the ranks of a
    sharded model stay together even where their arithmetic differs in the last bit.
    """
    was_training = model.training
    model.eval()
    try:
        gpus = [model.device] if model.device.type == "cuda" else []
        with torch.no_grad(), torch.random.fork_rng(gpus), sdpa_kernel(_ATTENTION):
            torch.default_generator.manual_seed(0)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(0)
            return [_answer(model, tokenizer, question, in_step) for question in questions]
    finally:
        model.train(was_training)


def _answer(
    model: Any, tokenizer: PreTrainedTokenizerBase, question: Question, in_step: bool
) -> str:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    positions = positions or getattr(model.config, "max_seq_len", None) or 1 << 20
    new_tokens = min(_NEW_TOKENS, max(positions - len(question.tokens), positions // 2))
    prompt = torch.tensor([question.tokens[new_tokens - positions :]], device=model.device)
    settings = GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=new_tokens,
        **(_SAMPLED if question.is_open else _GREEDY),
        num_beams=1,
        use_cache=True,
        eos_token_id=list(question.stop) if question.stop and not in_step else _never(model),
        pad_token_id=0,
    )
    output = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=settings,
        synced_gpus=False,
    )
    tokens = output[0, prompt.shape[1] :].tolist()
    end = next((index for index, token in enumerate(tokens) if token in question.stop), None)
    known = [token for token in tokens[:end] if token < len(tokenizer)]
    return str(tokenizer.decode(known)) + (_CUT if end is None else "")


def _never(model: Any) -> int:
    """An id that the model cannot produce. With none at all, `generate` takes the model's EOS."""
    return int(model.get_output_embeddings().weight.shape[0])
