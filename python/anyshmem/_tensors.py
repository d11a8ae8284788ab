"""Describes tensors and streams to the native half, which checks them.

For a collective, `torch.rs` reads the plainest itself. It must accept nothing that is a flaw here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from . import _native
from ._simulated import here

if TYPE_CHECKING:
    import torch

    from ._native import _Description

_Result = TypeVar("_Result")

_NOT_CONTIGUOUS = "is not contiguous; use whole rows, or a contiguous copy"

# How DLPack spells the default stream on its device types for CUDA and ROCm, and no stream at all.
_DEFAULT_STREAMS = {2: 1, 10: 0}
_NO_WAIT = -1

# The handles of PyTorch's own streams, once seen. The program may destroy any other.
pooled_streams: set[int] = set()


class Tensor(Protocol):
    """A `torch.Tensor`, an `anyshmem.Array`, or anything else that DLPack can export."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


def require_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        message = "this call needs PyTorch; run `pip install torch`, or use anyshmem.zeros_array"
        raise ImportError(message) from error
    return torch


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def bind_to_torch() -> None:
    """Spares each collective the search for PyTorch, once that has been imported."""
    global is_compiling
    is_compiling = sys.modules["torch"].compiler.is_compiling


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and torch.cuda.is_initialized()
        and bool(torch.cuda.is_current_stream_capturing())
    )


def untraced(call: Callable[..., _Result], *arguments: object) -> _Result:
    """Breaks the graph: a compiler does not know that peers write tensors, and would move reads."""
    torch = sys.modules.get("torch")
    # Where Dynamo has given up on this frame, it would still trace those that it calls.
    if torch is not None and (
        torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    ):
        return torch.compiler.disable(call)(*arguments)
    return call(*arguments)


