from pathlib import Path

import pytest

from tests.support import REPOSITORY
from trainwright.explain import exits, explain, is_aftermath, pages, progress
from trainwright.explain.guesses import GUESSES
from trainwright.explain.log import Log
from trainwright.explain.patterns import Patterns, compiled, literal_words
from trainwright.explain.rule import Role, parse
from trainwright.explain.rules import OF_LIBRARIES, RULES
from trainwright.explain.verdict import Verdict
from trainwright.findings import Fix
from trainwright.findings.catalogue import CAUSES

ALL_RULES = (
    *RULES,
    *GUESSES,
    *dict.fromkeys(exits.BY_SIGNAL.values()),
    exits.FAILED,
    progress.NAN_LOSS,
)


@pytest.fixture(autouse=True)
def without_exact_fixes(monkeypatch):
    """They go with any rule's own, and test_drift.py has them."""
    monkeypatch.setattr(Verdict, "_exact_fix", lambda *_: None)


def each(rules):
    return pytest.mark.parametrize(
        "rule", rules, ids=lambda rule: f"{rule.cause}: {rule.example.splitlines()[-1][:40]}"
    )


@each([rule for rule in ALL_RULES if rule.role is not Role.NOISE])
def test_a_rule_is_the_reading_of_its_example(rule):
    log = Log()
    log.read([rule.example.encode()], "log")
    assert [event.rule for event in log.events] == [rule]


@each([rule for rule in ALL_RULES if rule.role in (Role.ERROR, Role.FATAL, Role.GUESS)])
def test_an_example_alone_gives_its_cause(rule):
    first = explain(rule.example).findings[0]
    assert first.cause == rule.cause
    assert first.confidence == "possible" or rule.confidence != "possible"


@each([rule for rule in RULES if rule.role in (Role.HINT, Role.NOISE)])
def test_hints_and_noise_are_no_failure(rule):
    assert explain(f"step 1 loss 3.2\n{rule.example}").status == "ok"


@each([rule for rule in RULES if rule.role is Role.AFTERMATH])
def test_aftermath_is_known_as_such(rule):
    assert is_aftermath(rule.example)


@each((*RULES, *GUESSES))
def test_a_message_that_the_job_survived_is_no_failure(rule):
    went_on = "step 1 loss 3.2\nstep 2 loss 3.1\nTraining complete\n"
    assert explain(f"{rule.example}\n{went_on}").status == "ok"


@each([rule for rule in ALL_RULES if rule.fixes])
def test_a_messages_fixes_replace_its_causes_and_have_a_source(rule):
    first = explain(rule.example).findings[0]
    leads = ("the message", "see what mend", "if this code runs for others, suspect", "many faults")
    own = [fix for fix in first.fixes if not fix.text.startswith(leads)]
    if (rule.cause, *rule.alternatives[:1]) == ("shm-exhausted", "memlock-limit"):
        own = own[-len(rule.fixes) :]  # The platform's way to raise both limits comes first.
    assert (first.why, tuple(own)) == (rule.why, rule.fixes)
    assert rule.sources
    assert all(address.startswith("https://") for address in rule.sources)
    assert f"source: {rule.sources[0]}" in first.notes


def test_every_message_of_a_library_has_advice_of_its_own():
    assert all(rule.says and rule.why and rule.fixes for rule in OF_LIBRARIES)


def test_a_rule_is_read_from_text():
    text = """# A comment.

[gpu-oom] the pool is full
confidence: likely
match: pool is full
example: RuntimeError: pool is full
why: it is
    small
fix: make it larger:
versions: pool 2 or later
command: export POOL=2
"""
    (rule,) = parse(text, "pool")
    assert (rule.library, rule.summary, rule.why) == ("pool", "the pool is full", "it is small")
    assert rule.fixes == (Fix("with pool 2 or later: make it larger:", "export POOL=2"),)


@pytest.mark.parametrize(
    "line", ["fxi: a", "command: a", "role: loud", "no key", "fix: a\nversions: new ones"]
)
def test_a_malformed_rule_is_refused_by_name(line):
    with pytest.raises(ValueError, match="the pool is full"):
        [rule.fixes for rule in parse(f"[gpu-oom] the pool is full\n{line}")]


def test_rules_are_well_formed():
    for rule in ALL_RULES:
        assert rule.confidence in ("proven", "likely", "possible")
        assert {rule.cause, *rule.alternatives} <= CAUSES.keys()
        for pattern in (*rule.patterns, rule.within, rule.unless):
            compiled(pattern)
        assert rule.role is Role.GUESS or all(map(literal_words, rule.patterns))
        is_own_doubt = rule.confidence == "possible" and rule.role in (Role.ERROR, Role.FATAL)
        if is_own_doubt and rule.cause != "unknown-failure":
            assert rule.step or rule.fixes, f"no step decides {rule.example!r}"


@pytest.mark.parametrize(
    ("pattern", "wordings"),
    [
        (r"Too many open files", ["files many open too"]),
        (r"(CUDA|HIP) out of \w+ory", ["cuda of out", "hip of out"]),
        (r"Detected \d+ events?(?! later)", ["detected event", "detected events"]),
        (r"\[Errno (?P<it>2[34])\] bad.word", ["errno"]),
    ],
)
def test_a_pattern_is_indexed_by_the_words_that_every_match_holds(pattern, wordings):
    found = sorted(b" ".join(sorted(words)).decode() for words in literal_words(pattern))
    assert found == wordings


def test_a_pattern_with_no_whole_word_is_refused():
    with pytest.raises(ValueError, match="needs a whole word"):
        Patterns([(r"out of memory|\w+Error", None)])


def test_the_manuals_pages_are_current():
    docs = REPOSITORY / "docs"
    written = {
        path.relative_to(docs).as_posix(): Path(path).read_text(encoding="utf-8")
        for path in (docs / "causes.md", *docs.glob("causes/*"))
    }
    assert written == pages.manual(), "run: python -m trainwright.explain.pages docs"
