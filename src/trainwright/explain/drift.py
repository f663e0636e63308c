"""Exact advice on a name that is missing because a release added, moved or removed it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trainwright.explain.libraries import library_of
from trainwright.explain.releases import Fact, bases, facts
from trainwright.explain.rule import Stated
from trainwright.explain.tracebacks import Raised
from trainwright.findings import Fix
from trainwright.findings.text import printable

# These frames only pass a call or a look-up on.
_RELAY = r"__getattr\w*|\w*call_impl|_?(wrap\w*|inner(_fn?)?|decorate\w*|new_forward|fn)"
# What a class that is in no table, such as a model's own, probably inherits from.
_KIN = {
    r"\wTrainer$": ["Trainer"],
    r"TrainingArguments$": ["TrainingArguments"],
    r"(\wModel|For[A-Z]\w+)$": ["PreTrainedModel", "GenerationMixin"],
    r"\wTokenizer(Fast)?$": ["PreTrainedTokenizerBase", "PreTrainedTokenizer"],
    r"Config$": ["PreTrainedConfig"],
}
_CALL = r"\b(?:(?P<holder>\w+)\.)?(?P<function>\w+)\(\) "


@dataclass(frozen=True)
class _Error:
    text: str
    raised: Raised | None
    stated: Stated

    def said(self, *patterns: str) -> re.Match[str] | None:
        return next(filter(None, (re.search(pattern, self.text) for pattern in patterns)), None)

    @property
    def caller(self) -> str | None:
        """The library that asked for the name; "" for the job's own code, None if not shown."""
        frames = self.raised.frames if self.raised else []
        if self.said("import name|No module"):  # A lazy import's frames come after the real ones.
            frames = [
                f for f in frames if f.function == "<module>" and library_of(f.file)
            ] or frames
        asking = [frame for frame in frames if not re.fullmatch(_RELAY, frame.function)]
        library = library_of(asking[-1].file) if asking else None
        return "pytorch_lightning" if library == "lightning" else library

    def shows(self, word: str) -> bool:
        context = self.raised.context if self.raised else self.text
        word = word.removeprefix("pytorch_")
        return re.search(rf"(?<![A-Za-z\d]){re.escape(word)}(?![A-Za-z])", context) is not None

    def version(self, fact: Fact) -> str:
        found = {version for name, version in self.stated if name == fact.package}
        return found.pop() if len(found) == 1 else ""

    def one_of(self, found: list[Fact]) -> Fact | None:
        """The only fact that the traceback leaves, since a guess among several would mislead."""
        found = [f for f in found if self.shows(f.holder.split(".")[0].strip("()"))] or found
        found = [f for f in found if f.package == self.caller] or found
        found = [f for f in found if self.shows(f.package)] or found
        return found[0] if len({(fact.project, fact.spans) for fact in found}) == 1 else None


def advice(text: str, raised: Raised | None, stated: Stated) -> Fix | None:
    error = _Error(text, raised, stated)
    readings = (_imported, _registered, _attribute, _keyword, _required, _too_many, _undefined)
    fix = next(filter(None, (reading(error) for reading in readings)), None)
    if fix and re.search(r"\blightning[./]pytorch", raised.context if raised else text):
        command = (fix.command or "").replace("pytorch-lightning", "lightning")  # The same code.
        text = fix.text.replace("pytorch-lightning", "lightning")
        return Fix(text.replace("pytorch_lightning", "lightning.pytorch"), command)
    return fix


