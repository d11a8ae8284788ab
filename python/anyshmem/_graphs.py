"""Keeps a compiler from writing symmetric memory, and from moving its reads across collectives.

A compiler takes a graph's inputs for its own. To write a part of one it may read it all, and write it
all back at the graph's end, over what peers have put there meanwhile. So a graph that is given symmetric
memory is cut at its collectives and at its writes to that memory. Those run as in eager code, and the
pieces between them are compiled.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

import torch
from torch._dynamo.mutation_guard import GenerationTracker
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from . import _write_backs
from ._symmetric import in_heaps, is_symmetric, plain_tensors

_Function: TypeAlias = Callable[..., Any]


class _Role(Enum):
    """What a node does, to the memory of its arguments."""

    INPUT = auto()
    READS = auto()
    VIEWS = auto()
    MAY_WRITE = auto()
    # Such as that of gradients or of autocast, which must hold for the pieces that follow.
    SETS_MODE = auto()


@dataclass(frozen=True)
class _Facts:
    role: _Role
    # The identities of the storages that its result lies in.
    storages: frozenset[int]


def compile_graph(
    module: GraphModule,
    inputs: list[Any],
    backend: _Function,
    compile_whole: Callable[[], Any],
    is_part: bool,
) -> _Function:
    """Compiles what Dynamo has traced, for whichever inputs turn out to be symmetric in each call.

    If the graph `is_part` of a program, its inputs may have been computed from each other.
    """
    program = _Program(module, inputs, is_part)
    if not program.nodes_to_run_eagerly(program.tensors):
        return compile_whole()
    symmetric_among = _finder(inputs)
    whole = None if program.must_cut(symmetric_among(inputs)) else compile_whole()

    @functools.cache
    def version_for(symmetric: tuple[int, ...]) -> _Function:
        return (
            whole if whole and not program.must_cut(symmetric) else program.cut(symmetric, backend)
        )

    return lambda *arguments: version_for(symmetric_among(arguments))(*arguments)


def _finder(examples: list[Any]) -> Callable[[Any], tuple[int, ...]]:
    """Gives the places of the symmetric arguments. It runs in each call, over all of a model's weights."""
    plain, others = [], []
    for place, example in enumerate(examples):
        is_plain = type(example) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and torch._C._has_storage(example):
            plain.append(place)
        elif isinstance(example, torch.Tensor):
            others.append(place)

    def find(arguments: Any) -> tuple[int, ...]:
        found = in_heaps([arguments[place].data_ptr() for place in plain])
        wrappers = [place for place in others if is_symmetric(arguments[place])]
        return (*[plain[index] for index in found], *wrappers)

    return find


def _facts(node: Node) -> _Facts:
    def tensors(*nodes: Node) -> list[torch.Tensor]:
        return list(plain_tensors([each.meta.get("example_value") for each in nodes]))

    def storages(tensors: list[torch.Tensor]) -> frozenset[int]:
        return frozenset(tensor.untyped_storage()._cdata for tensor in tensors)

    results, arguments = tensors(node), tensors(*node.all_input_nodes)
    is_in_place = any(result is argument for result in results for argument in arguments)
    has_result = any(leaf is not None for leaf in tree_leaves(node.meta.get("example_value")))
    if node.op in ("placeholder", "get_attr"):
        role = _Role.INPUT
    elif not (arguments or results):
        is_number = isinstance(node.meta.get("example_value"), torch.types.py_sym_types)
        role = _Role.READS if is_number else _Role.SETS_MODE
    elif arguments and (is_in_place or not has_result or not _is_built_in(node)):
        role = _Role.MAY_WRITE
    else:
        role = _Role.VIEWS if storages(results) & storages(arguments) else _Role.READS
    return _Facts(role, storages(results))


