"""What a checked run raises."""

from __future__ import annotations

import re
from typing import Any

from .._native import ShmemError

# The checker names the fixes as Rust spells them.
_IN_PYTHON = {
    r"`Checker::(\w+)`, or SHMEM_TIMEOUT under SHMEM_BACKEND=check": r"`\1`",
    r"under `mock::run` or a `Checker`": "under the checker",
    r"by SHMEM_SYMMETRIC_SIZE": "by `heap_size`",
    r"raise SHMEM_MAX_TEAMS": "raise `max_teams`",
    r"`Checker::(\w+)`": r"`\1`",
    r"`record` an event after one, and `wait_event` before the other": (
        "let the later one's stream `wait_stream` for the other, or `wait_event` for an event after it"
    ),
    r"`quiet_block`": "`quiet`",
    r"`quiet` or `quiet`": "`quiet`",
    r"`sync_block`": "`sync`",
}


class Report(ShmemError):
    """A fault that the checker found. It prints as a diagnostic that names the lines involved.

    `kind` is `"Race"`, `"Deadlock"`, `"Mismatch"`, `"Failed"` or another of the checker's kinds. If a
    PE has raised an exception, that is the `__cause__`, and the kind is `"Race"` if a race may be why.
    `cause` is the kind of any other fault that may be.
    `SHMEM_SEED` set to `seed` replays it.
    """

    def __init__(self, kind: str, cause: str | None, seed: int | None, text: str) -> None:
        super().__init__(text)
        self.kind, self.cause, self.seed = kind, cause, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (self.kind, self.cause, self.seed, str(self))


Report.__module__ = "anyshmem.mock"


def report_of(verdict: tuple[str, str | None, int | None, str]) -> Report:
    def reworded(note: re.Match[str]) -> str:
        text = note[0]
        for rust, python in _IN_PYTHON.items():
            text = re.sub(rust, python, text)
        return text

    kind, cause, seed, text = verdict
    return Report(
        kind, cause, seed, re.sub(r"(?m)^(?:error| {6}= help| {6}= note): .*", reworded, text)
    )
