"""Refuses a graph's copy of a symmetric tensor's old values back over it.

A decomposed program writes no part of a tensor. It makes a new value for the whole from the old one,
and copies that back. However the program is then copied, saved, unflattened or exported again, a graph
does so by calling `aten.copy_.default`, which eager code does not. So the check is in that operator.
"""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.fx import Graph, Interpreter, Node

from ._symmetric import is_symmetric

COPY = torch.ops.aten.copy_.default

_known: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


def install() -> None:
    # Dynamo would trace the check if a frame that it had skipped made the call.
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(_CheckedCopy.__call__.__code__, skip)
    COPY._op = _CheckedCopy(COPY._op)


class _CheckedCopy:
    def __init__(self, copy: Any) -> None:
        self._copy = copy

    def __hash__(self) -> int:
        """It is the operator's hash too, and the operator is a key in PyTorch's tables already."""
        return hash(self._copy)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if arguments and is_symmetric(arguments[0]):
            _check(sys._getframe(2), arguments[0])
        return self._copy(*arguments, **keywords)


def _check(caller: FrameType, tensor: torch.Tensor) -> None:
    """`caller` may be a graph's generated code, or an interpreter of one."""
    variables = caller.f_locals
    runner = variables.get("self")
    if not isinstance(runner, (torch.nn.Module, Interpreter)):
        return
    if not isinstance(graph := getattr(runner, "graph", None), Graph):
        return
    module, values = runner, variables
    if isinstance(runner, Interpreter):
        module, values = runner.module, {node.name: it for node, it in runner.env.items()}
    for copy in graph.find_nodes(op="call_function", target=COPY):
        if values.get(destination(copy).name) is not tensor:
            continue
        if copy not in _known:
            _known[copy] = reads_its_destination(copy) or _is_read_elsewhere(copy, module, tensor)
        if _known[copy]:
            raise refusal(destination(copy).name)


def _is_read_elsewhere(copy: Node, module: Any, tensor: torch.Tensor) -> bool:
    """Unflattening or splitting may put the read in another graph. A write-back then has this name."""
    is_whole_program = hasattr(copy.graph._codegen, "pytree_info")
    if is_whole_program:
        return False
    called = (module.get_submodule(it.target) for it in _sources(copy) if it.op == "call_module")
    held = (it for each in called for it in (*each.buffers(), *each.parameters()))
    return copy.name.startswith("copy__default") or any(it is tensor for it in held)


def destination(copy: Node) -> Node:
    return copy.all_input_nodes[0]


def reads_its_destination(copy: Node) -> bool:
    return destination(copy) in _sources(copy)


def _sources(copy: Node) -> set[Node]:
    """All that the copied value is computed from."""
    pending = copy.all_input_nodes[1:]
    found = set(pending)
    while pending:
        earlier = set(_values_read_by(pending.pop())) - found
        found |= earlier
        pending += earlier
    return found


def _values_read_by(node: Node) -> list[Node]:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    found: list[Node] = []
    torch.fx.map_arg(without_templates(name, [*node.args, *node.kwargs.values()]), found.append)
    return found


def without_templates(operator: str, arguments: list[Any]) -> list[Any]:
    """Leaves out an argument that gives only a shape or a type."""
    if operator == "copy" or operator.startswith(("sym_", "new_")) or operator.endswith("_like"):
        return arguments[1:]
    return arguments[:1] + arguments[2:] if operator.endswith("_as") else arguments


def refusal(tensor: str) -> ValueError:
    return ValueError(
        f"this program writes all of {tensor}, which is symmetric, from its "
        "old values, and so would undo peers' puts; pass an ordinary tensor, or change it with "
        "in-place operators and leave out run_decompositions"
    )
