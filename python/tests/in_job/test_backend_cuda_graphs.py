"""torch.distributed's calls, captured."""

import anyshmem
import pytest
import torch
import torch.distributed as dist


def test_a_graph_replays_each_kind_of_call(me, n, left, right, device):
    x, gathered = torch.zeros(n, 64, device=device), torch.zeros(n * n, 64, device=device)
    share, received = torch.zeros(1, 64, device=device), torch.zeros(n, 64, device=device)

    def step():
        dist.all_reduce(x)
        work = dist.all_gather_into_tensor(gathered, x, async_op=True)
        dist.reduce_scatter_tensor(share, x, dist.ReduceOp.AVG)
        work.wait()
        batch = [dist.P2POp(dist.isend, x + me, right), dist.P2POp(dist.irecv, received, left)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for value in 1, 2, 3:
        x.fill_(value)
        graph.replay()
        assert (gathered == value * n).all() and (share == value * n).all()
        assert (received == value * n + left).all()


def test_a_groups_first_call_cannot_be_captured(device):
    group, x = dist.new_group(), torch.zeros(4, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(anyshmem.ShmemError, match="captured"):
            dist.all_reduce(x, group=group)
    dist.destroy_process_group(group)
