"""Let a model answer prompts, through its chat template if it has one, or else continue them.

  trainwright generate runs/chat --prompt "What is 2 + 2?"
  trainwright generate gpt2 --temperature 0.8 --json < prompts.txt
  trainwright generate -d configs 125M.yml local_setup.yml text_generation.yml

It takes the flags of llm-foundry's hf_generate.py, and GPT-NeoX's files.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from trainwright.cli.model_flags import sort_words
from trainwright.cli.talk_flags import (
    Transcript,
    add_talk_flags,
    given_prompts,
    talking,
    typed_prompts,
)
from trainwright.findings.errors import TRAIN_MODULES, require_extra, wrong_usage
from trainwright.findings.notices import note

if TYPE_CHECKING:
    from trainwright.config.inference import TextGeneration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_talk_flags(parser, new_tokens=100)
    parser.add_argument("--raw", action="store_true", help="use no chat template")


def main(args: argparse.Namespace) -> int:
    require_extra("train", "generation", *TRAIN_MODULES)
    from trainwright.config.inference import Named, read_text_generation

    models, documents, overrides = sort_words(args)
    if models[1:] or (overrides and not documents):
        raise wrong_usage("name one model, and give each prompt after --prompt")
    named, neox = Named(name="".join(models)), None
    if documents:
        named, neox = read_text_generation(documents, overrides, models)
    given = given_prompts(args)
    prompts = given or (_neox_prompts(neox, args) if neox else typed_prompts(args))
    output = neox.output_file if neox and neox.kind != "interactive" and not given else None
    transcript = Transcript(args)
    with (
        talking(named, args, neox.settings if neox else {}) as talker,
        open(output, "w") if output else nullcontext() as file,
    ):
        form = f"{talker.wording} wording" if talker.wording else "chat template"
        is_chat = (talker.wording or talker.loaded.tokenizer.chat_template) and not (
            args.raw or neox
        )
        if args.system and not is_chat:
            raise wrong_usage("--system needs a chat template, and none is used")
        if is_chat:
            note(f"prompts go through the model's {form}; --raw continues them as they are")
        system = [{"role": "system", "content": args.system}] if args.system else []
        for prompt in prompts:
            transcript.show("\n" * bool(transcript.generations))
            if is_chat:
                messages = [*system, {"role": "user", "content": prompt}]
                answer = talker.answer(messages, transcript.show)
            else:
                transcript.show(prompt)
                answer = talker.continue_text(prompt, transcript.show)
            transcript.add(prompt, answer)
            if file:
                line = {"context": prompt, "text": answer.text, "length": answer.tokens}
                print(json.dumps(line | {"finished": answer.has_ended}), file=file, flush=True)
    if output:
        note(f"the samples are in {output}")
    return transcript.close()


def _neox_prompts(neox: TextGeneration, args: argparse.Namespace) -> Iterable[str]:
    from trainwright.infer.prompts import from_file

    if neox.input_file:
        return from_file(neox.input_file, neox.prompt_end)
    is_typed = neox.kind == "interactive"
    return typed_prompts(args, neox.prompt_end) if is_typed else [""] * neox.samples
