"""A simulated PE has the threads, variables and children that a process would."""

import io
import logging
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyshmem
import numpy
import pytest
import torch
import torch.distributed as dist
from anyshmem.mock import run
from faults import gpu
from test_runs import report_of


def test_threads_of_a_pe_are_ordered_by_a_queue_and_fail_the_run():
    def reduce(x, stream):
        time.sleep(0.002)
        anyshmem.all_reduce(x, stream=stream)
        stream.synchronize()

    def program():
        x = torch.ones(2)
        gpu().synchronize()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(reduce, x, gpu().Stream()).result()
            return x.tolist()

    def failing():
        worker = threading.Thread(target=lambda: 1 / 0)
        worker.start()
        worker.join()

    assert run(2, program, seeds=6) == [[2, 2]] * 2
    assert isinstance(report_of(1, failing).__cause__, ZeroDivisionError)


def test_a_thread_that_outlasts_the_patience_keeps_its_variables():
    def program():
        dist.init_process_group("gloo")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            dist.barrier()
            time.sleep(1.3 if anyshmem.rank() == 0 else 0)
            return dist.get_rank(), os.environ["RANK"]

    assert run(2, program, seeds=2) == [(0, "0"), (1, "1")]


def test_threads_are_joined_at_the_end_and_a_shared_pool_serves_each_pe():
    pool, done = ThreadPoolExecutor(1), []

    def program():
        threading.Thread(target=lambda: done.append((torch.ones(2) + 1).sum().item())).start()
        return pool.submit(anyshmem.rank).result()

    assert run(2, program, seeds=3) == [0, 1]
    assert done == [4] * 6
    assert pool.submit(int).result() == 0


def test_a_tensor_can_be_logged():
    logger, output = logging.Logger("training"), io.StringIO()
    logger.addHandler(logging.StreamHandler(output))

    def program():
        loss = torch.ones(())
        anyshmem.all_reduce(loss)
        logger.info("loss %.1f", loss)

    run(2, program, seeds=4, wall_limit=10)
    assert output.getvalue() == "loss 2.0\n" * 8


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_may_have_workers():
    def program():
        rows = torch.utils.data.TensorDataset(torch.ones(1200))
        batches = torch.utils.data.DataLoader(rows, batch_size=600, num_workers=1, timeout=20)
        return [batch.sum().item() for (batch,) in batches]

    assert run(2, program, seeds=1) == [[600, 600]] * 2


def test_numpy_keeps_its_spare_gaussian():
    def draw():
        numpy.random.seed(anyshmem.rank())
        first = numpy.random.randn()
        anyshmem.barrier()
        anyshmem.synchronize()
        return [first, numpy.random.randn()]

    assert run(2, draw, seeds=2) == [list(numpy.random.RandomState(pe).randn(2)) for pe in (0, 1)]


def test_later_children_do_not_get_a_pes_variables(monkeypatch):
    def program():
        os.environ["ADDED"] = os.environ.pop("REMOVED")

    monkeypatch.setenv("REMOVED", "kept")
    run(2, program, seeds=1)
    assert subprocess.getoutput("echo $ADDED,$REMOVED") == ",kept"


def test_a_function_whose_body_never_runs_does_not_pass():
    async def coroutine():
        pass

    def generator():
        yield

    for function in coroutine, generator:
        assert "ran none of it" in str(report_of(1, function))


def test_autocast_holds_no_lock_between_turns():
    def program():
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        with model.join():
            for _ in range(1 + dist.get_rank()):
                with torch.autocast("cpu"):
                    model(torch.randn(2, 4)).sum().backward()

    assert run(2, program, seeds=16, wall_limit=10) == [None] * 2


def test_cuda_is_refused_by_name():
    for use in lambda: torch.cuda.set_device(0), lambda: torch.ones(1, device="cuda"):
        assert "anyshmem.device()" in str(report_of(1, use))
