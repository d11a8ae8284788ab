"""The operator behind `anyshmem.functional`, and its gradient. Its schema is private."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import _eager, _native, _world
from ._operators import _library, _order

_SCHEMA = (
    "int team, str name, Tensor x, SymInt[] shape, str op, float? factor, int root, "
    "SymInt[]? dst_sizes, SymInt[]? src_sizes) -> Tensor"
)
for _schema in (
    f"differentiable(Tensor? order, {_SCHEMA}",
    f"in_order(Tensor(a!) order, {_SCHEMA}",
    "follow(Tensor(a!) order, Tensor result) -> ()",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
_ops = torch.ops.anyshmem
_differentiable = _ops.differentiable.default


def collective(*arguments: Any) -> Tensor:
    operator = _ops.in_order if torch.compiler.is_compiling() else _differentiable
    result: Tensor = operator(_order, *arguments)
    return result


def _in_order(order: Tensor, *arguments: Any) -> Tensor:
    """An operator with a gradient may write nothing. So it reads `order`, and another writes that."""
    result: Tensor = _differentiable(order, *arguments)
    if mode := get_proxy_mode():
        # A checkpoint has asked for the call to be made again, which fails for one with an effect.
        calls = (node for node in reversed(mode.tracer.graph.nodes) if _differentiable in node.args)
        for call in itertools.islice(calls, 1):
            call.meta.pop("recompute", None)
    _ops.follow(order, result.detach())
    return result


def _new(
    order: Tensor | None, team: int, name: str, x: Tensor, shape: list[int], *options: Any
) -> Tensor:
    return x.new_empty(shape)


def _run(
    order: Tensor | None, team: int, name: str, x: Tensor, shape: list[int], *options: Any
) -> Tensor:
    result = x.new_zeros(shape) if name == "reduce" else x.new_empty(shape)
    _eager.collective(name, (result, x.contiguous()), options, team)
    return result


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, team, name, x, _, op, *options = inputs
    if op not in ("", "sum", "avg"):
        raise ValueError(f'{name}: op is {op!r}, which has no gradient; use "sum" or "avg"')
    ctx.call = team, name, list(x.shape), op, *options


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    team, name, shape, op, factor, root, dst_sizes, src_sizes = ctx.call
    size = len(_native.team_members(_world.running(), team))

    def run(
        name: str,
        shape: list[int],
        op: str = "",
        factor: float | None = None,
        sizes: Any = (None, None),
    ) -> Tensor:
        result: Tensor = _differentiable(None, team, name, grad, shape, op, factor, root, *sizes)
        return result

    if name == "all_reduce":
        result = run(name, shape, op, factor)
    elif name == "reduce_scatter":
        if op == "avg" or factor is not None:
            grad = grad / size if op == "avg" else grad * factor
        result = run("all_gather", shape)
    elif name == "all_gather":
        result = run("reduce_scatter", shape, "sum")
    elif name == "all_gather_uneven":
        rows, *row = shape or [1]
        parts = run("all_to_all_uneven", [size * rows, *row], sizes=([rows] * size, dst_sizes))
        result = parts.view(size, *shape).sum(0)
    elif name == "broadcast":
        result = run("reduce", shape, "sum")
    elif name == "reduce":
        result = run("broadcast", shape)
    else:
        result = run(name, shape, sizes=(src_sizes, dst_sizes))
    return None, None, None, result, *[None] * 6


_library.impl("differentiable", _run, "CompositeExplicitAutograd")
_library.impl("in_order", _in_order, "CompositeImplicitAutograd")
_library.impl("follow", lambda order, result: None, "CompositeExplicitAutograd")
torch.library.register_fake(_differentiable, _new, lib=_library)
torch.library.register_fake("anyshmem::follow", lambda order, result: None, lib=_library)
torch.library.register_autograd(_differentiable, _gradient, setup_context=_keep, lib=_library)
# A backward pass has no `order`. This keeps its calls in order, and none is computed a second time.
_register_effectful_op(_differentiable, _EffectType.ORDERED)
