"""Finds races, deadlocks and mismatched collectives in PyTorch and Triton programs, with no GPU.

`run` checks a function, `python -m anyshmem.mock` a script, and `@pytest.mark.shmem` a test. A pass
covers only the paths that the runs took.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._tensors import require_torch
from . import _options
from ._report import Report

_Result = TypeVar("_Result")

__all__ = ["Report", "run"]


def run(n_pes: int, function: Callable[[], _Result], **options: Any) -> list[_Result]:
    """Calls `function` on each of `n_pes` simulated PEs, once for each seed.

    It gives each PE's result under the first seed, or raises the `Report` of the first seed that has
    one. Inside, every call works with no `init`. docs/testing-python.md lists the `options`.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}; pass it without calling it")
    require_torch()
    from ._session import check

    return check(n_pes, function, _options.Options(**options))
