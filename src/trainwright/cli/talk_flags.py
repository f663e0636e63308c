"""What `generate` and `chat` share: their flags, their prompts, and how they print."""

from __future__ import annotations

import argparse
import json
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trainwright.cli.flags import SWITCH, fraction, non_negative, positive_int, whole_number
from trainwright.cli.model_flags import add_model_flags, with_flags
from trainwright.findings import Report
from trainwright.findings.errors import wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.text import printable

if TYPE_CHECKING:
    from trainwright.config.inference import Named
    from trainwright.infer.talk import Answer, Talker

_SAMPLING = ("temperature", "top_k", "top_p")
_SETTINGS = ("max_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "use_cache")
# Of llm-foundry's scripts. None of them changes the text.
_INERT = {
    "warmup": "nothing is timed",
    "use_auth_token": "your hub login is used wherever there is one",
    "attn_impl": "PyTorch's own attention is used",
    "device_map": "one device holds the whole model",
    "max_batch_size": "prompts are answered one at a time",
    "pad_token_id": "prompts are answered one at a time",
}


def add_talk_flags(parser: argparse.ArgumentParser, new_tokens: int) -> None:
    add_model_flags(parser)
    parser.add_argument("-n", dest="model", help=argparse.SUPPRESS)
    parser.set_defaults(usual_new_tokens=new_tokens)
    add = parser.add_argument_group(
        "prompts, which otherwise come from standard input"
    ).add_argument
    add("--prompt", dest="prompts", action="append", metavar="TEXT", help="may be repeated")
    add("-p", "--prompts", nargs="+", action="extend", metavar="TEXT", help="several at once")
    add("--prompt-file", metavar="FILE", help="a prompt a line, or records with a `prompt`")
    add("--prompt-delimiter", metavar="TEXT", help="between prompts, in place of a newline")
    add("--system", "--system-prompt", metavar="TEXT", help="a system message")
    add = parser.add_argument_group("generation, by default as the model has it").add_argument
    add("--max-new-tokens", type=positive_int, metavar="N", help=f"default: {new_tokens}")
    add("--temperature", type=non_negative, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=whole_number, metavar="K", help="sample among the K likeliest; 0 is all")
    add("--top-p", type=fraction, metavar="P", help="sample among the likeliest that sum to P")
    add("--do-sample", **SWITCH, help="implied by the three above")
    add("--repetition-penalty", type=non_negative, metavar="X", help="1 is none")
    add("--no-repeat-ngram-size", type=whole_number, metavar="N", help="repeat no N tokens")
    add("--seed", type=whole_number, metavar="N", help="for the same samples each time")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    add("--stop-tokens", type=str.split, default=[], help=argparse.SUPPRESS)
    add("--eos-token-id", type=whole_number, metavar="ID", help="end before this token too")
    add("--use-cache", **SWITCH, help=argparse.SUPPRESS)
    add("--device", help="such as cpu or cuda:1; by default a GPU, if there is one")
    add("--json", action="store_true", help="print one report as JSON, and nothing else")
    for name in _INERT:
        add(f"--{name.replace('_', '-')}", nargs="?", help=argparse.SUPPRESS)


def given_prompts(args: argparse.Namespace) -> list[str]:
    from trainwright.infer.prompts import from_file

    prompts: list[str] = []
    for text in args.prompts or ():
        if text.startswith("dataset::"):
            raise wrong_usage("a hub dataset gives no prompts: save them, and use --prompt-file")
        is_file = text.startswith("file::")  # In llm-foundry a file is by default one prompt.
        prompts += from_file(text[6:], _delimiter(args, "")) if is_file else [text]
    return prompts + (from_file(args.prompt_file, _delimiter(args)) if args.prompt_file else [])


def typed_prompts(args: argparse.Namespace, usual_delimiter: str = "\n") -> Iterable[str]:
    from trainwright.infer.prompts import from_keyboard, from_stream

    if sys.stdin is None:
        raise wrong_usage("give a prompt with --prompt, since standard input is closed")
    if sys.stdin.isatty():
        return from_keyboard()
    return from_stream(sys.stdin.buffer, "standard input", _delimiter(args, usual_delimiter))


def _delimiter(args: argparse.Namespace, usual: str = "\n") -> str:
    return usual if args.prompt_delimiter is None else args.prompt_delimiter.replace("\\n", "\n")


def _settings(args: argparse.Namespace, of_config: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if value is not None}
    if args.repetition_penalty == 0:
        raise wrong_usage("--repetition-penalty has to be above 0, and 1 is none")
    settings = {"max_new_tokens": args.usual_new_tokens, **of_config}
    settings |= {name: given[name] for name in _SETTINGS if name in given}
    if args.temperature == 0 or args.do_sample is False:
        return {k: v for k, v in settings.items() if k not in _SAMPLING} | {"do_sample": False}
    sampling = {name: given[name] for name in _SAMPLING if name in given}
    return settings | sampling | ({"do_sample": True} if sampling or args.do_sample else {})


@contextmanager
def talking(
    named: Named, args: argparse.Namespace, of_config: Mapping[str, Any]
) -> Iterator[Talker]:
    settings = _settings(args, of_config)
    for name in sorted(_INERT.keys() & args.given.keys()):
        note(f"{args.given[name]} does nothing, since {_INERT[name]}")
    from trainwright.infer.decoding import seeded
    from trainwright.infer.model import device_named, explaining_memory, load
    from trainwright.infer.talk import Talker

    with explaining_memory():
        loaded = load(with_flags(named, args), device_named(args.device))
        strings = [text.replace("\\n", "\n") for text in (*args.stop, *args.stop_tokens) if text]
        added = loaded.tokenizer.get_added_vocab()  # Special ones are not part of the text.
        tokens = [added[text] for text in strings if text in added]
        tokens += [] if args.eos_token_id is None else [args.eos_token_id]
        with seeded(loaded.model, random.getrandbits(32) if args.seed is None else args.seed):
            yield Talker(loaded, settings, strings, tokens)


class Transcript:
    """Prints text as it comes, or with --json all of it at the end."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._is_json = args.json
        self.generations: list[dict[str, Any]] = []

    def show(self, piece: str) -> None:
        if not self._is_json:
            print(printable(piece), end="", flush=True)

    def add(self, prompt: str, answer: Answer) -> None:
        self.generations.append({"prompt": prompt, "text": answer.text})
        self.show("\n")
        if not answer.has_ended and not self._is_json:
            note(f"the text is cut after {answer.tokens:,} tokens")

    def close(self) -> int:
        if self._is_json:  # Not masked as a report is: the texts are the product.
            print(json.dumps(Report().to_dict() | {"generations": self.generations}, indent=2))
        return 0
