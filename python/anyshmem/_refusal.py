"""Keeps the PEs in step when Python refuses the arguments of an allocation or a split.

A PE that only raised would pair its next call with the others' current one, and get wrong data.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ._native import ShmemError


@contextmanager
def taking_part_if_refused(
    refused_call: Callable[..., object], *arguments: object
) -> Iterator[None]:
    try:
        yield
    except Exception:
        # This tells the others. Our own error says more than its.
        with suppress(ValueError, ShmemError):
            refused_call(*arguments)
        raise


def as_int64(name: str, value: int) -> int:
    """Checks here what the native call would check before it could take part."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if abs(value) >= 1 << 63:
        raise ValueError(f"{name} is {value}, which does not fit 64 bits")
    return operator.index(value)
