"""Transfers, signals and atomics. `pe` is a world rank.

Tensors are contiguous, and all but a put's source and a get's destination are symmetric.

On a GPU each call is queued on `stream`, or on PyTorch's current one. On the CPU it returns once it
is complete.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from . import _native, _world
from ._tensors import Tensor, describe_all, note_written, raw_stream, untraced

if TYPE_CHECKING:
    from torch.cuda import Stream

Update: TypeAlias = Literal["set", "add", "min", "max", "and", "or", "xor"]


def put(dst: Tensor, src: Tensor, pe: int, *, stream: Stream | None = None) -> None:
    """Copies this PE's `src` into `pe`'s `dst`. It has landed after a `quiet` or a `barrier`."""
    untraced(_write, (dst,), pe, _native.put, stream, (dst, src), pe)


def get(dst: Tensor, src: Tensor, pe: int, *, stream: Stream | None = None) -> None:
    """Copies `pe`'s `src` into this PE's `dst`."""
    untraced(_write, (dst,), _world.rank(), _native.get, stream, (dst, src), pe)


def put_signal(
    dst: Tensor,
    src: Tensor,
    signal: Tensor,
    op: Literal["set", "add"],
    value: int,
    pe: int,
    *,
    stream: Stream | None = None,
) -> None:
    """A `put` that then updates `pe`'s `signal`, one int64. Whoever sees that has the data."""
    untraced(
        _write, (dst, signal), pe, _native.put_signal, stream, (dst, src, signal), (op, value), pe
    )


def send_signal(
    signal: Tensor, op: Literal["set", "add"], value: int, pe: int, *, stream: Stream | None = None
) -> None:
    """Updates `pe`'s `signal`. It vouches for earlier puts only after a `fence`."""
    untraced(_write, (signal,), pe, _native.send_signal, stream, (signal,), (op, value), pe)


def atomic(
    target: Tensor,
    op: Update,
    value: float,
    pe: int,
    *,
    expected: float | None = None,
    stream: Stream | None = None,
) -> None:
    """Updates `pe`'s `target`, one 32- or 64-bit number. It has landed after a `quiet`.

    With `expected`, a `"set"` takes place only if that is the value there.
    """
    untraced(_write, (target,), pe, _native.atomic, stream, (target,), (op, value, expected), pe)


def fetch_atomic(
    old: Tensor,
    target: Tensor,
    op: Update,
    value: float,
    pe: int,
    *,
    expected: float | None = None,
    stream: Stream | None = None,
) -> None:
    """An `atomic` that leaves the value that was there in this PE's `old`, which is symmetric too."""
    update = op, value, expected
    untraced(_write, (target,), pe, _native.fetch_atomic, stream, (old, target), update, pe)
    untraced(note_written, old)


def wait_until(
    signal: Tensor,
    cmp: Literal["==", "!=", ">", ">=", "<", "<="],
    value: int,
    *,
    stream: Stream | None = None,
) -> None:
    """Holds later work until each element of this PE's `signal` has met the condition, unsigned."""
    untraced(_submit, _native.wait_until, stream, (signal,), cmp, value)


def fence(*, stream: Stream | None = None) -> None:
    """The stream's earlier puts and signals to a PE land before its later ones to that PE."""
    untraced(_submit, _native.fence, stream, ())


def quiet(*, stream: Stream | None = None) -> None:
    """Holds later work until the stream's earlier puts and signals have landed."""
    untraced(_submit, _native.quiet, stream, ())


def synchronize(*, stream: Stream | None = None) -> None:
    """Blocks until the stream's work has landed, and raises the failure that ended the world."""
    untraced(_submit, _native.World.synchronize, stream, ())


def _submit(
    call: Callable[..., None], stream: Stream | None, tensors: tuple[Tensor, ...], *more: object
) -> None:
    """Makes a native call that takes the world, a stream, tensors and more, in that order."""
    world = _world.running()
    raw = raw_stream(stream, world.device)
    call(world, raw, *describe_all(tensors, stream, raw), *more)


def _write(written: tuple[Tensor, ...], pe: int, *call: Any) -> None:
    """The same, for one that writes `pe`'s copies of some tensors."""
    _submit(*call)
    if pe == _world.rank():
        for tensor in written:
            note_written(tensor)
