"""A program that waits keeps its place on the GPU, so all programs of its kernel must fit at once."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any

import triton
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from .. import _mapped, _world
from .._native import ShmemError

OPTION = "launch_cooperative_grid"

# The option's default. Triton keeps an option's value in its cache's key, but drops a None.
IF_IT_WAITS = "if it waits"

WAITS = ("wait", "sync")


class TooManyPrograms(OutOfResources, ValueError):
    """Triton's autotuner passes over a configuration that is out of resources."""

    def __str__(self) -> str:
        return (
            f"`{self.name}` is launched with {self.required} programs that may wait, but only "
            f"{self.limit} fit at once; launch at most {self.limit} and loop over tiles, or pass "
            f"{OPTION}=False if no program waits for a later one, even through another PE"
        )


def compile_kernel(source: Any, *, options: dict[str, Any], **rest: Any) -> Any:
    """`triton.compile`. The option changes only the launch, so it can be settled afterwards."""
    asked = options[OPTION]
    compiled = triton.compile(source, options=options | {OPTION: False}, **rest)
    calls = re.findall(r'"anyshmem_device_(\w+)"', compiled.asm["source"])
    if any(call in WAITS for call in calls) if asked == IF_IT_WAITS else asked:
        # HIP runs all cooperative kernels in one queue, where one that waits would hold up the others.
        if asked != IF_IT_WAITS or compiled.metadata.target.backend != "hip":
            compiled.metadata = compiled.metadata._replace(**{OPTION: True})
        compiled.__class__ = _Cooperative
    return compiled


class _Cooperative(CompiledKernel):
    """The driver has a limit too, but does not name it, and leaves no room for PEs that share the GPU."""

    @functools.cached_property
    def run(self) -> Callable[..., None]:
        launch, name, most = super().run, self.name, _resident_programs(self)

        def checked(x: int, y: int, z: int, *rest: Any) -> None:
            if x * y * z > most:
                raise TooManyPrograms(x * y * z, most, name)
            launch(x, y, z, *rest)

        return checked


def _resident_programs(kernel: Any) -> int:
    blocks = _world.running().resident_blocks(_blocks_per_multiprocessor(kernel))
    return max(int(blocks // kernel.metadata.num_ctas), 1)


def _blocks_per_multiprocessor(kernel: Any) -> int:
    metadata, blocks = kernel.metadata, ctypes.c_int()
    is_amd = metadata.target.backend == "hip"
    library = _mapped.copies_of("libamdhip64")[0] if is_amd else "libcuda.so.1"
    name = f"{'hipModule' if is_amd else 'cu'}OccupancyMaxActiveBlocksPerMultiprocessor"
    status = getattr(ctypes.CDLL(library), name)(
        ctypes.byref(blocks),
        ctypes.c_void_p(kernel.function),
        ctypes.c_int(metadata.num_warps * metadata.target.warp_size),
        ctypes.c_size_t(metadata.shared),
    )
    if status:
        raise ShmemError(f"{name} failed for `{kernel.name}` with error {status}")
    return blocks.value
