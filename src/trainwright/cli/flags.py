"""Argument parsing that forgives what it can and explains the rest."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from trainwright.findings.errors import wrong_usage
from trainwright.findings.text import closest, format_list
from trainwright.storage.location import local_path

N = TypeVar("N", int, float)

_TYPOGRAPHIC_DASH = re.compile("[\u2010-\u2015\u2212]")


class Parser(argparse.ArgumentParser):
    """Long flags take `_` for `-` and any unique prefix, and a `Path` refuses a URL.

    argparse alone would also read a script's own flags, and reject those that are ambiguous.
    """

    def describe_only(self, helps: Mapping[str, str]) -> None:
        """Of the flags so far, the help shows only these, by destination. All still parse."""
        for action in self._actions:
            if action.dest != "help":
                action.help = helps.get(action.dest, argparse.SUPPRESS)

    def parse(self, arguments: Sequence[str], *, passes_through: bool) -> argparse.Namespace:
        """With `passes_through`, all from the first positional or `--` on goes to `command`.

        `given` has each flag that was typed, by its destination.
        """
        for typed_as_path in (action for action in self._actions if action.type is Path):
            name = next(reversed(typed_as_path.option_strings), f"`{self.prog}`")
            typed_as_path.type = partial(local_path, name=name)
        given: dict[str, str] = {}
        own: list[str] = []
        rest = list(arguments)
        while rest and rest[0] != "--":
            if not self._is_flag(rest[0]):
                if passes_through:
                    break
                own.append(rest.pop(0))
                continue
            typed, equals, value = rest.pop(0).partition("=")
            flag = self._resolve(typed)
            own.append(flag + equals + value)
            action = self._option_string_actions.get(flag)
            given[(action or self._option_string_actions[flag[:2]]).dest] = flag
            if action and action.nargs != 0 and not equals and rest and rest[0] != "--":
                # Joined to its flag, a value may begin with a dash.
                takes_one = action.nargs is None and rest[0] not in self._option_string_actions
                if takes_one:
                    own[-1] = f"{flag}={rest.pop(0)}"
        if not passes_through:
            return self.parse_intermixed_args(own + rest, argparse.Namespace(given=given))
        return self.parse_args(own, argparse.Namespace(given=given, command=rest))

    def error(self, message: str) -> NoReturn:
        raise wrong_usage(message)

    @staticmethod
    def _is_flag(word: str) -> bool:
        return len(word) > 1 and (word[0] == "-" or _TYPOGRAPHIC_DASH.match(word) is not None)

    def _resolve(self, typed: str) -> str:
        known = self._option_string_actions
        long_flags = [flag for flag in known if flag.startswith("--")]
        wanted = "--" + _TYPOGRAPHIC_DASH.sub("-", typed).lstrip("-").replace("_", "-")
        if _TYPOGRAPHIC_DASH.search(typed):
            hint = _hint(wanted, long_flags)
            self.error(f"{typed} has a typographic dash where plain hyphens belong{hint}")
        if not typed.startswith("--"):
            if typed[:2] in known and wanted not in known:
                return typed
        elif wanted in known:
            return wanted
        elif completions := [flag for flag in long_flags if flag.startswith(wanted)]:
            if len({known[flag].dest for flag in completions}) > 1:
                self.error(f"{typed} could be {format_list(completions, 'or')}")
            return completions[0]
        raise wrong_usage(f"unknown flag {typed}{_hint(wanted, long_flags)}")


def _hint(wanted: str, long_flags: list[str]) -> str:
    """Without their dashes, which would make any two short flags look alike."""
    name = closest(wanted[2:], (flag[2:] for flag in long_flags))
    return f"; did you mean --{name}?" if name else ""


def _number(kind: Callable[[str], N], expected: str, least: int, most: float) -> Callable[[str], N]:
    def parse(text: str) -> N:
        with suppress(ValueError):
            if least <= (number := kind(text)) <= most:
                return number
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


whole_number = _number(int, "a whole number", 0, 1e18)
positive_int = _number(int, "a whole number above 0", 1, 1e18)
exit_status = _number(int, "an exit status from 1 to 255", 1, 255)
port = _number(int, "a port up to 65535", 0, 65535)
seconds = _number(float, "a number of seconds", 0, 1e18)
non_negative = _number(float, "a number, 0 or more", 0, 1e18)
fraction = _number(float, "a number from 0 to 1", 0, 1)


def _truth(text: str) -> bool:
    is_true = text.lower() in ("true", "t", "yes", "y", "1")
    if not is_true and text.lower() not in ("false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}; put flags last")
    return is_true


#: llm-foundry's switches take an optional true or false.
SWITCH: dict[str, Any] = {"type": _truth, "nargs": "?", "const": True, "metavar": "BOOL"}
