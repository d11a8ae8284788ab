"""The variables that each process of a real job has to itself.

Simulated PEs share a process, but only one runs at a time, and puts its own in place first.
"""

from __future__ import annotations

import importlib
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

_import_locks: dict[str, Any] = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
_numpy_random = importlib.import_module("numpy.random") if "numpy" in sys.modules else None


class Globals:
    """Those that are in place now."""

    def __init__(self) -> None:
        self._groups: dict[str, Any] = {name: {} for name in _GROUP_TABLES}
        self._groups |= {"_group_count": 0, "_backend": None, "_default_pg_init_method": None}
        # A script's PE has its own copy of each module that it imports from the user's files.
        self.own_modules: dict[str, ModuleType] | None = None
        self._modules_before = 0
        self._import_locks: dict[str, Any] = {}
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
        if _numpy_random is not None:
            new._numpy = _numpy_random.MT19937(rank + 1), {"has_gauss": False}
        return new

    def take_over(self, leaving: Globals) -> None:
        leaving._save()
        leaving._remove_own_modules()
        vars(c10d).update(self._groups)
        c10d._world.__dict__ = self._world
        os.environ._data = self._environment  # type: ignore[attr-defined]
        torch.default_generator.set_state(self._torch)
        random.setstate(self._random)
        if _numpy_random is not None:
            generator, state = self._numpy
            _numpy_random.set_bit_generator(generator)
            # That has dropped a spare Gaussian. Setting the state every time would be slow.
            if state["has_gauss"]:
                _numpy_random.set_state(state)
        sys.modules.update(self.own_modules or ())
        _import_locks.update(self._import_locks)
        self._modules_before = len(sys.modules)

    def undo_exports(self, pe: Globals) -> None:
        """What a PE sets in `os.environ` also reaches the process, and so its later children."""
        for name, _ in self._environment.items() ^ pe._environment.items():
            if name in self._environment:
                os.putenv(name, self._environment[name])
            else:
                os.unsetenv(name)

    def _save(self) -> None:
        self._groups = {name: getattr(c10d, name) for name in self._groups}
        self._world = vars(c10d._world)
        self._environment = os.environ._data  # type: ignore[attr-defined]
        self._torch = torch.default_generator.get_state()
        self._random = random.getstate()
        if _numpy_random is not None:
            self._numpy = _numpy_random.get_bit_generator(), _numpy_random.get_state(legacy=False)

    def _remove_own_modules(self) -> None:
        if self.own_modules is None:
            return
        if len(sys.modules) != self._modules_before:
            for name, module in list(sys.modules.items())[max(self._modules_before - 1, 0) :]:
                if isinstance(module, ModuleType) and is_users(name, vars(module).get("__file__")):
                    self.own_modules[name] = module
        for name in self.own_modules:
            sys.modules.pop(name, None)
        locked = self.own_modules.keys() & _import_locks.keys()
        self._import_locks = {name: _import_locks.pop(name) for name in locked}


def is_users(name: str, file: object) -> bool:
    is_source = isinstance(file, str) and os.path.isabs(file) and file.endswith(".py")
    is_library = name.partition(".")[0] in ("anyshmem", "torch", "triton", "numpy")
    return is_source and not is_library and not is_installed(str(file))
