"""Makes a team when it is first used, whatever else its members are waiting for.

`team_of` blocks, and PEs that entered it in different orders would wait for each other or pair two
groups. So members only announce themselves, in PyTorch's store. The last to do so adds the team to each
member's list, under a lock, which puts all lists in one order. Any thread that waits for a team makes
those of its own list in turn.

A member may be allocating, and so waiting for the others. So none enters `team_of` until all are ready
for it at once, and one that is about to allocate takes its word back.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch.distributed as dist

from .. import _native, _teams, _threads, _world
from .._native import ShmemError
from .._simulated import here
from .._teams import Team
from .._tensors import untraced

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
        self.rank, self.pe = rank, here.pe
        self._wanted: dict[str, LazyTeam] = {}
        self._making = threading.Lock()
        self.store.append(f"list/{rank}", " ")
        self._made = len(self._list())
        # The entry of the list that this member has said that it is ready for.
        self._ready_for: str | None = None
        self._unready: set[int] = set()
        _threads.team_makers.add(self)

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
            store.append(f"list/{member.rank}", f"{team.key}/{ticket} ")
        store.set(f"served/{ticket}", "yes")

    def make_announced(self) -> None:
        """It waits neither for a member nor for another thread."""
        if not self._making.acquire(blocking=False):
            return
        try:
            for entry in self._list()[self._made :]:
                if self._ready_for is None:
                    self.store.append(f"ready/{entry}", f"+{self.rank} ")
                    self._ready_for = entry
                if not self._make_if_agreed(entry):
                    break
        finally:
            self._making.release()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile no member begins to make a team that has this one."""
        with self._making:
            if (entry := self._ready_for) is not None:
                self._ready_for = None
                # The signs differ, because a FileStore skips an append that equals the whole value.
                self.store.append(f"ready/{entry}", f"-{self.rank} ")
                self._make_if_agreed(entry)
            yield

    def _make_if_agreed(self, entry: str) -> bool:
        """Each mention of a rank says that it is ready, or no longer. Once all have been, that holds."""
        key = entry.partition("/")[0]
        self._unready = {member.rank for member in self._wanted[key].members}
        for word in self.store.get(f"ready/{entry}").split():
            self._unready ^= {int(word[1:])}
            if not self._unready:
                self._made, self._ready_for = self._made + 1, None
                self._wanted.pop(key).make()
                return True
        return False

    def absent_from(self, team: LazyTeam) -> list[int]:
        came = self.store.get(f"came/{team.key}").split()
        came = came[len(came) - len(came) % len(team.members) :]
        absent = {member.rank for member in team.members} - set(map(int, came))
        return sorted(absent if came else self._unready)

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
            make = functools.partial(inspect.unwrap(_teams.team_of), self._pes, self._seconds())
            team = untraced(_threads.unclaimed, "team_of", make)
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
