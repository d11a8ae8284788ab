"""Which of the checker's PEs a thread belongs to."""

from __future__ import annotations

import os
import threading
from typing import Any


class _Here(threading.local):
    # A `SimulatedPe` of `anyshmem.mock`, which is built on the modules that ask. None outside it.
    pe: Any = None
    # The number of the thread's current stream.
    stream = 0
    # Those that `with` blocks have set aside.
    outer_streams: tuple[int, ...] = ()
    # What reports call the thread's calls, and the fix that they give for a race within the PE.
    name: str | None = None
    advice: str | None = None
    # It holds a lock that other PEs may want, so its operators must not give up the turn.
    is_in_shared_import = False


here = _Here()

# A forked child, such as a data loader's worker, has no checker to take turns in.
os.register_at_fork(after_in_child=lambda: vars(here).clear())
