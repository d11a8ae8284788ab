"""Collectives. Every member of `team`, by default the world, makes the same call.

Tensors are contiguous. If both are symmetric, every member passes the same ranges and nothing is
staged. Otherwise the data goes through the team's scratch, which all members must then do.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

from . import _eager
from ._teams import Team, number_of
from ._tensors import Tensor, is_compiling, untraced

if TYPE_CHECKING:
    from torch.cuda import Stream

Reduction: TypeAlias = Literal["sum", "product", "min", "max", "and", "or", "xor"]


def barrier(*, team: Team | None = None, stream: Stream | None = None) -> None:
    """A `quiet`, after which later work waits until every member's stream has arrived."""
    untraced(_eager.sync_or_barrier, "barrier", number_of(team), stream)


def sync(*, team: Team | None = None, stream: Stream | None = None) -> None:
    """Later work waits until every member's stream has arrived. It completes no put."""
    untraced(_eager.sync_or_barrier, "sync", number_of(team), stream)


def broadcast(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    root: int,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Copies the `src` of the member with team rank `root` into every `dst`; with none, its `dst`."""
    _run("broadcast", dst, src, team, stream, root=root)


def all_gather(
    dst: Tensor, src: Tensor, *, team: Team | None = None, stream: Stream | None = None
) -> None:
    """Fills `dst` with every member's `src`, in rank order. `src` may be this member's part of it."""
    _run("all_gather", dst, src, team, stream)


def all_to_all(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Cuts the rows of `src` into a part for each member; `dst` gets the parts in rank order."""
    _run("all_to_all", dst, src, team, stream)


def reduce_scatter(
    dst: Tensor,
    src: Tensor,
    *,
    op: Reduction = "sum",
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduces every member's `src`, and gives part `i` of the result to member `i`."""
    _run("reduce_scatter", dst, src, team, stream, op=op)


def all_reduce(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    op: Reduction = "sum",
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduces every member's `src`, or with none its `dst`, into every `dst`.

    Elements are combined in rank order. Half types accumulate in float32 and round once.
    """
    _run("all_reduce", dst, src, team, stream, op=op)


def _run(
    name: str,
    dst: Tensor,
    src: Tensor | None,
    team: Team | None,
    stream: Stream | None,
    op: str = "",
    root: int = 0,
) -> None:
    if stream is None and is_compiling():
        from . import _operators

        _operators.trace(name, dst, src, number_of(team), op, root)
    else:
        untraced(_eager.collective, name, dst, src, number_of(team), op, root, stream)
