"""Runs kernels on the CPU, for both engines of the mock, with Triton's interpreter.

Each program is a block of the engine's, on a thread of its own, and so can wait.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from ... import _native, _world
from ..._lines import raising_line
from ..._native import Program, ShmemError
from ..._simulated import here
from .._residency import OPTION, TooManyPrograms
from .builder import Running, running
from .language import interpreting, semantic
from .rewriting import interpretable

_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "debug", "extern_libs", "ptx_options"}
_OPTIONS |= {"enable_fp_fusion", OPTION, "launch_pdl", "sanitize_overflow"}
_OPTIONS |= {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint"}

# How many programs the engines run at once.
_RESIDENT = 160


def launch(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    grid = kwargs.pop("grid")
    if kwargs.pop("warmup"):
        return
    if triton.knobs.runtime.interpret:
        raise ShmemError(
            "TRITON_INTERPRET is set, but the mock interprets kernels itself; unset it"
        )
    function, parameters = interpretable(kernel), {it.name: it for it in kernel.params}
    named = {name: it for name, it in kwargs.items() if name in parameters or name not in _OPTIONS}
    try:
        bound = inspect.signature(kernel.fn).bind(*args, **named)
    except TypeError as error:
        raise TypeError(f"{kernel.__name__}: {error}") from None
    bound.apply_defaults()
    sizes = (*map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1)
    if not 3 <= len(sizes) <= 5 or min(sizes) < 0:
        raise ValueError(
            f"the grid is {sizes[:-2]}, but must be 1 to 3 sizes that are not negative"
        )
    if not math.prod(sizes):
        return
    # Nothing is compiled here, so by default a kernel is known to wait only once it does.
    refusal = None
    if math.prod(sizes) > _RESIDENT and kwargs.get(OPTION, True):
        refusal = functools.partial(TooManyPrograms, math.prod(sizes), _RESIDENT, kernel.__name__)
        if OPTION in kwargs:
            raise refusal()
    tensors = list(_tensors_in(tuple(bound.arguments.values())))
    storages = [tensor.untyped_storage() for tensor in tensors]
    with interpreting():
        values = {name: _convert(parameters[name], it) for name, it in bound.arguments.items()}

    # The checker keeps `body` to its end, which must not keep the tensors or the script.
    held: list[Any] = [functools.partial(function, **values), storages]
    ended, pe = itertools.count(1), here.pe
    queued = {} if pe is None else pe.seed.queued
    queued[id(held)] = held
    for tensor in tensors if pe is not None else ():
        pe.lend(tensor, here.stream)  # type: ignore[union-attr]

    def body(program: Program) -> None:
        running.program = Running(program, sizes[:3], refusal)
        try:
            with interpreting(), np.errstate(all="ignore"):
                held[0]()
        except Exception as error:
            mistake = f"{type(error).__name__}: {error}".removesuffix(": ")
            program.refuse(mistake, raising_line(error))
        if next(ended) == math.prod(sizes):
            queued.pop(id(held), held).clear()

    memory = list({(storage.data_ptr(), storage.nbytes()) for storage in storages})
    _native.launch_interpreted(
        _world.running(), here.stream, kernel.__name__, sizes[:3], memory, body
    )


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for each in value:
            yield from _tensors_in(each)
    elif isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise ValueError(f"a kernel's tensor is on device {value.device}, but must be on cpu")
        yield value
    elif hasattr(value, "base") and isinstance(value.base, torch.Tensor):
        # A descriptor, or what `triton.reinterpret` gives.
        yield from _tensors_in(value.base)


def _convert(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr:
        return value
    if not isinstance(value, (bool, int, float)):
        return interpreter._implicit_cvt(value)
    if isinstance(value, float) and not parameter.annotation_type:
        return semantic.scalar_constant(value, tl.float32)
    if parameter.annotation_type:
        return semantic.scalar_constant(value, tl.str_to_ty(parameter.annotation_type, None))
    return semantic.to_tensor(value)
