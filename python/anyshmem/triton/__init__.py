"""SHMEM calls inside Triton kernels. The mock interprets them, and the AMD half has not run on a GPU.

Decorate a kernel with this module's `jit` in place of `triton.jit`. Each call is made by the whole
program (a thread block), with scalar arguments. Pointers name this PE's copy of symmetric memory,
counts are elements, and `pe` is a world rank.
"""

try:
    import triton
except ImportError as error:
    raise ImportError("anyshmem.triton needs Triton; run `pip install triton`") from error
if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(
        f"anyshmem.triton needs Triton 3.6 or later, not {triton.__version__}; "
        "run `pip install --upgrade triton`"
    )

from ._calls import (
    barrier,
    fence,
    get,
    get_nbi,
    my_pe,
    n_pes,
    peer_ptr,
    put,
    put_signal,
    quiet,
    signal_add,
    signal_set,
    sync,
    wait_until,
)
from ._jit import jit

__all__ = [
    "barrier",
    "fence",
    "get",
    "get_nbi",
    "jit",
    "my_pe",
    "n_pes",
    "peer_ptr",
    "put",
    "put_signal",
    "quiet",
    "signal_add",
    "signal_set",
    "sync",
    "wait_until",
]
