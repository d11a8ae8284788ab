"""Dispatch and combine against the same sums in one process."""

import itertools

import anyshmem
import anyshmem.moe
import pytest
import torch
import torch.utils.checkpoint

EXPERTS, TOP_K, MAX_TOKENS, HIDDEN = 7, 3, 6, 24


def new_exchange(**changes):
    sizes = {"experts": EXPERTS, "top_k": TOP_K, "max_tokens": MAX_TOKENS, "token_bytes": 256}
    return anyshmem.moe.Exchange(**sizes | changes)


@pytest.fixture(scope="module")
def exchange():
    return new_exchange()


def experts_by_rank(n):
    return torch.arange(EXPERTS, device=anyshmem.device()).tensor_split(n)


def batch(seed, rank, dtype=torch.float64, tokens=None):
    random = torch.Generator().manual_seed(100 * seed + rank)
    tokens = (MAX_TOKENS, 0, 4, 1)[(seed + rank) % 4] if tokens is None else tokens
    ids = torch.randint(-1, EXPERTS, (tokens, TOP_K), generator=random)
    x, weights = (torch.randn(tokens, size, generator=random) for size in (HIDDEN, TOP_K))
    return [each.to(anyshmem.device()) for each in (ids, x.to(dtype), weights.to(dtype))]


def expert_layer(exchange, ids, x, weights, gains, in_halves=False):
    if in_halves:
        sent, x = exchange.dispatch_send(ids, x, weights), x * 2
        received = exchange.dispatch_receive(sent)
    else:
        received, x = exchange.dispatch(ids, x, weights), x * 2
    rows, factors = received.payloads
    factors = (factors * gains[received.ids.long()]).where(received.ids >= 0, 0)
    answers = rows.sin() * factors.sum(2, keepdim=True)
    if in_halves:
        return x.cos() + exchange.combine_receive(exchange.combine_send(answers, received))
    return x.cos() + exchange.combine(answers, received)


def reference_layer(ids, x, weights, gains):
    return (x * 2).cos() + x.sin() * (weights * gains[ids]).where(ids >= 0, 0).sum(1, keepdim=True)


def check_two_layers(layer, seed, me, n, tokens=None):
    """They share an exchange, so that the backward pass must restore each one's routes."""
    gains = torch.arange(1.0, EXPERTS + 1, dtype=torch.float64, device=anyshmem.device())

    def run(layer, rank):
        ids, x, weights = batch(seed, rank, tokens=tokens)
        leaves = [each.clone().requires_grad_() for each in (x, weights, gains)]
        y = layer(ids.flip(0), layer(ids, *leaves), *leaves[1:])
        return y, *torch.autograd.grad(y.square().sum(), leaves)

    *found, of_gains = run(layer, me)
    anyshmem.all_reduce(of_gains)
    expected = [run(reference_layer, rank) for rank in range(n)]
    torch.testing.assert_close(found, list(expected[me][:3]))
    torch.testing.assert_close(of_gains, sum(each[3] for each in expected))


@pytest.mark.parametrize("in_halves", [False, True])
def test_results_and_gradients(exchange, in_halves, me, n):
    for seed in range(4):
        check_two_layers(lambda *all: expert_layer(exchange, *all, in_halves), seed, me, n)


def test_a_checkpoint_makes_its_rounds_again(exchange, me, n):
    def layer(*arguments):
        checkpoint = torch.utils.checkpoint.checkpoint
        return checkpoint(expert_layer, exchange, *arguments, use_reentrant=False)

    check_two_layers(layer, 2, me, n)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("in_halves", "backend"), [(False, "aot_eager"), (True, "inductor")])
def test_compiled_results_and_gradients(exchange, in_halves, backend, me, n):
    @torch.compile(fullgraph=True, backend=backend)
    def layer(*arguments):
        return expert_layer(exchange, *arguments, in_halves)

    for seed, tokens in enumerate([5, 5] if in_halves else [5, 3, 4, 0]):
        check_two_layers(layer, seed, me, n, tokens)


