"""Acts on a module of PyTorch's once the program imports it. Importing it ourselves would be slow."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    if sys.modules.get(name) is not None:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, act))


class _Finder:
    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, *where) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        # A program may ask for the module's spec long before it imports the module.
        def exec_module(module: ModuleType) -> None:
            execute(module)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._act(module)

        spec.loader.exec_module = exec_module
        return spec