def _imported(error: _Error) -> Fix | None:
    if not (
        said := error.said(
            r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)",
            r"No module named '?(?P<module>[\w.]+)\.(?P<name>\w+)",
            r"(?<!initialized )module '?(?P<module>[\w.]+)'? has no attribute '?(?P<name>\w+)",
            r"(?s)\A(?=.*cannot import name '?(?P<name>\w+)).*from (?P<module>[\w.]+) import",
            r"Tokenizer class (?P<name>\w+)(?P<module>) does not exist",
            r"Could not import module '(?P<name>\w+)(?P<module>)'. Are this object's",
        )
    ):
        return None
    module = said["module"].replace("lightning.pytorch", "pytorch_lightning") or "transformers"
    found = facts(re.escape(module), said["name"])
    if module == "transformers" and not found:
        found = facts("model class", said["name"])
    if not found or (error.caller == found[0].package and error.said("import name|No module")):
        return None  # A library that cannot import itself is damaged.
    return _needs(found[0], error)


def _registered(error: _Error) -> Fix | None:
    known_type = [r"has model type `([\w-]+)` but Transformers"]
    if error.shows("configuration_auto") or error.caller is None:
        known_type.append(r"KeyError: '([\w-]{5,})'")
    if said := error.said(*known_type):
        found = facts("model_type", said[1])
    elif said := error.said(r"Model architectures \['(\w+)'[^]]*\] are not supported"):
        found = facts("architecture", said[1])
    elif said := error.said(r"'([\w-]+)' is already used by a Transformers config"):
        return next((_predates(fact, error) for fact in facts("model_type", said[1])), None)
    else:
        return None
    return _needs(found[0], error, is_code=False) if found else None


def _attribute(error: _Error) -> Fix | None:
    said = error.said(r"(?<!module )[`'\s]([A-Z]\w+)[`']? (?:object )?has no attribute [`']?(\w+)")
    if not said:
        return None
    kind, name = said.groups()
    found = (error.one_of(facts(holder, name)) for holder in _lineage(kind))
    if not (fact := next(filter(None, found), None)):
        return None
    is_compound = re.search(r"[a-z\d][A-Z]", kind) or kind == "Tensor"
    is_kin = fact.holder != kind and not bases(kind)  # Only its name says what it inherits.
    if is_kin:
        is_apt = error.caller is None and is_compound and ("_" in name or "For" in kind)
    else:
        is_apt = is_compound or "_" in name
    if not (is_apt or error.shows(fact.package)):
        return None
    if is_kin and fact.is_new and error.caller is None and not error.version(fact):
        first = fact.spans[-1][0]
        text = f"{fact.label} came with {fact.project} {first}. Upgrade one that is older; if yours"
        return Fix(f"{text} is not, this class predates it:", _before(fact))
    if error.caller == fact.package and not is_kin:
        return None  # If a library's own object lacks it, it has only not been set yet.
    return _predates(fact, error) if _asks(fact, error) else _needs(fact, error)


def _keyword(error: _Error) -> Fix | None:
    if not (said := error.said(_CALL + r"got an unexpected keyword argument '(?P<name>\w+)'")):
        return None
    fact, is_override = _parameter(said, said["name"], error)
    if fact and said["function"] != "__init__" and (is_override or _asks(fact, error)):
        return _predates(fact, error)
    return _needs(fact, error) if fact else None


def _required(error: _Error) -> Fix | None:
    if not (said := error.said(_CALL + r"missing \d+ required \S+ arguments?: '(?P<name>\w+)'")):
        return None
    fact, is_override = _parameter(said, said["name"] + "!", error)
    if not fact or is_override:
        return None
    return _predates(fact, error) if fact.is_new else None


def _too_many(error: _Error) -> Fix | None:
    """An override of a method to which its library now passes more."""
    said = error.said(_CALL + r"takes [\w ]+ positional arguments? but")
    if not (said and said["holder"]) or said["function"] in ("__init__", "forward"):
        return None
    for holder in _lineage(said["holder"]):
        found = facts(rf"{holder}\.{said['function']}\(\)", r"\w+")
        callers = () if holder == said["holder"] else (None,)
        added = [f for f in found if f.is_new and error.caller in (*callers, f.package)]
        if len({fact.spans for fact in added}) == 1:
            return _predates(added[0], error)
    return None


