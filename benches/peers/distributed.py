"""Checks and times the calls of torch.distributed on one backend. It prints op,bytes,ns.

    anyshmem run -n 2 -- python3 distributed.py BACKEND DEVICE OP,... BYTES...

The bytes are those of a rank's larger tensor, which has at least one element for each rank. On a GPU the
calls are replayed from a graph, except that an op that ends in `_host` is the time to queue an eager one.
"""

import functools
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import anyshmem  # noqa: F401
import torch
import torch.distributed as dist

BATCHES = 7
BATCH_NANOSECONDS = 20e6
MOST_CALLS = 200
# A virtual CPU can be half as fast for a while, so the time to queue a call gets several chances.
HOST_ROUNDS = 7

Work = Callable[[], object]


class Subject(NamedTuple):
    call: Work
    # What one call must leave, on this rank.
    found: list[torch.Tensor]
    expected: list[torch.Tensor]


def subject(op: str, size: int, device: torch.device) -> Subject:
    me, n = dist.get_rank(), dist.get_world_size()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    count = max(size // dtype.itemsize, 1)
    if op not in ("all_reduce", "all_reduce_async", "broadcast", "reduce", "send_recv"):
        count = max(count // n, 1) * n
    pattern = torch.arange(13, dtype=dtype, device=device).repeat(count // 13 + 1)[:count]
    inputs = [pattern + (rank + 1) for rank in range(n)]
    total = functools.reduce(torch.add, inputs)
    mine, whole = inputs[me].clone(), torch.zeros_like(total)
    in_place = {
        "all_reduce": Subject(lambda: dist.all_reduce(mine), [mine], [total]),
        "all_reduce_async": Subject(
            lambda: dist.all_reduce(mine, async_op=True).wait(), [mine], [total]
        ),
        "broadcast": Subject(lambda: dist.broadcast(mine, 0), [mine], [inputs[0]]),
        "reduce": Subject(lambda: dist.reduce(mine, 0), [mine] * (me == 0), [total] * (me == 0)),
        "send_recv": Subject(lambda: exchange(whole, mine), [whole], [inputs[me - 1]]),
        "barrier": Subject(dist.barrier, [], []),
    }
    if op in in_place:
        return in_place[op]

    shares = [each.chunk(n)[me] for each in inputs]
    own = [each.chunk(n)[rank] for rank, each in enumerate(inputs)]
    share, parts = torch.zeros_like(own[me]), [torch.zeros_like(each) for each in own]
    at_root = parts if me == 0 else []
    given = list(mine.chunk(n)) if me == 0 else None
    return {
        "all_gather": Subject(
            lambda: dist.all_gather_into_tensor(whole, own[me]), [whole], [torch.cat(own)]
        ),
        "all_gather_list": Subject(lambda: dist.all_gather(parts, own[me]), parts, own),
        "reduce_scatter": Subject(
            lambda: dist.reduce_scatter_tensor(share, mine), [share], [total.chunk(n)[me]]
        ),
        "all_to_all": Subject(
            lambda: dist.all_to_all_single(whole, mine), [whole], [torch.cat(shares)]
        ),
        "gather": Subject(lambda: dist.gather(own[me], at_root, 0), at_root, own[: len(at_root)]),
        "scatter": Subject(lambda: dist.scatter(share, given, 0), [share], [shares[0]]),
    }[op]


def exchange(received: torch.Tensor, sent: torch.Tensor) -> None:
    me, n = dist.get_rank(), dist.get_world_size()
    batch = [
        dist.P2POp(dist.isend, sent, (me + 1) % n),
        dist.P2POp(dist.irecv, received, (me - 1) % n),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def repeat(call: Work, calls: int) -> None:
    for _ in range(calls):
        call()


def captured(work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay


def on_host(batch: Work) -> float:
    start = time.perf_counter_ns()
    batch()
    return time.perf_counter_ns() - start


def on_gpu(batch: Work) -> float:
    """It is timed behind an untimed one, which hides its launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in start, end:
        batch()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e6


def measure(op: str, size: int, device: torch.device) -> float:
    is_graph = device.type == "cuda" and not op.endswith("_host")

    def batch_of(call: Work, calls: int) -> Work:
        batch = functools.partial(repeat, call, calls)
        return captured(batch) if is_graph else batch

    def median(calls: int, batches: int) -> float:
        """Each batch starts on an idle device, and lasts as long as on the slowest rank."""
        batch, times = batch_of(call, calls), []
        for _ in range(batches):
            dist.barrier()
            times.append(on_gpu(batch) if is_graph else on_host(batch))
            torch.get_device_module(device).synchronize()
        slowest = torch.tensor(times, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return statistics.median(slowest.tolist()) / calls

    call, found, expected = subject(op.removesuffix("_host"), size, device)
    batch_of(call, 1)()
    if not all(map(torch.equal, found, expected)):
        sys.exit(f"{op} of {size} bytes is wrong")
    calls = min(max(int(BATCH_NANOSECONDS / median(1, 3)), 1), MOST_CALLS)
    return min(median(calls, BATCHES) for _ in range(HOST_ROUNDS if op.endswith("_host") else 1))


def main() -> None:
    backend, kind, ops, *sizes = sys.argv[1:]
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if kind == "cuda"
        else torch.device(kind)
    )
    torch.get_device_module(device).set_device(device)
    # Two of the calls have other names from PyTorch 2.13 on.
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group(backend)
    for op in ops.split(","):
        for size in map(int, sizes[:1] if op == "barrier" or op.endswith("_host") else sizes):
            if kind == "cuda":
                # NCCL connects in a first call, which cannot be captured.
                subject(op.removesuffix("_host"), size, device).call()
            nanoseconds = measure(op, size, device)
            if dist.get_rank() == 0:
                print(f"{op},{size},{nanoseconds:.1f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
