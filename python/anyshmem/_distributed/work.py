"""What an asynchronous call returns."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import ShmemError
from .untraced import untraced_methods


@untraced_methods
class Work(dist.Work):
    """One that is complete, unless a subclass says otherwise."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result
        self._is_registered = False

    def await_end(self, limit: timedelta | None) -> bool:
        """Orders what the caller does next after the call. It is false if `limit` passed first."""
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.await_end(timeout):
            raise ShmemError(f"the call did not end within wait's timeout of {timeout}; it goes on")
        if self._is_registered:
            self._unregister()
        if (error := self.exception()) is not None:
            raise error
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return completed_future(self._result)

    def register(self) -> None:
        """Lets a compiled graph's `wait_tensor` find the call."""
        self._is_registered = True
        for tensor in self._result:
            torch._C._distributed_c10d._register_work(tensor, self)

    def _unregister(self) -> None:
        self._is_registered = False
        for tensor in self._result:
            torch.ops._c10d_functional.wait_tensor(tensor.data)


def completed_future(result: list[Tensor]) -> torch.futures.Future[list[Tensor]]:
    """On a GPU, whoever waits for it follows the current stream's work so far."""
    devices = list({tensor.device for tensor in result if not tensor.is_cpu})
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[*devices])
    future.set_result(result)
    return future


@untraced_methods
class JointWork(Work):
    def __init__(self, parts: Sequence[Work], result: list[Tensor]) -> None:
        super().__init__(result)
        self._parts = parts

    def await_end(self, limit: timedelta | None) -> bool:
        return all(part.await_end(limit) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> BaseException | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if any(not tensor.is_cpu for tensor in self._result):
            self.wait()
            return completed_future(self._result)
        futures = torch.futures.collect_all([part.get_future() for part in self._parts])

        def outcome(parts: Any) -> list[Tensor]:
            for part in parts.wait():
                part.wait()
            return self._result

        return futures.then(outcome)
