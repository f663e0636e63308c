"""From a log's events to its root cause, with no I/O.

A rank's own error comes first. Without one, what was merely printed before the end may explain it.
Last, the rest of the log may choose between the causes that the failure could have.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from trainwright.explain import blame, exits, hangs, leads
from trainwright.explain.events import LAST_WORDS, Event, read_error_line, read_piece
from trainwright.explain.lines import Line
from trainwright.explain.log import Log
from trainwright.explain.patterns import lazy
from trainwright.explain.progress import NAN_LOSS, Progress
from trainwright.explain.rule import Role
from trainwright.explain.rules import STACKS
from trainwright.explain.verdict import Verdict, cleaned, quote, restated
from trainwright.findings import Finding, Fix, Report
from trainwright.findings.text import format_duration

_STILL_CONNECTING = 40  # Lines between the ranks' last word on connecting and a stop.
_MAPS_DATA = lazy(r"\A\S*(indexed_dataset|memmap|datasets/table)")  # The innermost frame.
_EXTERNAL = "terminated-externally"
_BEFORE_NAN = Fix("stop at the first loss that is not finite: this error may only follow from it")
_LAST_RUN = Fix("if this crash is from an earlier run, explain the last run's output alone")
_WHOLE_OUTPUT = Fix("give the whole output of the job, with its traceback if it has one")
_ONCE_TRAINED = {
    "network-interface": ("node-lost", hangs.OTHER_LOGS),
    "rendezvous-unreachable": ("node-lost", hangs.OTHER_LOGS),
    "launch-env-missing": (
        "user-exception",
        Fix("see whether that line runs after `destroy_process_group`, or on one process"),
    ),
}

_NEAR = 40  # Lines between a printed message and the failure that it can explain.
_NEXT_TO = 3  # The same, for a message that healthy jobs print too.
_TRAILING = 6  # Lines of a banner, or of a shell, that can follow a job's last words.
_STOPS_A_START = lazy(r"CUDA initialization|NCCL WARN|fork: retry|: fatal error: ")
_OF_WORK_LEFT_UNDONE = lazy(r"\bNoneType\b|^UnboundLocalError")
_BEFORE_IT = Fix("mend the error printed just before: this one may only follow from it")
_OF_A_MISSING_RANK = ("rendezvous-unreachable", "rank-exited-early")


def judge(log: Log) -> Report:
    if log.verdicts:
        return Report.of(restated(finding, log.job.platform) for finding in log.verdicts)
    if verdict := root_cause(log) or _cut_out(log):
        return Report.of(verdict.findings(log.job.platform, log.job.versions))
    fragments = [progress.fragment for progress in log.progress.values()]
    if not log.events and all(fragments) and (line := next(iter(fragments), None)):
        return Report.of([_too_little(line)])
    return Report.of(map(_survived, islice(_crashes(log), 1)))


def root_cause(log: Log) -> Verdict | None:
    """None if the job did not fail."""
    blame.assign_ranks(log)
    failures = [event for event in log.events if event.is_fatal and not event.survived]
    aftermath = [event for event in failures if event.rule.role is Role.AFTERMATH]
    if own := blame.own_failures(failures, log):
        verdict = _stopped(own[0], log) if own[0].is_stop else _failed(own[0], own, log)
    elif aftermath:
        verdict = _earlier_crash(log) or _before_aftermath(log, aftermath)
    elif failures:
        verdict = _before_exit(log, failures)
    elif unsure := _before_silence(log) or _crash_before_its_steps(log) or _last_words(log):
        verdict = unsure
    else:
        return None
    verdict = _with_clues(_timed(verdict, log), log)
    return blame.with_ranks(verdict, log, own, aftermath)


def _failed(first: Event, own: list[Event], log: Log) -> Verdict:
    def kind(event: Event) -> str:
        return event.summary.partition(":")[0] if event.is_unknown else event.rule.cause

    alike = [e for e in own if kind(e) == kind(first) and e.is_vague <= first.is_vague]
    verdict = Verdict.of(first, [] if first.rule is STACKS else alike)  # All ranks dump theirs.
    if first.rule.cause == "collective-mismatch":
        return replace(verdict, ranks=hangs.odd_ones_out(alike) or verdict.ranks)
    nan = log.progress[first.line.source].nan
    feeds_on_nan = first.is_unknown or first.rule.cause == "device-assert"
    if nan and feeds_on_nan and nan.line.number <= first.line.number:
        return replace(verdict.in_doubt(_BEFORE_NAN, "nan-loss"), events=(first, nan, *alike))
    if first.rule is exits.BUS_ERROR and any(_MAPS_DATA.search(d.context) for d in log.dumps):
        return replace(verdict, suspects=("data-corrupt", "shm-exhausted", "disk-full"))
    if first.rule is exits.BUS_ERROR and log.job.uses_shm:
        summary = "killed by SIGBUS while it used shared memory, as happens when /dev/shm is full"
        return Verdict(
            ("shm-exhausted",), "likely", summary, (first,), ranks=verdict.ranks, is_own=True
        )
    return _before_bug(log, first, verdict) if first.is_unknown else verdict


def _stopped(stop: Event, log: Log) -> Verdict:
    """A job that is stopped with no recent sign of life may have been stopped for hanging."""
    verdict, progress = (
        Verdict.of(stop, [stop] if stop.exit else []),
        log.progress[stop.line.source],
    )
    in_doubt = verdict.in_doubt(hangs.WATCH)
    if progress.connecting and stop.line.number - progress.connecting.number <= _STILL_CONNECTING:
        hang = hangs.judge_silence(log, progress.connecting)
        return replace(hang, suspects=(*hang.suspects[:3], _EXTERNAL), events=(stop,))
    if silence := progress.clock.silence_before(stop.line):
        summary = f"{verdict.summary}, but it had printed nothing for {format_duration(silence)}"
        return replace(in_doubt, suspects=("rank-stalled", _EXTERNAL), summary=summary)
    if stop.is_bare_stop and not progress.steps:
        return replace(in_doubt, suspects=(_EXTERNAL, "rank-stalled"))
    return verdict


def _earlier_crash(log: Log) -> Verdict | None:
    """Where the nodes' logs were joined in one file, a crash seems to be followed by progress."""
    for event in _crashes(log):
        if event.survived and not log.progress[event.line.source].has_restarted:
            return Verdict.of(event).in_doubt(_LAST_RUN)
    return None


