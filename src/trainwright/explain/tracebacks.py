"""Gather one writer's lines into Python errors, each with its chain of causes."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field, replace
from typing import TypeVar

from trainwright.explain.libraries import library_of
from trainwright.explain.lines import Line
from trainwright.explain.patterns import Patterns, lazy

T = TypeVar("T")

FRAMES = Patterns.of(
    r"File \"+(?P<file>[^\"]+)\"+, line (?P<line>\d{1,9})(,? in (?P<function>\S+))?",
    r"│ (?P<file>\S+\.py):(?P<line>\d{1,9}) in\b( (?P<function>[\w<>]+))?",  # rich
    r"^File (?P<file>\S+\.py):(?P<line>\d{1,9}), in (?P<function>[\w.]+)",  # IPython
    r"^(?P<file>Cell In ?\[\d+\]), line (?P<line>\d{1,9})(?P<function>)",
    r"^(?P<file>/\S+\.py) in (?P<function>\w+)\((?P<line>)",
)
# The other lines of a traceback that the prefilter must keep.
LANDMARKS = Patterns.of(
    "most recent call", "the above exception", "Logging error", "KeyboardInterrupt"
)

_MOST_FRAMES = 40
_MOST_MESSAGES = 24
_MESSAGE_GAP = 6  # Lines of the file that may lie between two of one message.

_HEADER = lazy(r"Traceback \(most recent call last\)")
_STACK_DUMP = lazy(r"(?:Current thread|Stack|Thread) .*most recent call first\):")
_LISTING = lazy(r"Call stack:|Stack \(most recent call last|Traceback of forward call")
_CHAIN = lazy(r"During handling of the above|The above exception was|Original Traceback")
_DISMISSAL = lazy(
    r"Exception ignored|Error in atexit|--- Logging error|^W\d{4} [^]]*\]$"
    # A warning that announces the traceback, and does not merely come before it.
    r"|(\bWARNING\b|^\[W ).*(?i:traceback|exception|error|fail|(could|can) ?n?.t\b|unable|:$)"
    r"|(?i:\b(skipping|retrying|will retry|ignoring|falling back)\b)"
)
_RICH_MARGIN = lazy(r"^│ ❱ +\d+ ")
_NATIVE = lazy(r"\bwhat\(\): |thread terminated with exception: ")
_TYPE = r"(?:[A-Za-z_]\w*\.){0,12}(?:[A-Z]\w{0,60}Error|(?:[A-Z]\w{0,60})?Exception)"
# A class of another name is known by its module, or by a word for what went wrong.
_OTHER_TYPE = (
    r"(?:\w+\.){1,8}(?:errors?|exc|exceptions?)\.[A-Z]\w{0,60}"
    r"|(?:(?:[a-z_]\w*\.){1,12}(?=[A-Z])|(?=[A-Z][a-z]+[A-Z]))\w{0,60}?"
    r"(?:Fail|Invalid|Unsupported|NotFound|OutOf|Exceeded|Expired|Denied|StopIteration)[A-Za-z]{0,40}"
)
_EXCEPTION = lazy(
    rf"(?:{_TYPE}(?:\(\w+\))?|(?:{_OTHER_TYPE})(?!: +\S+$)):(?: +\S|$)"
    r"|(?:MemoryError|KeyboardInterrupt)\b"
    r"|(?:Caught )?\w+Error in (?:DataLoader worker process|replica|pin memory thread) "
)
_EXCEPTION_AFTER_FRAMES = lazy(
    rf"(?<![\w.]){_TYPE}(?:\(\w+\))?(?:: |:?$)"
    r"|^(?:(?:[a-z_]\w*\.){1,12}(?!py\b|sh\b)\w+|[A-Z][a-z]+(?:[A-Z][a-z]+){1,8}|Error)(?:: |$)"
)
_QUOTES = lazy(r"(?i)(?:stack ?trace|user code|user stack|found from ?):|\w.* File \"")
_RAISED_WARNING = lazy(r"\w+Warning: ")  # A printed one begins with its file.
_NEW_RECORD = lazy(
    r"\[?[IWE]\d{4} |\[?(?:INFO|WARNING|ERROR|DEBUG)\b|\[\w[^]]*\]|\S*:\d+: \w*Warning|={5}"
    r"|terminate called|wandb:|srun:|slurmstepd|.{0,40}\d\d:\d\d:\d\d|\S+:\d+:\d+ \[\d+\] "
)
_LIBRARY = lazy(
    r"(?:site|dist)-packages|[/\\]lib(?:64)?[/\\]python|\\lib\\|^<(?!string|stdin)|/bin/"
    r"|(?:^|/)(?:torch|transformers|accelerate|deepspeed)/|\.(?:pyx|pxi)$",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: str
    function: str
    seen_at: int  # The line of the log.


@dataclass(slots=True)
class Raised:
    """An exception with those that led to it, oldest first; or a stack dump, with no message."""

    start: Line
    was_handled: bool = False  # It was logged as a warning, or Python ignored it.
    is_native: bool = False  # C++ threw it.
    is_dump: bool = False
    is_uncaught: bool = False  # It reached the top of the program.
    frames: list[Frame] = field(default_factory=list)
    user_frame: Frame | None = None
    statement: str = ""  # The source of the user's frame.
    exceptions: list[Line] = field(default_factory=list)
    messages: list[Line] = field(default_factory=list)  # The exceptions and their further lines.
    interrupted: Raised | None = None  # The first error, if its `except` or `finally` failed too.

    @property
    def context(self) -> str:
        """What a rule's `within` and `unless` search."""
        places = [f"{frame.file} in {frame.function}".replace("\\", "/") for frame in self.frames]
        innermost = f"raised in {places[-1]}" if places else ""
        return "\n".join(
            (*places, innermost, self.statement, *(line.text for line in self.messages))
        )

    @property
    def message(self) -> str:
        """The last exception, with its next line if the first only announces it."""
        lines = self.lines_from(self.exceptions[-1])
        return " ".join(line.text for line in lines[: 2 if lines[0].text.endswith(":") else 1])

    @property
    def is_in_users_code(self) -> bool:
        return bool(self.frames) and self.frames[-1] is self.user_frame

    @property
    def is_in_own_code(self) -> bool:
        """In the user's code, and in no clone of a trainer, whose slips its releases mend."""
        return self.is_in_users_code and not library_of(self.frames[-1].file)

    @property
    def is_cut_short(self) -> bool:
        has_begun = self.frames and _HEADER.search(self.start.text) and not self.was_handled
        return bool(has_begun or self.is_uncaught) and not self.exceptions

    @property
    def starts_in_a_library(self) -> bool:
        """Then it may have ended nothing: a traceback starts where it was caught."""
        return self.is_in_thread or any("-packages" in frame.file for frame in self.frames[:1])

    @property
    def is_in_thread(self) -> bool:
        return bool(self.frames) and self.frames[0].file.endswith("threading.py")

    @property
    def is_in_destructor(self) -> bool:
        return bool(self.frames) and self.frames[0].function == "__del__"

    def copy(self) -> Raised:
        frames, exceptions, messages = self.frames[:], self.exceptions[:], self.messages[:]
        return replace(
            self, frames=frames, exceptions=exceptions, messages=messages, interrupted=None
        )

    def lines_from(self, exception: Line) -> list[Line]:
        is_kept = exception in self.messages
        return self.messages[self.messages.index(exception) :] if is_kept else [exception]