@pytest.mark.parametrize("borrow", [False, True])
@torch.inference_mode()
def test_payloads_of_any_kind_arrive_in_their_slots(exchange, borrow, me, n):
    def payloads(rank):
        ids, x, weights = batch(5, rank, torch.float32)
        return ids.int(), x.to(torch.float8_e4m3fn), weights.T.contiguous().T, ids[:, 0] > 2

    received = exchange.dispatch(*payloads(me), borrow=borrow)
    for rank in range(n):
        ids, *sent = payloads(rank)
        ids = ids.where(
            (ids >= exchange.local_experts.start) & (ids < exchange.local_experts.stop), -1
        )
        assert torch.equal(received.ids[rank, : len(ids)], ids)
        assert (received.ids[rank, len(ids) :] == -1).all()
        came = (ids >= 0).any(1)
        for found, expected in zip(received.payloads, sent, strict=True):
            assert (found.dtype, found.shape[2:]) == (expected.dtype, expected.shape[1:])
            found, expected = found[rank, : len(ids)].float(), expected.float()
            assert torch.equal(found[came], expected[came])
            assert borrow or not found[~came].any()


def test_answers_in_place_sum_in_rank_order(exchange, me, n, device):
    def answer(rank):
        return (batch(6, rank, tokens=1)[1] * 100**rank).bfloat16()

    firsts = [int(part[0]) for part in experts_by_rank(n)]
    ids = torch.tensor([(firsts[::-1] + [-1] * TOP_K)[:TOP_K]], device=device)
    received = exchange.dispatch(ids, borrow=True)
    answers = exchange.answers(HIDDEN, torch.bfloat16).copy_(answer(me))
    out = torch.empty_like(answer(me))
    assert exchange.combine(answers, received, out=out) is out
    assert torch.equal(out, sum(answer(rank).float() for rank in range(n)[-TOP_K:]).bfloat16())


@pytest.mark.usefixtures("fresh_compiler")
def test_groups_are_in_order_of_expert(exchange, me):
    def grouped(ids, x, weights):
        received = exchange.dispatch(ids, x, weights, borrow=True)
        groups = anyshmem.moe.Groups(exchange, received)
        rows = groups.gather(received.payloads[0])
        seen = received.ids.clone(), received.payloads[0].clone(), groups.counts, rows
        return exchange.combine(groups.scatter(rows, received.payloads[1]), received), *seen

    ids, x, weights = batch(7, me, tokens=5)
    for call in grouped, torch.compile(grouped, fullgraph=True, backend="aot_eager"):
        y, arrived, slots, counts, rows = call(ids, x, weights)
        parts = [slots[torch.where(arrived == expert)[:2]] for expert in exchange.local_experts]
        assert counts.tolist() == [len(part) for part in parts]
        assert (
            torch.equal(rows[: counts.sum()], torch.cat(parts)) and not rows[counts.sum() :].any()
        )
        torch.testing.assert_close(y, x * weights.where(ids >= 0, 0).sum(1, keepdim=True))


@pytest.mark.usefixtures("fresh_compiler")
def test_layers_with_groups_compile(exchange, me):
    def layers(ids, x, weights):
        for routes in ids, ids.flip(0):
            received = exchange.dispatch(routes, x, weights)
            groups = anyshmem.moe.Groups(exchange, received)
            results = groups.gather(received.payloads[0]).sin()
            x = x + exchange.combine(groups.scatter(results, received.payloads[1]), received)
        return x

    def run(call):
        ids, *leaves = batch(7, me, tokens=3 + me)
        y = call(ids, *[leaf.requires_grad_() for leaf in leaves])
        return y, torch.autograd.grad(y.square().sum(), leaves)

    torch.testing.assert_close(run(torch.compile(layers, fullgraph=True)), run(layers))


