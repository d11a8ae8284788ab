"""Finds the PEs behind a group's ranks through its store, and starts the world if none runs."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _start, _world
from .._native import ShmemError


class _Member(NamedTuple):
    host: str
    current_gpu: int
    local_rank: int | None
    # Both are None unless it is in a world already.
    pe: int | None
    n_pes: int | None


def find_pes(store: dist.Store, rank: int, size: int, timeout: timedelta) -> list[int]:
    """The world rank of each member. Collective.

    The world outlives its groups, because a vendor's library starts only once in a process.
    """
    gather = _StoreGather(store, rank, size, timeout)
    members = [_Member(*member) for member in gather(_describe_self())]
    pes = [member.pe for member in members if member.pe is not None]
    if not pes:
        if not torch.cuda.is_available():
            os.environ.setdefault("SHMEM_BACKEND", "mock")
        with torch.cuda.device(_gpu_of(members, rank)):
            _start.adopt(_start.join_gathered(rank, size, gather, watchdog=True))
        return list(range(size))
    if len(set(pes)) < size or len({member.n_pes for member in members}) > 1:
        raise ShmemError(
            f"the group's {size} ranks are not in one world, but are PEs "
            f"{[member.pe for member in members]}; a process can be in only one, so make its first "
            "anyshmem group, or call anyshmem.init, with all the ranks"
        )
    return pes


def _describe_self() -> _Member:
    if _world.current is not None and _world.current.is_reported:
        # It has failed, and the program knows.
        with contextlib.suppress(ShmemError):
            _start.finalize()
    world, local_rank = _world.current, os.environ.get("LOCAL_RANK", "").strip()
    return _Member(
        socket.gethostname(),
        torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        int(local_rank) if local_rank.isdecimal() else None,
        world and world.rank,
        world and world.n_pes,
    )


def _gpu_of(members: list[_Member], rank: int) -> int:
    """Many programs call `set_device` only later, which NCCL allows. With no GPU this is -1."""
    if not torch.cuda.is_available():
        return -1
    me = members[rank]
    near = [index for index, member in enumerate(members) if member.host == me.host]
    if any(members[index].current_gpu for index in near):
        return me.current_gpu
    local_rank = near.index(rank) if me.local_rank is None else me.local_rank
    return local_rank % torch.cuda.device_count()


class _StoreGather:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout

    def __call__(self, mine: object) -> list[Any]:
        # A store can outlive a group, and then has the keys of an earlier one of the same name.
        store, name = self._store, f"anyshmem/{self._size}"
        turn = (store.add(name, 1) - 1) // self._size
        keys = [f"{name}/{turn}/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], json.dumps(mine))
        try:
            store.wait(keys, self._timeout)
        except RuntimeError as error:
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
            raise ShmemError(
                f"ranks {absent} of the group did not come to make it within {self._timeout}"
            ) from error
        return [json.loads(value) for value in store.multi_get(keys)]
