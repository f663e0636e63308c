"""A finding, a report, and their JSON form."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, Literal

from trainwright.findings.render import render
from trainwright.findings.text import masked

SCHEMA = 1

Severity = Literal["error", "warning", "note"]
Confidence = Literal["proven", "likely", "possible"]
Status = Literal["ok", "warning", "failed"]

_SEVERITY_ORDER = ("error", "warning", "note")


@dataclass(frozen=True)
class Evidence:
    """Something measured or quoted; `source` and `line` say where a quotation stands."""

    text: str
    source: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Fix:
    """What to do, in prose, and the lines to paste for it."""

    text: str
    command: str | None = None


@dataclass(frozen=True)
class Finding:
    """One cause from the catalogue, as it showed in this job or on this machine."""

    cause: str
    summary: str
    severity: Severity = "error"
    confidence: Confidence = "proven"
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    why: str = ""
    fixes: tuple[Fix, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Its own words are kept even if a password is one of them, since programs read them."""
        return {
            key: value if key in ("cause", "severity", "confidence") else masked(value)
            for key, value in asdict(self).items()
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Finding:
        return cls(
            cause=fields["cause"],
            summary=fields["summary"],
            severity=fields["severity"],
            confidence=fields["confidence"],
            ranks=tuple(fields["ranks"]),
            hosts=tuple(fields["hosts"]),
            evidence=tuple(Evidence(**item) for item in fields["evidence"]),
            why=fields["why"],
            fixes=tuple(Fix(**item) for item in fields["fixes"]),
            notes=tuple(fields["notes"]),
        )


@dataclass(frozen=True)
class Report:
    """Findings with the root cause first. `extra` holds further top-level JSON keys."""

    findings: tuple[Finding, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, findings: Iterable[Finding], **extra: Any) -> Report:
        """Put errors before warnings before notes, and otherwise keep the order given."""
        ordered = sorted(findings, key=lambda finding: _SEVERITY_ORDER.index(finding.severity))
        return cls(tuple(ordered), extra)

    @property
    def status(self) -> Status:
        severities = {finding.severity for finding in self.findings}
        if "error" in severities:
            return "failed"
        return "warning" if "warning" in severities else "ok"

    def to_dict(self) -> dict[str, Any]:
        findings = [finding.to_dict() for finding in self.findings]
        return {"schema": SCHEMA, "status": self.status, "findings": findings, **masked(self.extra)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Report:
        extra = {k: v for k, v in fields.items() if k not in ("schema", "status", "findings")}
        return cls(tuple(map(Finding.from_dict, fields["findings"])), extra)

    def __str__(self) -> str:
        return render(self)


class Platform(Enum):
    """Where a job runs. It selects the wording of a fix, and nothing else."""

    DOCKER = "docker"  # Compose looks the same from inside, so it gets both fixes.
    PODMAN = "podman"
    KUBERNETES = "kubernetes"
    SLURM = "slurm"
    SAGEMAKER = "sagemaker"
    ECS = "ecs"  # AWS Batch too.
    LINUX = "linux"
    UNKNOWN = "unknown"  # A log that does not show where it was written.
