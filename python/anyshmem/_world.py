"""This process's PE."""

from __future__ import annotations

import os

from ._native import ShmemError, World
from ._simulated import here
from ._tensors import is_capturing

current: World | None = None

# What the vendor's library refers to until the world ends, which can be after the interpreter has.
kept: set[object] = set()

# Copied out of the native object, so that torch.compile can read them.
_identity: tuple[int, int, str, str] | None = None

_NOT_STARTED = "anyshmem is not running in this process; call anyshmem.init() first"


def replace(world: World | None) -> None:
    global current, _identity
    current = world
    _identity = world and _identify(world)


def _identify(world: World) -> tuple[int, int, str, str]:
    return world.rank, world.n_pes, world.backend, world.device


# A forked child, such as a data loader's worker, is not the PE and must not finalize it.
os.register_at_fork(after_in_child=lambda: replace(None))


def find() -> World | None:
    """This process's, or under the checker this thread's."""
    if current is None and here.pe is not None:
        return here.pe.world
    return current


def running() -> World:
    if (world := current or find()) is None:
        raise ShmemError(_NOT_STARTED)
    return world


def outside_capture(call: str) -> World:
    """The world, for a call that waits for the device. That would ruin PyTorch's graph capture."""
    if is_capturing():
        raise ShmemError(f"{call} cannot run while a stream is being captured; do it before")
    return running()


def _known() -> tuple[int, int, str, str]:
    return _identify(running()) if _identity is None else _identity


def rank() -> int:
    """This PE's rank in the world."""
    return _known()[0]


def n_pes() -> int:
    """How many PEs the world has."""
    return _known()[1]


def backend_name() -> str:
    """`"nvshmem"`, `"rocshmem"`, `"mock"`, or under the checker `"check"`."""
    return _known()[2]


def device() -> str:
    """Where symmetric tensors live, as PyTorch writes it: `"cpu"`, or `"cuda:0"` on either vendor."""
    return _known()[3]
