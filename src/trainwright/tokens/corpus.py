"""A source's records as tokens on disk, made once and shared by the dry run, ranks and resumes.

An entry of the cache is named after the preprocessed records themselves, not after files or code,
so it cannot go stale. Its tokens are a Megatron pair, which is read in pieces and never held.
"""

from __future__ import annotations

import json
import random
import traceback
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainwright.config.schema import Data, Source
from trainwright.data.formats.megatron import MegatronDataset, MegatronWriter
from trainwright.findings import TrainwrightError
from trainwright.findings.notices import progress
from trainwright.findings.text import did_you_mean, excerpt
from trainwright.sources.files import format_of
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.records.columnar import JsonMap
from trainwright.tokens.cache import cached
from trainwright.tokens.chat import Rendering, allowing
from trainwright.tokens.conventions import flag_against, honour, with_integers
from trainwright.tokens.encode import Encoded, Encoder
from trainwright.tokens.example import Tokens
from trainwright.tokens.layouts import (
    IN_CELLS,
    KNOWN_COLUMNS,
    BadRecord,
    Chat,
    Columns,
    Record,
    Row,
    Templated,
    Transcript,
    columns_of,
    document,
    is_empty,
    recognise,
)
from trainwright.tokens.preferences import are_preferences, sides
from trainwright.tokens.preprocess import BUILT_IN, Watched, load_preprocess

_FREE_MAPS = ("tool_calls", "function_call", "tools", "functions", "chat_template_kwargs")
_format_of = lru_cache(maxsize=1)(format_of)

_FORMAT = 7
_MOST_UNKNOWN = 0.01  # Of the characters.
_FORMAT_1_FIELDS = {
    "Chat": ("layout", "messages", "tools"),
    "Pair": ("layout", "prompt", "response", "system", "plain_prompt"),
    "Tokenized": ("pieces", "layout"),
    "Document": ("text", "layout"),
}
_CHARACTERS_AT_ONCE = 1 << 19