@pytest.mark.usefixtures("fresh_compiler")
def test_each_call_of_a_backward_graph_reads_the_one_before(exchange, me, n):
    """Nothing else keeps Inductor from reordering them, whenever that would save memory."""
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(module, inputs):
        graphs.append(module.graph)
        return module

    backend = aot_autograd(fw_compiler=lambda module, inputs: module, bw_compiler=keep)
    layer = torch.compile(lambda *all: expert_layer(exchange, *all), backend=backend)
    check_two_layers(layer, 0, me, n, tokens=3)
    calls = [node for node in graphs[0].nodes if node.name.startswith("with_effects")]
    assert len(calls) == 7
    for earlier, later in itertools.pairwise(calls):
        source = later.args[2]
        while source is not None and source not in calls:
            source = source.args[0]
        assert source is earlier


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compilation_serves_any_number_of_tokens(exchange, me):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def echo(ids, x):
        received = exchange.dispatch(ids, x)
        return exchange.combine(received.payloads[0], received)

    for tokens in 4, 2, 5:
        x = batch(1, me, tokens=tokens)[1]
        with torch.compiler.set_stance("default" if tokens == 4 else "fail_on_recompile"):
            assert torch.equal(echo(x.new_zeros(tokens, TOP_K, dtype=torch.int32), x), x)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_combine_for_another_round_is_refused(exchange, me):
    def overlap(ids, other_ids, x):
        first = exchange.dispatch(ids, x)
        exchange.dispatch(other_ids, x)
        return exchange.combine(first.payloads[0], first)

    ids, x, _ = batch(3, me, tokens=2)
    for call in overlap, torch.compile(overlap, fullgraph=True, backend="aot_eager"):
        with pytest.raises(ValueError, match="another dispatch has come since"):
            call(ids, ids.flip(0), x)
    foreign = new_exchange().dispatch(ids, x)
    with pytest.raises(ValueError, match="another exchange's"):
        exchange.combine(foreign.payloads[0], foreign)
    ids = ids.int()
    with torch.no_grad():
        received = exchange.dispatch(ids, x)
    ids.zero_()
    with pytest.raises(ValueError, match="ids, which have changed"):
        exchange.combine(received.payloads[0].requires_grad_(), received)


def test_a_backward_pass_never_reads_what_was_borrowed_too_late(exchange, me, device):
    ids, x, _ = batch(8, me, tokens=2)
    gain = torch.ones((), dtype=x.dtype, device=device, requires_grad=True)
    loss = (exchange.dispatch(ids, x, borrow=True).payloads[0] * gain).sum()
    exchange.dispatch(ids, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_all_members_refuse_changes_nothing(exchange, me, n):
    ids, x, weights = batch(9, me, tokens=MAX_TOKENS)
    stale, received = exchange.dispatch(ids, x), exchange.dispatch(ids, x)
    answers = received.payloads[0]
    for call, words in [
        (lambda: exchange.dispatch(ids.repeat(2, 1)), "12 tokens.* room for 6"),
        (lambda: exchange.dispatch(ids, x, x), "384 bytes.* room for 256"),
        (lambda: exchange.dispatch(ids, *[weights] * 5), "5 payloads"),
        (
            lambda: exchange.dispatch(ids, x[1:]),
            r"payload 0 has shape \[5, 24\].* start with \[6\]",
        ),
        (lambda: exchange.dispatch(ids[:, :2]), r"shape \[6, 2\].* \[tokens, 3\]"),
        (lambda: exchange.dispatch(ids.tolist()), "ids must be a tensor, not list"),
        (lambda: exchange.dispatch(ids, x.to("meta")), "payload 0 is on device meta"),
        (lambda: exchange.dispatch(ids, x.to_sparse()), "payload 0 is not dense"),
        (lambda: exchange.dispatch(ids, weights.cfloat().conj()), "lazily conjugated"),
        (
            lambda: exchange.dispatch(ids, x.clone().requires_grad_(), borrow=True),
            "borrowed has none",
        ),
        (
            lambda: exchange.dispatch(ids, x.to(torch.float8_e4m3fn).requires_grad_()),
            "e4m3fn has none",
        ),
        (lambda: exchange.skip_combine(stale), "another dispatch has come since"),
        (lambda: exchange.combine(answers, stale), "another dispatch has come since"),
        (lambda: exchange.combine(answers.long(), received), "torch.int64, but must be float16"),
        (lambda: exchange.combine(answers[0], received), rf"start with \[{n}, 6\]"),
        (lambda: exchange.combine(answers, received, out=x.float()), "out is torch.float32"),
        (lambda: new_exchange(top_k=0), "top_k is 0"),
        (lambda: new_exchange(top_k=65), "top_k is 65.* 1 to 64"),
        (lambda: new_exchange(experts=EXPERTS + me), "experts: 7.* experts: 8"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    expected = x * sum(torch.isin(ids, part).any(1, keepdim=True) for part in experts_by_rank(n))
    torch.testing.assert_close(exchange.combine(answers, received), expected)
