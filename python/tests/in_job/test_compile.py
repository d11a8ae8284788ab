import anyshmem
import mlp
import pytest
import torch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@torch.no_grad()
def test_a_tensor_parallel_mlp_has_no_graph_break():
    model, x = torch.compile(mlp.Mlp(is_sharded=True), fullgraph=True), mlp.random(3, 8, mlp.WIDTH)
    mlp.check(model(x), x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_collective_is_traced(backend, me, n, device):
    def chain(symmetric, x):
        anyshmem.all_gather(symmetric, x + anyshmem.rank())
        y = symmetric * (anyshmem.rank() + 1)
        anyshmem.all_to_all(y, team=anyshmem.node())
        part = torch.empty_like(x)
        anyshmem.reduce_scatter(part, y + anyshmem.rank(), op="max")
        anyshmem.broadcast(part, root=1)
        anyshmem.all_reduce(symmetric)
        return part + symmetric.sum(0)

    x, eager, traced = torch.arange(4.0, device=device), *(anyshmem.zeros((n, 4)) for _ in "et")
    expected = chain(eager, x)
    found = torch.compile(chain, fullgraph=True, backend=backend)(traced, x)
    assert torch.equal(found, expected) and torch.equal(traced, eager)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_rooted_and_uneven_collectives_are_traced(backend, me, n, device):
    sizes = [pe % 2 + 1 for pe in range(n)]

    def chain(x, counts):
        rooted, part, received = x + me, torch.empty_like(x[0]), torch.empty_like(counts)
        anyshmem.reduce(rooted, root=1, factor=0.5)
        anyshmem.scatter(part, rooted if me == 0 else None, root=0)
        anyshmem.gather(rooted if me == 0 else None, part * 3, root=0)
        joined, mine = x.new_empty(sum(sizes), 4), x.new_empty(n * sizes[me], 4)
        anyshmem.all_gather(joined, rooted[: sizes[me]], sizes=sizes)
        anyshmem.all_to_all(mine, joined, src_sizes=sizes)
        roomy = x.new_ones(n + 1, 4)
        anyshmem.all_to_all_v(roomy, received, mine, counts)
        small = x.to(torch.float8_e5m2)
        anyshmem.all_reduce(small, op="avg")
        return rooted, roomy, received, small.float()

    x = torch.arange(4.0 * n, device=device).view(n, 4)
    counts = torch.ones(n, dtype=torch.int64, device=device)
    found = torch.compile(chain, fullgraph=True, backend=backend)(x, counts)
    torch.testing.assert_close(found, chain(x, counts), rtol=0, atol=0)


def test_a_collective_stays_though_one_pe_ignores_its_result(me, n, device):
    @torch.compile(fullgraph=True)
    def two_sums(x):
        first, second = x + 1, torch.cat([x, x])
        anyshmem.all_reduce(first)
        anyshmem.all_reduce(second)
        return (second, first) if anyshmem.rank() == 0 else (second,)

    found = [part.tolist() for part in two_sums(torch.ones(2, device=device))]
    assert found == [[n] * 4, [2 * n] * 2][: 2 if me == 0 else 1]


def test_rows_that_the_compiler_would_pad_stay_contiguous(n, device):
    def layer(x, weights):
        y = x.relu()
        anyshmem.all_reduce(y)
        return y @ weights

    compiled = torch.compile(layer, fullgraph=True, options={"disable_padding_cpu": False})
    found = compiled(torch.ones(8, 1031, device=device), torch.ones(1031, 4, device=device))
    assert found.tolist() == [[1031 * n] * 4] * 8


def test_one_sided_calls_run_between_graphs(me, left, right):
    @torch.compile(backend="aot_eager")
    def shift(inbox, outbox):
        outbox.add_(me + 1)
        anyshmem.put(inbox, outbox, right)
        anyshmem.barrier()
        return inbox * 2

    assert shift(anyshmem.zeros(3), anyshmem.zeros(3)).tolist() == [2 * left + 2] * 3


def reduced(tensor):
    anyshmem.all_reduce(tensor)
    return tensor + 0


def test_views_with_gaps_are_refused_as_in_eager_code(device):
    with pytest.raises(ValueError, match="dst is not contiguous"):
        torch.compile(reduced, backend="aot_eager")(torch.ones(2, 3, device=device).T)


def test_the_compiler_unwraps_what_eager_code_refuses(me, n, device):
    from torch.testing._internal.two_tensor import TwoTensor

    compiled = torch.compile(reduced, backend="aot_eager")
    pair = compiled(TwoTensor(torch.ones(2, device=device), torch.full((2,), 3.0, device=device)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([n] * 2, [3 * n] * 2)

    def share_conjugate(x):
        anyshmem.broadcast(x.conj(), root=1)
        return x + 0

    mine = torch.full((1,), me * 1j, device=device)
    assert torch.compile(share_conjugate, backend="aot_eager")(mine).item() == 1j


def test_a_compiled_call_is_an_in_place_operation(device):
    compiled = torch.compile(reduced, fullgraph=True, backend="aot_eager")
    for saved in torch.ones(2, device=device), anyshmem.zeros(2):
        loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
        compiled(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_training_is_refused_and_not_silently_wrong():
    model = torch.compile(mlp.Mlp(is_sharded=True), backend="aot_eager")
    with pytest.raises(ValueError, match="requires grad"):
        model(mlp.random(3, 8, mlp.WIDTH))