def _is_built_in(node: Node) -> bool:
    """Whether it is one of PyTorch's own functions, which return what they write, or nothing."""
    if isinstance(node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        return False
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    return node.op == "call_method" or package in ("torch", "_operator", "builtins")


class _Program:
    """A copy of a traced graph, which a backend would change, without the tracer's tensors."""

    def __init__(self, module: GraphModule, inputs: list[Any], is_part: bool) -> None:
        self.module, self.graph, self.is_part = module, Graph(), is_part
        copies: dict[Node, Node] = {}
        self.output = self.graph.graph_copy(module.graph, copies)
        self.facts = {copy: _facts(node) for node, copy in copies.items()}
        for node in self.facts:
            node.meta = {}
        self.inputs = self.graph.find_nodes(op="placeholder")
        values = dict(zip(self.inputs, inputs))
        fixed = self.graph.find_nodes(op="get_attr")
        values |= {node: operator.attrgetter(node.target)(module) for node in fixed}
        self.tensors = [node for node in values if self.facts[node].storages]
        self.always_symmetric = [node for node in fixed if is_symmetric(values[node])]
        order = getattr(sys.modules.get("anyshmem._operators"), "_order", self)
        self.order = [node for node, value in values.items() if value is order]

    def _users(self, tensors: Iterable[Node], role: _Role) -> set[Node]:
        storages = frozenset().union(*(self.facts[node].storages for node in tensors))
        aliases = (node for node, facts in self.facts.items() if facts.storages & storages)
        return {user for node in aliases for user in node.users if self.facts[user].role is role}

    def nodes_to_run_eagerly(self, symmetric: list[Node]) -> set[Node]:
        """Every collective writes the operators' order tensor."""
        return self._users([*symmetric, *self.order], _Role.MAY_WRITE) if symmetric else set()

    def _symmetric(self, places: tuple[int, ...]) -> list[Node]:
        return [*(self.inputs[place] for place in places), *self.always_symmetric]

    def must_cut(self, places: tuple[int, ...]) -> bool:
        return bool(self.nodes_to_run_eagerly(self._symmetric(places)))

    def _refuse_write_backs(self, symmetric: list[Node]) -> None:
        storages = frozenset().union(*(self.facts[node].storages for node in symmetric))
        for copy in self.graph.find_nodes(op="call_function", target=_write_backs.COPY):
            written = self.facts[_write_backs.destination(copy)]
            may_be_read = self.is_part and written.role is _Role.INPUT
            if written.storages & storages and (
                may_be_read or _write_backs.reads_its_destination(copy)
            ):
                raise _write_backs.refusal(_write_backs.destination(copy).name)

    def cut(self, places: tuple[int, ...], backend: _Function) -> _Function:
        symmetric = self._symmetric(places)
        eager, views = self.nodes_to_run_eagerly(symmetric), self._users(symmetric, _Role.VIEWS)
        self._refuse_write_backs(symmetric)
        driver = Graph()
        copies: dict[Node, Node] = {}
        piece: dict[Node, None] = {}
        returned: set[Node] = set()
        torch.fx.map_arg(self.output, returned.add)

        def end_piece() -> None:
            if not piece:
                return
            results = [n for n in piece if n in returned or n.users.keys() - piece.keys()]
            arguments, function = self._extract(piece, results)
            call = driver.call_function(
                _compiled(function, backend), tuple(map(copies.get, arguments))
            )
            for index, node in enumerate(results):
                copies[node] = driver.call_function(operator.getitem, (call, index))
            piece.clear()

        for node, facts in self.facts.items():
            if node in eager or facts.role is _Role.SETS_MODE:
                end_piece()
            elif node in views:
                # A view reads nothing, and so can come before the piece that is being gathered.
                if any(argument in piece for argument in node.all_input_nodes):
                    end_piece()
            elif facts.role is not _Role.INPUT:
                piece[node] = None
                continue
            copies[node] = driver.node_copy(node, copies.__getitem__)
            if node.target is _write_backs.COPY:
                # The operator would check it again, but could not tell what a piece has read.
                copies[node].target = torch.Tensor.copy_
        end_piece()
        driver.output(torch.fx.map_arg(self.output, copies.__getitem__))
        return GraphModule(self.module, driver).forward

    def _extract(self, nodes: Iterable[Node], results: list[Node]) -> tuple[list[Node], _Function]:
        """A function that runs `nodes`, and the arguments that it takes."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        needed = {
            each: None for node in nodes for each in node.all_input_nodes if each not in nodes
        }
        arguments = [node for node in needed if node.op != "get_attr"]
        for node in arguments:
            copies[node] = graph.placeholder(node.name)
        for node in [*(node for node in needed if node.op == "get_attr"), *nodes]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        return arguments, GraphModule(self.module, graph).forward


def _compiled(function: _Function, backend: _Function) -> _Function:
    """Dynamo traces the piece anew, and so guards it on the shapes, aliases and modes that it meets."""
    compiled = torch.compile(function, backend=backend)

    def run_piece(*arguments: object) -> Any:
        # Each compiled call begins a step, which lets CUDA graphs overwrite the last one's results.
        GenerationTracker.generation -= 1
        return compiled(*arguments)

    return run_piece
