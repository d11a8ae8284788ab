"""Sends and receives between two members of `team`, by default the world, named by their ranks in it.

Tensors are contiguous, and symmetric or ordinary. The messages from one member to another are matched in
order, and must agree in size and dtype. They are independent of the team's collectives and of other pairs.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _native, _world
from ._refusal import as_int64
from ._teams import Team, number_of
from ._tensors import Tensor, untraced

if TYPE_CHECKING:
    from torch.cuda import Stream


def send(src: Tensor, to: int, *, team: Team | None = None, stream: Stream | None = None) -> None:
    """Sends `src` to a member. Later work, and on the CPU this call, waits for its receive."""
    untraced(_submit, [(src, to)], [], team, stream)


def recv(
    dst: Tensor, source: int, *, team: Team | None = None, stream: Stream | None = None
) -> None:
    """Fills `dst` with the next message of a member."""
    untraced(_submit, [], [(dst, source)], team, stream)


def send_recv(
    sends: Iterable[tuple[Tensor, int]],
    recvs: Iterable[tuple[Tensor, int]],
    *,
    team: Team | None = None,
    stream: Stream | None = None,
) -> None:
    """Sends and receives that progress together, so that a ring or a swap cannot deadlock.

    Each is a tensor and a member. A member can send to itself, if `recvs` has the receive.
    """
    untraced(_submit, sends, recvs, team, stream)


def _submit(
    sends: Iterable[tuple[Tensor, int]],
    recvs: Iterable[tuple[Tensor, int]],
    team: Team | None,
    stream: Stream | None,
) -> None:
    batch: list[tuple[object, int, bool]] = [(src, as_int64("to", to), True) for src, to in sends]
    batch += [(dst, as_int64("source", source), False) for dst, source in recvs]
    _native.send_recv(_world.running(), batch, number_of(team), stream)