def _crash_before_its_steps(log: Log) -> Verdict | None:
    """Standard output is buffered, or was added after standard error, and never finishes."""
    for event in _crashes(log):
        progress, frame = log.progress[event.line.source], event.raised and event.raised.user_frame
        is_the_jobs = frame and frame.file != "<string>" and not event.steps
        if is_the_jobs and not (progress.has_finished or progress.has_relaunched):
            return Verdict.of(event).in_doubt(_LAST_RUN)
    return None


def _timed(verdict: Verdict, log: Log) -> Verdict:
    """What keeps a job from starting is seldom what ends one that has trained."""
    if verdict.suspects[0] in _ONCE_TRAINED and verdict.events:
        event, (cause, step) = verdict.events[0], _ONCE_TRAINED[verdict.suspects[0]]
        if event.steps > 1 and log.progress[event.line.source].has_trained:
            return verdict.in_doubt(step, cause)
    return verdict


def _crashes(log: Log) -> Iterator[Event]:
    for event in log.events:
        is_crash = event.raised and event.raised.is_uncaught
        if is_crash and event.rule.role in (Role.ERROR, Role.FATAL, Role.GUESS):
            yield event


def _survived(crash: Event) -> Finding:
    summary = cleaned(f"the job went on after an earlier failure: {crash.summary}")
    return Finding(crash.rule.cause, summary, "note", evidence=(quote(crash.line),))


def _too_little(line: Line) -> Finding:
    """A few words that no rule knows may be a piece of an error, and show no healthy job."""
    summary = "this is too little to judge: it shows no known error, and no progress either"
    fixes = tuple(filter(None, (_WHOLE_OUTPUT, leads.search(line.text, ""))))
    return Finding("not-checked", summary, "warning", evidence=(quote(line),), fixes=fixes)


