"""Symmetric tensors, and other memory that a PE's device can access."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from . import _native, _world
from ._native import Array, HostRegistration, ShmemError, World
from ._refusal import as_int64, taking_part_if_refused
from ._simulated import here
from ._tensors import Tensor, describe, dtype_name, require_torch, storage_address, untraced
from ._threads import host_collective

if TYPE_CHECKING:
    import torch

_DLPACK_CPU = 1


@host_collective
def zeros(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Allocates a symmetric tensor on `device()`. Collective, with equal arguments.

    On return every PE's copy is zero. The tensor and its views keep the memory, and a later
    allocation reuses it once every PE has dropped them.
    """
    torch, world = require_torch(), _world.outside_capture("zeros")
    with taking_part_if_refused(_refuse_allocation, world):
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}; zeros_array takes names")
        shape = _dimensions(shape)
    memory = _native.allocate(world, shape, dtype_name(dtype), dtype.itemsize)
    return _tensor_over(memory, dtype, 0, shape, ())


@host_collective
def zeros_array(shape: int | Sequence[int], dtype: str = "float32") -> Array:
    """Like `zeros`, for any DLPack consumer: `numpy.from_dlpack(zeros_array(8, "int32"))`."""
    world = _world.outside_capture("zeros_array")
    if here.pe is not None:
        raise ShmemError("the checker sees only what PyTorch and Triton do with memory; use zeros")
    with taking_part_if_refused(_refuse_allocation, world):
        if not isinstance(dtype, str):
            raise TypeError(f'dtype must be a name such as "float32", not {dtype!r}')
        shape = _dimensions(shape)
    return _native.allocate(world, shape, dtype, None)


def _reduce_array(array: Array) -> tuple[Any, tuple[Any]]:
    """As for a tensor, a deep copy or a pickle holds the values in ordinary memory."""
    if sys.modules.get("torch") is None and array.__dlpack_device__()[0] == _DLPACK_CPU:
        import numpy

        return numpy.asarray, (numpy.from_dlpack(array),)
    torch = require_torch()
    return torch.Tensor.detach, (torch.from_dlpack(array),)


copyreg.pickle(Array, _reduce_array)


def _refuse_allocation(world: World) -> None:
    _native.allocate(world, (-1,), "uint8", None)


@host_collective
def free(tensor: torch.Tensor | Array) -> None:
    """Gives an allocation back, now unless the device stays busy for a second. Collective.

    If any PE still has a view, a peer's tensor or an imported array of the allocation, every PE gets
    a `ShmemError`, and the memory stays until those are dropped. Either way the argument is emptied,
    unless something else shares it.
    """
    world, torch = _world.outside_capture("free"), sys.modules.get("torch")
    if isinstance(tensor, Array):
        memory: Array | None = tensor
    elif torch is not None and isinstance(tensor, torch.Tensor):
        memory = _native.hold(world, storage_address(tensor) or 0, None)
        # A DLPack consumer holds this very tensor, and would be left with its freed address.
        if memory is not None and tensor._use_count() == 1:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.set_()
    else:
        with taking_part_if_refused(_native.free, world, None):
            raise TypeError(f"free takes a symmetric tensor or array, not {type(tensor).__name__}")
    _native.free(world, memory)


@overload
def peer_tensor(tensor: Array, pe: int) -> Array: ...
@overload
def peer_tensor(tensor: torch.Tensor, pe: int) -> torch.Tensor: ...
def peer_tensor(tensor: torch.Tensor | Array, pe: int) -> torch.Tensor | Array:
    """`pe`'s copy of a symmetric array, tensor or view of a tensor, for plain loads and stores.

    It raises `ValueError` if that PE is not mapped; use `get` there.
    """
    return untraced(_peer_tensor, tensor, pe)


def _peer_tensor(tensor: torch.Tensor | Array, pe: int) -> torch.Tensor | Array:
    pe, torch = as_int64("pe", pe), sys.modules.get("torch")
    if isinstance(tensor, Array):
        return _native.peer_array(_world.running(), tensor, pe)
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"peer_tensor takes a torch.Tensor or an Array, not {type(tensor).__name__}"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("peer_tensor: the view is conjugated or negated; do that to the result")
    address = storage_address(tensor) or 0
    memory = _native.hold(_world.running(), address, pe)
    if memory is None or pe == _world.rank():
        return tensor
    # A tensor that was imported from a slice has a storage that starts inside the allocation.
    own = _native.hold(_world.running(), address, None)
    offset, rest = divmod(address - describe(own)[0], tensor.itemsize)
    if rest:
        raise ValueError(
            f"peer_tensor: the tensor is not aligned for {tensor.dtype}; view it later"
        )
    offset += int(tensor.storage_offset())
    return _tensor_over(memory, tensor.dtype, offset, tensor.shape, tensor.stride())


def heap_bases() -> torch.Tensor:
    """An int64 tensor on the device, of where it sees each PE's heap, or 0 if that is not mapped.

    A kernel finds PE `p`'s copy of an address at `address - bases[rank] + bases[p]`.
    """
    torch, world = require_torch(), _world.outside_capture("heap_bases")
    return torch.tensor(_native.heap_bases(world), dtype=torch.int64, device=world.device)


def register_host_memory(tensor: Tensor) -> HostRegistration:
    """Pins a contiguous CPU tensor, and lets this PE's GPU access it. Not collective.

    Keep the result while a kernel may use its `device_ptr`. Once it is dropped, a later registration
    or the end of the world unpins the memory. The tensor's storage can never be resized or moved to
    shared memory afterwards.
    """
    world, description = _world.outside_capture("register_host_memory"), describe(tensor)
    registration = _native.register_host_memory(world, description)
    torch, owner = sys.modules.get("torch"), description[-1]
    # The driver would go on using the old pages for whatever got their addresses. Only an export to
    # NumPy makes PyTorch fix a storage's size.
    if torch and isinstance(owner, torch.UntypedStorage):
        if owner.resizable():
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner).numpy()
        # PyTorch keeps a storage's Python object, so all its tensors find these.
        if not owner.is_shared():
            owner._share_fd_cpu_ = owner._share_filename_cpu_ = _refuse_to_share
    return registration


def _refuse_to_share() -> None:
    raise ValueError(
        "this tensor was passed to register_host_memory, and sharing would move it from under the "
        "GPU; call share_memory_() before registering it, or share a clone"
    )


def _dimensions(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(as_int64("a dimension", length) for length in lengths)


def _tensor_over(
    memory: Array, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    import torch

    # DLPack lacks some of PyTorch's dtypes, and a view of the bytes would have a base that `free`
    # cannot empty.
    with torch._C._DisableTorchDispatch():  # a mode such as FakeTensorMode would swap the memory
        storage = torch.from_dlpack(memory).untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
        return tensor.set_(storage, offset, shape, strides)
