"""Keeps symmetric memory from AOTInductor's models, which may write all of a tensor to change a part.

A package does not say which tensors it writes. So it runs on a copy of each symmetric input, and only
the elements that it has changed are written to that input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._native import ShmemError
from ._symmetric import is_symmetric
from ._tensors import is_capturing, untraced

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def install() -> None:
    """Every way to load a model in Python ends in one of these classes."""
    guards: dict[str, Callable[..., Any]] = {
        "run": _run,
        "boxed_run": _run,
        "load_constants": _load,
        "update_constant_buffer": _load,
    }
    for name, runner in vars(torch._C._aoti).items():
        for method, guard in guards.items():
            if name.startswith("AOTIModel") and hasattr(runner, method):
                setattr(runner, method, _guarded(getattr(runner, method), guard))


def _guarded(method: Callable[..., Any], guard: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        return untraced(functools.partial(guard, method, *arguments, **keywords))

    return guarded


def _run(run: Any, model: Any, inputs: list[Any], *rest: Any, **keywords: Any) -> Any:
    places = [place for place, tensor in enumerate(inputs) if is_symmetric(tensor)]
    if not places:
        return run(model, inputs, *rest, **keywords)
    if is_capturing() or any((*rest, *keywords.values())):
        raise ShmemError(
            f"an AOTInductor model's input {places[0]} is symmetric, so the model cannot run in a "
            "capture or with a stream_handle; pass a clone of that tensor"
        )
    copies = {place: _Copy(inputs[place]) for place in places}
    inputs = [copies[place].tensor if place in copies else it for place, it in enumerate(inputs)]
    outputs = run(model, inputs, *rest, **keywords)
    for copy in copies.values():
        copy.write_changes()
    return outputs


class _Copy:
    """It has the original's strides, for which the model was compiled."""

    def __init__(self, tensor: torch.Tensor) -> None:
        shape, strides = tensor.shape, tensor.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides))
        span = tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
        # As integers, a NaN equals itself and the two zeros differ.
        self._original = span.view(_WORDS.get(span.element_size(), torch.int64))
        self._before = self._original.clone()
        self._after = self._before.clone()
        self.tensor = self._after.view(tensor.dtype).as_strided(shape, strides)

    def write_changes(self) -> None:
        changed = (self._after != self._before).nonzero()[:, 0]
        if len(changed):
            self._original.data.index_copy_(0, changed, self._after[changed])


def _load(load: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("user_managed") or any(arguments[3:4]):
        given = (*arguments, *keywords.values())
        for name, tensor in next((it for it in given if isinstance(it, dict)), {}).items():
            if is_symmetric(tensor):
                raise ValueError(
                    f"an AOTInductor model may write all of its constant {name}, which is symmetric, "
                    "and so undo peers' puts; make it an input, or pass user_managed=False to copy it"
                )
    return load(model, *arguments, **keywords)
