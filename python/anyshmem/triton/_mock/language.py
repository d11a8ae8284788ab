"""Turns `triton.language` and our device calls to the interpreter, while any program runs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ..._lines import program_line
from .. import _calls
from .._residency import WAITS
from .builder import Builder, running
from .floats import is_narrow
from .rewriting import interpretable

# It remembers the language's functions, which must be the real ones.
importlib.import_module("triton.compiler.code_generator")

_builder = Builder()
semantic = TritonSemantic(_builder)

_ABSENT = object()
_changing = threading.Lock()
_users = 0
_originals: list[tuple[Any, str, Any]] = []


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    global _users
    with _changing:
        _users += 1
        if _users == 1:
            _originals[:] = [(it, name, vars(it).get(name, _ABSENT)) for it, name, _ in _changes()]
            _set(_changes())
    try:
        yield
    finally:
        with _changing:
            _users -= 1
            if _users == 0:
                _set(_originals)


def _set(changes: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in changes:
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


@functools.cache
def _changes() -> list[tuple[Any, str, Any]]:
    """Triton's own, which take milliseconds to find, and then ours."""
    with mock.patch.object(interpreter, "interpreter_builder", _builder):
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    changes = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    for owner in tl, tl.core:
        for name in "reduce", "associative_scan":
            changes[owner, name] = functools.partial(_combine, changes[owner, name])
    changes |= {
        (tl.tensor, "__bool__"): _truth,
        (tl.tensor, "__index__"): lambda tensor: int(tensor.handle.data.item()),
        (triton.JITFunction, "__call__"): lambda it, *args, **kw: interpretable(it)(*args, **kw),
        (triton.JITFunction, "__get__"): _method,
        (interpreter, "interpreter_semantic"): semantic,
        (_calls, "_extern"): _extern,
        (_calls, "_require_adds"): lambda: None,
    }
    return [(owner, name, value) for (owner, name), value in changes.items()]


def _method(function: Any, instance: object, owner: object = None) -> Any:
    return function if instance is None else functools.partial(function, instance)


def _truth(tensor: Any) -> bool:
    running.program.count_step()
    # Triton's own code asks whether a block was passed.
    return tensor.handle.data.size != 1 or bool(tensor.handle.data.item())


def _combine(original: Any, input: Any, axis: Any, combine_fn: Any, *args: Any, **kw: Any) -> Any:
    """NumPy does the commonest reductions, and knows no bfloat16."""
    if combine_fn.fn.__module__ != tl.standard.__name__:
        return original(input, axis, SimpleNamespace(fn=interpretable(combine_fn)), *args, **kw)
    inputs = input if isinstance(input, tuple) else (input,)
    wide = tuple(it.to(tl.float32) if is_narrow(it.handle) else it for it in inputs)
    results = original(wide, axis, combine_fn, *args, **kw)
    results = tuple(result.to(it.dtype) for result, it in zip(results, inputs))
    return results if inputs is input else results[0]


def _extern(name: str, *arguments: Any) -> Any:
    """What the `.ll` files do on a GPU."""
    if any(argument.type.is_block() for argument in arguments):
        raise TypeError(_calls.ONLY_SCALARS)
    if name in WAITS and running.program.refusal is not None:
        raise running.program.refusal()
    words = [argument.handle.data.item() for argument in arguments]
    # The engine's own calls check ranks and release stores.
    is_needless = name in ("check_rank", "release")
    result = 0 if is_needless else running.program.native.call(name, words, program_line())
    return tl.tensor(TensorHandle(np.array([result], np.int64), tl.int64, {"peer": True}), tl.int64)
