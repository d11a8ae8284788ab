"""Makes a kernel's Python mean what it does to Triton's compiler, and keeps its lines."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_HELPERS = "_anyshmem_"


def _helper(name: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), arguments[0])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _helper("variable", node.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and "static_range" not in ast.unparse(node.iter.func):
            node.iter.func = _helper("counting", node.iter.func)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        later = [ast.copy_location(ast.Lambda(no_parameters, it), it) for it in node.values]
        return _helper("all_of" if isinstance(node.op, ast.And) else "any_of", *later)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negation", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and not node.keywords:
            return _helper("extreme", node.func, *node.args)
        return node


def _logical(deciding: bool, join: str, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts it short, and tensors are joined element by element."""
    result = None
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            result = value if result is None else getattr(result, join)(value)
        elif bool(value) is deciding:
            return value
    return value if result is None else result


class _Helpers:
    all_of = functools.partial(_logical, False, "logical_and")
    any_of = functools.partial(_logical, True, "logical_or")

    @staticmethod
    def variable(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(_Helpers.variable, value))
        number = value.value if isinstance(value, tl.constexpr) else value
        return tl.core.to_tensor(number) if isinstance(number, (bool, int, float)) else value

    @staticmethod
    def counting(function: Any) -> Any:
        def count(*bounds: Any, **options: Any) -> Iterator[Any]:
            if not isinstance(values := function(*bounds, **options), range):
                return iter(values)
            given = [it for it in (*bounds[:3], options.get("step"), 1) if it is not None]
            dtypes = (_Helpers.variable(it).dtype for it in given)
            dtype = functools.reduce(interpreter.interpreter_semantic.integer_promote_impl, dtypes)
            return (tl.full((), it, dtype) for it in values)

        return count

    @staticmethod
    def negation(value: Any) -> Any:
        return value == 0 if isinstance(value, tl.tensor) else not value

    @staticmethod
    def extreme(function: Any, *values: Any) -> Any:
        if function in (builtins.min, builtins.max) and any(type(it) is tl.tensor for it in values):
            return functools.reduce(tl.minimum if function is builtins.min else tl.maximum, values)
        return function(*values)


def interpretable(kernel: Any) -> Callable[..., Any]:
    """The function behind a `triton.jit`."""
    if (known := vars(kernel).get("_interpretable")) is not None:
        return known  # type: ignore[no-any-return]
    function = kernel.fn
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells[_HELPERS] = CellType(_Helpers)
    code = _rewritten(function.__code__, tuple(cells))
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    kernel._interpretable = made
    return made


@functools.cache
def _rewritten(code: CodeType, free_names: tuple[str, ...]) -> CodeType:
    lines, first = inspect.getsourcelines(code)
    # A block around an indented function keeps its columns.
    is_indented = lines[0][0].isspace()
    tree = ast.parse("if True:\n" * is_indented + "".join(lines))
    ast.increment_lineno(tree, first - 1 - is_indented)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    definition.decorator_list = []
    # The outer function only makes those names a closure's.
    module: Any = ast.parse(f"def outer({', '.join(free_names)}): pass")
    module.body[0].body = [_Rewriter().visit(definition)]
    compiled = compile(
        ast.fix_missing_locations(module), code.co_filename, "exec", dont_inherit=True
    )
    return _inner(_inner(compiled, "outer"), code.co_name)


def _inner(code: CodeType, name: str) -> CodeType:
    return next(it for it in code.co_consts if isinstance(it, CodeType) and it.co_name == name)
