"""The options of a checked run."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

_LONGEST_SECONDS = 365 * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `run` and of the `shmem` mark. `None` is the checker's default."""

    seeds: int | range | None = None
    """The schedules to try, or how many: 32, or SHMEM_SEEDS. SHMEM_SEED overrides it."""
    peer_access: bool = True
    """If false, no peer is mapped, as between hosts."""
    pretend_hosts: int | list[int] | tuple[int, ...] | str = 1
    """How many hosts there are, or each one's PEs. A PE maps only its own host's memory."""
    compare_results: bool = False
    """Whether a PE's result must be the same under every seed."""
    vary_reduction_order: bool = False
    """Whether reductions combine the members in a seeded order, as a vendor's may."""
    heap_size: int | None = None
    """The bytes of each PE's symmetric heap."""
    max_teams: int | None = None
    """How many teams can exist at once: 256."""
    fail_allocation: int | Sequence[int] = ()
    """The allocations, counted from 0, that raise `MemoryError`."""
    kill: Mapping[int, int] = field(default_factory=dict)
    """For a PE, after how many calls and operators it dies."""
    poll_limit: int | None = None
    """Polls in a row that may show nothing new: 100,000."""
    call_limit: int | None = None
    """Calls and operators that a PE may make: 2,000,000."""
    wall_limit: float = 60
    """The seconds that a PE may stay outside SHMEM and PyTorch, or a program may compute."""

    def __post_init__(self) -> None:
        for name in "peer_access", "compare_results", "vary_reduction_order":
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for name in "heap_size", "max_teams", "poll_limit", "call_limit":
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        if isinstance(self.seeds, range) and self.seeds.step != 1:
            raise ValueError(f"seeds is {self.seeds}, but must have a step of 1")
        if not isinstance(self.kill, Mapping):
            raise TypeError(
                f"kill must map a PE to its calls, as {{1: 10}} does, not {self.kill!r}"
            )
        counts = {
            "seeds": self.seed_range or (),
            "fail_allocation": self.failed_allocations,
            "kill": [number for pair in self.kills for number in pair],
        }
        for name, numbers in counts.items():
            for number in numbers:
                check_count(name, number)
        if not isinstance(self.wall_limit, Real) or not 0 < self.wall_limit <= _LONGEST_SECONDS:
            raise ValueError(
                f"wall_limit is {self.wall_limit!r}, but must be seconds, up to a year"
            )

    @property
    def seed_range(self) -> tuple[int, int] | None:
        if isinstance(self.seeds, range):
            return self.seeds.start, self.seeds.stop
        return None if self.seeds is None else (0, self.seeds)

    @property
    def failed_allocations(self) -> list[int]:
        numbers = self.fail_allocation
        return list(numbers) if isinstance(numbers, Sequence) else [numbers]

    def hosts(self, n_pes: int) -> str:
        """As SHMEM_PRETEND_HOSTS has them."""
        hosts = self.pretend_hosts
        if not isinstance(hosts, (list, tuple)):
            return str(hosts)
        if sum(hosts) != n_pes:
            raise ValueError(f"pretend_hosts is {hosts}, but must add up to the job's {n_pes} PEs")
        # One size alone would be read as a number of hosts.
        return "1" if len(hosts) == 1 else "+".join(map(str, hosts))

    @property
    def kills(self) -> list[tuple[int, int]]:
        return list(self.kill.items())


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} takes whole numbers, not {value!r}")
    if not 0 <= value < 1 << 63:
        raise ValueError(f"{name} has {value}, but must be from 0 to 2**63 - 1")


def has_run(result: Any) -> Any:
    """Gives a function's result, unless that shows that its body is yet to run."""
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        getattr(result, "close", bool)()
        raise TypeError(
            f"calling {result.__name__} gave a {type(result).__name__} and ran none of it; use a "
            "plain function, which may call asyncio.run or list"
        )
    return result
