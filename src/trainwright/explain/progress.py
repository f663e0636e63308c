"""How far one file's job got, which tells the errors that it survived from those that ended it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto
from itertools import pairwise

from trainwright.explain.events import Event, is_harmless
from trainwright.explain.lines import MOST_RANKS, Line
from trainwright.explain.patterns import Patterns, compiled, lazy
from trainwright.explain.rule import Role, Rule
from trainwright.explain.rules import TIMED_OUT

_OF_TRAINING = r"(?<!val\W)(?<!best\W)(?<!min\W)(?<!max\W)(?<!tion\W)"  # Not of validation.
_SAYS_IT_IS_OVER = (
    r"\b(training|finetuning|fine-tuning|pretraining) (is |has |was )?"
    r"(complete|completed|finished|done|succeeded)\b(?!.*(with error|with exit|fail))",
    r"\b(finished|completed|done) training|worker group successfully finished",
    r"\b(saved (the )?final|final (model|checkpoint) saved)|\bTraining time \d",
)
NOT_PROGRESS = lazy(
    r"^wandb:|\*\*\* STEP|slurmstepd|srun:|Loading (?:checkpoint shards|weights)"
    r"|(?i:\berror:|\bfailed\b)"
)

_DATED = lazy(r"\d{4}-(\d\d)-(\d\d)[T ](\d\d):(\d\d):(\d\d)")
_GLOG = lazy(r"\b[IWE](\d\d)(\d\d) (\d\d):(\d\d):(\d\d)")  # torchrun's, with no year.
_LEAP_YEAR = 2000
_STAMPS_KEPT = 12
_SHORTEST_HANG, _SHORTEST_RELAUNCH = 20 * 60, 10
_UNUSUAL = 5  # Times the longest pause before.
_NEAR = 3  # Lines.

NAN_LOSS = Rule(
    "nan-loss",
    example="{'loss': nan, 'grad_norm': nan, 'learning_rate': 0.0002, 'epoch': 0.31}",
    says="the loss became NaN or infinite, and did not recover",
    role=Role.FATAL,
)

_STEPS_THAT_SHOW_LIFE = 2  # One line of progress may have been waiting in a buffer.
_STEPS_AFTER_AN_EXIT, _STEPS_AFTER_A_CRASH = 5, 100  # So many must be of another run.
_LAST_WORDS = 3  # A message within so many lines of the end is where the job stopped.
_ERROR_LINES_KEPT = 12
_LONGEST_WORDS = 30  # Characters in one or two. Some languages have no spaces.
# Only as a job's last words is a line of this form an error.
_ENDS_BADLY = (
    r"^(?-i:([a-z_]\w*\.)+[A-Z]\w*[a-z]\w*: \S|\[?[EF]\d{4} )"
    r"|^(?-i:(ERROR|FATAL|CRITICAL)\b|Error\b(?! rate))"
    r"|^(?-i:([A-Z]+[a-z]+){2,}): .*\b(not|no|cannot|\w+n't|fail\w*|unable|invalid|timed out|too)\b"
    r"|^(?-i:[\w.]*(Error|Exception|StopIteration)$)"
    r"|^\W*(fatal\b|error:(?! *[\d.]))|\b(check failed:|panicked at)"
    r"|\bprogram will (terminate|exit|abort)"
    # Python's own wordings, which `print(error)` gives without their class.
    r"|' has no attribute '|object has no attribute '|^name '\w+' is not defined"
    r"|got an unexpected keyword argument '"
)
# So is one with these words, where it is all that there is: a message pasted without its class.
_COMPLAINS = (
    r"\b(cannot|can't|could ?n.t|unable to|failed|invalid|mismatch|unsupported|must|expected"
    r"|requires|(not|n't) (be )?(support\w*|implemented|found|defined|match|callable|iterable))\b"
)
# In a short excerpt with no progress, such a line is the failure wherever it stands.
_EXCERPT = 50  # Lines.
_QUOTES_A_FAILURE = (
    r"(?-i:\b[A-Z]\w+Error(: +\S|\(['\"])|\b(CRITICAL|FATAL)[]: |-]+\S+ \w)|\bcheck failed:"
    r"|^(Exception has|Error) occurred|^Error executing job|^loc\(.*\): error:"
    r"|NCCL WARN .*\b(failure|could not|error)\b"
)
_MEASURE = lazy(r"[:=] ?\d+\.\d+%?(\s|$)")
_OF_THE_LAUNCHER = lazy(r"Process \d+ \w+ successfully|worker group finished")
_NAMES_ITS_RANK = lazy(r"(?i)(?:^|\[)(?:global )?rank[ :=]*(\d{1,7})\b")


class Mark(Enum):
    LOSS = auto()
    NAN = auto()
    STEP = auto()
    SLOW_WORK = auto()
    CONNECTING = auto()
    FINISHED = auto()  # The training is over.
    DONE = auto()  # Something is over, perhaps only one stage.
    LAST_LINE = auto()  # A rank's last word, if the job has trained.
    LEAVING = auto()
    LAUNCH = auto()
    RESTART = auto()
    RESUME = auto()
    ERROR = auto()


MARKS = Patterns(
    [
        (
            rf"{_OF_TRAINING}(\b|(train|total|lm|avg|step)_)loss\W{{1,8}}(tensor\()?(nan|inf)\b",
            Mark.NAN,
        ),
        (r"Attempted loss scale: 1(\.0)?, reducing to 1\b", Mark.NAN),
        (r"loss scale: 1\.0 \| grad norm: (nan|inf)\b", Mark.NAN),
        (r"number of nan iterations: +[1-9]\d", Mark.NAN),
        (r"'loss': '?0(\.0)?'?, 'grad_norm': '?nan\b", Mark.NAN),
        (r"(\b|_)loss(/\w+|/\w+/\w+)?\W{1,8}(tensor\()?(?P<n>\d{1,20}\.\d{1,20})", Mark.LOSS),
        (r"\bloss\b[=:] ?(?P<n>\d{1,20})[,\]]", Mark.LOSS),
        (r"(\b|_)(nll|ppl|perplexity|reward)\W{1,4}(?P<n>\d{1,20}\.\d{1,20})", Mark.LOSS),
        (r"(\b|_)(step|iter|iteration|batch|epoch|update)\W{1,12}(?P<n>\d{1,20})\b", Mark.STEP),
        (r"(?P<n>\d{1,20})/\d+ \[[\d:]+<[^]]*\d(it/s|s/it|ba/s)", Mark.STEP),
        (
            r"\b(saving|writing|uploading) (.{0,30} )?(model|checkpoint|weights|state|shards)\b",
            Mark.SLOW_WORK,
        ),
        (r"\b(running tokenizer|tokenizing|tokenising|downloading)\b", Mark.SLOW_WORK),
        (r"\b(building (the )?(index|indices)|running evaluation)\b| examples/s\]", Mark.SLOW_WORK),
        (r"\b(evaluating|generating)\b.*\d/\d+ \[", Mark.SLOW_WORK),
        (r"NCCL INFO (?!.*(Abort|Destroy|Close))|NCCL version \d", Mark.CONNECTING),
        (
            r"\binitializing (torch )?distributed|All distributed processes registered",
            Mark.CONNECTING,
        ),
        (
            r"Waiting in store based barrier|network addresses of .* cannot be retrieved",
            Mark.CONNECTING,
        ),
        (r"Initializing TorchBackend in DeepSpeed|using nccl==\d", Mark.CONNECTING),
        *(
            (pattern, mark)
            for pattern in _SAYS_IT_IS_OVER
            for mark in (Mark.FINISHED, Mark.LAST_LINE)
        ),
        (r"\btrain_runtime\b|Trainer\.fit` stopped: |Reporting training SUCCESS", Mark.FINISHED),
        (r"\bDone\b\W*$|\bexit (code|status)\W{1,3}0\W*$|Destroy COMPLETE", Mark.DONE),
        (r"\b(finished|completed) (in \d|successfully$)", Mark.DONE),
        (r"(^\W*|\brank \d+\W+|\ball )\bdone\b\W*$|Destroy COMPLETE", Mark.LAST_LINE),
        (r"\bearly stop(ping|ped)?\b(?!\W*[_=:]\W*\w+\W*$|.*\b(counter|enabled)\b)", Mark.LEAVING),
        (r"\bstopping early\b", Mark.LEAVING),
        (r"\b(data|dataloader|dataset|iterator) (is )?exhausted\b", Mark.LEAVING),
        (r"\breached (the )?max(imum)?(_| )(steps|iters|epochs|time)\b", Mark.LEAVING),
        (r"\b(ran out of|no more) (data|batches)\b", Mark.LEAVING),
        (r"worker group finished \(\S*SUCCEEDED", Mark.LEAVING),
        (r"Process \d+ exits successfully|Rank \d+ finished successfully", Mark.LEAVING),
        (r"destroy_process_group\(\) was not called before program exit", Mark.LEAVING),
        (r"process group has NOT been destroyed before we destruct", Mark.LEAVING),
        (r"will restart worker group|Restarting worker group|\brequeued\b", Mark.RESTART),
        (
            r"Setting OMP_NUM_THREADS environment variable for each|\[runner\.py:\S+ cmd = ",
            Mark.LAUNCH,
        ),
        (r"\bloading (the )?checkpoint (at|from)\b", Mark.LAUNCH),
        (r"\b(resuming|resumed|restarting|restored) (\w+ )?(from|at)\b", Mark.RESUME),
        (r"\b(error|fatal)\b(:(?! *[\d.])|\]| while)", Mark.ERROR),  # Not an error rate.
        (r"\b(ERROR|FATAL|CRITICAL) +[|-] ", Mark.ERROR),
        (r"\bcheck failed:|^(Exception has|Error) occurred|^Error executing job", Mark.ERROR),
        (r"\bUCX +ERROR\b", Mark.ERROR),
        (r"client socket has failed to connect .*(timed out|No route to)", Mark.CONNECTING),
        (r"NCCL WARN .*\b(failed|failure|unable)\b", Mark.ERROR),
    ]
)


class Clock:
    def __init__(self) -> None:
        self._dated: deque[tuple[datetime, int]] = deque(maxlen=_STAMPS_KEPT)  # With the steps.
        self._latest: datetime | None = None
        self._silence = (0, 0.0)  # The line that ended the last long one, and its seconds.
        self._pause_at = -_NEAR - 1  # The line that ended the last pause.
        self.has_moved_on = False  # The line is later than all before it, so of no parallel node.

    def note(self, line: Line, steps: int) -> None:
        dated = _DATED.search(line.text) or _DATED.search(line.stamp)
        if stamp := dated or _GLOG.search(line.text):
            with suppress(ValueError):
                month, day, hour, minute, second = map(int, stamp.groups())
                time = datetime(_LEAP_YEAR, month, day, hour, minute, second)
                if self._latest and (time - self._latest).total_seconds() >= _SHORTEST_RELAUNCH:
                    self._pause_at = line.number
                self._latest = max(time, self._latest or time)
                if dated:  # The two kinds of stamp may be of different time zones.
                    self._note_silence(time, steps, line.number)
        self.has_moved_on = line.number - self._pause_at <= _NEAR

    def silence_before(self, line: Line) -> float:
        """The seconds for which the job had printed nothing, if that was far longer than usual."""
        number, seconds = self._silence
        return seconds if 0 <= line.number - number <= _NEAR else 0

    def _note_silence(self, time: datetime, steps: int, number: int) -> None:
        self._dated.append((time, steps))
        gaps = [((b - a).total_seconds(), m - n) for (a, n), (b, m) in pairwise(self._dated)]
        if len(gaps) > 1:
            seconds, unstamped_steps = gaps.pop()
            usual_seconds, usual_steps = map(max, zip(*gaps, strict=True))
            is_long = seconds > max(_SHORTEST_HANG, _UNUSUAL * usual_seconds)
            if is_long and unstamped_steps <= _UNUSUAL * (usual_steps + 1):
                self._silence = number, seconds


def _rank_of(line: Line) -> int | None:
    """The rank that a line of progress is about. Without a prefix, that is nearly always 0."""
    if line.rank is None and _OF_THE_LAUNCHER.search(line.text):
        return None
    if line.rank is None and (named := _NAMES_ITS_RANK.search(line.text)):
        return int(named[1]) % MOST_RANKS
    return (line.rank if line.rank is not None else line.task or 0) % MOST_RANKS


class Progress:
    """Follows one file's lines that are part of no traceback."""

    def __init__(self, order: Iterator[int]) -> None:
        self._order = order
        self._numbers: dict[Mark, str] = {}
        self._finished_at = self._done_at = self._restarted_at = -1
        self._launched_at = self._resumed_at = -1
        self.clock = Clock()
        self.steps = 0
        self.has_trained = False
        self.nan: Event | None = None
        self.slow_work: Line | None = None  # Begun since the last step.
        self.exit_lines: dict[int | None, Line] = {}  # By rank: it is done, and no step followed.
        self.connecting: Line | None = None  # The ranks' last word on connecting, if no step came.
        self.error_lines: deque[Line] = deque(
            maxlen=_ERROR_LINES_KEPT
        )  # Lines that speak of an error.
        self._since_last_step: deque[Line] = deque(maxlen=_LAST_WORDS)
        self.quoted: Line | None = None  # An early line that holds an error.
        self.last_number = 0

    @property
    def last_error(self) -> Line | None:
        """An error with which the file ends, though no rule knows it."""
        for line in reversed(self._since_last_step):
            is_pasted = self.last_number <= _LAST_WORDS and compiled(_COMPLAINS).search(line.text)
            is_spoken_of = (is_pasted or line in self.error_lines) and not self.steps
            is_error = is_spoken_of or line.is_error or compiled(_ENDS_BADLY).search(line.text)
            if is_error and self.ends_with(line) and not is_harmless(line):
                return line
        return None

    @property
    def fragment(self) -> Line | None:
        """The last of a file's few lines, if they show neither progress nor anything harmless."""
        lines = self._since_last_step
        is_bare = self.last_number <= _LAST_WORDS and not (self.steps or self.has_finished)
        if not (is_bare and lines) or any(_MEASURE.search(line.text) for line in lines):
            return None
        is_phrase = len(lines[-1].text.split()) > 2 or len(lines[-1].text) > _LONGEST_WORDS
        return lines[-1] if is_phrase and not any(map(is_harmless, lines)) else None

    @property
    def is_excerpt(self) -> bool:
        return self.last_number <= _EXCERPT

    @property
    def has_restarted(self) -> bool:
        return self._restarted_at >= 0

    @property
    def has_finished(self) -> bool:
        return self._ended_at >= 0

    @property
    def has_relaunched(self) -> bool:
        return self._launched_at >= 0 or self.has_restarted

    @property
    def _ended_at(self) -> int:
        return max(self._finished_at, self._done_at)

    def went_on_between(self, first: Event, second: Event) -> bool:
        """Whether the job made progress between the two, or seems to have started again."""
        began_at = max(self._launched_at, self._resumed_at)
        return first.steps < second.steps or first.order < began_at < second.order

    def ends_with(self, line: Line, within: int = _LAST_WORDS) -> bool:
        return self.last_number - line.number < within

    def note(self, line: Line) -> bool:
        """Whether `line` shows progress."""
        before = self.steps
        self.clock.note(line, self.steps)
        marks = dict(MARKS.matches(line.text))
        if Mark.LAUNCH in marks and self.clock.has_moved_on:
            self._launched_at = next(self._order)
        if Mark.RESUME in marks:
            self._resumed_at = next(self._order)
        self._since_last_step.append(line)
        is_quote = line.number <= _EXCERPT and compiled(_QUOTES_A_FAILURE).search(line.text)
        if is_quote and not is_harmless(line):
            self.quoted = line
        if Mark.ERROR in marks or line.is_error:
            self.error_lines.append(line)
        if (
            marks
            and not marks.keys() & {Mark.RESTART, Mark.CONNECTING}
            and NOT_PROGRESS.search(line.text)
        ):
            return False
        if Mark.NAN in marks:
            self.nan = self.nan or Event(NAN_LOSS, line, NAN_LOSS.says, is_fatal=True)
        elif self.nan and self.nan.line.rank == line.rank and Mark.FINISHED not in marks:
            self.nan = None if Mark.LOSS in marks and float(marks[Mark.LOSS]["n"]) else self.nan
        if Mark.SLOW_WORK in marks:
            self.slow_work = None if "100%" in line.text else line
            self.exit_lines.pop(_rank_of(line), None)
        elif mark := next((mark for mark in (Mark.LOSS, Mark.STEP) if mark in marks), None):
            self._advance(mark, marks[mark]["n"], line)
        if Mark.FINISHED in marks:
            self._finished_at = next(self._order)
        if Mark.DONE in marks:
            self._done_at = next(self._order)
        if Mark.LEAVING in marks or (Mark.LAST_LINE in marks and self.has_trained):
            self.exit_lines[_rank_of(line)] = line
        if Mark.RESTART in marks or (Mark.RESUME in marks and self.steps):
            self._restarted_at = next(self._order)
        if Mark.CONNECTING in marks:
            self.connecting = line
        return self.steps > before

    def _advance(self, mark: Mark, number: str, line: Line) -> None:
        """Count a step or a loss that differs from the last: a closing progress bar repeats."""
        previous = self._numbers.get(mark)
        if number != previous:
            self._numbers[mark] = number
            self.steps += 1
            self._since_last_step.clear()
            self.has_trained |= mark is Mark.LOSS or int(number) > int(previous or number)
            self.slow_work, self._done_at = None, -1
            self.exit_lines.pop(_rank_of(line), None)

    def settle(self, events: list[Event], last_number: int) -> None:
        """Mark the events that the job survived, and a printed error that was its last word."""
        self.last_number = last_number
        if any(event.exit and event.steps == self.steps for event in events):
            # Whatever was said to be done, the job then failed.
            self._finished_at = self._done_at = -1
        relaunched_at = self._last_relaunch(events)
        has_failed = any(event.exit and event.order > relaunched_at for event in events)
        for event in events:
            event.survived = event.order < relaunched_at or self._survived(event)
            if has_failed and event.order > max(relaunched_at, self._restarted_at):
                # The late rank prints on until the launcher stops it.
                event.survived &= not (event.rule is TIMED_OUT and event.is_fatal)
            elif self.has_trained and not (event.steps or event.exit or event.is_from_scheduler):
                # Training could not have begun without a rank, so this was some other process.
                event.survived |= self.steps > _STEPS_THAT_SHOW_LIFE
            is_last = self.ends_with(event.line) and event.steps == self.steps
            is_chatter = self.has_finished or (self.has_trained and event.is_common)
            if is_last and event.rule.role is Role.ERROR and not is_chatter:
                event.is_fatal |= not (event.is_warning or event.raised)
        if self.has_trained or self.has_finished:
            self.connecting = None

    def _last_relaunch(self, events: list[Event]) -> int:
        """Where the file's last run begins, if runs were appended to it."""
        starts = [event.order for event in events if event.exit and self._survived(event)]
        if any((e.exit or e.is_stop) and e.order < self._launched_at for e in events):
            starts.append(self._launched_at)
        if any(e.is_stop and not e.exit and e.order < self._resumed_at for e in events):
            starts.append(self._resumed_at)
        return max(starts, default=-1)

    def _survived(self, event: Event) -> bool:
        steps = self.steps - event.steps
        has_moved_on, has_finished = steps >= _STEPS_THAT_SHOW_LIFE, self._ended_at > event.order
        if event.exit or event.is_from_scheduler or (event.raised and event.raised.is_uncaught):
            # Buffered steps, or other ranks', can follow the end, and a script still says "done".
            is_over = has_finished or self._restarted_at > event.order
            enough = _STEPS_AFTER_AN_EXIT if event.exit else _STEPS_AFTER_A_CRASH
            return (has_moved_on and is_over) or steps >= enough
        if event.raised and event.is_fatal:
            is_after_the_end = self.has_trained and self.has_finished and not has_finished
            is_teardown = is_after_the_end and event.is_unknown and not event.raised.user_frame
            return has_moved_on or is_teardown or (has_finished and steps > 0)
        is_teardown = event.is_vague and self.has_finished and not steps
        return has_moved_on or has_finished or (is_teardown and event.rule.role is Role.FATAL)
