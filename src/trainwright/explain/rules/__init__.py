"""The known messages. Where several rules match one error, the first in `RULES` is its reading.

`libraries/` has a file for each library, whose messages have fixes of their own. `general/` has the
messages that many programs share, for which their cause's fixes are the right ones.
"""

from pathlib import Path

from trainwright.explain.rule import Role, Rule, parse

_FOLDER = Path(__file__).parent


def _general(*names: str) -> list[Rule]:
    paths = (_FOLDER / "general" / f"{name}.rules" for name in names)
    return [rule for path in paths for rule in parse(path.read_text("utf-8"))]


def _generality(path: Path) -> tuple[bool, bool, str]:
    """A library's reading of an error goes before that of the libraries it is built on."""
    return path.stem.partition("-")[0] == "torch", path.stem == "transformers", path.stem


OF_LIBRARIES = [
    rule
    for path in sorted((_FOLDER / "libraries").glob("*.rules"), key=_generality)
    for rule in parse(path.read_text("utf-8"), path.stem)
]
COMMON = _general("common")
FAMILIES = [rule for rule in OF_LIBRARIES if rule.role is Role.GUESS]
LEFTOVERS = _general("leftovers")
SHAPES = _general("shapes")
_SURE = [rule for rule in OF_LIBRARIES if rule.confidence != "possible"]
RULES = (
    *_general("noise"),
    *(rule for rule in _SURE if rule.cause == "gpu-oom"),
    *_general("limits"),  # What ran out also explains what a library then made of it.
    *(rule for rule in _SURE if rule.cause != "gpu-oom"),
    *_general("fabric", "launch", "install", "ranks", "files", "aftermath"),
    *(r for r in OF_LIBRARIES if r.confidence == "possible" and r.role is not Role.GUESS),
    *_general("symptoms"),
    *COMMON,
    *_general("mistakes"),
)

_NAMED = {rule.name: rule for rule in RULES}
NO_GROUP, STACKS, TIMED_OUT = _NAMED["no-group"], _NAMED["stacks"], _NAMED["timed-out"]
