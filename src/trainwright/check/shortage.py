"""Findings that a higher limit would mend, and the one line that raises them all."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce

from trainwright.findings import Finding, Fix, Platform
from trainwright.findings.fixes import CONTAINERS, Wanted, limit_fixes


@dataclass(frozen=True, kw_only=True)
class Shortage(Finding):
    """A finding whose first fixes, those that raise the `wanted` limits, are yet to be worded."""

    wanted: Wanted

    def with_fixes(self, fixes: tuple[Fix, ...]) -> Finding:
        plain = Finding(**{field.name: getattr(self, field.name) for field in fields(Finding)})
        return replace(plain, fixes=fixes + self.fixes)


def word_fixes(findings: Sequence[Finding], platform: Platform) -> Iterator[Finding]:
    """A container should be recreated once, so each of its shortages gets the same merged line."""
    shortages = [finding for finding in findings if isinstance(finding, Shortage)]
    everything = reduce(operator.or_, (shortage.wanted for shortage in shortages), Wanted())
    for finding in findings:
        if not isinstance(finding, Shortage):
            yield finding
        elif platform not in CONTAINERS:
            yield finding.with_fixes(limit_fixes(platform, finding.wanted))
        else:
            merged = limit_fixes(platform, everything)
            yield finding.with_fixes(merged if finding is shortages[0] else merged[:1])
