"""What a PE's threads may do at the same time."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from . import _native, _world
from ._simulated import here
from ._tensors import untraced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Those of `torch.distributed`, whose threads make teams unknown to the program.
team_makers: weakref.WeakSet[Any] = weakref.WeakSet()


def host_collective(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a call that allocates, frees or splits."""

    @functools.wraps(call)
    def marked(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return untraced(_claimed, call.__name__, lambda: call(*arguments, **options))

    return marked


def _claimed(name: str, call: Callable[[], _Result]) -> _Result:
    def alone() -> _Result:
        with contextlib.ExitStack() as pauses:
            for maker in list(team_makers):
                if maker.pe is here.pe:
                    pauses.enter_context(maker.paused())
            return unclaimed(name, call)

    return _native.host_collective(0 if here.pe is None else id(here.pe), name, alone)


def unclaimed(name: str, call: Callable[[], _Result]) -> _Result:
    """Makes a host collective for a caller who knows that no other thread is in one."""
    with contextlib.nullcontext() if here.pe is None else here.pe.in_host_collective(name):
        return call()


def collide(team: int | None, *callers: tuple[int, str]) -> None:
    """Ends the world for two threads in collectives on a team, or with none in host collectives."""
    frames, world = sys._current_frames(), _world.running()
    calls = " and ".join(f"{name} at {_site(frames.pop(thread, None))}" for thread, name in callers)
    frames.clear()
    if len(_native.team_members(world, team or 0)) > 1:
        where, other_fix = " on one team", ", or give each a team of its own"
        if team is None:
            where = other_fix = ""
        world.mismatch(
            f"two threads of PE {world.rank} called collectives{where} at once, {calls}; "
            f"let them take turns in the same order on every PE{other_fix}"
        )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _site(innermost: FrameType | None) -> str:
    """The program's own line."""
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        if _package(frame) not in ("anyshmem", "torch", "threading", ""):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


def daemons() -> list[int]:
    """The other threads that the interpreter will not wait for."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return [thread.ident for thread in others if thread.daemon and thread.ident]


def daemons_in_calls() -> list[int]:
    """Those of them that are in a call of ours, and so will hear that it was cut short."""
    busy = {thread for thread, top in sys._current_frames().items() if _package(top) == "anyshmem"}
    return [thread for thread in daemons() if thread in busy]
