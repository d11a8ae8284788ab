"""Passes the graphs of `torch.compile` through `_graphs`, without importing the slow compiler."""

from __future__ import annotations

import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Every backend gets its graphs from here. No public hook sees those that make no call of ours.
_MODULE = "torch._dynamo.output_graph"


@functools.cache
def install() -> None:
    if _MODULE in sys.modules:
        _hook(sys.modules[_MODULE])
        # What has been compiled so far does not look out for symmetric memory.
        sys.modules["torch._dynamo"].reset_code_caches()
    else:
        sys.meta_path.insert(0, _HookOnImport())


def _hook(module: ModuleType) -> None:
    call_backend = module.OutputGraph.call_user_compiler

    def call_user_compiler(output: Any, graph_module: Any, inputs: list[Any]) -> Any:
        from ._graphs import compile_graph

        compile_whole = functools.partial(call_backend, output, graph_module, inputs)
        if output.export:
            return compile_whole()
        return compile_graph(graph_module, inputs, output.compiler_fn, compile_whole)

    module.OutputGraph.call_user_compiler = call_user_compiler


class _HookOnImport:
    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _hook(module)

        spec.loader.exec_module = exec_module
        return spec
