"""Queues a collective now, for eager code and for the operators of a compiled graph."""

from __future__ import annotations

from typing import Any

from . import _native, _world
from ._refusal import as_int64, take_part
from ._tensors import Tensor, describe_all, note_written, raw_stream
from ._threads import exclusively


def collective(
    name: str, dst: Tensor, src: Tensor | None, team: int, op: str, root: int, stream: Any = None
) -> None:
    exclusively(team, name, _submit, name, dst, src, team, op, root, stream)


def _submit(
    name: str, dst: Tensor, src: Tensor | None, team: int, op: str, root: int, stream: Any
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


def sync_or_barrier(name: str, team: int, stream: Any) -> None:
    raw = _stream_for(name, team, stream)
    exclusively(team, name, _native.barrier, _world.running(), raw, team, name == "barrier")


def _stream_for(name: str, team: int, stream: Any) -> int:
    world = _world.running()
    try:
        return raw_stream(stream, world.device)
    except Exception:
        current = raw_stream(None, world.device)
        take_part(_native.refuse, world, current, team, name)
        raise
