"""Mends PyTorch where it does not allow for a `ProcessGroup` or a `Work` that is written in Python."""

from __future__ import annotations

import functools
import itertools
import weakref
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group

from .._imports import when_imported


@functools.cache
def install() -> torch.library.Library:
    """The cache keeps the library, without which its kernels would go."""
    when_imported("torch._dynamo.variables.distributed", _accept_subclasses)
    _keep_work_of_joins()
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in "CPU", "CUDA":
        library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, device)
        if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
            library.impl("batch_p2p_ops", _batch_p2p_ops, device)
    return library


def _accept_subclasses(module: ModuleType) -> None:
    """PyTorch 2.11 traces a collective only if its group's type is exactly `ProcessGroup`."""
    variable = getattr(module, "ProcessGroupVariable", None)
    if variable is not None:
        is_exact = variable.is_process_group
        variable.is_process_group = staticmethod(
            lambda value: is_exact(value) or isinstance(value, dist.ProcessGroup)
        )


def _keep_work_of_joins() -> None:
    """DDP's `join` leaves a work to C++ alone, which would lose its methods and wait for ever."""
    reducer: Any = dist.Reducer
    hand_over = reducer._set_forward_pass_work_handle
    kept: weakref.WeakKeyDictionary[object, dist.Work] = weakref.WeakKeyDictionary()

    def keep_and_hand_over(self: object, work: dist.Work, *options: object) -> None:
        kept[self] = work
        hand_over(self, work, *options)

    reducer._set_forward_pass_work_handle = keep_and_hand_over


def _resolved(group: Any) -> Any:
    return _resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


# These do what PyTorch's kernels do for any backend, but by methods that a subclass can define.


def _all_gather_into_tensor_out(input: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
    _register_work(out, _resolved(group)._allgather_base(out, input))
    return out


def _batch_p2p_ops(
    kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor], group: Any
) -> list[Tensor]:
    batch = [
        dist.P2POp(getattr(dist, kind), tensor, group=_resolved(group), tag=tag, group_peer=peer)
        for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors)
    ]
    works = dist.batch_isend_irecv(batch)
    results = [each if kind == "irecv" else each.new_empty(0) for kind, each in zip(kinds, tensors)]
    # NCCL has one work for the whole batch.
    for result, work in zip(results, itertools.cycle(works)):
        _register_work(result, work)
    return results
