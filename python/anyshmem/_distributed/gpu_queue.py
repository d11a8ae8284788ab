"""Runs asynchronous calls in order on a stream of their own, beside the program's.

It uses PyTorch's generic streams and events, and the C functions behind `torch.accelerator`: the
Python in that module and in `torch.cuda` would take longer than the call itself.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import _C, Tensor

from .. import _world
from .._tensors import is_capturing
from .untraced import untraced_methods
from .work import Work, completed_future

_LONGEST_NAP_SECONDS = 0.002


class GpuQueue:
    def __init__(self, device: torch.device) -> None:
        self._device, self.index = device, device.index
        # Making and destroying an event costs more than recording it.
        self.spare_events: list[torch.Event] = []

    @functools.cached_property
    def stream(self) -> torch.Stream:
        # PyTorch shares a pool of streams for each priority, and programs use the other.
        return torch.Stream(self._device, priority=-1)

    def submit(
        self, task: Callable[[], object], result: list[Tensor], used: list[Tensor]
    ) -> GpuWork:
        stream, index, spares = self.stream, self.index, self.spare_events
        current, event = _C._accelerator_getStream(index), spares.pop() if spares else None
        # A wait is for what an event stands for at that moment, so one serves both ends.
        event = event or torch.Event(self._device)
        event.record(current)
        event.wait(stream)
        # Setting a stream sets its device too.
        device = _C._accelerator_getDeviceIndex()
        _C._accelerator_setStream(stream)
        try:
            task()
        finally:
            _C._accelerator_setStream(current)
            if device != index:
                _C._accelerator_setDeviceIndex(device)
        event.record(stream)
        return GpuWork(self, event, result, used)

    def disown(self) -> None:
        if "stream" in vars(self) and _world.current is not None and not self.stream.query():
            with torch.cuda.stream(self.stream):  # type: ignore[arg-type]
                _world.current.disown_stream(torch.cuda.current_stream(self._device).cuda_stream)


@untraced_methods
class GpuWork(Work):
    def __init__(
        self, queue: GpuQueue, end: torch.Event, result: list[Tensor], used: list[Tensor]
    ) -> None:
        super().__init__(result)
        # Holding them until the wait lets the allocator reuse them sooner than `record_stream` does.
        self._queue, self._end, self._used = queue, end, used

    def __del__(self) -> None:
        for tensor in self._used:
            tensor.record_stream(self._queue.stream)
        self._queue.spare_events.append(self._end)

    def await_end(self, limit: timedelta | None) -> bool:
        # As with NCCL, only a wait with a timeout holds up the host.
        if limit and not is_capturing() and not self.await_on_host(limit):
            return False
        self._end.wait(_C._accelerator_getStream(self._queue.index))
        self._used = []
        return True

    def await_on_host(self, limit: timedelta | None = None) -> bool:
        """A stream stops at a failure, so PyTorch's own wait would not return to raise it."""
        world, start = _world.running(), time.monotonic()
        while True:
            is_done, spent = self._end.query(), time.monotonic() - start
            world.check()
            if is_done or (limit and spent > limit.total_seconds()):
                return is_done
            time.sleep(min(spent / 8, _LONGEST_NAP_SECONDS))

    def is_completed(self) -> bool:
        _world.running().check()
        return self._end.query()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        with torch.cuda.stream(self._queue.stream):  # type: ignore[arg-type]
            return completed_future(self.result())


@functools.cache
def idle_stream(device: torch.device) -> torch.cuda.Stream:
    """One that never waits for an absent peer. Its priority keeps it out of the queues' pool."""
    return torch.cuda.Stream(device, priority=-2)
