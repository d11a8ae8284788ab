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
        self._device = device

    @functools.cached_property
    def stream(self) -> torch.Stream:
        # PyTorch shares a pool of streams for each priority, and programs use the other.
        return torch.Stream(self._device, priority=-1)

    def submit(
        self, task: Callable[[], object], result: list[Tensor], used: list[Tensor]
    ) -> GpuWork:
        stream, index = self.stream, self._device.index
        current = _C._accelerator_getStream(index)
        stream.wait_stream(current)
        # Setting a stream sets its device too.
        device = _C._accelerator_getDeviceIndex()
        _C._accelerator_setStream(stream)
        try:
            task()
        finally:
            _C._accelerator_setStream(current)
            if device != index:
                _C._accelerator_setDeviceIndex(device)
        return GpuWork(stream, result, used)

    def disown(self) -> None:
        if "stream" in vars(self) and _world.current is not None and not self.stream.query():
            with torch.cuda.stream(self.stream):  # type: ignore[arg-type]
                _world.current.disown_stream(torch.cuda.current_stream(self._device).cuda_stream)


@untraced_methods
class GpuWork(Work):
    def __init__(self, stream: torch.Stream, result: list[Tensor], used: list[Tensor]) -> None:
        super().__init__(result)
        # Holding them until the wait lets the allocator reuse them sooner than `record_stream` does.
        self._stream, self._used = stream, used
        self.end = stream.record_event()

    def __del__(self) -> None:
        for tensor in self._used:
            tensor.record_stream(self._stream)

    def await_end(self, limit: timedelta | None) -> bool:
        # As with NCCL, only a wait with a timeout holds up the host.
        if limit and not is_capturing() and not await_event(self.end, limit):
            return False
        _C._accelerator_getStream(self._stream.device_index).wait_event(self.end)
        self._used = []
        return True

    def is_completed(self) -> bool:
        _world.running().check()
        return self.end.query()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        with torch.cuda.stream(self._stream):  # type: ignore[arg-type]
            return completed_future(self.result())


@functools.cache
def idle_stream(device: torch.device) -> torch.cuda.Stream:
    """One that never waits for an absent peer. Its priority keeps it out of the queues' pool."""
    return torch.cuda.Stream(device, priority=-2)


def await_event(event: torch.Event, limit: timedelta | None = None) -> bool:
    """A stream stops at a failure, so PyTorch's own wait would not return to raise it."""
    world, start = _world.running(), time.monotonic()
    while True:
        is_done, spent = event.query(), time.monotonic() - start
        world.check()
        if is_done or (limit and spent > limit.total_seconds()):
            return is_done
        time.sleep(min(spent / 8, _LONGEST_NAP_SECONDS))
