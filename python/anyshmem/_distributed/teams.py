"""Makes a team when it is first used, whatever else its members are waiting for.

`team_of` blocks, and PEs that entered it in different orders would wait for each other or pair two
groups. So members only announce themselves, in PyTorch's store. The last to do so adds the team to each
member's list, under a lock, which puts all lists in one order. Any thread that waits for a team makes
those of its own list in turn.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch.distributed as dist

from .. import _native, _teams, _world
from .._native import ShmemError
from .._teams import Team

_LONGEST_NAP_SECONDS = 0.05
_SHORTEST_TIMEOUT = timedelta(milliseconds=1)
LONGEST_TIMEOUT = timedelta(days=365)


def is_timeout_set() -> bool:
    return bool(os.environ.get("SHMEM_TIMEOUT", "").strip())


class Member(NamedTuple):
    # In the default group.
    rank: int
    pe: int


class TeamMaker:
    """There is one for each default group. It copes with the keys that an earlier one has left."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.store = cast(Any, dist.PrefixStore("anyshmem", store))
        self.rank = rank
        self._wanted: dict[str, LazyTeam] = {}
        self._making = threading.Lock()
        self.store.append(f"list/{rank}", " ")
        self._made = len(self._list())

    def announce(self, team: LazyTeam) -> None:
        store = self.store
        self._wanted[team.key] = team
        store.append(f"came/{team.key}", f"{self.rank} ")
        if store.add(f"count/{team.key}", 1) % len(team.members):
            return
        ticket = store.add("tickets", 1)
        if ticket > 1:
            store.wait([f"served/{ticket - 1}"])
        for member in team.members:
            store.append(f"list/{member.rank}", f"{team.key} ")
        store.set(f"served/{ticket}", "yes")

    def make_announced(self) -> None:
        with self._making:
            for key in self._list()[self._made :]:
                self._made += 1
                self._wanted.pop(key).make()

    def absent_from(self, team: LazyTeam) -> list[int]:
        came = self.store.get(f"came/{team.key}").split()
        came = came[len(came) - len(came) % len(team.members) :]
        return sorted({member.rank for member in team.members} - set(map(int, came)))

    def _list(self) -> list[str]:
        return self.store.get(f"list/{self.rank}").decode().split()


class LazyTeam:
    def __init__(
        self, maker: TeamMaker, name: str, members: list[Member], timeout: timedelta
    ) -> None:
        self.name, self.members = name, members
        self._pes = [member.pe for member in members]
        self.key = hashlib.sha256(repr((name, members)).encode()).hexdigest()[:24]
        self.rank, self.size = [each.rank for each in members].index(maker.rank), len(members)
        self.made: Team | None = None
        self.was_made = False
        self._maker: TeamMaker | None = maker
        self.timeout = timeout
        self._is_announced = False
        self._error: Exception | None = None

    def announce(self) -> None:
        """It waits for no member."""
        maker = self.check_open()
        _world.outside_capture(f"the first call in {self.name}")
        if not self._is_announced:
            self._is_announced = True
            maker.announce(self)

    def get(self) -> Team:
        """Waits for all members to have announced themselves."""
        if (team := self.made) is not None:
            return team
        self.check_open()
        return _world.running().await_team(self._pes, self._await_members)

    def _await_members(self) -> Team:
        start = time.monotonic()
        while (team := self.made) is None:
            maker, world = self.check_open(), _world.running()
            maker.make_announced()
            if self.made is None and self._error is None:
                world.check()
                waited = time.monotonic() - start
                if waited > self._seconds() and (absent := maker.absent_from(self)):
                    message = (
                        f"rank {maker.rank} waited {self._seconds():g} s for the first call in "
                        f"{self.name}, which ranks {absent} never reached; if the job is only "
                        "slow, raise the timeout that the group was made with"
                    )
                    world.abort(message)
                    raise ShmemError(message)
                time.sleep(min(waited / 4, _LONGEST_NAP_SECONDS))
        return team

    def make(self) -> None:
        try:
            team = _teams.team_of(self._pes, self._seconds())
            if self._maker is not None:
                self.made, self.was_made = team, True
        except ShmemError as error:
            self._error = error

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        if self.made is not None:
            self.made.set_timeout(self._seconds())

    def close(self) -> None:
        """The team's slot is used again once all members have done this."""
        self.made = self._maker = None

    def check_open(self) -> TeamMaker:
        if self._error is not None:
            raise self._error
        if self._maker is None:
            raise ValueError(f"{self.name} has been destroyed; make another")
        return self._maker

    def _seconds(self) -> float:
        """PyTorch passes its default too, which must not hide the user's setting."""
        if self.timeout == dist.default_pg_timeout and is_timeout_set():
            return _native.default_timeout()
        return min(max(self.timeout, _SHORTEST_TIMEOUT), LONGEST_TIMEOUT).total_seconds()
