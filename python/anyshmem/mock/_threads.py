"""The threads and pools of a simulated PE."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._native import sleep_if_ended
from .._simulated import here
from ._operators import watching
from ._pe import SimulatedPe, keep_to_turns


def starting(original: Any, pe: SimulatedPe, thread: Any) -> None:
    """Each starts as a daemon, so that one which a failed run leaves behind cannot hold up the exit."""
    body, is_daemon = thread.run, thread.daemon

    def run() -> None:
        sleep_if_ended()
        here.pe = pe
        pass_on_daemon(is_daemon)
        keep_to_turns()
        try:
            with watching():
                body()
        except Exception as error:
            pe.fail(error)

    thread.run, thread.daemon, pe.seed.has_threads = run, True, True
    keep_to_turns()
    original(thread)
    pe.seed.native.note_thread(thread.native_id)
    pe.threads += [] if is_daemon else [thread]


def pass_on_daemon(is_daemon: bool) -> None:
    """Sets what the threads that this one makes will inherit."""
    threading.current_thread()._daemonic = is_daemon  # type: ignore[attr-defined]


def in_own_pool(original: Any, pe: SimulatedPe, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A module's or a fixture's pool would do every PE's work as the first."""
    if pool not in pe.pools:
        pe.pools[pool] = own = ThreadPoolExecutor(pool._max_workers, pool._thread_name_prefix)
        initializers = "_initializer", "_initargs", "_create_worker_context"
        vars(own).update((name, it) for name, it in vars(pool).items() if name in initializers)
    return original(pe.pools[pool], *args, **kwargs)


def join_all(pe: SimulatedPe) -> None:
    """As a process does when it exits."""
    for pool in list(pe.pools):
        pool.shutdown()
    while pe.threads:
        pe.threads.pop().join()
