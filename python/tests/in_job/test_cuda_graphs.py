import anyshmem
import mlp
import norms
import pytest
import torch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@torch.no_grad()
def test_a_compiled_mlp_is_captured():
    model, x = torch.compile(mlp.Mlp(is_sharded=True), fullgraph=True), mlp.random(3, 8, mlp.WIDTH)
    mlp.check(model(x), x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    for seed in range(4, 9):
        x.copy_(mlp.random(seed, 8, mlp.WIDTH))
        graph.replay()
        mlp.check(y, x)


@torch.no_grad()
def test_the_compilers_own_graphs():
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    model = torch.compile(mlp.Mlp(is_sharded=True), fullgraph=True, mode="reduce-overhead")
    for seed in range(5):
        x = mlp.random(seed, 8, mlp.WIDTH)
        mlp.check(model(x), x)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert get_manager(x.device.index).current_node.graph is not None


@torch.no_grad()
def test_the_compilers_own_graphs_around_a_symmetric_workspace(n, device):
    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def step(workspace, x):
        residual = x + 1
        anyshmem.all_reduce(workspace[0].copy_(residual * 2))
        anyshmem.all_reduce(workspace[1].copy_(workspace[0] + 1))
        return workspace[1] + residual

    workspace = anyshmem.zeros((2, 8))
    for value in range(5):
        found = step(workspace, torch.full((8,), float(value), device=device))
        assert found.tolist() == [(2 * (value + 1) * n + 1) * n + value + 1] * 8


@pytest.mark.parametrize("form", ["in place", "per group"])
def test_the_norm_is_captured(form):
    captured, graph = norms.arguments(form, (3, 256)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        anyshmem.all_reduce_rms_norm(**captured)
    for seed in range(1, 4):
        eager = norms.arguments(form, (3, 256), seed=seed)
        for name in "x", "residual", "weight":
            captured[name].copy_(eager[name])
        graph.replay()
        anyshmem.all_reduce_rms_norm(**eager)
        norms.check_same_bits(captured, eager)


def test_symmetric_and_one_sided_calls_are_captured(me, n, left, right):
    inbox, outbox, everyone = anyshmem.zeros(8), anyshmem.zeros(8).fill_(me), anyshmem.zeros((n, 8))
    doomed, graph = anyshmem.zeros(8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outbox += 10
        anyshmem.put(inbox, outbox, right)
        anyshmem.barrier()
        del doomed
        anyshmem.all_gather(everyone, inbox)
        with pytest.raises(anyshmem.ShmemError, match="being captured"):
            anyshmem.zeros(1)
    for replay in range(1, 4):
        graph.replay()
        assert everyone[:, 0].tolist() == [(pe - 1) % n + 10 * replay for pe in range(n)]


def test_rooted_calls_atomics_and_ordinary_puts_are_captured(me, n, left, right, device):
    x, inbox, count = (
        torch.zeros(n, 4, device=device),
        anyshmem.zeros(4),
        anyshmem.zeros(1, torch.int32),
    )
    small, gathered = x[0].to(torch.float8_e4m3fn), torch.zeros_like(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += me + 1
        anyshmem.gather(gathered, x[0], root=0)
        anyshmem.all_reduce(small.copy_(x[0]), op="max")
        anyshmem.put(inbox, x[1], right)
        anyshmem.atomic(count, "add", 1, right)
        anyshmem.barrier()
    for replay in range(1, 4):
        graph.replay()
        assert gathered[:, 0].tolist() == [(pe + 1) * replay * (me == 0) for pe in range(n)]
        assert (small[0].item(), inbox[0].item(), count.item()) == (
            n * replay,
            (left + 1) * replay,
            replay,
        )


def test_gradients_are_captured(n, device):
    from anyshmem import functional

    step = torch.compile(
        lambda x: functional.all_reduce(x * 2).sum(), fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(5):
        x = torch.ones(8, device=device, requires_grad=True)
        step(x).backward()
        assert x.grad.tolist() == [2 * n] * 8
