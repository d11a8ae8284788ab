"""Passes the graphs of `torch.compile` through `_graphs`, without importing the slow compiler."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from ._imports import when_imported

# Every backend gets its graphs from here. No public hook sees those that make no call of ours.
_MODULE = "torch._dynamo.output_graph"


@functools.cache
def install() -> None:
    when_imported(_MODULE, _hook)
    if _MODULE in sys.modules:
        # What has been compiled so far does not look out for symmetric memory.
        sys.modules["torch._dynamo"].reset_code_caches()


def _hook(module: ModuleType) -> None:
    call_backend = module.OutputGraph.call_user_compiler

    def call_user_compiler(output: Any, graph_module: Any, inputs: list[Any]) -> Any:
        from ._graphs import compile_graph

        compile_whole = functools.partial(call_backend, output, graph_module, inputs)
        if output.export:
            return compile_whole()
        return compile_graph(graph_module, inputs, output.compiler_fn, compile_whole)

    module.OutputGraph.call_user_compiler = call_user_compiler
