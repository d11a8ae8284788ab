"""Collectives. Every member of `team`, by default the world, makes the same call.

Tensors are contiguous. Each member chooses its own: symmetric or ordinary, and in place or not.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

from . import _eager, _native, _tensors, _world
from ._teams import Team, number_of
from ._tensors import Tensor, untraced

if TYPE_CHECKING:
    from torch.cuda import Stream

Reduction: TypeAlias = Literal["sum", "product", "min", "max", "and", "or", "xor"]


def barrier(*, team: Team | None = None, stream: Stream | None = None) -> None:
    """A `quiet`, after which later work waits until every member's stream has arrived."""
    _run("barrier", (), (), team, stream)


def sync(*, team: Team | None = None, stream: Stream | None = None) -> None:
    """Later work waits until every member's stream has arrived. It completes no put."""
    _run("sync", (), (), team, stream)


def broadcast(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    root: int,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Copies the `src` of the member with team rank `root` into every `dst`; with none, its `dst`."""
    _run("broadcast", (dst, src), ("", root), team, stream)


def all_gather(
    dst: Tensor, src: Tensor, *, team: Team | None = None, stream: Stream | None = None
) -> None:
    """Fills `dst` with every member's `src`, in rank order. `src` may be this member's part of it."""
    _run("all_gather", (dst, src), ("", 0), team, stream)


def all_to_all(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Cuts the rows of `src` into a part for each member; `dst` gets the parts in rank order."""
    _run("all_to_all", (dst, src), ("", 0), team, stream)


def reduce_scatter(
    dst: Tensor,
    src: Tensor,
    *,
    op: Reduction = "sum",
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduces every member's `src`, and gives part `i` of the result to member `i`."""
    _run("reduce_scatter", (dst, src), (op, 0), team, stream)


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
    _run("all_reduce", (dst, src), (op, 0), team, stream)


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    weight_bias: float = 0.0,
    scale: Tensor | None = None,
    scale_out: Tensor | None = None,
    group_size: int | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Adds the sum of every member's `x` to `residual`, and gives that its RMS norm in `x` or `out`.

    A row is the last dimension, of at most 16,384 elements, and its bits do not depend on the others.
    It is multiplied by `weight_bias + weight`, where the bias is 0, or 1 as in Gemma.

    An `out` of `float8_e4m3fn` gets the rows divided by a float32 scale. That is the one element of
    `scale`, or else `scale_out` gets one for each row, or for each `group_size` elements.
    """
    tensors = x, residual, weight, out, scale, scale_out
    _run("all_reduce_rms_norm", tensors, (eps, weight_bias, group_size), team, stream)


def _run(
    name: str,
    tensors: tuple[Tensor | None, ...],
    options: tuple[object, ...],
    team: Team | None,
    stream: Stream | None,
) -> None:
    number = 0 if team is None else number_of(team)
    if not _tensors.is_compiling():
        # Not through `_eager`, to save two of Python's calls.
        world = _world.current or _world.running()
        _native.collective(world, name, tensors, options, number, stream)
    elif stream is None and tensors:
        from . import _operators

        _operators.trace(name, tensors, options, number)
    else:
        untraced(_eager.collective, name, tensors, options, number, stream)
