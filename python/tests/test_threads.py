"""PEs with several threads. No wait here may need the timeout."""

import re
import sys
import time

import pytest

START = """
        import threading, time, anyshmem, numpy
        anyshmem.init()
        me, word = anyshmem.rank(), anyshmem.zeros_array(1, "int64")
"""


@pytest.mark.parametrize(
    "first, second",
    [
        ("all_reduce(numpy.ones(4))", "all_reduce(numpy.ones(4))"),
        ("barrier()", "broadcast(word, root=0)"),
        ("zeros_array(4)", "zeros_array(4)"),
    ],
)
def test_two_threads_in_collectives_at_once_are_both_named(mock_jobs, first, second):
    program = f"""
        if me == 1:
            time.sleep(100)
        threading.Timer(1, lambda: anyshmem.{second}).start()
        anyshmem.{first}
    """
    status, output = mock_jobs.run(2, START + program)
    first, second = (call.partition("(")[0] for call in (first, second))
    calls = rf"{first} at \S+/program.py:9 and {second} at \S+/program.py:8;"
    assert status == 1 and re.search(f"two threads of PE 0 called collectives.* {calls}", output)


def test_three_threads_that_reduce_on_one_team_fail_the_job(jobs):
    program = """
        def reduce():
            together.wait()
            for _ in range(1000):
                anyshmem.all_reduce(word)
        together = threading.Barrier(3)
        for _ in range(2):
            threading.Thread(target=reduce).start()
        reduce()
    """
    status, output = jobs.run(2, START + program)
    assert status == 1 and re.search(
        r"at once, all_reduce at \S+:9 and all_reduce at \S+:9", output
    )


def test_threads_with_a_team_each_get_their_own_sums(mock_jobs):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        def reduce(value, team):
            sums = [numpy.full(64, value) for _ in range(300)]
            for array in sums:
                anyshmem.all_reduce(array, team=team)
            return numpy.unique(sums).tolist()
        teams = [anyshmem.world().split_strided(0, 1, 2) for _ in range(3)]
        assert list(ThreadPoolExecutor(3).map(reduce, [1, 10, 100], teams)) == [[2], [20], [200]]
    """
    assert mock_jobs.run(2, START + program)[0] == 0


@pytest.mark.parametrize(
    "call", ["anyshmem.zeros_array(4)", "anyshmem.free(spare)", "anyshmem.world().split_2d(1)"]
)
def test_a_thread_communicates_while_another_allocates(jobs, call):
    """PE 1 allocates only after it has heard from PE 0's second thread."""
    program = f"""
        spare = anyshmem.zeros_array(4)
        def communicate():
            anyshmem.all_reduce(word)
            anyshmem.synchronize()
            print("reduced")
        (threading.Timer(0.5, communicate).start if me == 0 else communicate)()
        {call}
    """
    status, output = jobs.run(2, START + program)
    assert (status, output.count("reduced")) == (0, 2)


@pytest.mark.parametrize("ending", ["pass", "anyshmem.finalize()", "me or anyshmem.finalize()"])
@pytest.mark.parametrize("waiters", [(1,), (0, 1)])
def test_a_daemon_thread_in_a_wait_does_not_hold_up_the_end(jobs, waiters, ending):
    program = f"""
        import contextlib
        def listen():
            with contextlib.suppress(anyshmem.ShmemError):
                anyshmem.wait_until(word, "==", 1)
                anyshmem.synchronize()
                print("woken")
        if me in {waiters}:
            threading.Thread(target=listen, daemon=True).start()
        time.sleep(0.5 + me)
        {ending}
    """
    start = time.monotonic()
    status, output = jobs.run(2, START + program)
    assert status == 0 and not re.search(r"woken|Traceback|anyshmem(?!: 2 PEs share)", output)
    assert time.monotonic() - start < 90


# `stay` never returns, and is nearly always in PyTorch's C++, about to ask for the GIL.
STAY = """
import logging, os, sys, threading, time, anyshmem, anyshmem.mock, pytest, torch
has_begun, square = threading.Event(), torch.ones(200, 200)
def stay(*arguments, **options):
    has_begun.set()
    with torch._C._DisableTorchDispatch():
        while True:
            square @ square
class Lingering:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
sys.modules["lingering"] = Lingering()
"""
STAYERS = {
    "a program's daemon in a call": """
anyshmem.init()
class Slow:
    __dlpack__ = stay
threading.Thread(target=anyshmem.all_reduce, args=[Slow()], daemon=True).start()
""",
    "a warning's filter": """
logging.getLogger("anyshmem").addFilter(stay)
os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="2", SHMEM_TIMEOUT="2")
pytest.raises(anyshmem.ShmemError, anyshmem.init)
""",
    "a checked PE and its thread": """
def never_end():
    threading.Thread(target=stay).start()
    stay()
pytest.raises(anyshmem.mock.Report, anyshmem.mock.run, 1, never_end, wall_limit=0.2)
""",
}


@pytest.mark.parametrize("stayer", STAYERS)
def test_a_thread_that_outlives_the_interpreter_does_not_crash_the_exit(mock_jobs, stayer):
    """The interpreter ends it wherever it next asks for the GIL."""
    script = mock_jobs.script(STAY + STAYERS[stayer] + "assert has_begun.wait(60)")
    status, output = mock_jobs.finish(mock_jobs.start(sys.executable, script))
    assert status == 0 and not re.sub(r"anyshmem: waiting for .*\n", "", output)


def test_a_futures_callback_that_outlives_the_interpreter_does_not_crash_the_exit(mock_jobs):
    program = """
import torch.distributed as dist
dist.init_process_group("anyshmem")
peer = 1 - dist.get_rank()
dist.irecv(torch.ones(1), peer).get_future().then(stay)
dist.barrier()
dist.send(torch.ones(1), peer)
assert has_begun.wait(60)
"""
    assert mock_jobs.run(2, STAY + program) == (0, "")
