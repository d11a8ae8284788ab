"""Changes PyTorch and the standard library for as long as a check runs. Only a simulated PE's threads notice."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
from . import _streams, _threads
from ._accesses import has_memory, tensors_in
from ._globals import is_users
from ._operators import read_on_host
from ._pe import SimulatedPe

_in_progress: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def installed() -> Iterator[None]:
    # It remembers `torch.tensor`, which must be the real one.
    _device_constructors()
    with contextlib.ExitStack() as stack:
        for replacement in _replacements():
            _replace(stack, *replacement)
        for name in "Stream", "Event":
            stand_in = _streams.of_any_device(getattr(torch, name), getattr(torch.cpu, name))
            stack.enter_context(mock.patch.object(torch, name, stand_in))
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
        for name, patch in ("torch._dynamo", _compile_nothing), ("triton", _interpret_kernels):
            if name in sys.modules:
                patch(sys.modules[name])
            else:
                _await_import(name, patch)
        yield


_await_import = functools.cache(when_imported)


def _compile_nothing(dynamo: ModuleType) -> None:
    """The checker could not see what compiled code touches."""
    for stack in _in_progress:
        stack.enter_context(dynamo.set_stance("force_eager"))


def _interpret_kernels(triton: ModuleType) -> None:
    for stack in _in_progress:
        _replace(stack, triton.JITFunction, "run", _launching)
        _replace(stack, triton.runtime.Autotuner, "run", _tuning)


def _launching(pe: SimulatedPe, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    from ..triton._mock import launch

    launch(kernel, args, kwargs)


def _tuning(pe: SimulatedPe, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Nothing can be timed, so the seeds take the configurations in turn."""
    named = tuner.nargs = dict(zip(tuner.arg_names, args))
    configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    config = tuner.best_config = configs[pe.seed.native.seed % len(configs)]
    if config.pre_hook is not None:
        config.pre_hook(named | kwargs | config.all_kwargs())
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _replace(stack: contextlib.ExitStack, owner: Any, name: str, replacement: Any) -> None:
    patched = _on_simulated_pes(getattr(owner, name, None), replacement)
    stack.enter_context(mock.patch.object(owner, name, patched, create=True))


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
    # The checker takes every new tensor for new memory.
    yield Tensor, "record_stream", lambda pe, tensor, stream: None
    yield torch.cuda, "set_device", _refusing_cuda
    yield torch.cuda, "_lazy_init", _refusing_cuda
    for owner, name, wrapper in (
        # A cached cast gives up the turn under a lock of the whole process.
        (torch, "set_autocast_cache_enabled", lambda original, pe, is_on: original(False)),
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
        (threading.Thread, "start", _threads.starting),
        (ThreadPoolExecutor, "submit", _threads.in_own_pool),
        (ThreadPoolExecutor, "shutdown", _threads.in_own_pool),
        (logging.Logger, "callHandlers", _logging),
        (sys.modules["importlib._bootstrap"], "_load_unlocked", _importing),
        (torch.multiprocessing, "spawn", _spawning),
        (c10d, "rendezvous", _meeting),
        (c10d, "_new_process_group_helper", _making_group),
        (DeviceMesh, "__init__", _making_mesh),
    ):
        yield owner, name, functools.partial(wrapper, getattr(owner, name))


def _refusing_cuda(pe: SimulatedPe, *args: Any, **kwargs: Any) -> None:
    raise ShmemError(
        "under the checker there is no CUDA; take the device from anyshmem.device(), and its "
        "streams and set_device from torch.get_device_module(anyshmem.device())"
    )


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


def _logging(original: Any, pe: SimulatedPe, logger: Any, record: logging.LogRecord) -> None:
    """To format a tensor gives up the turn, and a handler does that under its lock."""
    with contextlib.suppress(Exception):
        record.msg, record.args = record.getMessage(), ()
    original(logger, record)


def _importing(original: Any, pe: SimulatedPe, spec: Any) -> Any:
    is_own = pe.variables.own_modules is not None and is_users(spec.name, spec.origin)
    before = here.is_in_shared_import
    here.is_in_shared_import = before or not is_own
    try:
        return original(spec)
    finally:
        here.is_in_shared_import = before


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
    mesh._thread_id, mesh._hash = pe.number, None
    pe.seed.meshes[id(mesh)] = mesh
