"""Queues a collective now, for eager code and for the operators of a compiled graph."""

from __future__ import annotations

from functools import partial

from . import _native, _world
from ._tensors import describe, note_written, raw_stream, untraced
from ._threads import collide

_native.set_hooks(
    raw_stream=partial(untraced, raw_stream),
    describe=partial(untraced, describe),
    note_written=partial(untraced, note_written),
    collide=partial(untraced, collide),
)


def collective(
    name: str,
    tensors: tuple[object, ...],
    options: tuple[object, ...],
    team: int,
    stream: object = None,
) -> None:
    _native.collective(_world.running(), name, tensors, options, team, stream)
