"""Data that every rank can work out for every other, and the means to make one rank late."""

import itertools

import pytest
import torch
import torch.distributed as dist

_meetings = itertools.count()


def data(rank, *shape, dtype=torch.float32, device="cpu"):
    """Small whole numbers, so that no sum is rounded."""
    values = torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(rank))
    if dtype.is_complex:
        values = values + 1j * values.flip(0)
    return (values > 3 if dtype is torch.bool else values).to(dtype).to(device)


def same(found, expected):
    if isinstance(found, list):
        assert len(found) == len(expected)
        return all(map(same, found, expected))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return found.tolist() == expected.tolist()


class Gate:
    """Holds ranks back until another opens it, by way of PyTorch's store."""

    def __init__(self):
        self.store, self.key = dist.group.WORLD.get_group_store(), f"gate {next(_meetings)}"

    def open(self):
        self.store.set(self.key, "")

    def wait(self):
        self.store.wait([self.key])


@pytest.fixture(params=["synchronous", "asynchronous"])
def call(request):
    """Makes a call of torch.distributed's in either way, and waits for it."""

    def run(function, *arguments, **options):
        is_async = request.param == "asynchronous"
        work = function(*arguments, **options, async_op=is_async)
        assert work.wait() if is_async else work is None

    return run


@pytest.fixture
def places(device):
    """Where a tensor may be."""
    return list(dict.fromkeys([device, "cpu"]))
