r"""Talk to a model, through the chat template and the stop tokens of its training.

  trainwright chat runs/chat
  trainwright chat my-model --system "Answer in French." --temperature 0.7

A line that ends with \ goes on in the next. /clear forgets the conversation, /system TEXT starts
one with that system message, /history shows it, and /quit or Ctrl-D ends it. Ctrl-C drops an
answer. It takes the flags of llm-foundry's hf_chat.py.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

from trainwright.cli.model_flags import sort_words
from trainwright.cli.talk_flags import (
    Transcript,
    add_talk_flags,
    given_prompts,
    talking,
    typed_prompts,
)
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import TRAIN_MODULES, require_extra, wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.report import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_talk_flags(parser, new_tokens=512)


def main(args: argparse.Namespace) -> int:
    require_extra("train", "chat", *TRAIN_MODULES)
    from trainwright.config.inference import Named

    models, documents, overrides = sort_words(args)
    if models[1:] or documents or overrides:
        raise wrong_usage("name one model; a checkpoint's config goes after --config")
    given = given_prompts(args)
    lines, transcript = given or typed_prompts(args), Transcript(args)
    is_live = not given and sys.stdin.isatty()
    with talking(Named(name=models[0]), args, {}) as talker:
        if talker.wording:
            note(f"{models[0]} was trained on single prompts, so it sees only your latest message")
        elif not talker.loaded.tokenizer.chat_template:
            note(f"{models[0]} has no chat template, so ChatML stands in; `generate` uses none")
        if is_live:
            print("/clear, /system TEXT, /history, /quit", file=sys.stderr)
        messages = start = _start(args.system)
        for line in lines:
            match line.strip().partition(" "):
                case ("/quit" | "/exit", "", ""):
                    break
                case ("/clear", "", ""):
                    messages = start
                case ("/system", _, text):
                    messages = start = _start(text)
                case ("/history", "", ""):
                    transcript.show("".join(f"{m['role']}: {m['content']}\n" for m in messages))
                case _:
                    asked = [*messages, {"role": "user", "content": line}]
                    try:
                        answer = talker.answer(asked, transcript.show)
                    except (KeyboardInterrupt, TrainwrightError) as error:
                        if not is_live:
                            raise
                        transcript.show("\n")
                        if isinstance(error, TrainwrightError):
                            show(error.finding)
                    else:
                        transcript.add(line, answer)
                        messages = [*asked, {"role": "assistant", "content": answer.text}]
    return transcript.close()


def _start(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []
