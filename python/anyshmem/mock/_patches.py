"""Changes PyTorch and `threading` for as long as a check runs. Only a simulated PE's threads notice."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor
from torch._C import _distributed_c10d
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._device import _device_constructors

from .. import _native, _world
from .._imports import when_imported
from .._native import ShmemError
from .._simulated import here
from . import _streams
from ._accesses import has_memory, tensors_in
from ._operators import read_on_host, watching
from ._pe import SimulatedPe

_in_progress: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def installed() -> Iterator[None]:
    # It remembers `torch.tensor`, which must be the real one.
    _device_constructors()
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in _replacements():
            patched = _on_simulated_pes(getattr(owner, name, None), replacement)
            stack.enter_context(mock.patch.object(owner, name, patched, create=True))
        stack.enter_context(mock.patch.object(sys, "excepthook", sys.excepthook))
        # The process may be a real PE too.
        stack.callback(_world.replace, _world.current)
        _world.replace(None)
        isolate_groups = _distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]
        isolate_groups(True)
        stack.callback(isolate_groups, False)
        # Each PE's thread would start a pool of its own.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        _in_progress.append(stack)
        stack.callback(_in_progress.pop)
        if "torch._dynamo" in sys.modules:
            _compile_nothing(sys.modules["torch._dynamo"])
        else:
            _await_compiler()
        yield


def _compile_nothing(dynamo: ModuleType) -> None:
    """The checker could not see what compiled code touches."""
    for stack in _in_progress:
        stack.enter_context(dynamo.set_stance("force_eager"))


@functools.cache
def _await_compiler() -> None:
    when_imported("torch._dynamo", _compile_nothing)


def _on_simulated_pes(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any, **kwargs: Any) -> Any:
        if here.pe is None:
            return original(*args, **kwargs)
        return replacement(here.pe, *args, **kwargs)

    return functools.wraps(original)(patched) if original else patched


def _replacements() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    owner: Any
    for owner, methods in (
        (torch.cpu, _streams.Module),
        (torch.cpu.StreamContext, _streams.StreamContext),
        (torch.cpu.Stream, _streams.Stream),
        (torch.cpu.Event, _streams.Event),
    ):
        for name, method in vars(methods).items():
            if isinstance(method, staticmethod):
                yield owner, name, method
    # It warns of a backend that this PyTorch lacks.
    yield c10d, "_get_default_timeout", lambda pe, backend: dist.default_pg_timeout
    for owner, name, wrapper in (
        # No operator tells of these reads.
        (Tensor, "tolist", _reading),
        (Tensor, "__repr__", _reading),
        (Tensor, "__reduce_ex__", _reading),
        (Tensor, "cpu", _copying_to_host),
        (Tensor, "numpy", _exporting),
        (Tensor, "__dlpack__", _exporting),
        (torch, "tensor", _reading_elements),
        (torch, "as_tensor", _reading_elements),
        (torch.UntypedStorage, "resize_", _resizing),
        (threading.Thread, "start", _starting_thread),
        (torch.multiprocessing, "spawn", _spawning),
        (c10d, "rendezvous", _meeting),
        (c10d, "_new_process_group_helper", _making_group),
        (DeviceMesh, "__init__", _making_mesh),
    ):
        yield owner, name, functools.partial(wrapper, getattr(owner, name))


def _reading(original: Any, pe: SimulatedPe, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    read_on_host(tensor, original.__name__.strip("_").replace("reduce_ex", "pickle"))
    return original(tensor, *args, **kwargs)


def _is_symmetric(pe: SimulatedPe, tensor: Tensor) -> bool:
    return has_memory(tensor) and bool(_native.in_heaps(pe.world, [tensor.data_ptr()]))


def _copying_to_host(original: Any, pe: SimulatedPe, tensor: Tensor, *args: Any, **kw: Any) -> Any:
    read_on_host(tensor, "cpu")
    copy = original(tensor, *args, **kw).clone()
    read_on_host(copy, "cpu")
    return copy


def _exporting(original: Any, pe: SimulatedPe, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_symmetric(pe, tensor):
        raise ShmemError(
            "the checker cannot see what NumPy or another library does with symmetric memory; "
            "give it a copy, as tensor.cpu().numpy() does"
        )
    return _reading(original, pe, tensor, *args, **kwargs)


def _reading_elements(original: Any, pe: SimulatedPe, data: Any, *args: Any, **kwargs: Any) -> Any:
    for tensor in tensors_in(data) if isinstance(data, (list, tuple)) else ():
        read_on_host(tensor, "tensor")
    return original(data, *args, **kwargs)


def _resizing(original: Any, pe: SimulatedPe, storage: Any, size: int) -> Any:
    pe.take_back(storage.data_ptr())
    return original(storage, size)


def _starting_thread(original: Any, pe: SimulatedPe, thread: Any) -> None:
    body = thread.run

    def run() -> None:
        here.pe = pe
        try:
            with watching():
                body()
        except Exception as error:
            fail(pe, error)

    thread.run = run
    original(thread)
    pe.seed.native.note_thread(thread.native_id)


def fail(pe: SimulatedPe, error: BaseException) -> None:
    """Ends the world for an exception, unless the world's end has raised it."""
    if pe.seed.native.verdict() is None:
        pe.seed.failures.append((pe.rank, error))
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    if hasattr(pe, "world"):
        pe.world.abort(message)
    else:
        pe.seed.native.stop(message)


def _spawning(
    original: Any, pe: SimulatedPe, fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **kw: Any
) -> None:
    """The PEs are there already."""
    if nprocs != pe.seed.n_pes:
        raise ValueError(f"the program spawns {nprocs} processes; check it with that many PEs")
    fn(pe.rank, *args)


def _meeting(
    original: Any, pe: SimulatedPe, url: str, rank: int = -1, world_size: int = -1, **named: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    """No PE may wait for another through a socket."""
    pe.init(None if rank < 0 else rank, None if world_size < 0 else world_size)
    yield dist.HashStore(), pe.rank, pe.seed.n_pes


def _making_group(original: Any, pe: SimulatedPe, *args: Any, **kwargs: Any) -> Any:
    """Any other backend would wait where the checker cannot see."""
    pe.has_called_init = True
    return original(*args[:3], dist.Backend("anyshmem"), *args[4:], **kwargs)


def _making_mesh(original: Any, pe: SimulatedPe, mesh: Any, *args: Any, **kwargs: Any) -> None:
    """DTensor's caches would take one PE's mesh for another's."""
    original(mesh, *args, **kwargs)
    mesh._thread_id, mesh._hash = id(pe.world), None
