"""The collectives as `torch.ops.anyshmem.*`, for `torch.compile`. Their schemas are private."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _eager, _world
from ._tensors import untraced

_Kernel: TypeAlias = Callable[..., None]

# Every operator claims to write this tensor. A compiler can then neither reorder two collectives nor
# drop one whose result this PE ignores, which would leave the members in different calls. As a
# parameter it has a fixed address, without which the compiler would make no CUDA graph.
with torch.inference_mode(False), torch._C._DisableTorchDispatch():
    _order = torch.nn.Parameter(torch.zeros(1, device=_world.device()), requires_grad=False)

_library = torch.library.Library("anyshmem", "DEF")
# With only the order of its strides fixed, Inductor would pad a long row, and so leave gaps.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def _define(
    name: str, parameters: str, run: _Kernel, expand: _Kernel, run_new: _Kernel | None = None
) -> None:
    """A compiler misplaces some views that a custom operator writes, but none that `copy_` does.

    So while it traces `{name}_into`, `expand` calls `{name}_into_new` on new tensors and copies those.
    """
    outer, inner = f"{name}_into", f"{name}_into_new"
    # The inner one always has an `out`, and so only reads `x`.
    for operator, rest in (outer, parameters), (inner, parameters.replace("(x!)", "")):
        _library.define(f"{operator}(Tensor(a!) order, int team, {rest}) -> ()", tags=_TAGS)
    new = getattr(torch.ops.anyshmem, inner)

    def run_or_expand(order: Tensor, team: int, *arguments: Any) -> None:
        first = arguments[1] if arguments[0] is None else arguments[0]
        if type(first).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            expand(functools.partial(new, order, team), *arguments)
        else:
            run(order, team, *arguments)

    _library.impl(outer, run_or_expand, "CompositeImplicitAutograd")
    _library.impl(inner, run_new or run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anyshmem::{inner}", _fake, lib=_library)


def _fake(*arguments: object) -> None:
    """There is no result to describe. Arguments are checked when the graph runs."""


def _move(name: str, order: Tensor, team: int, *arguments: Any) -> None:
    _eager.collective(name, arguments[:2], arguments[2:], team)


def _expand_move(call: _Kernel, dst: Tensor, src: Tensor | None, *options: Any) -> None:
    _expand_whole(call, dst, dst if src is None else src, *options)


def _expand_whole(call: _Kernel, dst: Tensor, *rest: Any) -> None:
    result = dst.new_empty(dst.shape)
    call(result, *rest)
    dst.copy_(result)


def _expand_to_root(call: _Kernel, dst: Tensor | None, *rest: Any) -> None:
    """Another member's `dst` must keep its values."""
    result = None if dst is None else dst.clone()
    call(result, *rest)
    if dst is not None and result is not None:
        dst.copy_(result)


def _counted(order: Tensor, team: int, *tensors: Tensor) -> None:
    _eager.collective("all_to_all_v", tensors, (), team)


def _expand_counted(call: _Kernel, dst: Tensor, recv_counts: Tensor, *sent: Tensor) -> None:
    result, counts = dst.clone(), recv_counts.new_empty(recv_counts.shape)
    call(result, counts, *sent)
    dst.copy_(result)
    recv_counts.copy_(counts)


def _norm(order: Tensor, team: int, *arguments: Any) -> None:
    _eager.collective("all_reduce_rms_norm", arguments[:6], arguments[6:], team)


def _norm_into_new(order: Tensor, team: int, x: Tensor, residual: Tensor, *rest: Any) -> None:
    """Inductor drops the copy in `residual = x.clone()`, though this call then gets one tensor twice."""
    is_shared = x.untyped_storage() is residual.untyped_storage()
    _norm(order, team, x.clone() if is_shared else x, residual, *rest)


def _expand_norm(
    call: _Kernel,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    out: Tensor | None,
    scale: Tensor | None,
    scale_out: Tensor | None,
    *options: Any,
) -> None:
    out = x if out is None else out
    new_residual, new_out = residual.clone(), out.new_empty(out.shape)
    new_scales = None if scale_out is None else scale_out.new_empty(scale_out.shape)
    call(x, new_residual, weight, new_out, scale, new_scales, *options)
    for tensor, new in (residual, new_residual), (out, new_out), (scale_out, new_scales):
        if tensor is not None and new is not None:
            tensor.copy_(new)


for _name in ("broadcast", "all_gather", "all_to_all", "reduce_scatter", "all_reduce"):
    _define(
        _name,
        "Tensor(b!) dst, Tensor? src, str op, float? factor, int root",
        functools.partial(_move, _name),
        _expand_move,
    )
for _name in ("reduce", "gather", "scatter", "all_gather_uneven", "all_to_all_uneven"):
    _define(
        _name,
        "Tensor(b!)? dst, Tensor? src, str op, float? factor, int root, "
        "SymInt[]? dst_sizes, SymInt[]? src_sizes",
        functools.partial(_move, _name),
        _expand_to_root if _name in ("reduce", "gather") else _expand_whole,
    )
_define(
    "all_to_all_v",
    "Tensor(b!) dst, Tensor(c!) recv_counts, Tensor src, Tensor send_counts",
    _counted,
    _expand_counted,
)
_define(
    "all_reduce_rms_norm",
    "Tensor(x!) x, Tensor(c!) residual, Tensor weight, Tensor(d!)? out, Tensor? scale, "
    "Tensor(e!)? scale_out, float eps, float weight_bias, int? group_size",
    _norm,
    _expand_norm,
    _norm_into_new,
)


def _is_traceable(tensor: object) -> bool:
    """A compiled graph would hide what is wrong with any other argument."""
    return (
        isinstance(tensor, Tensor)
        and tensor.device == _order.device
        and tensor.is_contiguous()
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def trace(name: str, tensors: tuple[object, ...], options: tuple[object, ...], team: int) -> None:
    # The norm's operator works on a copy of the residual, which would hide that it is given twice.
    is_repeated = name == "all_reduce_rms_norm" and sum(each is tensors[1] for each in tensors) > 1
    if not is_repeated and all(each is None or _is_traceable(each) for each in tensors):
        getattr(torch.ops.anyshmem, f"{name}_into")(_order, team, *tensors, *options)
    else:
        untraced(_eager.collective, name, tensors, options, team)
