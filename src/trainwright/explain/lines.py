"""Turn a line as it was stored into the lines that were printed, and tell who printed each."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from trainwright.explain.patterns import lazy

LONGEST = 2000
MOST_RANKS = 10**5

_ESCAPES = lazy(r"(?:\x1b|#033|\ufffd|\^\[)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*\x07?|\ufeff|\0")
_JSON_MESSAGE = lazy(
    r'"(?:log|@?message|msg|textPayload|line|py_callstack)" ?: ?("(?:[^"\\]|\\.)*")'
)
_QUOTED_BREAK = lazy(r"\\n(?=\s*File \\?\"|[\w.]*(?:Error|Exception)\b|Traceback )")
_TIME = r"(?P<stamp>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_HOST = r"(?=[\w.]*[\d-]|(?:localhost|master|worker):)[a-z\d][a-z\d_.-]*(?<!\.py|\.so|\.sh)"
_PREFIXES = {
    "torch": r" *\[rank ?(?P<rank>\d{1,7})\]: ?",
    "torchrun --tee": r"\[(?:default|trainer|worker)(?P<local>\d{1,4})\]:",
    "Open MPI": r"\[\d+,(?:mpirank:)?(?P<mpi>\d{1,7})(?:,[\w-]+)?\] ?<std(?:out|err)>:",
    "MPICH": r"\[(?P<hydra>\d{1,3})\] ",
    "srun --label": r" {0,4}(?P<srun>\d{1,5}):(?: |$)",
    "Ray": r"(?P<ray>\([\w.]+ pid=\d+[^)]{0,80}\)) ",
    "vLLM": r"(?P<error>ERROR) \d\d-\d\d [\d:]{8} \[?[\w./]+:\d+\](?: |$)",
    "SkyPilot": r"(?P<sky>\(\w+, rank=\d+, pid=\d+[^)]{0,40}\)) ",
    "TorchX": r"(?P<replica>\w+/\d+ \[\d{1,4}\]):",
    "Determined": r"[\da-f]{8} (?:\[rank=(?P<slot>\d{1,7})\] )?\|\| ",
    "kubectl --prefix": r"(?P<pod>\[pod/[^]]+\]) ",
    "Compose": r"(?P<service>[\w.-]+[-_]\d+) +\| ",
    "pdsh": rf"(?P<host>{_HOST}):(?: |$)",
    "collectors": rf"(?:[\w/.-]+ )?\[?{_TIME}\]?(?: std(?:out|err) [FP])?(?:[\t, ]|$)",
    "syslog": r"[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d \S+ [\w.-]+(?:\[\d+\])?: ",
    "CloudWatch": r"\d{13}[,\t]\"?| *\| ",
    "Markdown": r"> |`{1,3}",
}
_PREFIX = lazy("|".join(_PREFIXES.values()))
_TASKS = ("local", "mpi", "srun", "hydra", "slot")
_TAGS = ("ray", "sky", "replica", "pod", "service")
# What a forum or a web console makes of a pasted log.
_RETYPED = str.maketrans("\xa0\u201c\u201d\u2018\u2019", " \"\"''")
_ENTITY = lazy(r"&(?:quot|lt|gt|#39|#x27);")
_JSON_LINE = lazy(r'\s*("(?:[^"\\]|\\.)*"),?\s*')  # Of a notebook's output.

_HEADER = r"Traceback \(most recent call last\)"
_FRAME = r"File \"[^\"]+\", line \d"
_EXCEPTION = r"(?:[a-z_][\w]*\.){0,8}(?:[A-Z]\w{0,40})?(?:Error|Exception): "
# What follows puts back the line breaks that a paste lost, or that ranks wrote over.
_LINE_END = lazy(r"[\n\r]|#015")

# srun's, pdsh's or Open MPI's label, where it cannot be the start of the line.
_INNER_LABEL = lazy(
    rf"\S +(\d{{1,5}}: |[a-z][\w.]{{0,30}}[\d-][\w.-]{{0,30}}: |\[[\w,:-]{{3,40}}\]<stderr>:)"
    rf" *(?:{_HEADER}|{_FRAME})"
)
_START = lazy(
    r"(?<=\S)\s*(?=\[(?:rank|default)\d+\]:)"
    r"|(?<=\(most recent call last\):)(?=\s*\S)(?! \(RANK )"
    rf"|(?<=[\w)\]^~.>}}])(?<!Original)(?<!Inner)\s*(?={_HEADER})"
    rf"|(?<=[\w)\]^~.'\"(,])(?<!\d\])(?=\s{{1,4}}{_FRAME})"
)
_SWALLOWS_ITS_ERROR = lazy(rf"\s*(?:{_HEADER}|{_FRAME}).*\s{_EXCEPTION}")
_QUOTES_A_FRAME = lazy(rf"\s*{_EXCEPTION}(?!.*(?:{_HEADER}|\[rank\d|\s{_EXCEPTION})).*{_FRAME}")
# These also occur within lines, so they count only in text that is known to be joined.
_LOOSE_START = lazy(
    rf"(?<![:\s])(?<!raise)(?<!Caught)\s+(?={_EXCEPTION})|(?<=[)^])(?={_EXCEPTION})"
    rf"|(?<=[a-z)]:)(?<!Error:)(?<!what\(\):)(?<!Exception:)\s+(?={_EXCEPTION}|{_HEADER})"
    r"|(?<![:\s*])(?<!\bAT)\s+(?=\[?[IWE]\d{4} \d\d:\d\d|\[?\d{4}-\d\d-\d\d[ T]\d\d:"
    r"|\S+:\d+:\d+ \[\d+\] |\[[IWE]\d* [^]]{0,80}\.cpp:|\S+\.cu:\d+: "
    r"|(?:WARNING|ERROR|INFO|srun|slurmstepd):|(?:host|rank) +: "
    r"|(?:exitcode|error_file|traceback) *: "
    r"|During handling of|The above exception|Exception ignored|terminate called|Root Cause"
    r"|-{5,}(?:Begin|End) |Global rank \d|(?i:step|iter|iteration|epoch)[ =:]+\d|\{'loss')"
)


@dataclass(frozen=True, slots=True)
class Line:
    text: str  # Without its prefixes.
    source: str
    number: int
    rank: int | None = None
    task: int | None = None  # The launcher's label: the rank, unless the task is a launcher too.
    is_local: bool = False  # The label is torchrun's, so the task is a rank.
    stamp: str = ""
    host: str | None = None
    tag: str = ""  # Any other prefix that tells one writer from another.
    is_error: bool = False  # A prefix called it one.

    @property
    def writer(self) -> tuple[object, ...]:
        return self.rank, self.task, self.host, self.tag


def printed_lines(stored: bytes, source: str, number: int) -> Iterator[Line]:
    text = _unwrapped(stored.decode("utf-8", "replace"))
    text = _ESCAPES.sub("", text).translate(_RETYPED).replace("#011", "\t")
    for part, is_joined in _split_at_ends(text):
        label, rest = _without_prefixes(part)
        has_own_labels = "[rank" in rest  # Then a piece with none is the launcher's.
        for piece in _split_at_starts(rest, is_joined=is_joined or len(rest) > LONGEST):
            own_label, body = _without_prefixes(piece)
            if body := body.rstrip(" \t`"):
                yield _line(_shortened(body), source, number, label | own_label)
            if has_own_labels:
                label.pop("rank", None)


def _unwrapped(text: str) -> str:
    """The output within JSON records, a web page or a quoted traceback."""
    if _ENTITY.search(text):
        import html  # Its table of entities is slow to load.

        return html.unescape(text)
    whole = _JSON_LINE.fullmatch(text)
    messages = [whole[1]] if whole else _JSON_MESSAGE.findall(text)
    if len(messages) > 2 or (messages and text.lstrip().startswith(("{", '"', "[{"))):
        with suppress(ValueError):
            return "\n".join(map(json.loads, messages))
    return text.replace("\\n", "\n").replace('\\"', '"') if _QUOTED_BREAK.search(text) else text


def _without_prefixes(text: str) -> tuple[dict[str, str], str]:
    label: dict[str, str] = {}
    start = 0
    while (prefix := _PREFIX.match(text, start)) and start < LONGEST:
        if prefix.lastgroup:
            label[prefix.lastgroup] = prefix[prefix.lastgroup]
        start = prefix.end()
    return label, text[start:]


def _line(text: str, source: str, number: int, label: dict[str, str]) -> Line:
    task = next(filter(None, map(label.get, _TASKS)), None)
    return Line(
        text,
        source,
        number,
        rank=int(label["rank"]) if "rank" in label else None,
        task=int(task) if task else None,
        is_local="local" in label,
        stamp=label.get("stamp", ""),
        host=label.get("host"),
        tag=next(filter(None, map(label.get, _TAGS)), ""),
        is_error="error" in label,
    )


def _shortened(text: str) -> str:
    """Both ends, without the words that the cuts go through: half a token is not masked."""
    if len(text) <= LONGEST:
        return text
    head, tail = text[: LONGEST // 2], text[-LONGEST // 2 :]
    return f"{head.rpartition(' ')[0] or head} ... {tail.partition(' ')[2] or tail}"


def _split_at_ends(text: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it had been joined to others."""
    for line in _LINE_END.split(text):
        inner = 'File "' in line and line.count("Traceback") + line.count('File "') > 1
        if inner and (label := _INNER_LABEL.search(line)):
            yield from ((part, True) for part in re.split(rf" (?={_any_like(label[1])})", line))
        else:
            yield line, False


def _split_at_starts(text: str, *, is_joined: bool) -> list[str]:
    has_structure = "]:" in text or "Traceback" in text or 'File "' in text
    if _QUOTES_A_FRAME.match(text):
        return [text]
    pieces = _START.split(text) if has_structure else [text]
    is_joined |= len(pieces) > 2 or ("exitcode" in text and "host " in text)
    if is_joined or (has_structure and any(map(_SWALLOWS_ITS_ERROR.match, pieces))):
        return [part for piece in pieces for part in _LOOSE_START.split(piece)]
    return pieces


def _any_like(label: str) -> str:
    """A pattern for the labels of the other ranks or hosts."""
    pattern = re.sub(r"\d+", r"\\d+", re.escape(label)).replace("stderr", "std(?:out|err)")
    return re.sub(r"(?<=-)[a-z](?=:)", "[a-z]", pattern)
