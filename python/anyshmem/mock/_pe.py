"""A simulated PE: its world, its streams, and what the checker has been told of its tensors."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from .. import _native, _teams
from .._collectives import barrier
from .._lines import NOWHERE, program_line
from .._native import Line, ShmemError, World
from .._one_sided import synchronize
from .._simulated import here
from .._tensors import dtype_name
from ._globals import Globals

_numbers = itertools.count(1)


@dataclass
class Seed:
    """What the PEs of one run share."""

    native: _native.Run
    n_pes: int
    # Whose module variables are in place, unless they are being swapped.
    in_place: Globals | None
    swapping: threading.Lock = field(default_factory=threading.Lock)
    # By address: the storage that the checker knows there, and its size.
    storages: dict[int, tuple[weakref.ref[Any], int]] = field(default_factory=dict)
    # The kernels and operators that are queued. Each holds its tensors until it is cleared.
    queued: dict[int, list[Any]] = field(default_factory=dict)
    # With its PE, each exception that came before the world's end.
    failures: list[tuple[int, BaseException]] = field(default_factory=list)
    has_threads: bool = False
    meshes: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    is_over: bool = False

    def put_in_place(self, variables: Globals, for_good: bool = False) -> None:
        with self.swapping:
            if not self.is_over:
                leaving, self.in_place, self.is_over = self.in_place, None, for_good
                variables.take_over(leaving or variables)
                self.in_place = variables


class SimulatedPe:
    world: World

    def __init__(self, seed: Seed, rank: int, variables: Globals) -> None:
        self.seed, self.rank, self.variables = seed, rank, variables
        self.teams = _teams.Registry()
        # Any thread's garbage collection adds to it.
        self.dropped_teams: list[int] = []
        self.has_called_init = False
        # How often it has queued work of ours or waited for an event.
        self.calls = 0
        self.streams: list[Any] = [torch.cpu._default_cpu_stream]
        self._numbers = {self.streams[0]: 0}
        self.events: weakref.WeakKeyDictionary[Any, _native.Event] = weakref.WeakKeyDictionary()
        # By a storage's address: the streams whose queued work may use it.
        self._users: dict[int, set[int]] = {}
        # Those that a process would wait for as it exits.
        self.threads: list[threading.Thread] = []
        # What does each pool's work for this PE.
        self.pools = weakref.WeakKeyDictionary[ThreadPoolExecutor, ThreadPoolExecutor]()
        self.number = next(_numbers)

    def enter(self) -> None:
        """Makes this thread the PE's own."""
        here.pe = self
        self.world = self.seed.native.enter(self.rank, NOWHERE, _locate, _resume)
        _resume()
        # Reports number the streams in the order of their first calls.
        _native.catch_up(self.world, 0, NOWHERE)
        self.teams.make_built_in()

    def line(self, name: str | None = None) -> Line:
        return program_line(name or here.name, here.advice)

    def number_of(self, stream: Any) -> int:
        if stream is None:
            return here.stream
        if stream not in self._numbers:
            if not isinstance(stream, torch.cpu.Stream):
                raise TypeError(
                    "under the checker a stream must be a torch.cpu.Stream, as "
                    f"torch.get_device_module(anyshmem.device()).Stream() gives, not {stream!r}"
                )
            number = self._numbers[stream] = len(self.streams)
            self.streams.append(stream)
            _native.catch_up(self.world, number, NOWHERE)
        return self._numbers[stream]

    def note(self, tensor: torch.Tensor, line: Line) -> int:
        """Gives the address of the storage. One that is new must not inherit its memory's history."""
        storage = torch.Tensor.untyped_storage(tensor)
        address, size = storage.data_ptr(), storage.nbytes()
        known = self.seed.storages.get(address)
        if known is None or known[0]() is not storage or known[1] != size:
            self.seed.storages[address] = weakref.ref(storage), size
            width = tensor.itemsize
            count, dtype = -(-size // width), dtype_name(tensor.dtype)
            self.seed.native.note_allocation(address, count, width, dtype, line)
        return address

    def lend(self, tensor: torch.Tensor, stream: int) -> None:
        """Notes that work which uses the tensor is being queued."""
        self._users.setdefault(self.note(tensor, self.line()), set()).add(stream)

    def take_back(self, address: int) -> None:
        """A storage is about to move. A GPU's allocator would keep its memory for the queued work."""
        for stream in self._users.get(address, ()):
            if not _native.catch_up(self.world, stream, self.line()):
                raise ShmemError(
                    f"the checker cannot follow a storage that is resized while stream {stream}, which "
                    "has used it, waits for something that this PE has yet to queue; resize it later"
                )
        self._users.pop(address, None)
        self.seed.storages.pop(address, None)

    def synchronize(self) -> None:
        """Waits for the device."""
        line = self.line()
        for stream in range(len(self.streams)):
            _native.await_stream(self.world, stream, line)

    def in_host_collective(self, name: str) -> contextlib.AbstractContextManager[None]:
        while self.dropped_teams:
            _native.drop_team(self.world, self.dropped_teams.pop())
        return describing(name)

    def fail(self, error: BaseException) -> None:
        """Ends the world for an exception, unless the world's end has raised it."""
        if self.seed.native.verdict() is None:
            self.seed.failures.append((self.rank, error))
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        if hasattr(self, "world"):
            self.world.abort(message)
        else:
            self.seed.native.stop(message)

    def init(self, rank: int | None, n_pes: int | None) -> None:
        if rank not in (None, self.rank) or n_pes not in (None, self.seed.n_pes):
            raise ValueError(
                f"the program starts as rank {rank} of {n_pes}, but the checker runs it as PE "
                f"{self.rank} of {self.seed.n_pes}; take both from RANK and WORLD_SIZE, or check it "
                "with as many PEs as it expects"
            )
        self.has_called_init = True

    def finalize(self) -> None:
        """The world itself ends only with the function, which may `init` again."""
        for stream in self.streams:
            synchronize(stream=stream)
        barrier()
        synchronize()


def _locate() -> Line:
    assert here.pe is not None
    here.pe.calls += 1
    return here.pe.line()


def _resume() -> None:
    """Other PEs may have run since this one did."""
    pe = here.pe
    assert pe is not None
    if pe.seed.in_place is not pe.variables:
        if sys.getprofile() is _await_turn:
            sys.setprofile(None)
        pe.seed.put_in_place(pe.variables)
    if pe.seed.has_threads:
        keep_to_turns()


def keep_to_turns() -> None:
    """With threads, the checker goes on without one that sleeps or computes for long."""
    if sys.getprofile() is None:
        sys.setprofile(_await_turn)


def _await_turn(frame: FrameType, event: str, argument: object) -> None:
    """Stops a thread that finds another PE's variables in place."""
    pe = here.pe
    if pe and pe.seed.in_place is not pe.variables and frame.f_code is not _resume.__code__:
        try:
            _native.catch_up(pe.world, here.stream, NOWHERE)
        except ShmemError:
            sys.setprofile(None)


@contextlib.contextmanager
def describing(name: str | None = None, advice: str | None = None) -> Iterator[None]:
    before, (here.name, here.advice) = (here.name, here.advice), (name, advice)
    try:
        yield
    finally:
        here.name, here.advice = before
