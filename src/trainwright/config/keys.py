"""The account of a config's keys: each is used, ignored or refused, and none is lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from trainwright.config.codec import UNKNOWN, Invalid, decode, quote
from trainwright.config.documents import COMMAND_LINE, Document
from trainwright.config.trees import KeyPath, Tree, indexed, leaves
from trainwright.findings import Finding, Fix, Severity
from trainwright.findings.text import counted, did_you_mean, format_list

Verdict = Literal["used", "ignored", "refused"]

KERNEL = "it only selects a kernel; PyTorch's own are used"

_MISSING = "is needed, and is missing"
_REMOVE = "remove it to train without it, which gives another result"
_MOST_ERRORS = 20


@dataclass(frozen=True)
class KeyReport:
    """Every dotted key of the input. An ignored key cannot change what is learned."""

    used: tuple[str, ...] = ()
    ignored: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


class _Refusal(NamedTuple):
    paths: tuple[KeyPath, ...]
    reason: str
    fix: str


def notice(summary: str, fix: str = "", severity: Severity = "warning") -> Finding:
    return Finding("config-notice", summary, severity, fixes=(Fix(fix),) if fix else ())


class Ledger:
    """What was decided about each key, and all else that there is to say of a config."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self.places = {
            tuple(".".join(path).split(".")): place  # A file may hold dotted keys too.
            for document in documents
            for path, place in document.places.items()
        }
        self.verdicts: dict[KeyPath, tuple[Verdict, str]] = {}
        self.known: dict[KeyPath, set[str]] = defaultdict(set)  # By section, for "did you mean".
        self.elsewhere: dict[str, str] = {}  # What a key of this name probably means.
        self.missing: list[str] = []
        self.unsound: set[str] = set()  # The config's fields that hold stand-ins.
        self._anchors = {name for document in documents for name in document.anchors}
        self._refusals: list[_Refusal] = []
        self._notices: list[Finding] = []

    def say(self, severity: Literal["warning", "note"], summary: str, fix: str = "") -> None:
        self._notices.append(notice(summary, fix, severity))

    def refuse(self, path: KeyPath, reason: str, fix: str = "", *others: KeyPath) -> None:
        """`others` are refused for the same reason, in the same error."""
        self.verdicts.update(dict.fromkeys((path, *others), ("refused", reason)))
        self._refusals.append(_Refusal((path, *others), reason, fix))

    def reject(self, error: Invalid) -> None:
        for key, problem in error.problems.items():
            refuse = self._refuse_unknown if problem.startswith(UNKNOWN) else self.refuse
            refuse(tuple(key.split(".")), problem)

    @contextmanager
    def deciding(self, *fields: str) -> Iterator[None]:
        """After a problem within, these fields of the config and any notice rest on stand-ins."""
        before, notices = (len(self._refusals), len(self.missing)), len(self._notices)
        yield
        if (len(self._refusals), len(self.missing)) != before:
            self.unsound.update(fields)
            del self._notices[notices:]

    @contextmanager
    def muted(self, reason: str) -> Iterator[None]:
        """What is refused within only follows from an earlier refusal, which `reason` names."""
        refusals, missing = len(self._refusals), len(self.missing)
        yield
        for refusal in self._refusals[refusals:]:
            self.verdicts.update(dict.fromkeys(refusal.paths, ("refused", reason)))
        del self._refusals[refusals:], self.missing[missing:]

    def close(self, *trees: Tree) -> KeyReport:
        """Refuse every key that nobody has asked for, and give the account."""
        read = [path for path, (verdict, _) in self.verdicts.items() if verdict == "used"]
        self.elsewhere = {path[-1]: ".".join(path) for path in reversed(read)} | self.elsewhere
        for name in self._anchors - self.known[()]:
            self.verdicts.setdefault((name,), ("used", ""))
        opened = {path[:length] for path in self.verdicts for length in range(len(path))}
        account: dict[Verdict, dict[str, str]] = {"used": {}, "ignored": {}, "refused": {}}
        for path, value in (leaf for tree in trees for leaf in _judged_leaves(tree, opened)):
            verdict, reason = self._verdict(path)
            account[verdict][".".join(path)] = reason
            is_set_by_hand = self.places.get(path) == COMMAND_LINE and value is not None
            if verdict == "ignored" and is_set_by_hand:
                self.say("warning", f"the override of {'.'.join(path)} does nothing: {reason}")
        account["refused"].update(dict.fromkeys(self.missing, _MISSING))
        return KeyReport(tuple(account["used"]), account["ignored"], account["refused"])

    def findings(self, fix_for_missing: str) -> tuple[Finding, ...]:
        refusals = list(dict.fromkeys(self._refusals))
        errors = [self._worded(refusal) for refusal in refusals[:_MOST_ERRORS]]
        if more := len(refusals[_MOST_ERRORS:]):
            errors.append((f"there are {counted(more, 'further error')}", "--dry-run lists each"))
        if self.missing:
            lacking = format_list(dict.fromkeys(self.missing))
            errors.append((f"the config lacks {lacking}", fix_for_missing))
        return (
            *(Finding("config-invalid", summary, fixes=(Fix(fix),)) for summary, fix in errors),
            *dict.fromkeys(self._notices),
        )

    def _verdict(self, path: KeyPath) -> tuple[Verdict, str]:
        if not any(ancestor in self.verdicts for ancestor in _ancestry(path)):
            section = next(parent for parent in (*_ancestry(path[:-1]), ()) if parent in self.known)
            name = path[len(section)]
            hint = did_you_mean(name, self.known[section] - {name})
            self._refuse_unknown((*section, name), UNKNOWN + hint)
        return next(self.verdicts[p] for p in _ancestry(path) if p in self.verdicts)

    def _refuse_unknown(self, path: KeyPath, reason: str) -> None:
        """Within a section, a likely misspelling goes before a key of another section."""
        if path[-1] in self.elsewhere and (len(path) == 1 or reason == UNKNOWN):
            reason = f"{UNKNOWN}; did you mean {self.elsewhere[path[-1]]}?"
        self.refuse(path, reason, "correct it, or remove it")

    def _worded(self, refusal: _Refusal) -> tuple[str, str]:
        """The error's summary, and its fix."""
        key, *others = map(".".join, refusal.paths)
        path = tuple(key.split("."))
        within = (inner for inner in self.places if inner[: len(path)] == path)
        nearest = (p for p in (path, *within, *_ancestry(path)) if p in self.places)
        place = self.places.get(next(nearest, ()))
        fix = f"change it there, or add {key}=VALUE to the command"
        if place == COMMAND_LINE:
            fix = "give it another value"
        names = format_list([f"{key} ({place})" if place else key, *others])
        return f"{names}: {refusal.reason}", refusal.fix or fix


