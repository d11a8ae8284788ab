"""Every PE of a job runs these tests, in the same order."""

import os
from pathlib import Path

import anyshmem
import pytest
import torch
import torch.distributed as dist


def pytest_addoption(parser):
    parser.addoption("--start", choices=["launcher", "group", "backend"], default="launcher")


@pytest.fixture(scope="session", autouse=True)
def job(request):
    rank, size = int(os.environ["ANYSHMEM_RANK"]), int(os.environ["ANYSHMEM_N_PES"])
    start, store = request.config.option.start, Path("store").resolve().as_uri()
    dist.init_process_group(
        "anyshmem" if start == "backend" else "gloo", store, rank=rank, world_size=size
    )
    if start != "backend":
        anyshmem.init(**{"group": dist.group.WORLD} if start == "group" else {})
    assert (anyshmem.rank(), anyshmem.n_pes()) == (rank, size)
    assert anyshmem.backend_name() == os.environ["SHMEM_BACKEND"]
    assert (anyshmem.device() == "cpu") == (anyshmem.backend_name() == "mock")
    if anyshmem.device() != "cpu":
        torch.cuda.set_device(anyshmem.device())
    yield
    # After a failure the PEs are out of step, and the exit ends the job instead.
    if not request.session.testsfailed:
        dist.destroy_process_group()
        anyshmem.finalize()


@pytest.fixture
def fresh_compiler():
    """A function that the compiler once gave up on would otherwise never be traced again."""
    torch.compiler.reset()


@pytest.fixture
def me():
    return anyshmem.rank()


@pytest.fixture
def n():
    return anyshmem.n_pes()


@pytest.fixture
def left(me, n):
    return (me - 1) % n


@pytest.fixture
def right(me, n):
    return (me + 1) % n


@pytest.fixture
def device():
    return anyshmem.device()


@pytest.fixture(params=["default stream", "explicit stream"])
def stream(request, device):
    """What a call passes as `stream`. A test synchronizes between its own work and that stream's."""
    if request.param == "default stream":
        return None
    return torch.get_device_module(device).Stream()
