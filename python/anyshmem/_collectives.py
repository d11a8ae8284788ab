"""Collectives. Every member of `team`, by default the world, makes the same call.

Tensors are contiguous. Each member chooses its own: symmetric or ordinary, and in place or not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from . import _eager, _native, _tensors, _world
from ._teams import Team, number_of
from ._tensors import Tensor, untraced

if TYPE_CHECKING:
    from torch.cuda import Stream

Reduction: TypeAlias = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]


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
    _run("broadcast", (dst, src), ("", None, root), team, stream)


def scatter(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    root: int,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Cuts the `src` of the member with team rank `root` into equal parts; member `i` gets part `i`.

    The others need no `src`. The root's `dst` may be its own part.
    """
    _run("scatter", (dst, src), ("", None, root, None, None), team, stream)


def gather(
    dst: Tensor | None,
    src: Tensor,
    *,
    root: int,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Fills the `dst` of the member with team rank `root` with every `src`, in rank order.

    The others need no `dst`. The root's `src` may be its own part.
    """
    _run("gather", (dst, src), ("", None, root, None, None), team, stream)


def all_gather(
    dst: Tensor,
    src: Tensor,
    *,
    sizes: Sequence[int] | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Fills `dst` with every member's `src`, in rank order. `src` may be this member's part of it.

    If the parts are uneven, every member passes `sizes`: how many rows of `dst` each fills.
    """
    if sizes is None:
        _run("all_gather", (dst, src), ("", None, 0), team, stream)
    else:
        _run("all_gather_uneven", (dst, src), ("", None, 0, sizes, None), team, stream)


def all_to_all(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    dst_sizes: Sequence[int] | None = None,
    src_sizes: Sequence[int] | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Cuts the rows of `src` into a part for each member; `dst` gets the parts in rank order.

    If any part is uneven, every member passes a `src`, and the rows in each part of one side or of both.
    """
    if dst_sizes is None and src_sizes is None:
        _run("all_to_all", (dst, src), ("", None, 0), team, stream)
    else:
        _run("all_to_all_uneven", (dst, src), ("", None, 0, dst_sizes, src_sizes), team, stream)


def all_to_all_v(
    dst: Tensor,
    recv_counts: Tensor,
    src: Tensor,
    send_counts: Tensor,
    *,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """An all-to-all whose sizes never visit the host: `send_counts[i]` rows of `src` go to member `i`.

    `dst` gets the parts packed in rank order, and keeps its other rows. `recv_counts` gets their sizes.
    Both counts are int64 tensors on the device, which a graph reads anew at each replay.
    """
    _run("all_to_all_v", (dst, recv_counts, src, send_counts), (), team, stream)


def reduce(
    dst: Tensor | None,
    src: Tensor | None = None,
    *,
    root: int,
    op: Reduction = "sum",
    factor: float | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """An `all_reduce` that writes only the `dst` of the member with team rank `root`."""
    _run("reduce", (dst, src), (op, factor, root, None, None), team, stream)


def reduce_scatter(
    dst: Tensor,
    src: Tensor,
    *,
    op: Reduction = "sum",
    factor: float | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduces every member's `src`, and gives part `i` of the result to member `i`."""
    _run("reduce_scatter", (dst, src), (op, factor, 0), team, stream)


def all_reduce(
    dst: Tensor,
    src: Tensor | None = None,
    *,
    op: Reduction = "sum",
    factor: float | None = None,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Reduces every member's `src`, or with none its `dst`, into every `dst`.

    Elements are combined in rank order. Half types and FP8 accumulate in float32, and round once:
    after the division of `"avg"`, or after a sum is multiplied by `factor`, which all must give alike.
    """
    _run("all_reduce", (dst, src), (op, factor, 0), team, stream)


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
        if _native.collective(world, name, tensors, options, number, stream):
            untraced(_eager.reduce_fp8, name, tensors, options, number, stream)
    elif stream is None and tensors:
        from . import _operators

        _operators.trace(name, tensors, options, number)
    else:
        untraced(_eager.collective, name, tensors, options, number, stream)
