"""Trains a small model in each parallel way on four ranks, and compares it with one process's."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import gelu, mse_loss
from torch.nn.parallel import DistributedDataParallel

WIDTH, BLOCKS, ROWS, STEPS = 10, 8, 16, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(gelu(self.up(x)))


def new_model(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(BLOCKS))).to(device)


def train(model, device, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        batch = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        backward(*batch.to(device))
        optimizer.step()


def train_on_share(model, device, index=0, shares=1):
    def backward(x, y):
        mse_loss(model(x.chunk(shares)[index]), y.chunk(shares)[index]).backward()

    train(model, device, backward)


def check(model, device, blocks=range(BLOCKS)):
    untrained, alone = new_model(device), new_model(device)
    train_on_share(alone, device)
    for block in blocks:
        versions = (each[block].parameters() for each in (model, alone, untrained))
        for found, expected, before in zip(*versions, strict=True):
            found = found.full_tensor() if isinstance(found, DTensor) else found
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
            assert (expected - before).abs().max() > 1e-3


def mesh_of(device, **sizes):
    kind = torch.device(device).type
    return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split_tensors(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def shard(model, mesh):
    for module in *model, model:
        fully_shard(module, mesh=mesh)


@pytest.mark.parametrize("options", [{"bucket_cap_mb": 0.002}, {"find_unused_parameters": True}])
def test_ddp(me, n, device, options):
    """All but rank 0 start with other weights."""
    model = new_model(device, seed=me)
    train_on_share(DistributedDataParallel(model, **options), device, me, n)
    check(model, device)


def test_ddp_whose_ranks_have_uneven_numbers_of_batches(me, n, device):
    """Each step's gradient is the mean of the inputs of the ranks that are still training."""
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(device))
    with model.join(divide_by_initial_world_size=False):
        for step in range(me + 1):
            model.zero_grad()
            model(torch.full((1,), float(me), device=device)).backward()
            assert model.module.weight.grad.item() == pytest.approx((step + n - 1) / 2)


@pytest.mark.parametrize("sizes", [{"shard": 4}, {"replicate": 2, "shard": 2}])
def test_fsdp2(me, n, device, sizes):
    shard(model := new_model(device), mesh_of(device, **sizes))
    train_on_share(model, device, me, n)
    check(model, device)


def test_tensor_parallelism(device, n):
    split_tensors(model := new_model(device), mesh_of(device, tensor=n))
    train_on_share(model, device)
    check(model, device)


def test_fsdp2_over_tensor_parallelism_and_a_checkpoint(device):
    mesh = mesh_of(device, data=2, tensor=2)
    model, loaded = new_model(device), new_model(device, seed=1)
    split_tensors(model, mesh["tensor"])
    shard(model, mesh["data"])
    train_on_share(model, device, mesh["data"].get_local_rank(), 2)
    checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
    checkpoint.load(loaded.state_dict(), checkpoint_id="checkpoint")
    check(loaded, device)


@pytest.mark.parametrize("stages_each", [1, 2])
def test_pipeline_parallelism(me, n, device, stages_each):
    model, group, count = new_model(device), dist.new_group(), n * stages_each
    length, mine = BLOCKS // count, range(me, count, n)
    stages = [
        PipelineStage(model[at * length :][:length], at, count, torch.device(device), group=group)
        for at in mine
    ]
    if stages_each == 1:
        schedule = Schedule1F1B(stages[0], 4, mse_loss)
    else:
        schedule = ScheduleInterleaved1F1B(stages, 4, mse_loss)

    def backward(x, y):
        schedule.step(*[x] * (me == 0), target=y if me == n - 1 else None)

    train(model, device, backward)
    check(model, device, [at * length + block for at in mine for block in range(length)])
