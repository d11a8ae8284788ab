"""Collectives that return a new tensor, and have gradients. Importing this imports PyTorch.

The gradient is that of the sum of all members' losses, so every member must run the backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from ._teams import Team, number_of, world

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]


def all_reduce(
    x: Tensor,
    *,
    op: Literal["sum", "avg"] = "sum",
    factor: float | None = None,
    team: Team | None = None,
) -> Tensor:
    """The sum or average of every member's `x`."""
    return _call(team, "all_reduce", x, list(x.shape), op=op, factor=factor)


def reduce_scatter(
    x: Tensor,
    *,
    op: Literal["sum", "avg"] = "sum",
    factor: float | None = None,
    team: Team | None = None,
) -> Tensor:
    """This member's equal share of the rows of that sum or average."""
    shape = _with_rows(x, _rows(x) // (team or world()).size)
    return _call(team, "reduce_scatter", x, shape, op=op, factor=factor)


def all_gather(
    x: Tensor, *, sizes: Sequence[int] | None = None, team: Team | None = None
) -> Tensor:
    """The rows of every member's `x`, in rank order. If their numbers differ, all pass `sizes`."""
    if sizes is None:
        return _call(team, "all_gather", x, _with_rows(x, _rows(x) * (team or world()).size))
    return _call(team, "all_gather_uneven", x, _with_rows(x, sum(sizes)), dst_sizes=sizes)


def all_to_all(
    x: Tensor,
    *,
    dst_sizes: Sequence[int] | None = None,
    src_sizes: Sequence[int] | None = None,
    team: Team | None = None,
) -> Tensor:
    """The rows that each member has for this one, in rank order. Sizes are as in `anyshmem.all_to_all`."""
    if dst_sizes is None and src_sizes is None:
        return _call(team, "all_to_all", x, list(x.shape))
    if dst_sizes is None:
        assert src_sizes is not None
        dst_sizes = [src_sizes[(team or world()).rank]] * len(src_sizes)
    shape = _with_rows(x, sum(dst_sizes))
    return _call(team, "all_to_all_uneven", x, shape, dst_sizes=dst_sizes, src_sizes=src_sizes)


def broadcast(x: Tensor, *, root: int, team: Team | None = None) -> Tensor:
    """The `x` of the member with team rank `root`. The others' give only the shape and dtype."""
    return _call(team, "broadcast", x, list(x.shape), root=root)


def _rows(x: Tensor) -> int:
    return x.shape[0] if x.dim() else 1


def _with_rows(x: Tensor, rows: int) -> list[int]:
    return [max(rows, 0), *x.shape[1:]]


def _call(
    team: Team | None,
    name: str,
    x: Tensor,
    shape: list[int],
    *,
    op: str = "",
    factor: float | None = None,
    root: int = 0,
    dst_sizes: Sequence[int] | None = None,
    src_sizes: Sequence[int] | None = None,
) -> Tensor:
    number = 0 if team is None else number_of(team)
    from . import _gradients

    result = _gradients.collective(number, name, x, shape, op, factor, root, dst_sizes, src_sizes)
    if not torch.compiler.is_compiling() and result.grad_fn is not None:
        # The backward pass knows the team only by its number, which a dropped team gives up.
        cast(Any, result.grad_fn).metadata["team"] = team
    return result