class TracebackParser:
    """Follows one writer. Ranks that write without a prefix are one writer, and interleave."""

    def __init__(self) -> None:
        self.current: Raised | None = None
        self._awaited = 0  # Tracebacks that have begun, and not yet named their exception.
        self._is_chained = False
        self._is_outermost = False
        self._is_interleaved = False  # The last exception left another traceback open.
        self._is_listing = False  # The frames are where something was logged, and no error's.
        self._frame_indent = 2
        self._dismissed_at: int | None = None
        self._is_dismissed = False  # This line or the last calls the error that follows harmless.

    def take(self, line: Line) -> bool:
        """Whether `line` is part of a traceback or an exception, which is then `current`."""
        text = line.text
        if self._is_listing and text.startswith("  "):
            return False
        self._is_listing = not self._awaited and _LISTING.search(text) is not None
        is_announced = self._dismissed_at is not None and line.number - self._dismissed_at <= 1
        self._dismissed_at = line.number if _DISMISSAL.search(text) else None
        self._is_dismissed = is_announced or self._dismissed_at is not None
        if is_link := bool(self.current and _CHAIN.search(text)):
            self._link(text)
        if _HEADER.search(text):
            self._open(line)
        elif _STACK_DUMP.search(text):
            if "Current" in text or not (self.current and self.current.is_dump):
                self.current, self._awaited = Raised(line, is_dump=True), 0
        elif self.current and self._is_quoted(line):
            _append(self.current.messages, line, _MOST_MESSAGES)
        elif not _EXCEPTION.match(text) and (frame := FRAMES.first(text)):
            self._add_frame(frame, line)
        elif self.current and self._awaited and self._is_source(text):
            is_context = text.startswith("│") and "❱" not in text  # rich shows the lines around.
            if self.current.is_in_users_code and not (self.current.statement or is_context):
                self.current.statement = _RICH_MARGIN.sub("", text).strip(" \t│")
        elif _NATIVE.search(text):
            self.current = Raised(line, is_native=True, exceptions=[line], messages=[line])
        elif exception := self._exception_in(text):
            self._add_exception(replace(line, text=exception))
        else:
            if self.current and self.expects(line):
                _append(self.current.messages, line, _MOST_MESSAGES)
            return is_link
        return True

    def interrupt(self) -> None:
        """The writer went on to something else: no more lines belong to its last message."""
        if not self._awaited:
            self.current = None

    def _link(self, text: str) -> None:
        self._is_chained = True
        if (raised := self.current) and raised.exceptions and "During handling" in text:
            raised.interrupted = raised.interrupted or raised.copy()

    def _new_error(self, line: Line) -> Raised:
        self.current, self._is_interleaved = Raised(line, self._is_dismissed), False
        return self.current

    def _open(self, line: Line) -> Raised:
        raised = self.current if self._is_chained or self._awaited else None
        self._is_chained, self._is_outermost = False, True
        self._awaited += 1
        return raised or self._new_error(line)

    def _add_frame(self, match: re.Match[str], line: Line) -> None:
        file, function = sys.intern(match["file"]), sys.intern(match["function"] or "")
        frame = Frame(file, match["line"], function, line.number)
        raised, is_users = self.current, not _LIBRARY.search(file)
        if raised and raised.is_dump and ", in " not in match[0]:  # Innermost first.
            raised.user_frame = raised.user_frame or (frame if is_users else None)
        else:
            raised = raised if raised and self._awaited else self._open(line)
            if self._is_outermost and function in ("<module>", "_run_module_as_main"):
                raised.is_uncaught, raised.was_handled = True, False
            raised.was_handled |= function == "__del__" and not raised.frames  # Python ignores it.
            if is_users:
                raised.user_frame, raised.statement = frame, ""
        self._is_outermost, self._frame_indent = False, _indent(line.text)
        _append(raised.frames, frame, _MOST_FRAMES)

    def _is_quoted(self, line: Line) -> bool:
        """Whether `line` is a frame that the last exception's message quotes."""
        if self._is_chained or not (self.current and self.expects(line) and 'File "' in line.text):
            return False
        before = self.current.lines_from(self.current.exceptions[-1])
        return any(_QUOTES.search(part.text) for part in (*before, line))

    def _is_source(self, text: str) -> bool:
        return _indent(text) > self._frame_indent or text.startswith(("│", "--"))

    def _exception_in(self, text: str) -> str | None:
        if _EXCEPTION.match(stripped := text.lstrip(" \t|")):
            return stripped
        is_printed_warning = "Warning" in text and not _RAISED_WARNING.match(text)
        found = self._awaited and not is_printed_warning and _EXCEPTION_AFTER_FRAMES.search(text)
        return text[found.start() :] if found else None

    def _add_exception(self, line: Line) -> None:
        raised = self.current
        if raised and raised.frames and not self._is_chained and self.expects(line):
            _append(raised.messages, line, _MOST_MESSAGES)  # The message quotes another error.
            return
        if raised and self._awaited:
            self._awaited -= 1
            if self._is_interleaved:  # Another rank's, under the frames of both.
                raised = replace(raised, frames=list(raised.frames), exceptions=[], messages=[])
        elif not (raised and (self._is_chained or self.expects(line))):
            raised = self._new_error(line)
        self.current, self._is_chained, self._is_interleaved = raised, False, self._awaited > 0
        _append(raised.exceptions, line, _MOST_MESSAGES)
        _append(raised.messages, line, _MOST_MESSAGES)

    def expects(self, line: Line) -> bool:
        """Whether `line` would go on with the last exception's message."""
        raised = self.current
        if not raised or not raised.messages or self._awaited:
            return False
        is_near = line.number - raised.messages[-1].number <= _MESSAGE_GAP
        is_short = line.number - raised.exceptions[-1].number <= _MOST_MESSAGES
        return is_near and is_short and not _NEW_RECORD.match(line.text)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _append(items: list[T], item: T, most: int) -> None:
    """Add `item`, and keep only the first few and the last `most`."""
    items.append(item)
    del items[most // 4 : -most]
