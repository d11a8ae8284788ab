"""Keeps an exported program from writing over what peers have put in symmetric memory.

A decomposed program writes no part of an input or buffer. It makes a new value for the whole, and copies that back.
"""

from __future__ import annotations

import functools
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
        written = {*signature.user_inputs_to_mutate.values(), *signature.buffers_to_mutate.values()}
        if written:
            check = functools.partial(_refuse_symmetric, written, signature.user_inputs)
            made.register_forward_pre_hook(check, with_kwargs=True)
        return made

    module.ExportedProgram.module = guarded_module


def _refuse_symmetric(
    written: set[str], inputs: tuple[object, ...], module: Any, arguments: Any, keywords: Any
) -> None:
    import torch
    from torch.export._tree_utils import reorder_kwargs
    from torch.utils._pytree import tree_leaves

    from ._graphs import is_symmetric

    if torch.compiler.is_compiling():
        return
    given = zip(inputs, tree_leaves((arguments, reorder_kwargs(keywords, module._in_spec))))
    for name, value in (*given, *module.named_buffers()):
        if name in written and is_symmetric(value):
            raise ValueError(
                f"this exported program writes all of {name}, which is symmetric, and so would undo "
                "peers' puts; pass an ordinary tensor, or leave out run_decompositions"
            )
