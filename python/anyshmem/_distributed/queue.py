"""Where a call runs: now, on a thread, or on a stream beside the program's."""

from __future__ import annotations

import functools
from datetime import timedelta

import torch
from torch import Tensor

from .._tensors import is_capturing
from .call import Call
from .gpu_queue import GpuQueue, idle_stream
from .host_queue import HostQueue, HostWork
from .teams import LazyTeam
from .untraced import untraced_methods
from .work import Work

DONE = Work([])


class Queue:
    """Calls on one team, which take effect in order."""

    def __init__(self, team: LazyTeam, device: torch.device, host: HostQueue) -> None:
        # On the CPU, it runs calls. On a GPU, it launches those that came before their team.
        self.host = host
        self.team, self._device = team, device
        self.gpu = None if device.type == "cpu" else GpuQueue(device)
        self._endings = HostQueue()

    def submit(self, call: Call, is_async: bool) -> Work:
        is_ready = self.team.made is not None and not self.host.pending
        if self.team.made is None:
            self.team.announce()
        if self.gpu is None:
            if is_async or not is_ready:
                return self.host.submit(functools.partial(self._run, call), call.outputs)
            call.run()
            return DONE
        if is_async and not is_ready and not is_capturing():
            return self._launch_later(self.gpu, call)
        self.host.drain()
        self.team.get()
        return self._launch(self.gpu, call, is_async)

    def drain(self) -> None:
        self.host.drain()
        self._endings.drain()

    def leave_store(self) -> None:
        """Waits for the calls that were waiting for their team, and fail now that it is closed.

        Their threads poll PyTorch's store, which may end with the group.
        """
        if not self.team.was_made:
            self.host.drain()

    def disown(self) -> None:
        """The world's end will not wait for its calls. On the CPU they are a daemon thread's anyway."""
        if self.gpu is not None:
            self.gpu.disown()

    def _run(self, call: Call) -> None:
        self.team.get()
        call.run()

    def _launch(self, gpu: GpuQueue, call: Call, is_async: bool) -> Work:
        tensors = call.outputs + call.inputs
        if any(tensor.is_cpu for tensor in tensors):
            return self._launch_on_copies(gpu, call)
        if call.is_barrier and not is_capturing():
            return self._endings.submit(gpu.submit(call.run, [], []).await_on_host, [])
        if is_async:
            return gpu.submit(call.run, call.outputs, tensors)
        call.run()
        return DONE

    def _launch_later(self, gpu: GpuQueue, call: Call) -> Work:
        ready, launched = torch.accelerator.current_stream(self._device).record_event(), []

        def launch() -> None:
            self.team.get()
            gpu.stream.wait_event(ready)
            with torch.cuda.stream(gpu.stream):  # type: ignore[arg-type]
                launched.append(self._launch(gpu, call, is_async=True))

        return _LaterWork(self.host.submit(launch, call.outputs), launched)

    def _launch_on_copies(self, gpu: GpuQueue, call: Call) -> Work:
        """No copy is queued behind a wait for a peer, where it would hold up the copy engine."""
        storages = {tensor.untyped_storage().data_ptr() for tensor in call.outputs + call.inputs}
        for earlier in list(self._endings.pending):
            if any(tensor.untyped_storage().data_ptr() in storages for tensor in earlier.result()):
                earlier.await_end(None)
        copier = idle_stream(self._device)
        with torch.cuda.stream(copier):
            outputs = [tensor.to(self._device) for tensor in call.outputs]
            moved = Call(outputs, [tensor.to(self._device) for tensor in call.inputs], call.body)
            work = gpu.submit(moved.run, outputs, outputs + moved.inputs)

        def end() -> None:
            work.await_on_host()
            with torch.cuda.stream(copier), torch.inference_mode():
                call.write_back(outputs)

        return self._endings.submit(end, call.outputs)


@untraced_methods
class _LaterWork(Work):
    def __init__(self, launch: HostWork, launched: list[Work]) -> None:
        super().__init__(launch.result())
        # The second has the call's own work once the first has succeeded.
        self._launch, self._launched = launch, launched

    def await_end(self, limit: timedelta | None) -> bool:
        return self._launch.await_end(limit) and self._latest().await_end(limit)

    def is_completed(self) -> bool:
        return self._launch.is_completed() and self._latest().is_completed()

    def exception(self) -> BaseException | None:
        return self._latest().exception()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self._launch.await_end(None)
        return self._latest().get_future()

    def _latest(self) -> Work:
        return self._launched[0] if self._launched else self._launch
