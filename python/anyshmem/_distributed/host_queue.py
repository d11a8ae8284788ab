"""Runs asynchronous calls in order on the CPU, beside the program."""

from __future__ import annotations

import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from .._native import Caller, ShmemError, sleep_if_ended
from .untraced import untraced_methods
from .work import Work


class _Threads:
    """As many as are busy at once, since any task may wait for another. None holds up an exit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._idle: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self, task: Callable[[], object]) -> None:
        try:
            self._idle.get_nowait()
        except queue.Empty:
            threading.Thread(target=self._serve, name="anyshmem queue", daemon=True).start()
        self._tasks.put(task)

    def _serve(self) -> None:
        sleep_if_ended()
        while True:
            self._tasks.get()()
            self._idle.put(None)


_threads = _Threads()
os.register_at_fork(after_in_child=_threads.forget)


class HostQueue:
    def __init__(self) -> None:
        # The first may be running.
        self.pending: deque[HostWork] = deque()
        self._running = threading.Lock()
        self._changing = threading.Lock()
        self._has_thread = False
        self._helper: int | None = None

    def submit(self, task: Callable[[], object], result: list[Tensor]) -> HostWork:
        work = HostWork(self, task, result)
        with self._changing:
            self.pending.append(work)
            had_thread, self._has_thread = self._has_thread, True
        if not had_thread:
            _threads.start(self._serve)
        return work

    def run_until(self, last: HostWork) -> None:
        """A caller that is about to wait is quicker than a thread that has yet to wake."""
        if self._helper == threading.get_ident() and not last.is_completed():
            raise ShmemError(
                "a signal handler has interrupted a call of this group, and cannot wait for it; "
                "let the handler raise or set a flag, and use the group afterwards"
            )
        if self._running.acquire(blocking=False):
            try:
                self._helper = threading.get_ident()
                while not last.is_completed():
                    self._run_first()
            finally:
                self._helper = None
                self._running.release()

    def drain(self) -> None:
        for work in list(self.pending):
            work.await_end(None)

    def _serve(self) -> None:
        with self._running:
            while self._has_more():
                self._run_first()

    def _has_more(self) -> bool:
        with self._changing:
            self._has_thread = bool(self.pending)
            return self._has_thread

    def _run_first(self) -> None:
        try:
            self.pending[0].run()
        finally:
            self.pending.popleft()


@untraced_methods
class HostWork(Work):
    def __init__(self, owner: HostQueue, task: Callable[[], object], result: list[Tensor]) -> None:
        super().__init__(result)
        self._owner, self._caller = owner, Caller()
        self._task: Callable[[], object] | None = task
        self._error: BaseException | None = None
        self._watchers: list[torch.futures.Future[None]] = []
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        assert self._task is not None
        try:
            with self._caller:
                self._task()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self._task = None
            self._unfinished.release()
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        # Each on another thread, since a future's callback may wait for a later call.
        while self._watchers:
            try:
                watcher = self._watchers.pop()
            except IndexError:
                return
            _threads.start(lambda watcher=watcher: watcher.set_result(None))  # type: ignore[misc]

    def await_end(self, limit: timedelta | None) -> bool:
        if not limit:
            self._owner.run_until(self)
        if self._task is not None and self._unfinished.acquire(
            timeout=limit.total_seconds() if limit else -1
        ):
            self._unfinished.release()
        return self._task is None

    def is_completed(self) -> bool:
        return self._task is None

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        watcher: torch.futures.Future[None] = torch.futures.Future()
        # C++ would take what `set_exception` sets for a result, but knows a callback's error.
        future = watcher.then(lambda _: self._outcome())
        if self._task is None:
            watcher.set_result(None)
        else:
            self._watchers.append(watcher)
            if self._task is None:
                self._tell_watchers()
        return future

    def _outcome(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self.result()
