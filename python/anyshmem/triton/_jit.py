"""Links a kernel with the vendor's device library, and initialises each module that results."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import triton

from .. import _native, _world
from ._library import NAME, Library, library
from ._residency import IF_IT_WAITS, OPTION, compile_kernel

_uninitialised: list[int] = []


@functools.cache
def _library_of(backend: str, device: str) -> Library:
    world, arch = _world.running(), triton.runtime.driver.active.get_current_target().arch
    return library(arch, world.has_atomics, all(_native.heap_bases(world)))


def _on_load(module: int, function: int, name: str, files: Mapping[str, str], digest: str) -> None:
    metadata = next(path for file, path in files.items() if file.endswith(".json"))
    if NAME in dict(json.loads(Path(metadata).read_text()).get("extern_libs") or ()):
        _uninitialised.append(module)
        _initialise()


def _initialise() -> None:
    """Triton loads a module only once, so one that was refused is tried again before a launch."""
    while _uninitialised:
        _world.outside_capture("a kernel's first launch").register_module(_uninitialised[-1])
        _uninitialised.pop()


triton.knobs.runtime.kernel_load_end_hook.add(_on_load)


class _Kernel(triton.JITFunction):
    def create_binder(self) -> Any:
        binder = super().create_binder()
        self.compile = compile_kernel
        return binder

    def run(self, *args: Any, **kwargs: Any) -> Any:
        device = _world.device()
        if device == "cpu":
            from ._mock import launch

            return launch(self, args, kwargs)
        ours = _library_of(_world.backend_name(), device)
        current = f"cuda:{triton.runtime.driver.active.get_current_device()}"
        if current != device:
            fix = "call torch.cuda.set_device(anyshmem.device())"
            raise ValueError(f"the current device is {current}, but this PE is on {device}; {fix}")
        ours.add_to(kwargs)
        kwargs.setdefault(OPTION, IF_IT_WAITS)
        _initialise()
        compiled = super().run(*args, **kwargs)
        _world.kept.add(compiled)
        return compiled


def jit(function: Callable[..., object] | None = None, **options: Any) -> Any:
    """`triton.jit`, with the same options, for a kernel that makes this module's calls.

    Functions that the kernel calls need only `triton.jit`.
    """
    if function is None:
        return functools.partial(jit, **options)
    if isinstance(function, triton.JITFunction):
        raise TypeError("anyshmem.triton.jit replaces triton.jit; remove that decorator")
    return _Kernel(function, **options)
