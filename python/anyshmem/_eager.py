"""Queues a collective now, for eager code and for the operators of a compiled graph."""

from __future__ import annotations

from functools import partial
from typing import Any

from . import _native, _world
from ._lines import place_of
from ._tensors import describe, note_written, pooled_streams, raw_stream, require_torch, untraced
from ._threads import collide

_native.set_hooks(
    raw_stream=partial(untraced, raw_stream),
    describe=partial(untraced, describe),
    note_written=partial(untraced, note_written),
    collide=partial(untraced, collide),
    place_of=partial(untraced, place_of),
    pooled_streams=pooled_streams,
)


def collective(
    name: str,
    tensors: tuple[object, ...],
    options: tuple[object, ...],
    team: int,
    stream: object = None,
) -> None:
    if _native.collective(_world.running(), name, tensors, options, team, stream):
        untraced(reduce_fp8, name, tensors, options, team, stream)


def reduce_fp8(
    name: str, tensors: tuple[Any, ...], options: tuple[Any, ...], team: int, stream: object
) -> None:
    """Reduces a float32 copy, and rounds the result once. As in NCCL, that saturates."""
    torch, world = require_torch(), _world.running()
    arrays: list[Any] = [
        each if each is None or isinstance(each, torch.Tensor) else torch.from_dlpack(each)
        for each in tensors
    ]
    dst, src = arrays
    with torch.get_device_module(world.device).stream(stream):
        wide = (dst if src is None else src).float()
        is_in_place = dst is None or dst.numel() == wide.numel()
        total = wide if is_in_place else wide.new_empty(dst.shape)
        _native.collective(world, name, (total, wide), options, team, stream)
        if name == "reduce" and _native.team_members(world, team)[options[2]] != world.rank:
            return
        if dst is None:
            raise ValueError("reduce: the root must pass a destination")
        largest = torch.finfo(dst.dtype).max
        dst.copy_(total.clamp_(-largest, largest).view(dst.shape))
