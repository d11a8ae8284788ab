import sys
from pathlib import Path

import anyshmem
import kernels
import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "checker"))
import triton_language
import triton_programs  # noqa: F401
from faults import PROGRAMS


def test_ring(me, n):
    blocks, block, laps = 4, 256, 50
    start = torch.arange(blocks * block, dtype=torch.int32)
    inbox, outbox = (anyshmem.zeros(start.shape, torch.int32).copy_(start) for _ in "io")
    arrived = anyshmem.zeros(blocks, torch.int64)
    arguments = inbox, outbox, arrived, laps
    # Compiling takes long enough that a peer's kernel should not spin meanwhile.
    kernels.ring.warmup(*arguments, BLOCK=block, grid=(blocks,))
    torch.distributed.barrier()
    anyshmem.barrier()
    kernels.ring[(blocks,)](*arguments, BLOCK=block)
    hops = (laps - 1) * n + (me or n)
    assert torch.equal(inbox.cpu(), start + sum(hop % n + 1 for hop in range(hops)))


def test_every_call_eagerly_and_in_a_graph(me, left, right):
    rows, signals = anyshmem.zeros((5, 1001), torch.bfloat16), anyshmem.zeros(3, torch.int64)
    flag = anyshmem.zeros(3, torch.int32)

    def launch():
        kernels.exchange[(1,)](rows, signals, flag, 1001)

    def check(run, base):
        rows[0], signals[:], flag[0], flag[1] = base + me, 0, 0, 7
        run()
        expected = torch.tensor([me, right, right, left, left]) + base
        assert rows.cpu().eq(expected[:, None]).all()
        assert signals.tolist() == [5, 1 << 40, 9] and flag.tolist() == [7] * 3

    check(launch, 10)
    if flag.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch()
        check(graph.replay, 20)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda it: it.function.__name__)
def test_the_kernels_that_pass_the_checker_give_the_same_values(program):
    program.function(fixed=True)
    anyshmem.barrier()


@pytest.mark.parametrize("case", triton_language.CASES, ids=lambda it: it.__name__)
def test_the_language_means_the_same(case):
    case()
