"""The loop: documents are read in batches, tokenized on threads and taken in order.

So the number of workers changes no byte. Threads suffice because tokenizers and compressors release
the GIL. They need no shared memory, no pipes, and leave no orphan.
"""

from __future__ import annotations

import os
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainwright.findings import Evidence, TrainwrightError
from trainwright.findings.notices import progress
from trainwright.findings.text import counted, did_you_mean, format_list
from trainwright.prepare.encoder import Encoder, without_tokenizer_threads
from trainwright.prepare.recipe import Recipe
from trainwright.prepare.sinks import FULL, MdsSink, MegatronSink, Sink
from trainwright.prepare.splits import Output, Pass, outputs_of
from trainwright.prepare.workspace import SOURCE_CHANGED, CannotResumeError, Workspace
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.parts import Part
from trainwright.sources.records.json import kind_of
from trainwright.sources.records.model import (
    TEXT_FLAGS,
    BadRecord,
    Passage,
    Reading,
    Record,
    empty_record,
    find_surrogate,
    unused_column,
)
from trainwright.sources.records.text import PASSAGE, passages
from trainwright.sources.splits import VALIDATION
from trainwright.storage.hashing import fingerprint
from trainwright.tokens.conventions import flag

_BATCH_CHARACTERS = 1 << 18
_BATCH_ITEMS = 1 << 11
_OF_FINETUNING = ("messages", "conversations", "prompt", "instruction")
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Its fractional part, in 64 bits.

Item = Passage | BadRecord | LeftOut

# Between saves, in seconds. Within these, saving takes its share of the time.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_SHARE_OF_TIME_FOR_SAVES = 0.02
_SKIPPED_EXAMPLES = 5
_COUNT = attrgetter("count")

#: The sinks for documents that are kept, and for those that are held out.
Sides = tuple[list[Sink], list[Sink]]


@dataclass
class Cursor:
    """`items` of part number `part` are read, and `checksum` is theirs."""

    part: int = 0
    items: int = 0
    checksum: int = 0
    documents: int = 0


@dataclass
class Batch:
    """Items, each with whether it is held out. `error` is what ended the reading after them."""

    items: list[tuple[Item, bool]] = field(default_factory=list)
    end: Cursor = field(default_factory=Cursor)
    share_read: float | None = None
    is_last: bool = False
    error: TrainwrightError | None = None


