"""Functional collectives, eagerly and compiled."""

import anyshmem
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import data, same

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def each_functional(x, group):
    size = group.size()
    return [
        functional.all_reduce(x, "avg", group) * size,
        functional.broadcast(x, 1, group) + 0,
        functional.all_gather_tensor(x, 0, group) + 0,
        functional.reduce_scatter_tensor(x, "sum", 0, group) + 0,
        functional.all_to_all_single(x, None, None, group) + 0,
        sum(functional.all_reduce_coalesced([x, x * 0], "max", group)),
    ]


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_functional_collectives(me, n, device, compiler):
    run = each_functional
    if compiler:
        run = torch.compile(run, backend=compiler, fullgraph=True)
    everyone = torch.stack([n * data(rank, n, 4) for rank in range(n)])
    total = everyone.sum(0)
    expected = [total, everyone[1], everyone.flatten(0, 1), total[me : me + 1], everyone[:, me]]
    assert same(run(everyone[me].to(device), dist.group.WORLD), [*expected, everyone.amax(0)])


def test_the_operators_that_only_compilers_and_dtensor_call(me, n, device):
    name, operators = dist.group.WORLD.group_name, torch.ops._c10d_functional
    everyone = [data(rank, 2, n, device=device) for rank in range(n)]
    out = torch.zeros(2 * n, n, device=device)
    operators.all_gather_into_tensor_out(everyone[me], n, name, out=out)
    assert same(operators.wait_tensor(out), torch.cat(everyone))
    column = torch.ops._dtensor.shard_dim_alltoall(everyone[me], 0, 1, name)
    assert same(column, out[:, me : me + 1])


def test_plain_calls_are_traced(n, device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        y = x + 1
        dist.all_reduce(y)
        whole = y.new_empty(dist.get_world_size() * len(y))
        dist.all_gather_into_tensor(whole, y, group=dist.group.WORLD)
        return whole * 2

    for x in torch.zeros(3, device=device), anyshmem.zeros(3):
        assert step(x).tolist() == [2 * n] * 3 * n


def test_a_call_that_breaks_the_graph_is_not_compiled(me, n, device):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(x):
        y = (x + 1).T
        dist.all_reduce(y, async_op=True).wait()
        dist.barrier()
        return y * 2

    assert (step(torch.zeros(2, 3, device=device)) == 2 * n).all() and len(graphs) == 2


def test_a_compiled_graph_can_wait_for_an_eager_call(n, device):
    finish = torch.compile(lambda x: functional.wait_tensor(x) * 2, backend="aot_eager")
    registered = torch._C._distributed_c10d._get_work_registry_size
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(total := torch.ones(4, device=device), async_op=True)
        assert registered() == 1 and finish(total).tolist() == [2 * n] * 4
        dist.all_reduce(total, async_op=True).wait()
        assert registered() == 0 and total.tolist() == [n * n] * 4


def test_a_functional_result_is_waited_for_and_a_dtensor_is_refused(n, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    total = functional.all_reduce(torch.ones(2, device=device), "sum", dist.group.WORLD)
    dist.all_reduce(total)
    assert total.tolist() == [n * n] * 2
    mesh = init_device_mesh(torch.device(device).type, (n,))
    with pytest.raises(ValueError, match="tensor is a DTensor.*to_local"):
        dist.all_reduce(DTensor.from_local(torch.ones(2, device=device), mesh))
