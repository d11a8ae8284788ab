"""Checks what `torch.distributed` hands over, under the names that its functions give it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._tensors import storage_address

OPERATORS: dict[object, Any] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


class Reduction(NamedTuple):
    op: str
    factor: float | Tensor | None = None


def reduction(op: Any, dtype: torch.dtype) -> Reduction:
    if op.op == ReduceOp.PREMUL_SUM:
        found = Reduction("sum", op.__getstate__()[1])
    else:
        found = Reduction(OPERATORS.get(op.op, ""))
    is_float = dtype.is_floating_point or dtype.is_complex
    if (
        not found.op
        or (is_float and found.op in ("and", "or", "xor"))
        or (dtype.is_complex and found.op not in ("sum", "avg"))
        or (dtype is torch.bool and found.op == "avg")
        or (not is_float and found.factor is not None)
    ):
        raise ValueError(f"op is {op.op.name}, which cannot reduce {dtype}; convert the tensor")
    return found


def admit(name: str, tensor: object, device: torch.device, is_written: bool) -> Tensor:
    """The tensor's memory, hidden from autograd as it is in PyTorch's own backends."""
    functional = sys.modules.get("torch.distributed._functional_collectives")
    if functional is not None and isinstance(tensor, functional.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"{name} is sparse, nested or quantized; pass a plain, dense tensor")
    if not tensor.is_cpu and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but this PE's device is {device}")
    if type(tensor) is not Tensor:
        if storage_address(tensor) is None:
            raise ValueError(
                f"{name} is a {type(tensor).__name__} with no memory of its own; pass a plain "
                "tensor, such as to_local() gives"
            )
        with torch._C.DisableTorchFunctionSubclass():
            tensor = tensor.data
    if is_written and not tensor.is_contiguous() and torch._debug_has_internal_overlap(tensor) == 1:
        raise ValueError(f"{name} is expanded, so its elements share memory; use contiguous()")
    return tensor.data


def only(name: str, items: Any) -> Any:
    """PyTorch's methods take a list, with an item for each of a process's devices."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"{name} has {len(items)} items, but a process has one device")
    return items[0]


def check_count(name: str, items: Sequence[object], count: int, meaning: str) -> None:
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} items, but must have {count}, {meaning}")


def check_like(name: str, tensor: Tensor, other: str, model: Tensor, times: int | None = 1) -> None:
    """It has the model's dtype, and unless `times` is None, that many times its elements."""
    if tensor.dtype != model.dtype:
        raise ValueError(
            f"{name} has dtype {tensor.dtype} and {other} has dtype {model.dtype}, but they must "
            "be the same"
        )
    if times is not None and tensor.numel() != times * model.numel():
        factor = "as many as" if times == 1 else f"{times} times those of"
        raise ValueError(
            f"{name} has {tensor.numel()} elements, but must have {times * model.numel()}, "
            f"{factor} {other}"
        )


def check_rank(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"{name} is rank {rank} of the group, which has only {size}")


def split_sizes(name: str, sizes: Sequence[int], tensor: Tensor, size: int) -> list[int]:
    """In elements, where `sizes` is in rows, or is empty for equal parts."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if not sizes:
        if rows % size:
            raise ValueError(f"{name} has {rows} rows, which do not divide among {size} ranks")
        return [tensor.numel() // size] * size
    check_count(f"{name}_split_sizes", sizes, size, "one for each rank")
    if sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(
            f"{name}_split_sizes is {sizes}, but must divide the {rows} rows of {name}"
        )
    return [int(count) * tensor.shape[1:].numel() for count in sizes]
