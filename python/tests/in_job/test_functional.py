"""Results and gradients against one process that holds every member's tensor."""

import gc

import anyshmem
import pytest
import torch
import torch.utils.checkpoint
from anyshmem import functional

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def cases(me, n):
    """Each has a call, and what the members get from it, given all their tensors of 2 * n rows."""
    sizes = [(pe + 1) % 3 for pe in range(n)]
    counts = [[(i + 2 * j) % 3 for j in range(n)] for i in range(n)]
    sent, received = counts[me], [row[me] for row in counts]

    def exchanged(xs, counts):
        parts = [x[: sum(row)].split(row) for x, row in zip(xs, counts)]
        return [torch.cat(column) for column in zip(*parts)]

    return {
        "sum": (functional.all_reduce, lambda xs: [sum(xs)] * n),
        "factor": (
            lambda x: functional.all_reduce(x.T, factor=0.5),
            lambda xs: [sum(xs).T / 2] * n,
        ),
        "reduce_scatter": (
            lambda x: functional.reduce_scatter(x, op="avg"),
            lambda xs: (sum(xs) / n).chunk(n),
        ),
        "all_gather": (functional.all_gather, lambda xs: [torch.cat(xs)] * n),
        "all_gather of a number": (
            lambda x: functional.all_gather(x.sum()),
            lambda xs: [torch.stack([x.sum() for x in xs])] * n,
        ),
        "uneven all_gather": (
            lambda x: functional.all_gather(x[: sizes[me]], sizes=sizes),
            lambda xs: [torch.cat([x[:size] for x, size in zip(xs, sizes)])] * n,
        ),
        "all_to_all": (functional.all_to_all, lambda xs: exchanged(xs, [[2] * n] * n)),
        "uneven all_to_all": (
            lambda x: functional.all_to_all(x[: sum(sent)], dst_sizes=received, src_sizes=sent),
            lambda xs: exchanged(xs, counts),
        ),
        "broadcast": (lambda x: functional.broadcast(x, root=1), lambda xs: [xs[1]] * n),
    }


def inputs(n, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    everyone = torch.randn(n, 2 * n, 3, generator=generator, dtype=torch.float64)
    return everyone.to(device).requires_grad_()


def loss(result, pe):
    return (result * (pe + 1)).sin().sum()


def test_results_and_two_derivatives(me, n, device):
    def derivatives(total, x):
        (first,) = torch.autograd.grad(total, x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    everyone = inputs(n, device)
    x = everyone[me].detach().requires_grad_()
    for name, (ours, model) in cases(me, n).items():
        found, expected = ours(x), model(list(everyone))
        wanted = derivatives(sum(map(loss, expected, range(n))), everyone)
        torch.testing.assert_close(
            {name: (found, *derivatives(loss(found, me), x))},
            {name: (expected[me], *(each[me] for each in wanted))},
        )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_is_compiled_with_no_graph_break(backend, me, n, device):
    # Inductor takes seconds for each.
    calls = [ours for ours, _ in cases(me, n).values()][:: 5 if backend == "inductor" else 1]

    def step(x):
        ignored = functional.all_reduce(x.detach() + 1)
        scale = x.detach() * 2
        anyshmem.all_reduce(scale)
        total = sum(loss(call(x * scale), me) for call in calls)
        return total + ignored.sum() if me == 0 else total

    def gradients(step):
        xs = [inputs(n, device, seed)[me].detach().requires_grad_() for seed in range(2)]
        totals = [step(x) for x in xs]
        return totals, torch.autograd.grad(sum(totals), xs)

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    torch.testing.assert_close(gradients(compiled), gradients(step))


def test_a_checkpoint_has_the_gradient(me, n, device):
    def block(x):
        return functional.all_gather(functional.all_reduce(x.sin()).cos()).sin()

    def step(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum()

    x = inputs(n, device)[me].detach().requires_grad_()
    expected = torch.autograd.grad(block(x).sum(), x)
    for each in step, torch.compile(step, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(torch.autograd.grad((each(x) + each(x)) / 2, x), expected)


def test_a_graph_that_is_given_symmetric_memory_has_gradients(n):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(weight, x):
        return functional.all_reduce(weight * x).sum()

    x = anyshmem.zeros(2).fill_(3)
    weight = torch.ones_like(x, requires_grad=True)
    step(weight, x).backward()
    assert weight.grad.tolist() == [3 * n] * 2


def test_the_backward_pass_keeps_its_team(n, device):
    x = torch.ones(2, device=device, requires_grad=True)
    total = functional.all_reduce(x, team=anyshmem.world().split_strided(0, 1, n)).sum()
    gc.collect()
    alone = anyshmem.world().split(anyshmem.rank())
    total.backward()
    assert x.grad.tolist() == [n] * 2 and alone.size == 1


def test_what_has_no_gradient_or_no_shares_is_refused(n, device):
    x = torch.ones(n + 1, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="'max', which has no gradient"):
        functional.all_reduce(x, op="max")
    with pytest.raises(ValueError, match=f"source has {n + 1} elements"):
        functional.reduce_scatter(x)
