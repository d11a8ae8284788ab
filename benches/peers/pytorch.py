"""Times PyTorch's symmetric-memory all-reduces as `anyshmem bench --graph` times ours.

    anyshmem run -n 2 -- python3 pytorch.py STORE_FILE BYTES...

Each row has the better of the one-shot and the two-shot kernel. STORE_FILE does not exist yet.
"""

import os
import statistics
import sys
from collections.abc import Callable

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

RANK = int(os.environ["ANYSHMEM_RANK"])
N_PES = int(os.environ["ANYSHMEM_N_PES"])


def batches(call: Callable[[], object], calls: int, count: int) -> float:
    """The median nanoseconds per call, each batch timed behind an untimed one, on the slowest PE."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = torch.zeros(count)
    for index in range(count):
        dist.barrier()
        for event in (start, end):
            graph.replay()
            event.record()
        end.synchronize()
        times[index] = start.elapsed_time(end)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(statistics.median(times.tolist())) * 1e6 / calls


def nanoseconds_per_call(call: Callable[[], object]) -> float:
    return batches(call, min(max(int(8e6 / batches(call, 1, 1)), 1), 512), 7)


def meet_idle() -> None:
    """Without this around it, the first call on a large buffer can hang 4 PEs on one card."""
    torch.cuda.synchronize()
    dist.barrier()


def measure(dtype: torch.dtype, size: int) -> float:
    assert dist.group.WORLD is not None
    group = dist.group.WORLD.group_name
    count = size // dtype.itemsize
    index = torch.arange(count, device="cuda")
    inputs = [((index * 31 + rank * 17) % 13 + 1).to(dtype) for rank in range(N_PES)]
    expected = torch.stack(inputs).sum(0)
    src = symm_mem.empty(count, dtype=dtype, device=index.device)
    symm_mem.rendezvous(src, group)
    dst = torch.zeros_like(expected)

    def one_shot() -> torch.Tensor:
        return torch.ops.symm_mem.one_shot_all_reduce_out(src, "sum", group, dst)

    # It works only in place, so repeated calls overflow; its first call is what is checked.
    def two_shot() -> torch.Tensor:
        return torch.ops.symm_mem.two_shot_all_reduce_(src, "sum", group)

    times = []
    for call in (one_shot, two_shot):
        src.copy_(inputs[RANK])
        meet_idle()
        result = call()
        meet_idle()
        if not torch.equal(result, expected):
            sys.exit(f"{call.__name__} of {size} bytes of {dtype} is wrong")
        times.append(nanoseconds_per_call(call))
    return min(times)


def main() -> None:
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=RANK, world_size=N_PES)
    for op, dtype in (("all_reduce_f32", torch.float32), ("all_reduce_bf16", torch.bfloat16)):
        for size in map(int, sys.argv[2:]):
            time = measure(dtype, size)
            if RANK == 0:
                print(f"{op},{size},{time:.1f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
