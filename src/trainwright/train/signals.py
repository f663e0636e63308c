"""Signals only leave a note. The loop reads it between steps, when all ranks can agree."""

from __future__ import annotations

import signal
from dataclasses import dataclass


@dataclass
class Requests:
    stop: int = 0
    """The signal that asked to save and exit, if one has."""
    saves: int = 0
    """How many times SIGUSR1 has asked to save and go on."""

    @classmethod
    def listen(cls) -> Requests:
        """SIGUSR1 must never kill a rank. The others may, for as long as nothing would be lost."""
        requests = cls()
        signal.signal(signal.SIGUSR1, requests._note)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        return requests

    def defer_stops(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGUSR1:
            self.saves += 1
        else:
            self.stop = number