def _before_aftermath(log: Log, aftermath: list[Event]) -> Verdict:
    """The rank that the others missed may have printed its error, and not raised it."""
    verdict, first = hangs.judge_aftermath(log, aftermath), aftermath[0]
    if verdict.confidence != "possible" and verdict.suspects[0] not in _OF_A_MISSING_RANK:
        return verdict
    ends = [event.line for event in log.events if event.exit and event.order < first.order]
    for printed in reversed(_printed_errors(log)):
        if printed.is_warning or printed.is_vague or not _precedes(printed.line, first.line, _NEAR):
            continue
        is_last_word = any(_precedes(printed.line, end, _NEXT_TO) for end in ends)
        if is_last_word or not printed.is_common:
            told = replace(Verdict.of(printed), events=(printed, first)).at_most_likely()
            if is_last_word or "NCCL WARN" in printed.line.text:
                return told
            return replace(told, suspects=verdict.suspects).in_doubt(
                hangs.OTHER_LOGS, printed.rule.cause
            )
    return verdict


def _before_bug(log: Log, bug: Event, verdict: Verdict) -> Verdict:
    """Code that prints an error and goes on soon trips over the value that it never got."""
    if bug.raised and _OF_WORK_LEFT_UNDONE.search(bug.line.text):
        for printed in reversed(_printed_errors(log)):
            is_near = _precedes(printed.line, bug.raised.start, _TRAILING)
            if is_near and printed.steps == bug.steps and not printed.is_unknown:
                verdict = replace(verdict, suspects=("user-exception",), events=(bug, printed))
                return verdict.in_doubt(_BEFORE_IT, printed.rule.cause)
    return verdict


def _precedes(line: Line, other: Line, reach: int) -> bool:
    return line.source == other.source and 0 <= other.number - line.number <= reach


def _before_exit(log: Log, failures: list[Event]) -> Verdict:
    """The job failed with no error of its own: look at what was printed before."""
    first = failures[0]
    candidates = [
        event
        for event in _printed_errors(log)
        if event.raised
        or not event.is_warning
        or _STOPS_A_START.search(event.line.text)
        or (not event.is_common and _precedes(event.line, first.line, _NEXT_TO))
    ]
    if candidates and first.rule is not NAN_LOSS:
        printed = candidates[-1]
        verdict = replace(Verdict.of(printed), events=(printed, first))
        reach = _NEXT_TO if printed.is_common and not printed.raised else _NEAR
        if abs(first.line.number - printed.line.number) > reach or printed.is_warning:
            return verdict.in_doubt(hangs.OTHER_LOGS)
        return verdict.at_most_likely()
    if nan := next((event for event in failures if event.rule is NAN_LOSS), None):
        return replace(Verdict.of(nan, []), confidence="proven" if nan is first else "likely")
    survived = [event for event in log.events if event.raised and event.is_fatal and event.survived]
    if survived and survived[-1].rule.role is Role.ERROR:  # The steps after it were other ranks'.
        return Verdict.of(survived[-1]).in_doubt(hangs.OTHER_LOGS)
    verdict = Verdict.of(first, [event for event in failures if event.rule is exits.FAILED])
    guess = _guessed(log.progress[first.line.source], first.line.number)
    return replace(guess, ranks=guess.ranks or verdict.ranks) if guess else verdict


def _guessed(progress: Progress, end: int) -> Verdict | None:
    """From the words of the last errors that were printed before line `end`."""
    lines = (line for line in reversed(progress.error_lines) if 0 <= end - line.number <= _NEAR)
    errors = [event for event in map(read_error_line, lines) if event.rule is not LAST_WORDS]
    return _suggested(errors[0]) if errors else None


def _suggested(error: Event) -> Verdict:
    suspects = tuple(dict.fromkeys((error.rule.cause, "unknown-failure")))
    return replace(Verdict.of(error, []), suspects=suspects, confidence="possible")


def _last_words(log: Log) -> Verdict | None:
    """A log that ends with an error shows no recovery from it."""
    if any(progress.has_finished for progress in log.progress.values()):
        return None
    for progress in log.progress.values():
        if last := progress.last_error:
            if last is progress.fragment and (error := read_piece(last)):
                return _suggested(error)
            return _guessed(progress, progress.last_number) or _suggested(read_error_line(last))
    return None


