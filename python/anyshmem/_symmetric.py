"""Tells whether tensors that PyTorch hands us lie in symmetric memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

from . import _native, _world
from ._tensors import storage_address


def plain_tensors(value: object) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(value):
        if not isinstance(leaf, torch.Tensor):
            continue
        if hasattr(leaf, "__tensor_flatten__"):
            yield from plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif leaf.layout is torch.strided:
            yield torch.func.debug_unwrap(leaf)


def in_heaps(addresses: list[int]) -> list[int]:
    return _native.in_heaps(_world.current, addresses) if _world.current else []


def is_symmetric(value: object) -> bool:
    if type(value) is torch.Tensor and torch._C._has_storage(value):
        return bool(in_heaps([storage_address(value) or 0]))
    return bool(in_heaps([storage_address(tensor) or 0 for tensor in plain_tensors(value)]))
