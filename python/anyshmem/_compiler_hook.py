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
        is_part = _is_part_of_a_graph(output.root_tx)
        return compile_graph(graph_module, inputs, output.compiler_fn, compile_whole, is_part)

    module.OutputGraph.call_user_compiler = call_user_compiler


def _is_part_of_a_graph(frame: Any) -> bool:
    """Whether Dynamo began in a graph's generated code after a break, or in an unflattened submodule."""
    is_resumed = frame.f_code.co_name.startswith("torch_dynamo_resume_in")
    is_submodule = type(frame.f_locals.get("self")).__name__ == "InterpreterModule"
    is_generated = "fx_pytree" in frame.f_globals and "__file__" not in frame.f_globals
    return is_submodule or (is_resumed and is_generated)
