"""Prompts from a file, a pipe or the keyboard."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.findings.notices import note
from trainwright.sources.files import format_of
from trainwright.sources.left_out import Account
from trainwright.sources.parts import File, records_of
from trainwright.sources.records import Reading, Record
from trainwright.storage.decoding import as_utf8


def from_file(path: str, delimiter: str) -> list[str]:
    """The `prompt` of each record, or a text's parts. With no `delimiter`, the whole text."""
    if not os.path.exists(path := os.path.expanduser(path)):
        raise missing_file(path)
    if format_of(path) in (None, "text"):
        with open(path, "rb") as file:
            return from_stream(file, path, delimiter)
    items = list(records_of([File(path)], Reading(columns=("prompt",))))
    for entry in Account(item for item in items if not isinstance(item, Record)):
        note(f"left out {entry}")
    return _some([_prompt(item) for item in items if isinstance(item, Record)], path)


def from_stream(stream: IO[bytes], name: str, delimiter: str) -> list[str]:
    text = b"".join(as_utf8(stream, name, None, True)).decode(errors="replace")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    parts = text.split(delimiter) if delimiter else [text]
    return _some([part.strip() for part in parts if part.strip()], name)


def from_keyboard() -> Iterator[str]:
    """Until Ctrl-D. A line that ends with a backslash goes on in the next."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    lines: list[str] = []
    while True:
        mark = ". " if lines else "> "
        if not sys.stdout.isatty():  # Which is where `input` would write it.
            print(mark, end="", file=sys.stderr, flush=True)
        try:
            line = input(mark if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text


def _prompt(record: Record) -> str:
    if isinstance(prompt := record.fields.get("prompt"), str):
        return prompt
    raise TrainwrightError(
        f"{record.file}:{record.line} has no text under `prompt`",
        cause="input-invalid",
        fix="give each record a `prompt`, or use a text file with a prompt a line",
    )


def _some(prompts: list[str], name: str) -> list[str]:
    if not prompts:
        fix = "give one with --prompt TEXT, or one a line in a file or on standard input"
        raise TrainwrightError(f"{name} holds no prompt", cause="input-invalid", fix=fix)
    return prompts
