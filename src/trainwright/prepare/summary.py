"""What `prepare` wrote, and what it left out."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from trainwright.findings import Evidence, Finding, Report
from trainwright.findings.text import counted, mask_secrets, printable
from trainwright.sources.left_out import LeftOut, as_json


@dataclass(frozen=True)
class Written:
    """`path` is a folder of shards or a Megatron prefix. `tokens` is None for text samples."""

    path: str
    split: str | None
    documents: int
    samples: int
    tokens: int | None

    def __str__(self) -> str:
        tokens = "" if self.tokens is None else f", {counted(self.tokens, 'token')}"
        return (
            f"wrote {mask_secrets(printable(self.path))}: {counted(self.samples, 'sample')}{tokens}"
            f" from {counted(self.documents, 'document')}"
        )


@dataclass(frozen=True)
class Summary:
    outputs: tuple[Written, ...]
    left_out: tuple[LeftOut, ...]
    skipped: int
    first_skipped: tuple[Evidence, ...]

    def report(self) -> Report:
        summary = f"skipped {counted(self.skipped, 'bad record')}"
        warning = Finding("input-invalid", summary, "warning", evidence=self.first_skipped)
        return Report.of(
            [warning] if self.skipped else [],
            outputs=list(map(asdict, self.outputs)),
            left_out=as_json(self.left_out),
            skipped=self.skipped,
        )

    def __str__(self) -> str:
        return "\n".join(map(str, self.outputs))
