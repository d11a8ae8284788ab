"""The variables that each process of a real job has to itself.

Simulated PEs share a process, but only one runs at a time, and puts its own in place first.
"""

from __future__ import annotations

import os
import random
import sys
from types import ModuleType
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from .._lines import is_installed

_GROUP_TABLES = (
    "_pg_map",
    "_pg_names",
    "_pg_group_ranks",
    "_pg_backend_config",
    "_tags_to_pg",
    "_pg_to_tag",
)


class Globals:
    """Those that are in place now."""

    def __init__(self) -> None:
        self._groups: dict[str, Any] = {name: {} for name in _GROUP_TABLES}
        self._groups |= {"_group_count": 0, "_backend": None, "_default_pg_init_method": None}
        # A script's PE has its own copy of each module that it imports from the user's files.
        self.own_modules: dict[str, ModuleType] | None = None
        self._modules_before = 0
        self._save()

    @classmethod
    def of_pe(cls, rank: int, n_pes: int) -> Globals:
        """As `anyshmem run` would start it, but with random numbers that every run repeats."""
        new = cls()
        new._groups = {name: type(value)() for name, value in new._groups.items()}
        new._groups |= {"_backend": None, "_default_pg_init_method": None}
        new._world = vars(c10d._World())
        added = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": n_pes, "LOCAL_WORLD_SIZE": n_pes}
        added |= {"ANYSHMEM_RANK": rank, "ANYSHMEM_N_PES": n_pes}
        encoded = {name.encode(): b"%d" % value for name, value in added.items()}
        store = {b"MASTER_ADDR": b"127.0.0.1", b"MASTER_PORT": b"29500"}
        new._environment = store | new._environment | encoded
        new._torch = torch.Generator().manual_seed(rank + 1).get_state()
        new._random = random.Random(rank + 1).getstate()
        if new._numpy is not None:
            new._numpy = sys.modules["numpy.random"].MT19937(rank + 1)
        return new

    def take_over(self, leaving: Globals) -> None:
        leaving._save()
        leaving._remove_own_modules()
        vars(c10d).update(self._groups)
        c10d._world.__dict__ = self._world
        os.environ._data = self._environment  # type: ignore[attr-defined]
        torch.default_generator.set_state(self._torch)
        random.setstate(self._random)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_bit_generator(self._numpy)
        sys.modules.update(self.own_modules or ())
        self._modules_before = len(sys.modules)

    def _save(self) -> None:
        self._groups = {name: getattr(c10d, name) for name in self._groups}
        self._world = vars(c10d._world)
        self._environment = os.environ._data  # type: ignore[attr-defined]
        self._torch = torch.default_generator.get_state()
        self._random = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and numpy.get_bit_generator()

    def _remove_own_modules(self) -> None:
        if self.own_modules is None:
            return
        if len(sys.modules) != self._modules_before:
            for name, module in list(sys.modules.items())[max(self._modules_before - 1, 0) :]:
                if _is_users(name, module):
                    self.own_modules[name] = module
        for name in self.own_modules:
            sys.modules.pop(name, None)


def _is_users(name: str, module: ModuleType) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    is_source = isinstance(file, str) and os.path.isabs(file) and file.endswith(".py")
    is_library = name.partition(".")[0] in ("anyshmem", "torch", "triton", "numpy")
    return is_source and not is_library and not is_installed(str(file))