class Rows:
    """Each iteration reads the source again, and gives `(row, file, line)`."""

    def __init__(
        self,
        source: Source,
        read: Callable[[], Iterator[Any]],
        name: str,
        data: Data,
        *,
        import_paths: Sequence[str] = (),
        as_text: bool = False,
        side: int | None = None,
    ) -> None:
        """`read` gives the source's records, and what its reader leaves out.

        Of preference pairs, `side` 0 takes the chosen answers and 1 the rejected.
        """
        self._side = side
        self.source, self.name, self._read, self._as_text = source, name, read, as_text
        is_plain = data.prompt_style == "plain"
        built_in = source.path if is_plain and source.path in BUILT_IN else None
        self._spec = source.preprocess or built_in
        self._preprocess = load_preprocess(self._spec, import_paths)
        self._dtype, self._leave_out = data.token_dtype or "int64", data.leave_out
        self.left_out = Account()  # By the latest iteration.
        self.is_corrected = False
        """Whether a row that was read is other than `bare` gives it."""

    def __iter__(self) -> Iterator[tuple[Row, str, int]]:
        return (each[1:] for each in self._with_fields())

    def fields(self) -> Iterator[Record]:
        """The preprocessed records that give a row."""
        for fields, _, file, _ in self._with_fields():
            yield self._unpadded(fields) if self._is_columnar(file) else fields

    def holds_pairs(self) -> bool:
        """By the first record that tells."""
        return are_preferences(fields for fields, *_ in self._records(Account()))

    def _with_fields(self) -> Iterator[tuple[Record, Row, str, int]]:
        self.left_out = Account()
        for fields, unread, file, line in self._records(self.left_out):
            left_out: list[LeftOut] = []
            row = None
            with self.checking(file, line, left_out.append):
                row = self._row(fields, unread, file, left_out)
            for entry in left_out:
                self.left_out.add(entry._replace(example=f"{file}:{line}"))
            if row is not None:
                yield fields, row, file, line

    @contextmanager
    def checking(self, file: str, line: int, leave: Callable[[LeftOut], None]) -> Iterator[None]:
        """Refuse a record that cannot be trained on, or `leave` it out if the config says so."""
        try:
            yield
        except BadRecord as problem:
            if "records" not in self._leave_out:
                raise TrainwrightError(
                    f"the record at {file}:{line} {problem}",
                    cause="input-invalid",
                    fix=f"{problem.fix}; or skip such records with "
                    + allowing("records", self._leave_out),
                ) from None
            leave(LeftOut("records", 1, f"each {excerpt(str(problem), 200)}", f"{file}:{line}"))

    def bare(self) -> Iterator[Row]:
        """Each record's layout alone, by which a data state of format 1 knows it."""
        for fields, _, file, _ in self._records(Account()):
            with suppress(BadRecord):
                yield self._bare(Columns(fields), in_cells=_format_of(file) == "csv")

    def _records(self, account: Account) -> Iterator[tuple[Record, list[str], str, int]]:
        """Preprocessed, each with the columns that preprocessing did not read."""
        with _same_random_numbers():
            for item in self._read():
                if isinstance(item, LeftOut):
                    account.add(item)
                    continue
                record, file, line = item
                if self._spec is None:
                    yield record, [], file, line
                    continue
                with self.checking(file, line, account.add):
                    fields = self._preprocessed(watched := Watched(record))
                    unread = {} if fields is watched else watched.unread
                    yield fields, [k for k, v in unread.items() if not is_empty(v)], file, line

    def _row(
        self, fields: Record, unread: list[str], file: str, left_out: list[LeftOut]
    ) -> Row | None:
        kind = _format_of(file)
        if is_columnar := self._is_columnar(file):
            fields = self._unpadded(fields)
        columns = Columns(fields)
        if key := flag_against(columns, as_text=self._as_text):
            self.is_corrected = True
            left_out.append(LeftOut("records", 1, f"their `{key}` is false or 0", ""))
            return None
        if self._side is None:
            bare = self._bare(columns)
        elif (both := sides(columns))[0] == both[1]:
            left_out.append(LeftOut("records", 1, "their two answers are the same", ""))
            return None
        else:
            bare = both[self._side]
        row = honour(bare, columns, self._dtype, left_out)
        if is_columnar and isinstance(row, Chat) and row.tools:
            row = with_integers(row)
        self.is_corrected |= row != bare or (row.layout == IN_CELLS and kind != "csv")
        for names, why in (
            (unread, "preprocessing does not read it"),
            (columns.unused(), f"the layout `{row.layout}` has no use for it"),
        ):
            for name in names:
                left_out.append(LeftOut(f"values of the column {str(name)[:40]!r}", 1, why, ""))
        return row

    def _is_columnar(self, file: str) -> bool:
        return self.source.format == "datasets" or _format_of(file) in ("parquet", "arrow")

    def _bare(self, columns: Columns, in_cells: bool = True) -> Row:
        if self._as_text:
            return document(columns)
        return recognise(columns, self._dtype, in_cells=in_cells)

    def _unpadded(self, value: Any, is_free: bool = False) -> Any:
        """In a column of maps, Arrow gives each the keys of all the others, as nulls."""
        if isinstance(value, JsonMap):
            return value
        if isinstance(value, datetime) and is_free:  # Its JSON reader takes such text for a time.
            return value.isoformat().removesuffix("T00:00:00")
        if isinstance(value, list) and value and isinstance(value[0], tuple) and is_free:
            value, self.is_corrected = dict(value), True  # Its own type for maps.
        if isinstance(value, list) and value and isinstance(value[0], Mapping | list | datetime):
            return [self._unpadded(item, is_free) for item in value]
        if not isinstance(value, Mapping):
            return value
        kept = {key: item for key, item in value.items() if item is not None or not is_free}
        self.is_corrected |= len(kept) < len(value)
        return {k: self._unpadded(v, is_free or k in _FREE_MAPS) for k, v in kept.items()}

    def _preprocessed(self, record: Record) -> Record:
        try:
            result = self._preprocess(record)
        except Exception as error:
            if isinstance(error, KeyError) and error.args and error.args[0] not in record:
                raise BadRecord(
                    f"has no {error}, which preprocessing asks for: {columns_of(record)}"
                    + did_you_mean(str(error.args[0]), map(str, record)),
                    fix="mend the record, or the preprocessing",
                ) from None
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise BadRecord(
                f"made preprocessing raise {type(error).__name__}: {error} "
                f"(at {place.filename}:{place.lineno})",
                fix="mend the record, or the preprocessing",
            ) from None
        if not isinstance(result, Mapping):
            raise BadRecord(
                f"made preprocessing return {type(result).__name__}",
                fix="have the function return a dict with `prompt` and `response`, or `messages`",
            )
        return result


