"""Refuses a TorchScript program's copy of a symmetric tensor's old values back over it.

Its interpreter is in C++, and calls no operator that we could wrap. So its graph is read before it runs.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch

from ._symmetric import is_symmetric
from ._tensors import untraced
from ._write_backs import refusal, without_templates

_Step = tuple[Callable[[Any, Any], Any], int | str]
# An input's place, and the items and attributes that lead on from there.
_Origin = tuple[int, list[_Step]]


def install() -> None:
    kinds: list[Any] = [torch._C.ScriptFunction, torch._C.ScriptMethod]
    for kind in kinds:
        kind.__call__ = _guarded(kind.__call__)
    # An export wraps that call too, and afterwards puts back the one that it saw at its import.
    if torchbind := sys.modules.get("torch._higher_order_ops.torchbind"):
        vars(torchbind)["_orig_scriptmethod_call"] = torch._C.ScriptMethod.__call__


def _guarded(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def guarded(script: Any, /, *arguments: Any, **keywords: Any) -> Any:
        untraced(_check, script, arguments, keywords)
        return call(script, *arguments, **keywords)

    return guarded


def _check(script: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    try:
        graph = script.graph
    except RuntimeError:
        return  # A method of a class in C++ has none.
    if not (origins := _write_backs(graph)):
        return
    if isinstance(script, torch._C.ScriptMethod):
        arguments = (script.owner, *arguments)
    names = [it.name for it in script.schema.arguments]
    inputs = dict(zip(names, arguments), **keywords)
    for place, path in origins:
        # The call itself says what is wrong with inputs that lack the tensor.
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            found, name = inputs[names[place]], names[place]
            for get, key in path:
                found, name = get(found, key), f"{name}.{key}"
            if is_symmetric(found):
                raise refusal(name)


@functools.lru_cache(maxsize=1024)
def _write_backs(graph: Any) -> list[_Origin]:
    """An export's are outside every branch and loop."""
    torch._C._jit_pass_inline(graph := graph.copy())
    copies = (list(copy.inputs()) for copy in graph.findAllNodes("aten::copy_", recurse=False))
    origins = (_origin(dst) for dst, src, *_ in copies if _is_computed_from(src, dst))
    return [origin for origin in origins if origin]


def _origin(value: Any) -> _Origin | None:
    """`None` for a tensor that the program has made."""
    path: list[_Step] = []
    while (node := value.node()).kind() != "prim::Param":
        if node.kind() == "prim::GetAttr":
            path.insert(0, (getattr, node.s("name")))
        elif node.kind() in ("prim::TupleUnpack", "prim::ListUnpack"):
            path.insert(0, (getitem, value.offset()))
        elif node.kind() in ("prim::TupleIndex", "aten::__getitem__"):
            path.insert(0, (getitem, node.inputsAt(1).toIValue()))
        elif "(a" not in node.schema():  # That marks a view.
            return None
        value = node.inputsAt(0)
    return value.offset(), path


def _is_computed_from(result: Any, value: Any) -> bool:
    pending, seen = [result], set()
    while pending:
        next_ = pending.pop()
        if next_.unique() not in seen and "Tensor" in next_.type().annotation_str:
            seen.add(next_.unique())
            node = next_.node()
            pending += without_templates(node.kind().partition("::")[2], list(node.inputs()))
    return value.unique() in seen
