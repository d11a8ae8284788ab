"""The collectives as `torch.ops.anyshmem.*`, for `torch.compile`. Their schemas are private."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from . import _eager, _world
from ._tensors import untraced

# Every operator claims to write this tensor. A compiler can then neither reorder two collectives nor
# drop one whose result this PE ignores, which would leave the members in different calls. As a
# parameter it has a fixed address, without which the compiler would make no CUDA graph.
with torch.inference_mode(False), torch._C._DisableTorchDispatch():
    _order = torch.nn.Parameter(torch.zeros(1, device=_world.device()), requires_grad=False)

_library = torch.library.Library("anyshmem", "DEF")
_SCHEMA = "(Tensor(a!) dst, Tensor? src, Tensor(b!) order, int team, str op, int root) -> ()"
# With only the order of its strides fixed, Inductor would pad a long row, and so leave gaps.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def _run(name: str, dst: Tensor, src: Tensor | None, order: Tensor, *call: Any) -> None:
    _eager.collective(name, dst, src, *call)


def _run_or_expand(name: str, dst: Tensor, src: Tensor | None, order: Tensor, *call: Any) -> None:
    """A compiler misplaces some views that a custom operator writes, but none that `copy_` does."""
    if type(dst).__torch_dispatch__ is Tensor.__torch_dispatch__:
        _eager.collective(name, dst, src, *call)
    else:
        result, src = dst.new_empty(dst.shape), dst if src is None else src
        getattr(torch.ops.anyshmem, f"{name}_into_new")(result, src, order, *call)
        dst.copy_(result)


def _fake(*arguments: object) -> None:
    """There is no result to describe. Arguments are checked when the graph runs."""


for _name in ("broadcast", "all_gather", "all_to_all", "reduce_scatter", "all_reduce"):
    _outer, _inner = f"{_name}_into", f"{_name}_into_new"
    _library.define(_outer + _SCHEMA, tags=_TAGS)
    _library.impl(_outer, functools.partial(_run_or_expand, _name), "CompositeImplicitAutograd")
    _library.define(_inner + _SCHEMA, tags=_TAGS)
    _library.impl(_inner, functools.partial(_run, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"anyshmem::{_inner}", _fake, lib=_library)


def _is_traceable(tensor: object) -> bool:
    """A compiled graph would hide what is wrong with any other argument."""
    return (
        isinstance(tensor, Tensor)
        and tensor.device == _order.device
        and tensor.is_contiguous()
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def trace(name: str, dst: object, src: object, team: int, op: str, root: int) -> None:
    if _is_traceable(dst) and (src is None or _is_traceable(src)):
        getattr(torch.ops.anyshmem, f"{name}_into")(dst, src, _order, team, op, root)
    else:
        untraced(_eager.collective, name, dst, src, team, op, root)