def _cut_out(log: Log) -> Verdict | None:
    """A few lines with an error and no progress were pasted to show that error."""
    if any(progress.has_finished or progress.steps for progress in log.progress.values()):
        return None
    for progress in log.progress.values():
        if progress.is_excerpt and progress.quoted:
            return _suggested(read_error_line(progress.quoted))
        if (line := progress.fragment) and len(log.progress) == 1 and (error := read_piece(line)):
            return _suggested(error)
    for event in log.events:  # Python goes on after these, but nothing shows that the job did.
        raised, is_excerpt = event.raised, log.progress[event.line.source].is_excerpt
        is_aside = raised and (
            raised.is_in_thread or (raised.is_in_destructor and not event.is_unknown)
        )
        if is_aside and is_excerpt and event.rule.role is not Role.NOISE:
            return Verdict.of(event).in_doubt(event.rule.step)
    return None


def _before_silence(log: Log) -> Verdict | None:
    """No failure, but no step either: the log may still show what kept the job from starting."""
    if any(progress.has_trained or progress.has_finished for progress in log.progress.values()):
        return None
    for event in _printed_errors(log):
        if _STOPS_A_START.search(event.line.text) and not event.is_common:
            return Verdict.of(event).at_most_likely()
    for event in log.events:
        is_last = log.progress[event.line.source].ends_with(event.line, _TRAILING)
        if is_last and event.rule.role is Role.HINT and event.rule.cause == "gpu-arch-unsupported":
            return Verdict.of(event, []).at_most_likely()  # Its first kernel will fail.
    for progress in log.progress.values():
        if progress.connecting and progress.ends_with(progress.connecting, _TRAILING):
            return hangs.judge_silence(log, progress.connecting)
    return None


def _printed_errors(log: Log) -> list[Event]:
    """The messages that did not end the job by themselves, and that no progress followed."""
    return [
        event
        for event in log.events
        if event.rule.role in (Role.ERROR, Role.FATAL) and not (event.survived or event.is_fatal)
    ]


def _with_clues(verdict: Verdict, log: Log) -> Verdict:
    """The verdict as it stands once any line that shows one of its suspects is weighed."""
    is_open = verdict.confidence == "possible"
    causes = {*verdict.alternatives, *(verdict.suspects if is_open else ())} - {"user-exception"}
    clues = [e for e in log.events if e.rule.cause in causes and _is_clue(e, verdict)]
    if not (clue := min(clues, key=_weight, default=None)):
        return verdict
    is_weak = clue.is_vague or (clue.is_warning and clue.rule.role is not Role.HINT)
    if is_open and is_weak and "user-exception" not in verdict.suspects:
        return replace(verdict, events=(*verdict.events, clue)).in_doubt(
            verdict.fix, clue.rule.cause
        )
    return replace(
        Verdict.of(clue),
        confidence=clue.confidence if clue.is_fatal else "likely",
        events=(clue, *verdict.events),
        ranks=clue.ranks if clue.is_fatal and clue.ranks else verdict.ranks,
    )


def _is_clue(event: Event, verdict: Verdict) -> bool:
    if event.exit or any(event is e for e in verdict.events):
        return False
    if event.rule.role is Role.AFTERMATH:  # A refused connection only reorders the suspects.
        is_refusal = event.rule.cause == "network-interface" and event.is_vague
        return is_refusal and verdict.is_own and verdict.events[0].is_vague
    if event.raised and _follows_a_stop(event, verdict):
        return False
    is_faint = event.is_warning or event.rule.role is Role.HINT
    if is_faint and verdict.confidence != "possible" and verdict.events[0].exit:
        return False
    if event.rule.role is Role.HINT:
        return True
    return not (event.survived or event.is_vague or event.is_unknown or event.is_bare_stop)


def _follows_a_stop(event: Event, verdict: Verdict) -> bool:
    stops = (stop for stop in verdict.events if stop.is_stop)
    return any(s.line.source == event.line.source and s.order < event.order for s in stops)


def _weight(clue: Event) -> tuple[bool, bool, bool, int]:
    is_hint = clue.rule.role is Role.HINT
    return not clue.is_fatal, is_hint or clue.is_warning, clue.is_vague, clue.order