def _undefined(error: _Error) -> Fix | None:
    """A library leaves a name unset when it cannot import it from another."""
    said = error.said(r"name '(?=\w*[a-z][A-Z_])(\w{10,})' is not defined")
    found = facts(r"[a-z_]+(?:\.utils)?", said[1]) if said and error.caller != "" else []
    if len({f.project for f in found}) != 1 or not found[0].is_new:
        return None
    if (fact := found[0]).package == error.caller:
        return None
    text = (
        f"`{fact.name}` is {fact.project}'s, from {fact.spans[-1][0]}; see that it imports after:"
    )
    return Fix(text, _install(fact))


def _parameter(call: re.Match[str], name: str, error: _Error) -> tuple[Fact | None, bool]:
    """What is known of it, and whether only through a method that the one called overrides."""
    holder, function = call["holder"], call["function"]
    if not holder:  # Before 3.10, Python names no class.
        fact = error.one_of(facts(rf"(?:\w+\.)?{function}\(\)", name))
        if fact and function in ("__init__", "forward", "__call__"):
            is_named = error.shows(fact.holder.split(".")[0])
            is_named |= function == "__init__" and error.caller == fact.package
            return fact if is_named or re.search(r"\w_\w+_\w", name) else None, False
        is_distinct = "_" in function + name or (fact and error.shows(fact.package))
        return fact if is_distinct else None, False
    if function == "__init__":  # Only a dataclass has bases here.
        holders = _lineage(f"{holder}.__init__()")
    else:
        holders = (f"{base}.{function}()" for base in _lineage(holder))
    for place, found in enumerate(holders):
        if fact := error.one_of(facts(re.escape(found), name)):
            return fact, place > 0 and function != "__init__"
    return None, False


def _lineage(name: str) -> Iterator[str]:
    found = [name]
    for holder in found:
        yield holder
        kin = (base for ending, kind in _KIN.items() if re.search(ending, holder) for base in kind)
        found += [base for base in bases(holder) or kin if base not in found]


def _asks(fact: Fact, error: _Error) -> bool:
    """Whether the library is new enough, and wants the name of code that is not."""
    version = error.version(fact)
    return fact.is_new and (fact.holds_in(version) if version else error.caller == fact.package)


def _needs(fact: Fact, error: _Error, *, is_code: bool = True) -> Fix | None:
    """The code wants a release that has the name."""
    version, caller = error.version(fact), error.caller
    if version and fact.holds_in(version):
        return None
    has = " and ".join(
        f"from {first} to {last}"
        if first and last
        else f"from {first}"
        if first
        else f"up to {last}"
        for first, last in fact.spans
    )
    text = f"{fact.project} has {fact.label} {has}"
    text += f", and the log states {printable(version)}" if version else ""
    text += f" (the latest has `{fact.moved_to}.{fact.name}`)" if fact.moved_to else ""
    if not is_code:
        return Fix(f"{text}:", _install(fact))
    other_way = "change the code that uses it"
    if caller and caller != fact.package:
        age = "an older" if fact.is_new else "another" if fact.spans[-1][0] else "a newer"
        other_way = f"use {age} {printable(caller)}, which asks for it"
    return Fix(f"{text}; {other_way}, or install such a release:", _install(fact))


def _predates(fact: Fact, error: _Error) -> Fix | None:
    """The code wants a release from before the name."""
    first, version = fact.spans[-1][0], error.version(fact)
    if not first or (version and not fact.holds_in(version)):
        return None
    text = f"{fact.label} came with {fact.project} {first}, and this code was written before that"
    return Fix(f"{text}; update the code or its package, or:", _before(fact))


def _before(fact: Fact) -> str:
    return f"pip install '{fact.project}<{fact.spans[-1][0]}'"


def _install(fact: Fact) -> str:
    first, last = fact.spans[-1]
    following = re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), last)
    bounds = ",".join(filter(None, (first and f">={first}", last and f"<{following}")))
    return f"pip install '{fact.project}{bounds}'"
