"""Starting and ending a PE."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _compiler_hook, _exports, _hip, _native, _replays, _teams, _tensors, _threads, _world
from ._native import ShmemError, World
from ._simulated import here

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Gives every member's value, in rank order. The values are those that JSON can hold.
_Gather: TypeAlias = Callable[[object], list[Any]]

# Not None, which is what `dist.group.WORLD` is until torch.distributed has started.
_NO_GROUP: Any = object()


def init(
    *,
    group: ProcessGroup = _NO_GROUP,
    unique_id: bytes | None = None,
    rank: int | None = None,
    n_pes: int | None = None,
    watchdog: bool = True,
) -> None:
    """Makes this process a PE. Collective.

    With no argument it joins the launcher's job, on the GPU of its local rank, or is a world of one.
    With a `torch.distributed` group, or a unique id, rank and size, it uses the current GPU.

    The watchdog ends the process after a failure that no call has raised.
    """
    if _world.current is not None:
        raise ShmemError("anyshmem is running already; call init once in each process")
    if group is None:
        raise ValueError("group is None; call torch.distributed.init_process_group before init")
    if here.pe is not None:
        place = (rank, n_pes) if group is _NO_GROUP else _place_in(group)[:2]
        return here.pe.init(*place)
    if group is not _NO_GROUP and (unique_id, rank, n_pes) == (None, None, None):
        world = join_gathered(*_place_in(group), watchdog)
    elif group is _NO_GROUP and unique_id is not None and rank is not None and n_pes is not None:
        _prepare_vendor(is_one_host=False)
        world = _hip.start(_native.join, unique_id, rank, n_pes, watchdog)
    elif group is _NO_GROUP and (unique_id, rank, n_pes) == (None, None, None):
        _prepare_vendor(is_one_host=None)
        world = _hip.start(_native.launch, watchdog)
    else:
        raise ValueError(
            "init takes a group, or all of unique_id, rank and n_pes, or none of these"
        )
    adopt(world)


def adopt(world: World) -> None:
    _world.replace(world)
    _teams.registry().make_built_in()
    # Handlers run last to first, so this one comes before those of what was imported earlier.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    _finalize_in_forked_worker()
    _compiler_hook.install()
    _exports.install()
    if world.device != "cpu":
        _replays.install()
    if sys.modules.get("torch") is not None:
        from . import _operators  # noqa: F401

        _tensors.bind_to_torch()


def unique_id() -> bytes:
    """Names a new world, for `init`. Make it on rank 0's host, and live until all have joined."""
    if here.pe is not None:
        return b"the checker"
    _prepare_vendor(is_one_host=False)
    return _native.unique_id()


@_threads.host_collective
def finalize() -> None:
    """Waits for this PE's device, and ends the world. Collective; an exit with status 0 does it too.

    Symmetric tensors that are still alive stay readable and writable.
    """
    world = _world.outside_capture("finalize")
    if here.pe is not None:
        return here.pe.finalize()
    daemons = _threads.daemons_in_calls()
    _world.replace(None)
    world.finish(daemons)


def _prepare_vendor(is_one_host: bool | None) -> None:
    for name, value in _native.vendor_variables(is_one_host):
        os.environ.setdefault(name, value)
    # Last, because HIP may read its variables as soon as it is loaded.
    _hip.load_pytorchs()


def _place_in(group: ProcessGroup) -> tuple[int, int, _Gather]:
    import torch.distributed as dist

    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not a member of the group; call init only on its members")

    def gather(mine: object) -> list[Any]:
        everyone = [None] * size
        dist.all_gather_object(everyone, mine, group=group)
        return everyone

    return rank, size, gather


def join_gathered(rank: int, size: int, gather: _Gather, watchdog: bool) -> World:
    _prepare_vendor(is_one_host=len(set(gather(socket.gethostname()))) == 1)
    try:
        made = {"id": _native.unique_id().hex()} if rank == 0 else {}
    except (ShmemError, ValueError) as error:
        made = {"error": str(error)}
    made = gather(made)[0]
    if "error" in made:
        raise ShmemError(f"PE 0 failed: {made['error']}")
    return _hip.start(_native.join, bytes.fromhex(made["id"]), rank, size, watchdog)


def _finalize_in_forked_worker() -> None:
    """`multiprocessing` ends one with `os._exit`, which the other PEs would take for a death."""
    library = sys.modules.get("multiprocessing")
    if library and library.parent_process() and library.get_start_method(True) != "spawn":
        from multiprocessing.util import Finalize

        Finalize(None, _end_forked_worker, exitpriority=0)


def _end_forked_worker() -> None:
    world, leaving = _world.current, sys.exc_info()[1]
    if world is None or world.is_reported:
        return
    if leaving is None or (isinstance(leaving, SystemExit) and not leaving.code):
        finalize()
    else:
        world.abort(f"{type(leaving).__name__}: {leaving}")


def _at_exit() -> None:
    world = _world.current
    if world is None or world.is_reported:
        return
    # The interpreter leaves an uncaught exception here. At a prompt, that ended nothing.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    message = None if uncaught is None else f"{type(uncaught).__name__}: {uncaught}"
    if isinstance(uncaught, KeyboardInterrupt):
        # The interpreter now dies by the signal, with no exit status.
        world.abort("KeyboardInterrupt")
    else:
        world.end_at_exit(message, _threads.daemons(), _world.kept)
