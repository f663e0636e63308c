"""Where to go with an error that has no fixes of its own: its words, its library, its tracker."""

from __future__ import annotations

import re
import sys
from itertools import filterfalse, islice

from trainwright.explain.libraries import TRACKERS, library_of
from trainwright.explain.patterns import compiled
from trainwright.explain.tracebacks import Frame, Raised
from trainwright.findings import Fix
from trainwright.findings.text import format_list, mask_secrets, printable

_MOST_SENTENCES, _LONGEST_ADVICE, _MOST_WORDS, _MOST_LIBRARIES = 2, 400, 12, 3

# These are compiled when an error first needs them.
_CLASS = r"^[\w.()]+: *"
_SENTENCE_END = r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?])\s+|\n(?=\s*(?-i:[A-Z])|\s*[-*] )"
_ORDERS = (
    r"(try|consider|use|set|pass|call|run|install|reinstall|upgrade|update|downgrade|add|remove"
    r"|enable|disable|increase|decrease|reduce|lower|specify|provide|switch|ensure|make sure|check"
    r"|verify|wrap|convert|move|delete|choose|avoid|turn|define|load|either)"
)
_ADVISES = (
    rf"(^\W*|[,;:] +| - ){_ORDERS} (?!failed|of\b|to \w+ failed|is\b|was\b|has\b|\(|=)"
    r"|\b(please|did you forget|hint(?=:)|(to|can) (fix|solve|resolve|avoid|prevent) (this|it)"
    r"|work ?around|(may|might|can|should) help|(is|we) recommend\w*"
    r"|(must|should|ha(s|ve) to|needs? to) be (set|used|specified|provided|passed|\w+abled)"
    r"|you (should|must|need to|have to|(may|might) (want|need)|(can|could)(?!'t| ?not| only)))\b"
)
# What libraries add to every error, whatever mends it.
_BOILERPLATE = (
    r"TORCH_LOGS|TORCHDYNAMO_VERBOSE|suppress_errors|CUDA_LAUNCH_BLOCKING|AMD_SERIALIZE_KERNEL"
    r"|TORCH_USE_\w+_DSA|HYDRA_FULL_ERROR|NCCL_DEBUG|\breport\b|\b(file|open|submit|raise) an? "
    r"(\w+ )?(issue|bug|feature)|\bplease (see|refer|track|visit)\b|\b(logs?|trace\w*) (above|for)"
    r"|config\.verbose"
)
_FROM_A_MODULE = r"(module named|module|import name \S+ from) '(?P<name>\w+)['.]"
# A word that holds a path, an address, a masked secret, a number or a hash; `fp16` is none.
_PARTICULAR = r"[/\\@]|\*\*\*|(?<![a-z\d])\d|\d[a-z]+\d|\d{3}"


def advice_in(message: str) -> Fix | None:
    """The sentences in which an error's message says what to do."""
    text = compiled(_CLASS).sub("", message)
    sentences = (" ".join(part.split()) for part in compiled(_SENTENCE_END).split(text))
    advising = (
        sentence
        for sentence in sentences
        if compiled(_ADVISES).search(sentence) and not compiled(_BOILERPLATE).search(sentence)
    )
    if not (advice := " ".join(islice(dict.fromkeys(advising), _MOST_SENTENCES))):
        return None
    advice = mask_secrets(printable(advice))
    shown = advice if len(advice) <= _LONGEST_ADVICE else f"{advice[:_LONGEST_ADVICE]}..."
    return Fix(f'the message itself advises: "{shown}"')


def raiser(raised: Raised | None, message: str) -> tuple[str, Frame | None]:
    """The library that raised an error, or "", and its innermost frame."""
    for frame in reversed(raised.frames if raised else ()):
        if library := library_of(frame.file):
            return library, frame
        if raised and frame is raised.user_frame:
            break
    named = re.findall(r"(?<![\w./])(\w+)(?=\.\w|' has no)", message)
    return next(filter(TRACKERS.__contains__, named), ""), None


def other_versions(raised: Raised | None, message: str) -> Fix:
    """What mends most errors inside a library. The fault is as often in those that called it."""
    callers = (library_of(frame.file) for frame in reversed(raised.frames if raised else ()))
    known = (name for name in callers if name in TRACKERS and name != "ray")  # It only relays.
    names = [*filter(None, dict.fromkeys((raiser(raised, message)[0], *known)))][:_MOST_LIBRARIES]
    return Fix(
        f"if this code runs for others, suspect the versions: upgrade "
        f"{printable(format_list(names)) if names else 'the libraries'} with the calling code, or "
        "go back to the releases that the project pins"
    )


def hiding(message: str, raised: Raised | None) -> Fix | None:
    """Where Python found a file of the job's in place of a library, or the reverse."""
    if not (said := compiled(_FROM_A_MODULE).search(message)):
        return None
    name = said["name"]
    if name not in TRACKERS and name not in sys.stdlib_module_names:
        return None
    frames = raised.frames if raised else ()
    files = [*re.findall(r"\((\S+\.py)\)", message), *(frame.file for frame in frames)]
    ending = rf"(^|/){name}(\.py|/__init__\.py)$" if name == "datasets" else rf"(^|/){name}\.py$"
    for file in (file.replace("\\", "/") for file in files):
        is_installed = re.search(r"(?i)-packages/|/lib(64)?/", file) or library_of(file)
        if re.search(ending, file) and not is_installed:
            own = mask_secrets(printable(file.removesuffix("/__init__.py")))
            return Fix(f"rename your own {own}: Python imports it in place of the package `{name}`")
    if f"'{name}' is not a package" in message:
        return Fix(f"rename your own {name}.py: Python imports it in place of the package")
    return None


def search(message: str, library: str) -> Fix | None:
    """A link to others' reports, with nothing in it that is particular to this job."""
    from urllib.parse import quote_plus

    parts = mask_secrets(printable(message)).split()
    general = " ".join(filterfalse(compiled(_PARTICULAR).search, parts))
    if not (words := re.findall(r"[^\W\d][\w.']*\w|\w", general)[:_MOST_WORDS]):
        return None
    words[0] = words[0].rpartition(".")[2]  # Reports quote a class with or without its module.
    if repository := TRACKERS.get(library):
        address = f"https://github.com/{repository}/issues?q={quote_plus(' '.join(words))}"
        return Fix(f"see what mended it for others, in the tracker of {library}:", address)
    query = quote_plus(" ".join([library, *words]).strip())
    return Fix("see what mended it for others:", f"https://github.com/search?type=issues&q={query}")
