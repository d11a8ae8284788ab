"""Keeps a process to one HIP runtime. A second one may see no GPU, and knows no stream of the first."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from . import _mapped
from ._native import ShmemError, World


def load_pytorchs() -> None:
    """Imports a PyTorch for ROCm. It loads its own HIP by path, while rocSHMEM takes a loaded one."""
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_hip.so").exists():
        # A broken PyTorch is an error only for the calls that need it.
        with contextlib.suppress(ImportError, OSError):
            import torch  # noqa: F401


def start(begin: Callable[..., World], *arguments: object) -> World:
    """Starts a world, unless that leaves rocSHMEM in a process with two runtimes."""
    try:
        world = begin(*arguments)
    except ShmemError as error:
        if conflict := _conflict():
            raise ShmemError(f"{conflict}. The start failed: {error}") from None
        raise
    if world.backend == "rocshmem" and (conflict := _conflict()):
        world.abort(conflict)
        raise ShmemError(conflict)
    return world


def _conflict() -> str | None:
    copies = _mapped.copies_of("libamdhip64")
    if len(copies) < 2:
        return None
    return (
        f"this process has loaded {len(copies)} HIP runtimes, {' and '.join(copies)}; import "
        "PyTorch before other ROCm libraries, and use a rocSHMEM from the same ROCm release as it"
    )
