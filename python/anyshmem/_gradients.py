"""The operator behind `anyshmem.functional`, and its gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import _eager, _native, _world
from ._ordered import define


def _new(team: int, name: str, x: Tensor, shape: list[int], *options: Any) -> Tensor:
    return x.new_empty(shape)


def _run(team: int, name: str, x: Tensor, shape: list[int], *options: Any) -> Tensor:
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
        return _in_backward(team, name, grad, shape, op, factor, root, *sizes)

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


collective, _in_backward = define(
    "differentiable",
    "int team, str name, Tensor x, SymInt[] shape, str op, float? factor, int root, "
    "SymInt[]? dst_sizes, SymInt[]? src_sizes",
    _run,
    _new,
    _keep,
    _gradient,
)
