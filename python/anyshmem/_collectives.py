"""Collectives. Every member of `team`, by default the world, makes the same call.

Tensors are contiguous. If both are symmetric, every member passes the same ranges and nothing is
staged. Otherwise the data goes through the team's scratch, which all members must then do.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

from . import _native, _world
from ._refusal import as_int64, take_part
from ._teams import Team, number_of
from ._tensors import Tensor, describe_all, is_compiling, note_written, raw_stream, untraced
from ._threads import alone

if TYPE_CHECKING:
    from torch.cuda import Stream

Reduction: TypeAlias = Literal["sum", "product", "min", "max", "and", "or", "xor"]


def barrier(*, team: Team | None = None, stream: Stream | None = None) -> None:
    """A `quiet`, after which later work waits until every member's stream has arrived."""
    untraced(_meet, "barrier", number_of(team), stream)


def sync(*, team: Team | None = None, stream: Stream | None = None) -> None:
    """Later work waits until every member's stream has arrived. It completes no put."""
    untraced(_meet, "sync", number_of(team), stream)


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
        untraced(run_now, name, dst, src, number_of(team), op, root, stream)


def run_now(
    name: str,
    dst: Tensor,
    src: Tensor | None,
    team: int,
    op: str,
    root: int,
    stream: Stream | None = None,
) -> None:
    alone(team, name, _submit, name, dst, src, team, op, root, stream)


def _submit(
    name: str, dst: Tensor, src: Tensor | None, team: int, op: str, root: int, stream: Stream | None
) -> None:
    world = _world.running()
    raw = _stream_for(name, team, stream)
    try:
        if not isinstance(op, str):
            raise TypeError(f'{name}: op must be a name such as "sum" or "max", not {op!r}')
        call = (name, op, as_int64("root", root))
        described = describe_all((dst,) if src is None else (dst, src), stream, raw)
    except Exception:
        take_part(_native.refuse, world, raw, team, name)
        raise
    if _native.collective(world, raw, described[0], described[-1], team, call):
        note_written(dst)


def _meet(name: str, team: int, stream: Stream | None) -> None:
    raw = _stream_for(name, team, stream)
    alone(team, name, _native.meet, _world.running(), raw, team, name == "barrier")


def _stream_for(name: str, team: int, stream: Stream | None) -> int:
    world = _world.running()
    try:
        return raw_stream(stream, world.device)
    except Exception:
        current = raw_stream(None, world.device)
        take_part(_native.refuse, world, current, team, name)
        raise
