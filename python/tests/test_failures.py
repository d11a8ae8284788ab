"""How a job ends when something goes wrong. None of these may need the timeout."""

import re
import signal
import sys
import time

import pytest

START = """
        import os, signal, sys, time, anyshmem
        anyshmem.init()
        me, word = anyshmem.rank(), anyshmem.zeros_array(1, "int64")
"""


def test_an_exception_on_one_pe_reaches_the_others(jobs):
    program = """
        if me == 1:
            raise KeyError("no such layer")
        try:
            anyshmem.wait_until(word, "==", 1)
            anyshmem.synchronize()
        except anyshmem.ShmemError as error:
            print("heard:", error)
    """
    status, output = jobs.run(2, START + program)
    assert status == 1
    assert "heard: PE 1 failed: KeyError: 'no such layer'" in output


def test_a_pe_that_exits_with_a_failure_does_not_wait_for_the_others(jobs):
    program = """
        if me == 1:
            sys.exit(3)
        anyshmem.wait_until(word, "==", 1)
        anyshmem.synchronize()
    """
    status, output = jobs.run(2, START + program)
    assert status == 3 and "PE 1 failed: it exited with status 3" in output


def test_an_exception_that_was_handled_does_not_fail_the_job(jobs):
    """pytest leaves one here after an expected failure."""
    assert jobs.run(2, START + "        sys.last_value = KeyError()")[0] == 0


@pytest.mark.parametrize("wrong", ["op=None", "stream=7", "src=[1.0]"])
def test_a_wrong_type_on_one_pe_never_pairs_two_different_calls(mock_jobs, wrong):
    program = f"""
        import numpy
        if me == 1:
            try:
                anyshmem.all_reduce(numpy.ones(2), {wrong})
            except TypeError:
                pass
        anyshmem.all_reduce(numpy.ones(2))
        print("got a sum")
    """
    status, output = mock_jobs.run(2, START + program)
    assert status == 1 and "were refused" in output and "got a sum" not in output


@pytest.mark.parametrize("wrong", ["residual=x[:1]", "residual=None", "eps='1'", "weight_bias=2"])
def test_a_norm_refused_on_one_pe_never_pairs_two_different_calls(mock_jobs, wrong):
    program = f"""
        import contextlib, numpy
        x = numpy.ones((2, 4), "float32")
        right = dict(residual=x + 1, weight=x[0] + 1)
        if me == 1:
            with contextlib.suppress(TypeError, ValueError):
                anyshmem.all_reduce_rms_norm(x, **right | dict({wrong}))
        anyshmem.all_reduce_rms_norm(x, **right)
        print("got a norm")
    """
    status, output = mock_jobs.run(2, START + program)
    assert status == 1 and "were refused" in output and "got a norm" not in output


def test_the_watchdog_ends_a_pe_that_makes_no_call(mock_jobs):
    program = """
        if me == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(100)
    """
    status, output = mock_jobs.run(2, START + program)
    assert status == 128 + signal.SIGKILL
    assert "the watchdog ends PE 0: PE 1 failed" in output


@pytest.mark.gpu
def test_the_watchdog_ends_a_job_whose_stream_has_failed(gpu_jobs):
    program = """
        (anyshmem.barrier if me == 0 else lambda: anyshmem.all_reduce(word))()
        time.sleep(100)
    """
    status, output = gpu_jobs.run(2, START + program)
    assert status == 1
    assert "the watchdog ends PE" in output and "different collectives" in output


def test_without_the_watchdog_the_next_call_raises(mock_jobs):
    program = """
        import os, time, anyshmem
        anyshmem.init(watchdog=False)
        if anyshmem.rank() == 1:
            raise KeyError
        for _ in range(20):
            time.sleep(1.5)
            anyshmem.quiet()
    """
    script = mock_jobs.script(program)
    place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "SHMEM_JOB_ID": str(script)}
    pes = [mock_jobs.start(sys.executable, script, RANK=r, LOCAL_RANK=r, **place) for r in "01"]
    (_, output), _ = (mock_jobs.finish(pe) for pe in pes)
    assert "ShmemError: PE 1 failed: KeyError" in output and "watchdog ends" not in output


def test_a_collective_refused_on_one_pe_fails_the_other(mock_jobs):
    program = """
        import numpy
        try:
            anyshmem.all_reduce(numpy.zeros(8)[:: me + 1])
        except (ValueError, anyshmem.ShmemError) as error:
            print(f"PE {me} heard:", error)
    """
    _, output = mock_jobs.run(2, START + program)
    # PE 0 sees the mismatch itself, unless PE 1 has reported it first.
    assert re.search(
        "PE 0 heard: (PE 1 failed: )?the members .* arguments that were refused", output
    )
    assert "PE 1 heard: all_reduce: dst is not contiguous" in output


def test_a_pe_that_exits_early_fails_the_job(mock_jobs):
    status, output = mock_jobs.run(2, START + "        me or anyshmem.barrier()")
    assert status == 1 and "different collectives" in output


WAITS = ['wait_until(word, "==", 1)', "zeros_array(1)", "barrier()", "recv(word, 1)"]


@pytest.mark.parametrize("call", WAITS)
def test_ctrl_c_interrupts_a_wait(jobs, call):
    program = f"""
        import threading
        if me == 1:
            time.sleep(100)
        # The timer's thread can run only if the wait has released the GIL.
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        anyshmem.{call}
        anyshmem.synchronize()
    """
    start = time.monotonic()
    status, output = jobs.run(2, START + program)
    assert status != 0 and time.monotonic() - start < 90
    assert "\nKeyboardInterrupt" in output and "the watchdog ends PE 1: PE 0 failed" in output


def test_ctrl_c_interrupts_a_start_from_a_unique_id(jobs):
    program = """
        import os, signal, threading, anyshmem
        unique_id = anyshmem.unique_id()
        threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
        anyshmem.init(unique_id=unique_id, rank=0, n_pes=2)
    """
    start = time.monotonic()
    status, output = jobs.run(1, program)
    assert status != 0 and time.monotonic() - start < 90 and "\nKeyboardInterrupt" in output


def test_a_signal_handler_runs_during_a_wait_which_then_goes_on(mock_jobs):
    program = """
        import pytest
        def handle(*_):
            for call in lambda: anyshmem.zeros_array(1), lambda: anyshmem.send(word, 1):
                with pytest.raises(anyshmem.ShmemError, match="a signal handler has interrupted"):
                    call()
            anyshmem.send_signal(word, "set", 1, 1)

        if me == 0:
            signal.signal(signal.SIGALRM, handle)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        else:
            anyshmem.wait_until(word, "==", 1)
        anyshmem.barrier()
    """
    assert mock_jobs.run(2, START + program) == (0, "")
