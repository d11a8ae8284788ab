"""Keeps an exported program from writing over what peers have put in symmetric memory.

A decomposed program writes no part of an input, buffer or parameter. It makes a new value for the whole, and copies that back.
"""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from ._imports import when_imported


@functools.cache
def install() -> None:
    when_imported("torch.export.exported_program", _hook)


def _hook(module: ModuleType) -> None:
    make_module = module.ExportedProgram.module

    @functools.wraps(make_module)
    def guarded_module(program: Any, *arguments: Any, **keywords: Any) -> Any:
        made, signature = make_module(program, *arguments, **keywords), program.graph_signature
        inputs = set(signature.user_inputs_to_mutate.values())
        state = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        if inputs or state:
            names = [name if name in inputs else None for name in signature.user_inputs]
            check = functools.partial(_refuse_symmetric, names if inputs else [], state)
            made.register_forward_pre_hook(check, with_kwargs=True)
        return made

    module.ExportedProgram.module = guarded_module


def _refuse_symmetric(
    inputs: list[str | None], state: set[str], module: Any, arguments: Any, keywords: Any
) -> None:
    """`inputs` has the name of each leaf of the arguments that is written."""
    import torch
    from torch.utils._pytree import tree_leaves

    from ._graphs import is_symmetric

    if torch.compiler.is_compiling():
        return
    held = (*module.named_buffers(), *module.named_parameters()) if state else ()
    written = {name: tensor for name, tensor in held if name in state}
    if inputs and is_symmetric((arguments, keywords)):
        in_order = inspect.signature(module.forward).bind(*arguments, **keywords).args
        written |= {name: leaf for name, leaf in zip(inputs, tree_leaves(in_order)) if name}
    if is_symmetric(written):
        name = next(name for name, value in written.items() if is_symmetric(value))
        raise ValueError(
            f"this exported program writes all of {name}, which is symmetric, and so would undo "
            "peers' puts; pass an ordinary tensor, or leave out run_decompositions"
        )