def wanted_columns(source: Source) -> tuple[str, ...]:
    """They find a table's header, and take its spelling, which a user's function may rely on."""
    if isinstance(source.preprocess, Mapping):
        return tuple(source.preprocess.values())
    return KNOWN_COLUMNS if source.preprocess is None else ("text",)


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """A function that picks a wording at random must give all ranks and passes the same data."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Corpus:
    """Sequences of marked tokens. A record gives one, or several, or none."""

    digest: str
    """Changes whenever the tokens or their marks do."""
    left_out: list[LeftOut]
    is_corrected: bool
    """Whether a run whose data state has format 1 made other rows or tokens of these records."""
    extends_template: bool
    """Whether a record holds what the chat template has no place for."""

    def __init__(self, rows: Rows, encoder: Encoder) -> None:
        self.rows, self.encoder = rows, encoder
        self.layouts: dict[str, None] = {}
        self.uses_template = self.has_transcripts = False
        self._files: list[tuple[int, str]] = []  # Each with the number of its first record.
        self._lines = array("q")
        content = self._survey()
        self._open(cached(f"{_FORMAT} {content} {encoder.fingerprint}", self._build))
        if self.uses_template and "strftime_now" in encoder.choices:
            # The template writes the date, and tomorrow this is still the same data.
            self.digest = xxhash.xxh3_128_hexdigest(f"{content} {encoder.choices}".encode())

    @cached_property
    def format_1_digest(self) -> str:
        """What a data state of format 1 knows the records by. It reads them again."""
        digest = xxhash.xxh3_128()
        for row in self.rows.bare():
            kind = type(row).__name__
            fields = (f"{name}={getattr(row, name)!r}" for name in _FORMAT_1_FIELDS[kind])
            digest.update(f"{kind}({', '.join(fields)})".encode())
        return digest.hexdigest()

    @property
    def num_records(self) -> int:
        return len(self._lines)

    def name(self, sequence: int) -> str:
        return self.place(int(self.records[sequence]))

    def marked(self, sequence: int) -> Tokens:
        return self.dataset.tokens(int(self._starts[sequence]), int(self.lengths[sequence]))

    def pick(self, records: Sequence[int]) -> list[Row]:
        """These records, read again."""
        head = islice(self.rows, max(records, default=-1) + 1)
        return [row for number, (row, _, _) in enumerate(head) if number in records]

    def place(self, record: int) -> str:
        _, file = self._files[bisect_right(self._files, record, key=itemgetter(0)) - 1]
        return f"{file}:{self._lines[record]}"

    def _survey(self) -> str:
        """Check every record, note where it is, and return a hash of what they all say."""
        digest = xxhash.xxh3_128()
        for row, file, line in self.rows:
            if not self._files or file != self._files[-1][1]:
                self._files.append((len(self._lines), file))
            self._lines.append(line)
            self.layouts[row.layout] = None
            self.uses_template = self.uses_template or isinstance(
                self.encoder.styled(row), Chat | Templated
            )
            self.has_transcripts |= isinstance(row, Transcript)
            digest.update(repr([*vars(row).values()]).encode())
        return digest.hexdigest()

    def _open(self, folder: Path) -> None:
        with np.load(folder / "sequences.npz") as sequences:
            self.records, self.loss_tokens = sequences["records"], sequences["loss_tokens"]
        self.dataset = MegatronDataset(folder / "tokens")
        self.lengths = self.dataset.lengths(0, len(self.dataset))
        self._starts = self.dataset.starts(0, len(self.dataset))
        summary = json.loads((folder / "summary.json").read_text())
        self.digest, self.extends_template = summary["digest"], summary["is_extended"]
        self.is_corrected = self.rows.is_corrected or summary["is_corrected"]
        account = Account(self.rows.left_out)
        for what, count, why, records in summary["left_out"]:
            places = (self.place(int(record)) for record in records.split(", "))
            account.add(LeftOut(what, count, why, ", ".join(places)))
        self.left_out = list(account)

    def _build(self, folder: Path) -> None:
        records, loss_tokens, summary = array("q"), array("q"), _Summary()
        label = f"tokenizing {self.rows.name}"
        with (
            closing(MegatronWriter(folder / "tokens", np.int32)) as writer,
            progress(label) as show,
        ):
            for record, encoded in enumerate(self._encoded()):
                trained = list(map(count_trained, encoded.sequences))
                summary.add(record, encoded, trained)
                for marked in encoded.sequences:
                    writer.write(marked)
                    records.append(record)
                loss_tokens.extend(trained)
                show(record / self.num_records, f"{record:,} of {self.num_records:,} records")
            self._require_known(summary)
            writer.finish()
        np.savez(folder / "sequences.npz", records=records, loss_tokens=loss_tokens)
        (folder / "summary.json").write_text(summary.as_json())

    def _require_known(self, summary: _Summary) -> None:
        share, allowed = summary.unknown / max(summary.characters, 1), self.encoder.leave_out
        if share > _MOST_UNKNOWN and "characters" not in allowed:
            raise TrainwrightError(
                f"the tokenizer has no token for {share:.0%} of the characters of "
                f"{self.rows.name}, as at {self.place(summary.worst[1])}",
                cause="input-invalid",
                fix="choose a model whose tokenizer knows this text, or train without them: "
                + allowing("characters", allowed),
            )

    def _encoded(self) -> Iterator[Encoded]:
        pending: list[tuple[Row, Rendering]] = []
        characters = 0
        for row, file, line in self.rows:
            row, rendering = self.encoder.styled(row), Rendering()
            with self.rows.checking(file, line, rendering.left_out.append):
                rendering = self.encoder.render(row)
            pending.append((row, rendering))
            # A record costs something even when it has no text.
            characters += 256 + rendering.characters
            if characters > _CHARACTERS_AT_ONCE:
                yield from self.encoder.encode(pending)
                pending, characters = [], 0
        yield from self.encoder.encode(pending)


class _Summary:
    """What is learned while tokenizing. A record goes by its number, since its file may move."""

    def __init__(self) -> None:
        self._digest, self._account = xxhash.xxh3_128(), Account()
        self._is_extended = self._is_corrected = False
        self.characters = self.unknown = 0
        self.worst = (0, 0)
        """The most unknown characters in a record, and its number."""

    def add(self, record: int, encoded: Encoded, trained: list[int]) -> None:
        sequences, rendering, unknown = encoded
        self._digest.update(repr([len(marked) for marked in sequences]).encode())
        for marked in sequences:
            self._digest.update(marked.astype("<i4").tobytes())
        self._is_extended |= rendering.is_extended
        self._is_corrected |= rendering.is_corrected
        self.characters += rendering.characters
        self.unknown += unknown
        if unknown > self.worst[0]:
            self.worst = unknown, record
        rendering.leave("characters", "the tokenizer has no token for them", unknown)
        if not (any(trained) or any(entry.what == "records" for entry in rendering.left_out)):
            rendering.leave(
                "records", "their text, prompt or answers are empty or not to be trained"
            )
        for entry in rendering.left_out:
            self._account.add(entry._replace(example=str(record)))

    def as_json(self) -> str:
        flags = {"is_extended": self._is_extended, "is_corrected": self._is_corrected}
        return json.dumps(
            {"digest": self._digest.hexdigest(), "left_out": list(self._account), **flags}
        )


def count_trained(marked: Tokens) -> int:
    """Nothing predicts the first token, so it does not count."""
    return int(np.count_nonzero(marked[1:] >= 0))
