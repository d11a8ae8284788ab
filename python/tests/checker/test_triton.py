"""Triton's language under the checker, and the mistakes that only the mock can name."""

import re

import anyshmem
import anyshmem.triton as shmem
import pytest
import torch
import triton
import triton.language as tl
import triton_language
from anyshmem.mock import Report, run


@pytest.mark.parametrize("case", triton_language.CASES, ids=lambda it: it.__name__)
def test_the_language(case):
    original = tl.load
    assert run(1, case, seeds=4) == [None]
    assert tl.load is original


@shmem.jit
def misuse(local, symmetric, MISTAKE: tl.constexpr):
    if MISTAKE == "16 bytes past the end of a tensor":
        tl.load(local + tl.arange(0, 8))
    elif MISTAKE == "bytes before the start of a tensor":
        tl.store(local - 1, 0)
    elif MISTAKE == "not in this PE's symmetric memory":
        shmem.put(local, symmetric, 1, 0)
    elif MISTAKE == "there is no rank -1":
        shmem.peer_ptr(symmetric, -1)
    elif MISTAKE == "null pointer":
        tl.load(shmem.peer_ptr(symmetric, 1 - shmem.my_pe()))
    elif MISTAKE == "in no tensor that it was given":
        tl.load(tl.full((), 1 << 40, tl.int64).to(local.dtype))
    elif MISTAKE == "int64 or uint64":
        shmem.signal_add(symmetric, 1, 0)
    elif MISTAKE == "take scalars":
        shmem.get(local + tl.arange(0, 4), symmetric + tl.arange(0, 4), 1, 0)
    elif MISTAKE == "too large":
        tl.device_assert(tl.arange(0, 4) < 3, "too large")
    else:
        while tl.load(symmetric, volatile=True) == 0:
            pass


@pytest.mark.parametrize(
    "mistake",
    [
        "16 bytes past the end of a tensor",
        "bytes before the start of a tensor",
        "not in this PE's symmetric memory",
        "there is no rank -1",
        "null pointer",
        "in no tensor that it was given",
        "int64 or uint64",
        "take scalars",
        "too large",
        "endless polling",
    ],
)
def test_a_mistake_is_named_at_its_line(mistake):
    def program():
        misuse[(1,)](torch.zeros(4, dtype=torch.int32), anyshmem.zeros(4, torch.int32), mistake)

    with pytest.raises(Report) as caught:
        run(2, program, peer_access=False, poll_limit=2000)
    title, place = str(caught.value).splitlines()[:2]
    assert mistake in title and "test_triton.py:" in place, caught.value


@shmem.jit
def chain(ready, step):
    other = tl.program_id(0) + step
    if other >= 0 and other < tl.num_programs(0):
        shmem.wait_until(ready + other, "==", 1)
    shmem.signal_set(ready + tl.program_id(0), 1, 0)


def test_only_so_many_programs_run_at_once():
    def program(step):
        ready = anyshmem.zeros(170, torch.int64)
        chain[(170,)](ready, step, launch_cooperative_grid=False)
        anyshmem.quiet()
        return ready.sum().item()

    assert run(1, lambda: program(-1), seeds=2) == [170]
    with pytest.raises(Report, match="only 160 programs of `chain` run at once"):
        run(1, lambda: program(1))


def test_programs_that_wait_must_all_fit():
    def program(programs, **options):
        ready = anyshmem.zeros(programs, torch.int64)
        chain[(programs,)](ready, -1, **options)
        anyshmem.quiet()
        return ready.sum().item()

    def goes_on():
        with pytest.raises(ValueError, match=refusal):
            program(161, launch_cooperative_grid=True)
        return program(160)

    refusal = "`chain` is launched with 161 programs that may wait, but only 160 fit"
    assert run(1, goes_on, seeds=1) == [160]
    with pytest.raises(Report, match=refusal):
        run(1, lambda: program(161), seeds=1)


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=[])
@triton.jit
def fill_blocks_of_four(out, BLOCK: tl.constexpr):
    tl.store(out + 4 * tl.program_id(0) + tl.arange(0, BLOCK), 1.0)


def test_the_seeds_try_each_configuration_of_a_plain_kernel():
    def program():
        out = torch.zeros(12)
        fill_blocks_of_four[(2,)](out)
        return out.sum().item()

    assert run(1, program, seeds=1) == [8]
    with pytest.raises(Report, match="data race"):
        run(1, program, seeds=2)


def test_a_kernel_may_be_defined_inside_the_function():
    def program():
        @triton.jit
        def twice(x):
            return x * 2

        @shmem.jit
        def kernel(out):
            tl.store(out, twice(shmem.my_pe()))

        out = torch.zeros(1, dtype=torch.int32)
        kernel[(0,)](out)
        kernel[(1,)](out)
        return out.item()

    assert run(2, program, seeds=2) == [0, 2]


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("wait", r"becoming == 2, in (program 0 of `kernel` at \S*program.py:8|a kernel)"),
        ("sync", "sync or barrier"),
        ("rank", "no rank 5 among 2 PEs|names PE 5, but there are 2"),
    ],
)
def test_a_real_job_ends_a_wait_and_names_a_wrong_rank(jobs, mistake, message):
    program = """
        import os, anyshmem, torch, anyshmem.triton as shmem, triton.language as tl

        @shmem.jit
        def kernel(signal, MISTAKE: tl.constexpr):
            if shmem.my_pe() == 0:
                if MISTAKE == "wait":
                    shmem.wait_until(signal, "==", 2)
                elif MISTAKE == "sync":
                    shmem.sync()
                else:
                    shmem.signal_set(signal, 1, 5)

        anyshmem.init()
        if anyshmem.device() != "cpu":
            torch.cuda.set_device(anyshmem.device())
        anyshmem.world().set_timeout(100)
        kernel[(1,)](anyshmem.zeros(1, torch.int64), os.environ["MISTAKE"])
        anyshmem.barrier()
        anyshmem.synchronize()
    """
    seconds = "3" if jobs.backend == "mock" else "15"
    status, output = jobs.run(2, program, MISTAKE=mistake, SHMEM_TIMEOUT=seconds)
    assert status == 1 and re.search(message, output)