def note_written(tensor: Tensor) -> None:
    """Makes a backward pass that has saved the tensor raise, as after any in-place operation."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        torch.autograd.graph.increment_version(tensor)


def describe_all(
    tensors: tuple[Tensor, ...], stream: torch.cuda.Stream | None, raw: int
) -> list[_Description]:
    """The call goes on stream `raw`. Its second tensor is its source, which may be read-only."""
    return [describe(tensor, stream, raw, index == 1) for index, tensor in enumerate(tensors)]


def is_external(stream: torch.cuda.Stream) -> bool:
    """PyTorch numbers its own streams, and any other by its handle."""
    return bool(stream.stream_id == stream.cuda_stream != 0)


def raw_stream(stream: torch.cuda.Stream | None, device: str) -> int:
    torch = sys.modules.get("torch")
    if device == "cpu" and here.pe is not None:
        return here.pe.number_of(stream)
    if stream is None:
        if device == "cpu" or torch is None or not torch.cuda.is_initialized():
            return 0
        # The public current_stream builds an object, which takes longer than queueing a collective.
        raw = int(torch._C._cuda_getCurrentRawStream(int(device.removeprefix("cuda:"))))
        if raw == 0 or raw in pooled_streams:
            return raw
        stream = torch.cuda.current_stream(device)
    if torch is not None and isinstance(stream, torch.cpu.Stream):
        found, raw = "cpu", 0
    elif torch is not None and isinstance(stream, torch.cuda.Stream):
        found, raw = str(stream.device), int(stream.cuda_stream)
        if raw not in pooled_streams and not is_external(stream):
            pooled_streams.add(raw)
    else:
        raise TypeError(f"stream must be a torch.cuda.Stream or None, not {type(stream).__name__}")
    if found != device:
        raise ValueError(f"the stream is on device {found}, but must be on {device}")
    return raw


def describe(
    tensor: Any, stream: torch.cuda.Stream | None = None, raw: int = 0, is_source: bool = False
) -> _Description:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return _describe_array(tensor, raw, is_source)

    if type(tensor) is torch.Tensor:
        return _describe_tensor(tensor, stream, raw)
    # A subclass can answer anything about its shape and its memory.
    with torch._C.DisableTorchFunctionSubclass():
        return _describe_tensor(tensor, stream, raw)


def _describe_tensor(
    tensor: torch.Tensor, stream: torch.cuda.Stream | None, raw: int
) -> _Description:
    torch = sys.modules["torch"]
    dtype, width, device = _names(tensor.dtype, tensor.device)
    if flaw := _flaw(tensor):
        return 0, (), dtype, width, device, flaw, None

    shape, storage = tensor.shape, torch.Tensor.untyped_storage(tensor)
    start, size = int(tensor.storage_offset()) * width, shape.numel() * width
    if size and start + size > storage.nbytes():
        flaw = (
            f"needs {start + size} bytes, but its storage has {storage.nbytes()}; "
            "resize the storage back before the call"
        )
        return 0, (), dtype, width, device, flaw, None
    # PyTorch's allocator reuses GPU memory in stream order, and so needs no owner to hold it.
    owner = None if tensor.is_cuda else storage
    if stream is not None and tensor.is_cuda and isinstance(stream, torch.cuda.Stream):
        # The allocator would use the stream when the tensor is freed, but not for a captured call.
        if raw not in pooled_streams and not is_capturing():
            owner = storage
        else:
            tensor.record_stream(stream)
    if owner is not None and here.pe is not None:
        here.pe.lend(tensor, raw)
    return storage.data_ptr() + start if size else 0, shape, dtype, width, device, None, owner


@functools.cache
def _names(dtype: torch.dtype, device: torch.device) -> tuple[str, int, str]:
    return dtype_name(dtype), dtype.itemsize, str(device)


def _flaw(tensor: torch.Tensor) -> str | None:
    """Why reading or writing the tensor's bytes would not do what the program means."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested:
        return _NOT_CONTIGUOUS
    if storage_address(tensor) is None:
        return (
            f"is a {type(tensor).__name__} with no memory of its own, as a wrapper, a fake tensor "
            "or one inside torch.func has; pass a plain tensor, such as to_local() or wait() gives"
        )
    if not tensor.is_contiguous():
        return _NOT_CONTIGUOUS
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazily conjugated or negated view; use resolve_conj() or resolve_neg()"
    if tensor.is_quantized:
        return "is quantized, and its bytes lack their scale; use dequantize() or int_repr()"
    if tensor.requires_grad and torch.is_grad_enabled():
        return "requires grad, but this call has no gradient; use anyshmem.functional, detach() or torch.no_grad()"
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "has a tangent, but this call has no gradient; use detach()"
    native = torch._C
    if native._is_tracing() or (
        native._len_torch_dispatch_stack()
        and native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY)
    ):
        return "is being traced by jit.trace or make_fx, which would miss this call; use compile"
    return None


def storage_address(tensor: torch.Tensor) -> int | None:
    """Where the tensor's storage starts, unless that only pretends to have memory."""
    torch = sys.modules["torch"]
    try:
        storage = torch.Tensor.untyped_storage(tensor)
        if type(tensor) is not torch.Tensor and storage.device.type == "meta":
            return None
        address = storage.data_ptr()
    except RuntimeError:
        return None
    return address if address or not storage.nbytes() else None


def _consumer(array: Tensor, raw: int) -> dict[str, int]:
    """The argument that makes a DLPack producer order its unfinished work before stream `raw`."""
    default = _DEFAULT_STREAMS.get(array.__dlpack_device__()[0])
    if default is None:
        return {}
    # A captured stream cannot wait for work outside its graph, and trying would ruin the capture.
    return {"stream": _NO_WAIT if is_capturing() else raw or default}


def _describe_array(array: Any, raw: int, is_source: bool) -> _Description:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"expected a tensor or a DLPack array, not {type(array).__name__}")
    if here.pe is not None and not isinstance(array, _native.Array):
        raise TypeError(
            f"the checker cannot see what is done with a {type(array).__name__}; pass a torch.Tensor"
        )
    consumer = _consumer(array, raw) if hasattr(array, "__dlpack_device__") else {}
    try:
        capsule = array.__dlpack__(**consumer, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**consumer)
    address, shape, dtype, width, device, is_contiguous, is_read_only = _native.describe(capsule)
    flaw = None if is_contiguous else _NOT_CONTIGUOUS
    if is_read_only and not is_source:
        flaw = "is read-only, or exports a copy; pass a writable array"
    return address, shape, dtype, width, device, flaw, capsule


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