class Keys:
    """One map of a config. Reading a key accounts for it; null counts as left out."""

    def __init__(self, ledger: Ledger, tree: Tree, path: KeyPath = ()) -> None:
        self.ledger, self.tree, self.path = ledger, tree, path
        self._known = ledger.known[path]

    def __contains__(self, name: str) -> bool:
        return self.tree.get(name) is not None

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        """The value as the annotation `kind`. A bad one is refused, and `default` stands in."""
        self._judge(name, "used")
        if name not in self:
            return default
        try:
            return decode(kind, self.tree[name], ".".join((*self.path, name)))
        except Invalid as error:
            self.ledger.reject(error)
            return default

    def need(self, name: str, kind: Any, stand_in: Any) -> Any:
        """As `take`, for a key that has no default."""
        if name not in self and not self.is_refused(name):
            self.ledger.missing.append(".".join((*self.path, name)))
            self._judge(name, "refused", _MISSING)
        return self.take(name, kind, stand_in)

    def choose(self, name: str, choices: Collection[str], default: str, what: str) -> Any:
        """The choice that the value names in any case, or what a map of them makes of it."""
        spellings = {choice.lower(): choice for choice in choices}
        value = self.take(name, str, default)
        if value.lower() not in spellings:
            reason = f"the {what} {value} is not supported{did_you_mean(value, choices)}"
            self.refuse(name, reason, f"use {format_list(choices, 'or')}")
            value = default
        choice = spellings[value.lower()]
        return choices[choice] if isinstance(choices, Mapping) else choice

    def section(self, name: str) -> Keys:
        value = self.tree.get(name)
        self._known.add(name)
        if not value or not isinstance(value, dict):
            self._judge(name, "used")
            if value:
                self.refuse(name, f"must be a map, not {quote(value)}", "")
        return Keys(self.ledger, value if isinstance(value, dict) else {}, (*self.path, name))

    def sections(self, name: str) -> list[Keys]:
        """The maps in a list, or the one map that stands in place of the list."""
        items = self.tree.get(name)
        if not isinstance(items, list) or not items:
            section = self.section(name)
            return [section] if section.tree else []
        listed = Keys(self.ledger, indexed(items), (*self.path, name))
        return [listed.section(index) for index in listed.tree]

    def rest(self) -> Tree:
        """Use all that is left, as options to pass on."""
        return {name: self.take(name, Any) for name in self.unread("*")}

    def ignore(self, names: str, reason: str, *, even_if_used: bool = False) -> None:
        """`names` are separated by spaces and may hold `*`. Keys already read stay as they are."""
        for name in names.split() if even_if_used else self.unread(names):
            self._judge(name, "ignored", reason)

    def unsupported(self, names: str, feature: str, *harmless: Any) -> None:
        """Refuse those of `names` not yet read, unless null, false, empty or one of `harmless`."""
        asking = []
        for name in self.unread(names):
            value = self.tree[name]
            if value is None or value is False or value in ({}, [], *harmless):
                self._judge(name, "ignored", f"at this value it does not ask for {feature}")
            else:
                asking.append((*self.path, name))
        if asking:
            reason = f"{quote(self.tree[asking[0][-1]])} asks for {feature}, which is not supported"
            self.ledger.refuse(asking[0], reason, _REMOVE, *asking[1:])

    def forbid(self, names: str, effect: str) -> None:
        """Refuse those of `names` that are there at all: an empty map switches them on."""
        for name in self.unread(names):
            self.refuse(name, f"it {effect}, which is not supported")

    def refuse(self, name: str, reason: str, fix: str = _REMOVE) -> None:
        self.ledger.refuse((*self.path, name), reason, fix)

    def is_refused(self, name: str) -> bool:
        return self.ledger.verdicts.get((*self.path, name), ("",))[0] == "refused"

    def abandon(self, reason: str) -> None:
        """What is left belongs to something refused, and is not worth an error of its own."""
        for name in self.unread("*"):
            self._judge(name, "refused", reason)

    def unread(self, names: str) -> list[str]:
        """The keys that match, and that nobody has read yet."""
        patterns = names.split()
        self._known.update(pattern for pattern in patterns if "*" not in pattern)
        return [
            name
            for name in self.tree
            if any(fnmatchcase(name, pattern) for pattern in patterns)
            and (*self.path, name) not in self.ledger.verdicts
            and (*self.path, name) not in self.ledger.known
        ]

    def _judge(self, name: str, verdict: Verdict, reason: str = "") -> None:
        self._known.add(name)
        if name in self.tree and not self.is_refused(name):
            self.ledger.verdicts[(*self.path, name)] = (verdict, reason)


def _judged_leaves(
    tree: Tree, opened: set[KeyPath], start: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """A list is one value, unless it was `opened` and its items judged one by one."""
    for path, value in leaves(tree, start):
        if isinstance(value, list) and value and path in opened:
            yield from _judged_leaves(indexed(value), opened, path)
        else:
            yield path, value


def _ancestry(path: KeyPath) -> Iterator[KeyPath]:
    """`path` itself, then each section that holds it."""
    return (path[:length] for length in range(len(path), 0, -1))
