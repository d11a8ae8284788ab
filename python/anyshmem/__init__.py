"""Symmetric-memory (SHMEM) tensors for PyTorch and Triton, on NVSHMEM, rocSHMEM or the CPU.

Importing this package needs no GPU, and imports neither PyTorch nor Triton. It makes "anyshmem" a
backend of `torch.distributed`.
"""

from . import _registration, mock
from ._collectives import (
    all_gather,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    all_to_all_v,
    barrier,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
    sync,
)
from ._memory import free, heap_bases, peer_tensor, register_host_memory, zeros, zeros_array
from ._messages import recv, send, send_recv
from ._native import Array, HostRegistration, ShmemError
from ._one_sided import (
    atomic,
    fence,
    fetch_atomic,
    get,
    put,
    put_signal,
    quiet,
    send_signal,
    synchronize,
    wait_until,
)
from ._platform import Gpu, Platform, platform
from ._start import finalize, init, unique_id
from ._teams import Team, node, shared, team_of, world
from ._world import backend_name, device, n_pes, rank

_registration.install()

__all__ = [
    "Array",
    "Gpu",
    "HostRegistration",
    "Platform",
    "ShmemError",
    "Team",
    "all_gather",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "all_to_all_v",
    "atomic",
    "backend_name",
    "barrier",
    "broadcast",
    "device",
    "fence",
    "fetch_atomic",
    "finalize",
    "free",
    "gather",
    "get",
    "heap_bases",
    "init",
    "mock",
    "n_pes",
    "node",
    "peer_tensor",
    "platform",
    "put",
    "put_signal",
    "quiet",
    "rank",
    "recv",
    "reduce",
    "reduce_scatter",
    "register_host_memory",
    "scatter",
    "send",
    "send_recv",
    "send_signal",
    "shared",
    "sync",
    "synchronize",
    "team_of",
    "unique_id",
    "wait_until",
    "world",
    "zeros",
    "zeros_array",
]
