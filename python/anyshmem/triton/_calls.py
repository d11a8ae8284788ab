"""The device functions. The `.ll` files turn them into each vendor's calls."""

from typing import Any

import triton
import triton.language as tl
from triton.language import core

from .._native import ShmemError
from ._library import WITHOUT_ADDS

ONLY_SCALARS = "SHMEM calls take scalars: one pointer and a count, not a block of them"


@core.builtin
def _extern(name: tl.constexpr, *arguments: tl.tensor, _semantic: object = None) -> tl.tensor:
    """Calls a function of the shim. All of those take and give 64-bit integers."""
    if any(argument.type.is_block() for argument in arguments):
        raise TypeError(ONLY_SCALARS)
    symbols = {(tl.int64,) * len(arguments): (f"anyshmem_device_{name.value}", tl.int64)}
    return core.extern_elementwise("", "", list(arguments), symbols, False, _semantic=_semantic)


@core.builtin
def _require_adds(_semantic: Any = None) -> None:
    if any(path.endswith(WITHOUT_ADDS) for _, path in _semantic.builder.options.extern_libs):
        raise ShmemError(
            "a signal add could be lost: some GPUs' links have no atomics, as over PCIe, and no "
            "network transport runs in their place; set the signal, or use GPUs that NVLink joins, "
            "or an RDMA adapter with NVSHMEM_REMOTE_TRANSPORT=ibrc"
        )


@triton.jit
def _word(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.int64)


@triton.jit
def _bytes(dst: tl.tensor, src: tl.tensor, count: tl.tensor) -> tl.tensor:
    tl.static_assert(dst.dtype == src.dtype, "dst and src must point to the same dtype")
    return _word(count) * ((dst.dtype.element_ty.primitive_bitwidth + 7) // 8)


@triton.jit
def _signal(signal: tl.tensor) -> tl.tensor:
    is_word: tl.constexpr = (
        signal.dtype.element_ty.is_int64() or signal.dtype.element_ty.is_uint64()
    )
    tl.static_assert(is_word, "a signal must be int64 or uint64")
    return _word(signal)


@triton.jit
def _rank(pe: tl.tensor) -> tl.tensor:
    _extern("check_rank", _word(pe))
    return _word(pe)


@triton.jit
def _release_stores() -> None:
    """A barrier after which one thread's call covers the earlier stores of all."""
    _extern("release")
    tl.debug_barrier()


@triton.jit
def my_pe() -> tl.tensor:
    """This PE's rank in the world."""
    return _extern("my_pe").to(tl.int32)


@triton.jit
def n_pes() -> tl.tensor:
    """How many PEs the world has."""
    return _extern("n_pes").to(tl.int32)


@triton.jit
def peer_ptr(pointer: tl.tensor, pe: tl.tensor) -> tl.tensor:
    """`pe`'s copy of one symmetric address, for loads, stores and atomics. Null if it is not mapped."""
    return _extern("peer_ptr", _word(pointer), _word(pe)).to(pointer.dtype)


@triton.jit
def put(dst: tl.tensor, src: tl.tensor, count: tl.tensor, pe: tl.tensor) -> None:
    """Copies elements to `pe`. They have landed after this program's `quiet` or `barrier`."""
    _release_stores()
    _extern("put", _word(dst), _word(src), _bytes(dst, src, count), _rank(pe))
    tl.debug_barrier()


@triton.jit
def get(dst: tl.tensor, src: tl.tensor, count: tl.tensor, pe: tl.tensor) -> None:
    """Copies elements from `pe`."""
    _release_stores()
    _extern("get", _word(dst), _word(src), _bytes(dst, src, count), _rank(pe))
    tl.debug_barrier()


@triton.jit
def get_nbi(dst: tl.tensor, src: tl.tensor, count: tl.tensor, pe: tl.tensor) -> None:
    """Starts a `get`, which this program's `quiet` or `barrier` must complete."""
    _release_stores()
    _extern("get_nbi", _word(dst), _word(src), _bytes(dst, src, count), _rank(pe))


@triton.jit
def put_signal(
    dst: tl.tensor,
    src: tl.tensor,
    count: tl.tensor,
    signal: tl.tensor,
    op: tl.constexpr,
    value: tl.tensor,
    pe: tl.tensor,
) -> None:
    """A `put` that then updates `pe`'s signal by "set" or "add". Whoever sees that has the data."""
    tl.static_assert(op == "set" or op == "add", 'op must be "set" or "add"')
    if op == "add":
        _require_adds()
    size, adds = _bytes(dst, src, count), _word(1 if op == "add" else 0)
    _release_stores()
    _extern(
        "put_signal", _word(dst), _word(src), size, _signal(signal), adds, _word(value), _rank(pe)
    )
    tl.debug_barrier()


@triton.jit
def signal_set(signal: tl.tensor, value: tl.tensor, pe: tl.tensor) -> None:
    """Sets `pe`'s signal. It vouches for earlier stores, and after a `fence` for earlier puts."""
    _release_stores()
    _extern("signal", _signal(signal), _word(0), _word(value), _rank(pe))


@triton.jit
def signal_add(signal: tl.tensor, value: tl.tensor, pe: tl.tensor) -> None:
    """Like `signal_set`, but adds `value`, once for the program."""
    _require_adds()
    _release_stores()
    _extern("signal", _signal(signal), _word(1), _word(value), _rank(pe))


@triton.constexpr_function
def _comparison(cmp: str) -> int:
    known = ("==", "!=", ">", ">=", "<", "<=")
    if cmp not in known:
        raise ValueError(f"cmp is {cmp!r}, but must be one of {' '.join(known)}")
    return known.index(cmp)


@triton.jit
def wait_until(word: tl.tensor, cmp: tl.constexpr, value: tl.tensor) -> None:
    """Waits until this PE's signal, or 32-bit integer, meets a condition such as ">=", unsigned."""
    tl.debug_barrier()
    if word.dtype.element_ty.is_int32() or word.dtype.element_ty.is_uint32():
        _extern("wait", _word(word), _word(4), _word(_comparison(cmp)), _word(value))
    else:
        _extern("wait", _signal(word), _word(8), _word(_comparison(cmp)), _word(value))
    tl.debug_barrier()


@triton.jit
def fence() -> None:
    """This program's earlier puts and signals to a PE land before its later ones to that PE."""
    _release_stores()
    _extern("fence")
    tl.debug_barrier()


@triton.jit
def quiet() -> None:
    """Waits until this program's earlier puts, signals and non-blocking gets have landed."""
    _release_stores()
    _extern("quiet")
    tl.debug_barrier()


@triton.jit
def sync() -> None:
    """Waits for one program of every PE. It completes no put."""
    _release_stores()
    _extern("sync")
    tl.debug_barrier()


@triton.jit
def barrier() -> None:
    """A `quiet`, then a `sync`."""
    quiet()
    sync()
