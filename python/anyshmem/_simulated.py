"""Which of the checker's PEs a thread belongs to."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .mock._pe import SimulatedPe


class _Here(threading.local):
    # None outside `anyshmem.mock`.
    pe: SimulatedPe | None = None
    # The number of the thread's current stream.
    stream = 0
    # What reports call the thread's calls, and the fix that they give for a race within the PE.
    name: str | None = None
    advice: str | None = None


here = _Here()
