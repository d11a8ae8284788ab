"""Keeps Dynamo out of our methods, at no cost to a call and without importing it."""

from __future__ import annotations

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


def untraced_methods(cls: _Class) -> _Class:
    """Where a graph breaks at a method of C++, Dynamo would go on to compile one of Python."""
    skip = eval_frame._FrameAction.SKIP
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            method._torchdynamo_disable = True  # type: ignore[attr-defined]
            eval_frame.set_code_exec_strategy(
                method.__code__, eval_frame._FrameExecStrategy(skip, skip)
            )
    return cls
