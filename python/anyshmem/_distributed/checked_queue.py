"""Where a call runs under the checker: on a simulated stream, as it would on a GPU's."""

from __future__ import annotations

import functools
from datetime import timedelta

import torch
from torch import Tensor

from ..mock._operators import watching
from ..mock._pe import describing
from .call import Call
from .host_queue import HostQueue
from .queue import DONE, Queue
from .teams import LazyTeam
from .work import Work, completed_future

_ADVICE = "call `wait()` on the work that the asynchronous call returns, before using its tensors"


class CheckedQueue(Queue):
    def __init__(self, team: LazyTeam, device: torch.device, host: HostQueue) -> None:
        super().__init__(team, device, host)
        self._has_work = False

    @functools.cached_property
    def _stream(self) -> torch.cpu.Stream:
        return torch.cpu.Stream()

    def submit(self, call: Call, is_async: bool) -> Work:
        self.team.check_open()
        # An operator's body runs with the mode off.
        with watching():
            if not is_async:
                call.run()
                if call.is_barrier:
                    _CheckedWork(call).wait()
                return DONE
            self._has_work = True
            self._stream.wait_stream(torch.cpu.current_stream())
            with torch.cpu.stream(self._stream), describing(advice=_ADVICE):
                call.run()
                return _CheckedWork(call)

    def drain(self) -> None:
        if self._has_work:
            self._stream.synchronize()  # type: ignore[attr-defined]


class _CheckedWork(Work):
    def __init__(self, call: Call) -> None:
        super().__init__(call.outputs)
        self._end, self._is_barrier = torch.cpu.Event(), call.is_barrier
        self._end.record()

    def await_end(self, limit: timedelta | None) -> bool:
        if limit or self._is_barrier:
            self._end.synchronize()
        self._end.wait()
        return True

    def is_completed(self) -> bool:
        return self._end.query()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """A future of the CPU's orders no stream, and C++ waits for it unseen."""
        self.wait()
        return completed_future(self.result())
