"""Ordered groups of PEs."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from . import _native, _world
from ._native import World
from ._refusal import as_int64, taking_part_if_refused
from ._threads import host_collective


@dataclass(frozen=True)
class Team:
    """A team that this PE is in, from `world`, `node`, `shared` or a split.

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
        """Gives a split team back now, where dropping it leaves that to a later split. Collective.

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


# Made at the start, so that torch.compile can read them.
_built_in: list[Team] = []

_made: Counter[tuple[int, ...]] = Counter()
_alive: weakref.WeakValueDictionary[tuple[tuple[int, ...], int], Team] = (
    weakref.WeakValueDictionary()
)


def make_built_in() -> None:
    _made.clear()
    _alive.clear()
    _built_in[:] = [_team(number) for number in range(3)]


def _get_built_in(number: int) -> Team:
    _world.running()
    return _built_in[number]


def _team(number: int) -> Team:
    owner = _world.running()
    members = tuple(_native.team_members(owner, number))
    team = Team(members, members.index(owner.rank), number, owner, _made[members])
    _alive[members, team._serial] = team
    _made[members] += 1
    # An exit handler of the program's may still use the team.
    weakref.finalize(team, _drop, owner, number).atexit = False  # type: ignore[misc]
    return team


def _drop(owner: World, number: int) -> None:
    if owner is _world.current:
        _native.drop_team(owner, number)


def _find_team(members: tuple[int, ...], rank: int, serial: int) -> Team:
    """A checkpoint or a data loader's worker must load a model even where its team cannot be used."""
    return _alive.get((members, serial)) or Team(members, rank, -1, None, serial)


def number_of(team: Team | None) -> int:
    if team is None:
        return 0
    if not isinstance(team, Team):
        raise TypeError(f"team must be an anyshmem.Team or None, not {type(team).__name__}")
    if team._owner is None:
        raise ValueError(
            f"this team of PEs {team.members} was unpickled where it did not exist; split it anew"
        )
    if team._owner is not _world.current:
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
