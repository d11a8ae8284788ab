"""Ordered groups of PEs."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import Any

from . import _native, _world
from ._native import World
from ._refusal import as_int64, taking_part_if_refused
from ._simulated import here
from ._threads import host_collective


@dataclass(frozen=True)
class Team:
    """A team that this PE is in, from `world`, `node`, `shared`, `team_of` or a split.

    `members` has the world rank of each member, and `rank` is this PE's place among them.
    A copy is the same team. So is a pickle, when a member that still has the team loads it.
    """

    members: tuple[int, ...]
    rank: int
    _number: int = field(repr=False)
    _owner: World | None = field(repr=False)
    # How many teams of these members came before. Unlike the number, it is the same on all of them.
    _serial: int = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_team, (self.members, self.rank, self._serial)

    @property
    def size(self) -> int:
        """How many members there are."""
        return len(self.members)

    @property
    def timeout(self) -> float | None:
        """The seconds that this PE's calls wait for a member, or `None` if SHMEM_TIMEOUT says."""
        return _native.team_timeout(_world.running(), number_of(self))

    def set_timeout(self, timeout: float | timedelta) -> None:
        """Sets `timeout` on this PE. Teams that are split from this one later start with it."""
        _native.set_team_timeout(_world.running(), number_of(self), _seconds(timeout))

    @host_collective
    def split(self, colour: int | None, key: int = 0) -> Team | None:
        """The team of the members that give this `colour`, by `key` and then by rank. Collective.

        A member that gives `None` stays out, and gets `None`.
        """
        owner, parent = self._before_split()
        with taking_part_if_refused(_native.split_strided, owner, parent, 0, 1, 0):
            colour = None if colour is None else as_int64("colour", colour)
            key = as_int64("key", key)
        numbers = _native.split_by_colour(owner, parent, colour, key)
        return _team(numbers[0]) if numbers else None

    @host_collective
    def split_strided(self, start: int, stride: int, size: int) -> Team | None:
        """The team of `size` members: `start`, and every `stride`-th after it. Collective.

        The other members of this team get `None`.
        """
        owner, parent = self._before_split(start=start, stride=stride, size=size)
        numbers = _native.split_strided(owner, parent, start, stride, size)
        return _team(numbers[0]) if numbers else None

    @host_collective
    def split_2d(self, row_len: int) -> tuple[Team, Team]:
        """Lays the members out in rows, and gives this PE's row and column. Collective."""
        row, column = _native.split_2d(*self._before_split(row_len=row_len), row_len)
        return _team(row), _team(column)

    @host_collective
    def destroy(self) -> None:
        """Gives the team back now, where dropping it leaves that to a later team. Collective.

        No graph that uses the team may run afterwards.
        """
        _native.destroy_team(_world.outside_capture("destroy"), number_of(self))

    def _before_split(self, **values: int) -> tuple[World, int]:
        owner, parent = _world.outside_capture("a split"), number_of(self)
        with taking_part_if_refused(_native.split_strided, owner, parent, 0, 1, 0):
            for name, value in values.items():
                if as_int64(name, value) < 0:
                    raise ValueError(f"split: {name} is {value}, but must not be negative")
        return owner, parent


@host_collective
def team_of(ranks: Iterable[int], timeout: float | timedelta | None = None) -> Team:
    """The team of the PEs with these world ranks, in this order. Only they call it.

    Two PEs make the teams that have both of them in the same order. `timeout`, in seconds, bounds
    this call and the team's in place of SHMEM_TIMEOUT.
    """
    owner = _world.outside_capture("team_of")
    members = [as_int64("a rank", rank) for rank in ranks]
    if min(members, default=0) < 0:
        raise ValueError(f"team_of: a rank is {min(members)}, but must not be negative")
    (number,) = _native.team_of(owner, members, None if timeout is None else _seconds(timeout))
    return _team(number)


def _seconds(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    return float(timeout)


class Registry:
    """A PE's teams."""

    def __init__(self) -> None:
        # Made at the start, so that torch.compile can read them.
        self.built_in: list[Team] = []
        self.made: Counter[tuple[int, ...]] = Counter()
        self.alive: weakref.WeakValueDictionary[tuple[tuple[int, ...], int], Team] = (
            weakref.WeakValueDictionary()
        )

    def make_built_in(self) -> None:
        self.made.clear()
        self.alive.clear()
        self.built_in[:] = [_team(number) for number in range(3)]


_of_process = Registry()


def registry() -> Registry:
    return _of_process if _world.current is not None or here.pe is None else here.pe.teams


def _get_built_in(number: int) -> Team:
    _world.running()
    return registry().built_in[number]


def _team(number: int) -> Team:
    owner, teams = _world.running(), registry()
    members = tuple(_native.team_members(owner, number))
    team = Team(members, members.index(owner.rank), number, owner, teams.made[members])
    teams.alive[members, team._serial] = team
    teams.made[members] += 1
    # Under the checker, another PE's thread may collect it while this PE is in a call.
    drop = partial(_drop, owner) if here.pe is None else here.pe.dropped_teams.append
    # An exit handler of the program's may still use the team.
    weakref.finalize(team, drop, number).atexit = False  # type: ignore[misc]
    return team


def _drop(owner: World, number: int) -> None:
    if owner is _world.current:
        _native.drop_team(owner, number)


def _find_team(members: tuple[int, ...], rank: int, serial: int) -> Team:
    """A checkpoint or a data loader's worker must load a model even where its team cannot be used."""
    return registry().alive.get((members, serial)) or Team(members, rank, -1, None, serial)


def number_of(team: Team | None) -> int:
    if team is None:
        return 0
    if not isinstance(team, Team):
        raise TypeError(f"team must be an anyshmem.Team or None, not {type(team).__name__}")
    if team._owner is None:
        raise ValueError(
            f"this team of PEs {team.members} was unpickled where it did not exist; make it anew"
        )
    if team._owner is not (_world.current or _world.find()):
        raise ValueError("this team's world has been finalized; get the team from the running one")
    return team._number


def world() -> Team:
    """All PEs."""
    return _get_built_in(0)


def node() -> Team:
    """The PEs on this host."""
    return _get_built_in(1)


def shared() -> Team:
    """The PEs that have each other mapped, for `peer_tensor`."""
    return _get_built_in(2)
