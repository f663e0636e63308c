"""Whether a failure would recur after a restart."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from trainwright.findings import Evidence, Finding
from trainwright.findings.catalogue import CAUSES
from trainwright.findings.text import format_bytes

_FULL_BYTES, _FULL_SHARE = 64 << 20, 0.02
_CERTAIN_BUG = re.compile(r"\b(NameError|SyntaxError|IndentationError):")  # Whatever the data.
_NO_DISKS = ("/dev/", "/proc/", "/sys/", "/run/", "/etc/", "/snap/")


def assess(finding: Finding) -> tuple[Finding, bool]:
    """With what is measured now, and whether a restart may mend it. In doubt, it may."""
    if finding.cause == "disk-full" and (full := tuple(map(Evidence, _full_disks()))):
        return replace(finding, evidence=(*finding.evidence, *full[:3])), False
    if finding.cause == "user-exception" and _CERTAIN_BUG.search(finding.summary):
        return finding, False
    cause = CAUSES.get(finding.cause)
    return finding, cause is None or cause.transient or finding.confidence == "possible"


def _full_disks() -> Iterator[str]:
    """A failed write seldom names its file, so every mount that can be written is looked at."""
    import psutil

    for mount in dict.fromkeys(each.mountpoint for each in psutil.disk_partitions(all=True)):
        with suppress(OSError):
            if f"{mount}/".startswith(_NO_DISKS) or not os.access(mount, os.X_OK):
                continue
            disk = os.statvfs(mount)
            free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
            if disk.f_flag & os.ST_RDONLY or not size:
                continue
            if free < min(_FULL_BYTES, _FULL_SHARE * size):
                yield f"{mount} still has only {format_bytes(free)} of {format_bytes(size)} free"
            elif disk.f_files and not disk.f_favail:
                yield f"{mount} has {format_bytes(free)} free, but no inode for another file"
