"""What can go wrong, and the one way in which every command says it."""

from trainwright.findings.errors import TrainwrightError
from trainwright.findings.report import (
    Confidence,
    Evidence,
    Finding,
    Fix,
    Platform,
    Report,
    Severity,
)

__all__ = [
    "Confidence",
    "Evidence",
    "Finding",
    "Fix",
    "Platform",
    "Report",
    "Severity",
    "TrainwrightError",
]
