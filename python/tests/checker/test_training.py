"""Correct programs of PyTorch's own making, which must get no report."""

import inspect

import anyshmem
import pytest
import torch.distributed as dist
from in_job import test_backend_training as training


@pytest.mark.parametrize(
    "name, options",
    [
        ("ddp", {"options": {"bucket_cap_mb": 0.002}}),
        ("fsdp2", {"sizes": {"shard": 2}}),
        ("tensor_parallelism", {}),
        ("pipeline_parallelism", {"stages_each": 1}),
    ],
)
def test_it_trains_as_one_process_does(name, options):
    test = getattr(training, f"test_{name}")

    def train():
        dist.init_process_group("anyshmem")
        known = {"me": dist.get_rank(), "n": 2, "device": "cpu", **options}
        test(*map(known.get, inspect.signature(test).parameters))

    assert anyshmem.mock.run(2, train, seeds=2) == [None] * 2
