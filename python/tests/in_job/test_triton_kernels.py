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


class Meeting:
    """Launches `kernels.meet`, and counts the programs that have run."""

    def __init__(self):
        self.arrived, self.target = anyshmem.zeros(1, torch.int64), anyshmem.zeros(1, torch.int64)
        self.met = anyshmem.zeros(1, torch.int32)
        self.arguments = self.arrived, self.met, self.target
        self.is_gpu = self.met.is_cuda
        # The mock compiles nothing, so it must be told that a kernel waits to refuse it beforehand.
        self.waits = {} if self.is_gpu else {"launch_cooperative_grid": True}

    def most(self, **options):
        with pytest.raises(ValueError, match="`meet` is launched with 1000000 programs") as caught:
            kernels.meet[lambda _: (1000, 500, 2)](*self.arguments, **self.waits, **options)
        assert f"only {caught.value.limit} fit at once" in str(caught.value)
        return caught.value.limit

    def check(self, launch, programs, awaited):
        self.arrived[:], self.met[:], self.target[:] = 0, 0, awaited
        anyshmem.barrier()
        launch()
        anyshmem.barrier()
        assert (self.met.item(), self.arrived.item()) == (programs, programs * anyshmem.n_pes())


@pytest.mark.parametrize("options", [{}, {"num_warps": 16}, {"launch_pdl": True}], ids=str)
def test_as_many_programs_as_fit_may_wait_for_all_and_no_more(options, n):
    meeting = Meeting()
    most = meeting.most(**options)
    with pytest.raises(ValueError, match=f"{most + 1} programs that may wait, but only {most} fit"):
        kernels.meet[(most + 1,)](*meeting.arguments, **meeting.waits, **options)
    assert meeting.met.item() == 0
    torch.distributed.barrier()
    # A peer's kernel has run too, and so the world is usable.
    if meeting.is_gpu or not options:
        meeting.check(lambda: kernels.meet[(most,)](*meeting.arguments, **options), most, most * n)


@pytest.mark.parametrize("options", [{"launch_cooperative_grid": False}, {"WAITS": False}], ids=str)
def test_any_number_of_programs_run_if_none_waits_for_a_later_one(options):
    meeting = Meeting()
    programs = 100_000 if meeting.is_gpu else 161
    assert programs > meeting.most()
    kernels.meet.warmup(*meeting.arguments, grid=(programs,), **options)
    torch.distributed.barrier()
    meeting.check(lambda: kernels.meet[(programs,)](*meeting.arguments, **options), programs, 1)


def test_a_graph_holds_programs_that_wait_for_all_and_outlives_a_refusal(n):
    meeting = Meeting()
    most = meeting.most()
    if meeting.is_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            assert meeting.most() == most
            kernels.meet[(most,)](*meeting.arguments)
        for _ in range(2):
            meeting.check(graph.replay, most, most * n)