class Feed:
    """The documents of one pass, from any point that an earlier run reached."""

    def __init__(self, recipe: Recipe, current: Pass, start: Cursor, scratch: Path) -> None:
        self._parts, self._holdout = current.parts, current.holdout
        self._divides_files, self._keeps_empty = current.divides_files, recipe.keep_empty
        self._cursor, self._scratch = replace(start), scratch
        self._reading = Reading((recipe.text_key,), True, recipe.encoding, recipe.sample_by)
        self._bytes_before = list(accumulate((part.size for part in self._parts), initial=0))
        # The batch's records by their columns: an entry for each value would halve the speed.
        self._records: defaultdict[tuple[str, ...], list[tuple[str, int]]] = defaultdict(list)

    def batches(self) -> Iterator[Batch]:
        """An error waits its turn: reading runs ahead, and the outputs may be full before it."""
        batch, characters = Batch(), 0
        try:
            for item in self._items():
                batch.items.append((item, is_held_out(self._cursor.documents, self._holdout)))
                if isinstance(item, Passage):
                    characters += len(item.text)
                    self._cursor.documents += item.last
                if characters >= _BATCH_CHARACTERS or len(batch.items) >= _BATCH_ITEMS:
                    yield self._closed(batch)
                    batch, characters = Batch(), 0
            batch.is_last = True
        except TrainwrightError as error:
            batch.error = error
        yield self._closed(batch)

    def _closed(self, batch: Batch) -> Batch:
        for columns, places in self._records.items():
            example = "{}:{}".format(*places[0])
            unused = (name for name in columns if name not in self._reading.columns)
            batch.items += ((unused_column(name, len(places), example), False) for name in unused)
        self._records.clear()
        batch.end = replace(self._cursor)
        number = self._cursor.part
        if total := self._bytes_before[-1]:
            read = self._bytes_before[number] + self._parts[number].bytes_read()
            batch.share_read = read / total
        elif len(self._parts) > 1:
            batch.share_read = number / len(self._parts)
        return batch

    def _items(self) -> Iterator[Item]:
        cursor, start = self._cursor, replace(self._cursor)
        if start.part >= len(self._parts):
            raise CannotResumeError(SOURCE_CHANGED)
        for number in range(start.part, len(self._parts)):
            cursor.part, cursor.items, cursor.checksum = number, 0, 0
            items = self._counted(self._passages(self._parts[number]))
            if number == start.part:
                for _ in islice(items, start.items):
                    pass
                self._records.clear()
                if cursor != start:
                    raise CannotResumeError(SOURCE_CHANGED)
            yield from items

    def _counted(self, items: Iterator[Item]) -> Iterator[Item]:
        cursor = self._cursor
        for item in items:
            text = item.text if isinstance(item, Passage) else ascii(item)
            cursor.items += 1
            cursor.checksum = zlib.crc32(text.encode(), cursor.checksum + 1)
            yield item

    def _passages(self, part: Part) -> Iterator[Item]:
        (key,) = self._reading.columns
        for item in part.read(self._reading, self._scratch):
            if not isinstance(item, Record):
                if not (self._divides_files and isinstance(item, Passage)):
                    yield item
                elif item.text:
                    yield Passage(item.text)
            elif isinstance(text := _text_of(item, key), BadRecord):
                yield text
            elif not (text or self._keeps_empty):
                yield empty_record(item.file, item.line)
            elif len(item.fields) > 1 and (mark := _mark_against(item)):
                yield LeftOut(
                    "records", 1, f"their `{mark}` is false or 0", "{}:{}".format(*item[1:])
                )
            else:
                if len(item.fields) > 1:
                    self._records[tuple(item.fields)].append(item[1:])
                if len(text) <= PASSAGE:
                    yield Passage(text)
                else:
                    yield from passages([text])


def is_held_out(document: int, share: float) -> bool:
    """Multiples of the golden ratio give the share almost exactly, and have no period."""
    return document * _GOLDEN_RATIO % 2**64 < share * 2**64


def _mark_against(record: Record) -> str | None:
    for key in TEXT_FLAGS:
        if key in record.fields and flag(key, record.fields[key]) is False:
            return key
    return None


def _text_of(record: Record, key: str) -> str | BadRecord:
    fields, file, line = record
    text = fields.get(key)
    if isinstance(text, str):
        if find_surrogate(text) is None:
            return text
        return BadRecord(file, line, f"{key!r} has half of a surrogate pair, which is not text")
    if key in fields:
        return BadRecord(file, line, f"{key!r} is {kind_of(text)}, not a string")
    names = [name[:40] for name in islice(fields, 12)]
    problem = f"the record has no {key!r} (it has {format_list(map(repr, names)) or 'nothing'})"
    fix = "name the field that holds the text with --text-key, or mend that record"
    if not fields.keys().isdisjoint(_OF_FINETUNING):
        fix = f"for chats and prompts, give --task finetune and no --concat-tokens. Otherwise {fix}"
    return BadRecord(file, line, problem + did_you_mean(key, names), fix)


@dataclass
class State:
    """What is saved. `files` is set, sink by sink, once only publishing remains."""

    settings: str
    seconds: float = 0
    current_pass: int = 0
    cursor: dict[str, int] = field(default_factory=dict)
    finished_parts: str | None = None
    sinks: list[dict[str, Any]] = field(default_factory=list)
    skipped: int = 0
    first_skipped: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    files: list[list[str]] = field(default_factory=list)

    def account(self) -> Account:
        return Account(map(LeftOut._make, self.left_out))  # JSON has made lists of them.


