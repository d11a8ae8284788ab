"""Which memory an operator of PyTorch's reads and writes."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey

if TYPE_CHECKING:
    from .._native import _Access


class Kind(enum.Enum):
    # It makes a view, or only looks at shapes.
    FREE = enum.auto()
    # Its outputs are new, and it reads nothing.
    FACTORY = enum.auto()
    # It is made of others, and may or may not copy.
    COMPOSITE = enum.auto()
    # All that it does is other operators and calls of ours.
    TRANSPARENT = enum.auto()
    # A library's own, whose body may make calls of ours.
    CUSTOM = enum.auto()
    PLAIN = enum.auto()


_FREE = {"_unsafe_view", "is_same_size", "is_pinned", "is_set_to", "set_", "_nested_tensor_size"}
_FREE |= {"unsafe_split", "unsafe_split_with_sizes", "_has_same_storage_numel"}
_UNWRITTEN = {"lift_fresh", "empty_permuted", "empty_strided", "new_empty_strided"}
_UNWRITTEN |= {"empty", "empty_like", "new_empty"}

# These take only some elements of their first argument. PEs often share a buffer so.
_PICKING = {"index", "_unsafe_index", "index_select", "gather", "take", "embedding"}
_PICKING |= {"masked_select"}
# And these write only some, each with the argument that has the values.
_PLACING = {"index_put_": 2, "_index_put_impl_": 2, "put_": 2, "masked_fill_": 2}
_PLACING |= {"masked_scatter_": 2, "scatter_": 3, "scatter_add_": 3, "scatter_reduce_": 3}
_PLACING |= {"index_copy_": 3, "index_add_": 3, "index_fill_": 3, "index_reduce_": 3}


class Plan(NamedTuple):
    name: str
    kind: Kind
    # The position and name of each parameter that takes tensors, and whether it is written.
    parameters: tuple[tuple[int, str, bool], ...]
    writes_results: bool
    # On a GPU, the host waits for its result.
    synchronizes: bool
    may_resize: bool


@functools.cache
def plan_of(operator: Any) -> Plan:
    schema, tags = operator._schema, operator.tags
    name = schema.name.partition("::")[2]
    parameters = tuple(
        (index, it.name, it.alias_info is not None and it.alias_info.is_write)
        for index, it in enumerate(schema.arguments)
        if "Tensor" in str(it.type)
    )
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    may_resize = name.startswith("resize_") or any(it.is_out for it in schema.arguments)
    if operator.namespace in ("prim", "profiler"):
        kind = Kind.FREE
    elif has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU):
        kind = Kind.COMPOSITE
    elif operator.namespace in ("anyshmem", "_c10d_functional"):
        kind = Kind.TRANSPARENT
    elif name in _UNWRITTEN or not (parameters or operator.namespace != "aten"):
        kind, parameters = Kind.FACTORY, ()
    elif operator.is_view or name in _FREE or torch.Tag.inplace_view in tags:
        kind = Kind.FREE
    elif operator.namespace not in ("aten", "prims"):
        kind = Kind.CUSTOM
    elif (name.endswith("_like") or name.startswith("new_")) and not may_resize:
        kind, parameters = Kind.FACTORY, ()
    else:
        kind = Kind.PLAIN
    gives_values = any("Tensor" not in str(it.type) for it in schema.returns)
    has_shape_of_data = torch.Tag.dynamic_output_shape in tags and name != "index"
    synchronizes = torch.Tag.data_dependent_output in tags or has_shape_of_data
    synchronizes |= gives_values and len(schema.returns) == 1
    return Plan(name, kind, parameters, name not in _UNWRITTEN, synchronizes, may_resize)


def has_memory(value: object) -> bool:
    """Whether it is a tensor whose elements the checker can find."""
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.layout is torch.strided
        and not value.is_nested
        and not torch._C._dispatch_keys(value).has(DispatchKey.Python)
        and torch._C._has_storage(value)
        and not value._is_zerotensor()
    )


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from tensors_in(each)
    elif has_memory(value):
        yield value  # type: ignore[misc]


def arguments_of(plan: Plan, args: Any, kwargs: Any) -> list[tuple[Tensor, bool]]:
    """Each tensor, and whether it is written."""
    # Its schema hides that it updates the running statistics.
    also_written = (3, 4) if plan.name == "native_batch_norm" and args[5] else ()
    return [
        (tensor, is_written or index in also_written)
        for index, name, is_written in plan.parameters
        for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(name))
    ]


def whole(tensor: Tensor, is_written: bool) -> _Access:
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.data_ptr(), tensor.nbytes, [], is_written
    return tensor.data_ptr(), tensor.itemsize, list(zip(tensor.shape, tensor.stride())), is_written


def is_selective(plan: Plan) -> bool:
    return plan.name in _PICKING or plan.name in _PLACING


def selected(plan: Plan, operator: Any, args: Any, kwargs: Any) -> list[_Access]:
    """The elements of its first argument that such an operator touches. It is tried on their offsets."""
    tensor, rest = args[0], list(args[1:])
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, tensor.stride()):
        offsets = offsets[..., None] + torch.arange(size) * stride
    if plan.name in _PICKING:
        chosen = getattr(torch.ops.aten, plan.name)(offsets, *rest)
    else:
        # With a reduction or a factor too, only the marks that get a NaN change.
        marks, at = torch.zeros(tensor.shape, dtype=torch.float32), _PLACING[plan.name] - 1
        is_tensor = isinstance(rest[at], Tensor)
        rest[at] = torch.full(rest[at].shape, torch.nan).float() if is_tensor else torch.nan
        chosen = offsets[operator(marks, *rest, **kwargs).isnan()]
    chosen = chosen.unique()
    is_first = chosen.diff(prepend=chosen[:1] - 2) > 1
    counts = is_first.cumsum(0).unique_consecutive(return_counts=True)[1]
    address, width, is_written = tensor.data_ptr(), tensor.itemsize, plan.name in _PLACING
    runs = zip(torch._C.TensorBase.tolist(chosen[is_first]), torch._C.TensorBase.tolist(counts))
    return [(address + first * width, count * width, [], is_written) for first, count in runs]
