"""Findings as text for a terminal or a log."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from trainwright.findings.text import mask_secrets, printable

if TYPE_CHECKING:
    from rich.text import Text

    from trainwright.findings.model import Evidence, Finding, Report

_NARROWEST, _WIDEST = 40, 100
_LABEL_WIDTH = 9
_HEADLINE_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(?:[KMGT]i?B|B|s|min|h|x)\b)")
_GLUE = "\0"  # A space at which no line breaks. `printable` leaves none in the text.


def render(report: Report | Finding, width: int = _WIDEST) -> str:
    """Plain text, wrapped at `width` except for commands, which must paste whole."""
    findings = report.findings if hasattr(report, "findings") else (report,)
    if not findings:
        return "ok: no problem found"
    return "\n\n".join("\n".join(_lines(finding, width)) for finding in findings)


def show(report: Report | Finding, stream: TextIO | None = None) -> None:
    """Print to `stream` (standard error by default), in colour where that is a terminal."""
    stream = stream or sys.stderr
    if not stream.isatty():
        print(render(report), file=stream, flush=True)
        return
    from rich.console import Console

    console = Console(file=stream)
    width = min(max(console.width, _NARROWEST), _WIDEST)
    console.print(coloured(render(report, width)), soft_wrap=True)


def coloured(plain: str) -> Text:
    """Style what `render` wrote. Nothing in it is read as markup."""
    from rich.text import Text

    text = Text(plain)
    for severity, style in _HEADLINE_STYLES.items():
        text.highlight_regex(rf"(?m)^{severity}\[[\w-]+\]", style)
    text.highlight_regex(r"(?m)^ok:", "bold green")
    text.highlight_regex(r"(?m)^  (?:seen|why|note|more):", "dim")
    text.highlight_regex(r"(?m)^  fix:", "bold green")
    return text


def _lines(finding: Finding, width: int) -> Iterator[str]:
    doubt = "" if finding.confidence == "proven" else f" ({finding.confidence})"
    headline = f"{finding.severity}[{finding.cause}]{doubt}: {finding.summary}"
    yield from _wrapped(headline, width, first="", rest="    ")
    yield from _section("seen", [_quoted(item) for item in finding.evidence], width)
    yield from _section("why", [finding.why], width)
    for index, fix in enumerate(finding.fixes):
        yield from _section("" if index else "fix", [fix.text], width)
        for line in _safe(fix.command or "").splitlines():
            yield " " * (_LABEL_WIDTH + 4) + line
    yield from _section("note", list(finding.notes), width)
    if finding.severity != "note" and finding.evidence:
        yield from _section("more", [f"trainwright explain --cause {finding.cause}"], width)


def _quoted(evidence: Evidence) -> str:
    place = ":".join(str(part) for part in (evidence.source, evidence.line) if part is not None)
    return f"{place}: {evidence.text}" if place else evidence.text


def _section(label: str, entries: list[str], width: int) -> Iterator[str]:
    margin = " " * _LABEL_WIDTH
    first = f"  {label}:".ljust(_LABEL_WIDTH) if label else margin
    for entry in entries:
        for line in _wrapped(entry, width, first, rest=margin + "  "):
            yield line
            first = margin


def _wrapped(text: str, width: int, first: str, rest: str) -> Iterator[str]:
    for paragraph in _safe(text).splitlines():
        lines = textwrap.wrap(
            _BEFORE_A_UNIT.sub(_GLUE, paragraph),
            width,
            initial_indent=first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
        yield from (line.replace(_GLUE, " ") for line in lines)
        first = rest


def _safe(text: str) -> str:
    return mask_secrets(printable(text))