@dataclass
class Writing:
    recipe: Recipe
    passes: Sequence[Pass]
    encoder: Encoder
    workspace: Workspace
    megatron_stem: str | None
    show_progress: bool

    def run(self, state: State) -> State:
        if state.finished_parts not in (None, self._finished_parts(state)):
            raise CannotResumeError(SOURCE_CHANGED)
        if state.files:
            return state
        self._state, self._account, self._saved_at = state, state.account(), time.monotonic()
        self._next_save = self._saved_at + _SHORTEST_PAUSE
        self._workers = self.recipe.workers or len(os.sched_getaffinity(0))
        with without_tokenizer_threads(), ExitStack() as stack:
            self._pool = ThreadPoolExecutor(self._workers)
            stack.callback(self._pool.shutdown, cancel_futures=True)
            self._sinks = {
                output: stack.enter_context(closing(self._open_sink(number, output)))
                for number, output in enumerate(outputs_of(self.recipe))
            }
            for current in self.passes[state.current_pass :]:
                self._run_pass(current)
                state.current_pass, state.cursor = state.current_pass + 1, {}
            state.files = [sink.finish() for sink in self._sinks.values()]
            self._save()
        return state

    def _open_sink(self, number: int, output: Output) -> Sink:
        folder, provenance = self.workspace.folder(number), self.encoder.provenance
        saved = self._state.sinks[number] if self._state.sinks else {}
        if self.megatron_stem and provenance:
            return MegatronSink(folder / self.megatron_stem, provenance, output.limit, saved)
        return MdsSink(self.recipe, folder, provenance, self._pool, output.limit, saved)

    def _run_pass(self, current: Pass) -> None:
        sides: Sides = [], []
        for output in current.outputs:
            is_held_out = bool(current.holdout) and output.source_split == VALIDATION
            sides[is_held_out].append(self._sinks[output])
        sinks = sides[False] + sides[True]
        start, scratch = Cursor(**self._state.cursor), self.workspace.folder("downloads")
        batches = Feed(self.recipe, current, start, scratch).batches()
        label = ", ".join(output.folder or "prepare" for output in current.outputs)
        with progress(label, self.show_progress) as update:
            for batch, encoded in self._encoded(batches, sides):
                if self._take(batch, encoded, sides, current.parts[batch.end.part].name):
                    why = "the splits were full before their end"
                    for part in () if batch.is_last else current.parts[batch.end.part :]:
                        self._account.add(LeftOut("files", 1, why, part.name))
                    break
                self._state.cursor = asdict(batch.end)
                update(_share_done(sinks, batch), _counts_so_far(sinks))
                if batch.items and time.monotonic() >= self._next_save:
                    self._save()
        for output in current.outputs:
            self._require_samples(output, bool(current.holdout))
        names = {sink: output.folder or "the dataset" for output, sink in self._sinks.items()}
        for side in filter(None, sides):  # Its other sinks hold the beginning of the longest.
            longest = max(side, key=lambda sink: sink.counts.samples)
            for entry in longest.left_out(names[longest]):
                self._account.add(entry)

    def _encoded(
        self, batches: Iterator[Batch], sides: Sides
    ) -> Iterator[tuple[Batch, Future[dict[int, bytes]]]]:
        waiting: deque[tuple[Batch, Future[dict[int, bytes]]]] = deque()
        for batch in batches:
            wants = [not all(sink.is_full for sink in side) for side in sides]
            waiting.append((batch, self._pool.submit(self._encode, batch, wants)))
            if len(waiting) > 3 * self._workers:
                yield waiting.popleft()
        yield from waiting

    def _encode(self, batch: Batch, wants: list[bool]) -> dict[int, bytes]:
        """By position in the batch, leaving out what no sink would take."""
        passages = {
            position: item
            for position, (item, is_held_out) in enumerate(batch.items)
            if isinstance(item, Passage) and wants[is_held_out]
        }
        return dict(zip(passages, self.encoder(list(passages.values())), strict=True))

    def _take(
        self, batch: Batch, encoding: Future[dict[int, bytes]], sides: Sides, file: str
    ) -> bool:
        """Hand the batch to the sinks, and say whether all of them are full."""
        encoded, sinks = encoding.result(), sides[False] + sides[True]
        for position, (item, is_held_out) in enumerate(batch.items):
            if isinstance(item, Passage):
                is_taken = False
                for sink in sides[is_held_out]:
                    if not sink.is_full:
                        sink.add(encoded[position], item.last)
                        is_taken = True
                if item.last and not is_taken:
                    why = FULL if sides[is_held_out] else "their side of --holdout is not written"
                    self._account.add(LeftOut("documents", 1, why, file))
            elif isinstance(item, LeftOut):
                self._account.add(item)
            elif all(sink.is_full for sink in sinks):
                self._account.add(LeftOut("documents", 1, FULL, file))
            else:
                self._skip(item)
        are_full = all(sink.is_full for sink in sinks)
        if batch.error and not are_full:
            raise batch.error
        return are_full

    def _skip(self, bad: BadRecord) -> None:
        if not self.recipe.skip_bad:
            raise bad.error("; --skip-bad leaves out such records and counts them")
        why = "they are bad, and --skip-bad is given"
        self._account.add(LeftOut("records", 1, why, f"{bad.file}:{bad.line}"))
        self._state.skipped += 1
        if self._state.skipped <= _SKIPPED_EXAMPLES:
            self._state.first_skipped.append(asdict(Evidence(bad.problem, bad.file, bad.line)))

    def _save(self) -> None:
        state, began = self._state, time.monotonic()
        state.seconds += began - self._saved_at
        state.sinks = [sink.state() for sink in self._sinks.values()]
        state.finished_parts, state.left_out = self._finished_parts(state), list(self._account)
        self.workspace.save(vars(state))
        self._saved_at = time.monotonic()
        pause = (self._saved_at - began) / _SHARE_OF_TIME_FOR_SAVES
        self._next_save = self._saved_at + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        state.sinks = [{"counts": sink["counts"]} for sink in state.sinks]  # The rest is large.

    def _finished_parts(self, state: State) -> str:
        """Names the parts before the cursor's. The feed checks that one by its content."""
        finished = sum(len(done.parts) for done in self.passes[: state.current_pass])
        parts = [part for current in self.passes for part in current.parts]
        stamps = [part.stamp for part in parts[: finished + Cursor(**state.cursor).part]]
        return fingerprint(stamps, [(each.holdout, each.divides_files) for each in self.passes])

    def _require_samples(self, output: Output, is_divided: bool) -> None:
        counts = self._sinks[output].counts
        if counts.samples:
            return
        problem, fix = "it has no document", "check the source"
        if counts.documents:
            problem = f"its {counted(counts.documents, 'document')} cannot fill one"
            problem += f" of {self.recipe.concat_tokens} tokens"
            fix = "lower --concat-tokens, or add text"
        if is_divided:
            fix += "; or change --holdout, and divide a text file with --sample-by paragraph"
        if self._state.skipped:
            first = "{source}:{line}: {text}".format(**self._state.first_skipped[0])
            problem += f" ({counted(self._state.skipped, 'bad record')}; {first})"
        elif not counts.documents and (most := max(self._account, key=_COUNT, default=None)):
            problem += f" (left out {most})"
        name = f"the split {output.folder}" if output.folder else "the dataset"
        raise TrainwrightError(
            f"{name} would have no sample: {problem}", cause="input-invalid", fix=fix
        )


def _share_done(sinks: Sequence[Sink], batch: Batch) -> float | None:
    if not all(sink.limit for sink in sinks):
        return batch.share_read
    filled = min(sink.counts.samples / (sink.limit or 1) for sink in sinks)
    return max(filled, batch.share_read or 0)


def _counts_so_far(sinks: Sequence[Sink]) -> str:
    tokens = sum(sink.counts.tokens for sink in sinks)
    samples = counted(sum(sink.counts.samples for sink in sinks), "sample")
    return f"{samples}, {counted(tokens, 'token')}" if tokens else samples
