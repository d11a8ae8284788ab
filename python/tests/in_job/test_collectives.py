"""Each collective against `torch.distributed` over gloo, on small integers, whose sums are exact."""

import gc
from datetime import timedelta
import itertools

import anyshmem
import pytest
import torch
import torch.distributed as dist

OPS = {
    "sum": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
BITWISE = {"and": dist.ReduceOp.BAND, "or": dist.ReduceOp.BOR, "xor": dist.ReduceOp.BXOR}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


@pytest.fixture(params=["symmetric", "ordinary", "mixed"])
def place(request, me, device):
    """Copies a CPU tensor to the device. Mixed, each member has its own offset or ordinary memory."""
    turns = itertools.count(me)

    def place(values):
        if request.param == "ordinary":
            tensor = values.to(device, copy=True)
        elif request.param == "symmetric":
            tensor = anyshmem.zeros(values.shape, values.dtype).copy_(values)
        else:
            offset, memory = next(turns) % 3, anyshmem.zeros(values.numel() + 2, values.dtype)
            memory = memory.clone() if offset == 1 else memory
            tensor = memory[offset:][: values.numel()].view(values.shape).copy_(values)
        anyshmem.synchronize()
        return tensor

    return place


@pytest.fixture(params=["empty", "small", "larger than the scratch"])
def columns(request, device):
    large = 70_001 if device == "cpu" else 4_200_001
    return {"empty": 0, "small": 5}.get(request.param, large)


def numbers(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(anyshmem.rank())
    return torch.randint(1, 7, shape, generator=generator).to(dtype)


def check(found, expected, stream=None):
    anyshmem.synchronize(stream=stream)
    assert torch.equal(found.cpu(), expected)


def test_broadcast(place, columns, n):
    expected = numbers(columns)
    dst, src = place(expected * 0), place(expected)
    anyshmem.broadcast(dst, src, root=n - 1)
    check(src, expected)
    anyshmem.broadcast(src, root=n - 1)
    dist.broadcast(expected, n - 1)
    check(dst, expected)
    check(src, expected)


def test_all_gather(place, columns, me, n):
    mine, expected = numbers(columns), torch.zeros(n, columns)
    dst, in_place = place(expected), place(expected)
    in_place[me] = mine
    anyshmem.all_gather(dst, place(mine))
    anyshmem.all_gather(in_place, in_place[me])
    dist.all_gather(list(expected), mine)
    check(dst, expected)
    check(in_place, expected)


def test_all_to_all(place, columns, n):
    mine, expected = numbers(n, columns), torch.zeros(n, columns)
    dst, src = place(expected), place(mine)
    anyshmem.all_to_all(dst, src)
    anyshmem.all_to_all(src)
    dist.all_to_all_single(expected, mine)
    check(dst, expected)
    check(src, expected)


def test_reduce_scatter(place, columns, me, n):
    mine, expected = numbers(n, columns), torch.zeros(columns)
    dst, src = place(expected), place(mine)
    anyshmem.reduce_scatter(dst, src)
    anyshmem.reduce_scatter(src[me], src)
    dist.reduce_scatter(expected, list(mine.clone()))
    mine[me] = expected
    check(dst, expected)
    check(src, mine)


def test_all_reduce(place, columns, stream):
    expected = numbers(columns)
    dst, src = place(expected * 0), place(expected)
    anyshmem.all_reduce(dst, src, stream=stream)
    anyshmem.all_reduce(src, stream=stream)
    dist.all_reduce(expected)
    check(dst, expected, stream)
    check(src, expected, stream)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_each_reduction(place, dtype):
    for name, theirs in (OPS if dtype.is_floating_point else OPS | BITWISE).items():
        expected = numbers(333, dtype=dtype)
        tensor = place(expected)
        anyshmem.all_reduce(tensor, op=name)
        dist.all_reduce(expected, theirs)
        check(tensor, expected)


def test_bfloat16_rounds_once(place, me, n):
    tensor = place(torch.tensor([256 if me == 0 else 1], dtype=torch.bfloat16))
    anyshmem.all_reduce(tensor)
    check(tensor, torch.tensor([255.0 + n]).bfloat16())


def test_one_side_symmetric_and_an_odd_offset(me, n, device):
    ordinary = torch.full((9,), me + 1, dtype=torch.float16, device=device)
    symmetric = anyshmem.zeros(9, torch.float16)
    anyshmem.all_reduce(symmetric[3:], ordinary[1:7])
    assert symmetric.tolist() == [0] * 3 + [n * (n + 1) / 2] * 6


def test_one_member_alone_works_in_place(place, me, n):
    src, dst = place(torch.full((7,), me + 1.0)), place(torch.zeros(7))
    anyshmem.all_reduce(*([src] if me == 0 else [dst, src]))
    check(src if me == 0 else dst, torch.full((7,), n * (n + 1) / 2))


def test_teams(place, me, n):
    world = anyshmem.world()
    assert (world.rank, world.size, world.members) == (me, n, tuple(range(n)))
    assert anyshmem.node().members == anyshmem.shared().members == world.members

    (row, column), rest = world.split_2d(2), world.split_strided(1, 1, n - 1)
    assert row.members == tuple(range(n))[me // 2 * 2 :][:2]
    assert column.members == tuple(range(me % 2, n, 2))
    assert (rest is None) == (me == 0)
    for team in row, column, rest:
        sums, copies = place(torch.tensor([1 << me])), place(torch.tensor([me]))
        if team is not None:
            anyshmem.all_reduce(sums, team=team)
            anyshmem.broadcast(copies, root=team.size - 1, team=team)
            anyshmem.barrier(team=team)
            assert sums.item() == sum(1 << pe for pe in team.members)
            assert copies.item() == team.members[-1]
            team.destroy()
            with pytest.raises(ValueError, match="has been destroyed"):
                anyshmem.barrier(team=team)


def test_teams_of_any_members(me, n, device):
    members = (n - 1, 0)
    if me in members:
        pair = anyshmem.team_of(members, timeout=timedelta(minutes=2))
        assert (pair.members, pair.rank, pair.timeout) == (members, members.index(me), 120)
        gathered = torch.zeros(2, dtype=torch.int64, device=device)
        anyshmem.all_gather(gathered, torch.tensor([me], device=device), team=pair)
        assert tuple(gathered.tolist()) == members
        pair.set_timeout(90)
        assert pair.split(me).timeout == 90
        pair.destroy()

    rest = anyshmem.world().split(None if me == 0 else 7, key=-me)
    assert rest is None if me == 0 else rest.members == tuple(range(n - 1, 0, -1))
    assert anyshmem.world().timeout is None


def test_bad_teams_are_refused(me, n):
    for error, words, ranks, timeout in [
        (ValueError, "named twice", [me, me], None),
        (ValueError, "must not be negative", [me, -1], None),
        (ValueError, f"no rank {n}", [me, n], None),
        (TypeError, "must be an integer", [0.5], None),
        (ValueError, "from 1ms to a year", [me], -1),
        (TypeError, "seconds or a timedelta", [me], "1"),
    ]:
        with pytest.raises(error, match=words):
            anyshmem.team_of(ranks, timeout)
    with pytest.raises(TypeError if me == 0 else ValueError, match="colour"):
        anyshmem.world().split("red" if me == 0 else 1)


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_dropped_teams_are_reused(is_in_a_cycle, n, device):
    kept = anyshmem.world().split_strided(0, 1, n)
    gc.disable()
    try:
        for _ in range(300):
            holder = [anyshmem.world().split_strided(0, 1, n)]
            if is_in_a_cycle:
                holder.append(holder)
            total = torch.ones(2, device=device)
            anyshmem.all_reduce(total, team=holder[0])
            anyshmem.all_reduce(total, team=kept)
            assert total.tolist() == [n * n] * 2
    finally:
        gc.enable()


def test_two_streams_share_a_team(place, me, n, device):
    streams = [torch.get_device_module(device).Stream() for _ in range(2)]
    tensors = [place(torch.full((70_001,), float(me + step))) for step in range(8)]
    for step, tensor in enumerate(tensors):
        anyshmem.all_reduce(tensor, stream=streams[step % 2])
    for step, tensor in enumerate(tensors):
        check(tensor, torch.full((70_001,), n * (n - 1) / 2 + n * step), streams[step % 2])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_average_and_a_factor_round_once(place, dtype, me, n):
    wide = torch.promote_types(dtype, torch.float32)
    everyone = torch.randn(n, n, 333, generator=torch.Generator().manual_seed(1)).to(dtype)
    total = sum(everyone.to(wide))
    average, scaled = place(everyone[me]), place(everyone[me, 0])
    anyshmem.reduce_scatter(scaled, average, factor=0.3)
    anyshmem.all_reduce(average, op="avg")
    check(average, (total / torch.full_like(total, n)).to(dtype))
    check(scaled, (total[me] * torch.tensor(0.3, dtype=wide)).to(dtype))


def test_integers_average_toward_zero(place, me):
    tensor = place(torch.tensor([7, -7]) * (me == 0))
    anyshmem.all_reduce(tensor, op="avg")
    check(tensor, torch.tensor([7, -7]).div(anyshmem.n_pes(), rounding_mode="trunc"))


def test_bools_are_reduced_as_logic(place, me):
    for ops, expected in (("sum", "max"), [0, 1, 1]), (("product", "min"), [0, 0, 1]):
        for op in ops:
            tensor = place(torch.tensor([False, me == 0, True]))
            anyshmem.all_reduce(tensor, op=op)
            check(tensor.view(torch.uint8), torch.tensor(expected, dtype=torch.uint8))
    with pytest.raises(ValueError, match="bool cannot be reduced by avg"):
        anyshmem.all_reduce(tensor, op="avg")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_numbers_are_summed(place, dtype, me, n):
    dst, src = place(torch.zeros(1, dtype=dtype)), place((torch.arange(n) + me * 1j).to(dtype))
    anyshmem.reduce_scatter(dst, src)
    check(dst, torch.tensor([n * me + n * (n - 1) / 2 * 1j], dtype=dtype))
    with pytest.raises(ValueError, match="cannot be reduced by max; use sum or avg"):
        anyshmem.all_reduce(src, op="max")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_accumulates_in_float32_and_saturates(place, dtype, stream, me, n):
    largest = torch.finfo(dtype).max
    everyone = torch.tensor([[largest, -largest, 0.5 + pe, 1.25] for pe in range(n)]).to(dtype)
    total = everyone.float().sum(0)
    summed, averaged, rooted = (place(everyone[me]) for _ in range(3))
    anyshmem.reduce_scatter(averaged, place(everyone[me].repeat(n)), op="avg", stream=stream)
    anyshmem.all_reduce(summed, stream=stream)
    anyshmem.reduce(rooted, root=1, op="max", stream=stream)
    results = total.clamp(-largest, largest), total / n, everyone[-1 if me == 1 else me]
    for found, expected in zip((summed, averaged, rooted), results):
        check(found.view(torch.uint8), expected.to(dtype).view(torch.uint8), stream)


def test_reduce(place, columns, me, n):
    mine, expected = numbers(columns), numbers(columns)
    dst, src, in_place = place(mine * 0), place(mine), place(mine)
    anyshmem.reduce(None if me == 0 else dst, src, root=n - 1)
    anyshmem.reduce(in_place, root=0)
    dist.all_reduce(expected)
    check(dst, expected if me == n - 1 else mine * 0)
    check(in_place, expected if me == 0 else mine)
    check(src, mine)


def test_scatter_and_gather(place, columns, me, n):
    everyone = torch.arange(n * columns).view(n, columns)
    dst, src, back = place(everyone[0] * 0), place(everyone), place(everyone * 0)
    anyshmem.scatter(dst, src if me == 1 else None, root=1)
    anyshmem.gather(back if me == 0 else None, dst, root=0)
    check(dst, everyone[me])
    check(back, everyone * (me == 0))
    anyshmem.scatter(back[me], back, root=0)
    anyshmem.gather(back, back[me], root=1)
    check(back, everyone if me < 2 else everyone * (torch.arange(n) == me)[:, None])


def test_uneven_all_gather(place, columns, me, n):
    sizes = [(pe + 2) % 3 for pe in range(n)]
    expected = torch.arange(sum(sizes) * columns).view(sum(sizes), columns)
    mine = expected.split(sizes)[me]
    dst, in_place = place(expected * 0), place(expected * 0)
    anyshmem.all_gather(dst, place(expected).split(sizes)[me], sizes=sizes)
    anyshmem.all_gather(in_place, in_place.split(sizes)[me].copy_(mine), sizes=sizes)
    check(dst, expected)
    check(in_place, expected)


def test_uneven_all_to_all(place, columns, me, n):
    sent, received = [(me + 2 * pe) % 3 for pe in range(n)], [(pe + 2 * me) % 3 for pe in range(n)]
    mine, expected = numbers(sum(sent), columns), torch.zeros(sum(received), columns)
    # Each member allocates the most that any needs.
    dst = place(torch.zeros(2 * n, columns))[: sum(received)]
    src = place(torch.zeros(2 * n, columns))[: sum(sent)].copy_(mine)
    anyshmem.all_to_all(dst, src, dst_sizes=received, src_sizes=sent)
    dist.all_to_all_single(expected, mine, received, sent)
    check(dst, expected)
    if columns:
        roomy, counts = place(torch.ones(2 * n, columns)), place(torch.zeros(n, dtype=torch.int64))
        anyshmem.all_to_all_v(roomy, counts, src, place(torch.tensor(sent)))
        check(roomy, torch.cat([expected, torch.ones(2 * n - len(expected), columns)]))
        check(counts, torch.tensor(received))


def test_bad_sizes_and_factors_are_named(device, me, n):
    whole, part = torch.zeros(n, 2, device=device), torch.zeros(1, 2, device=device)
    counts = torch.zeros(n, dtype=torch.int64, device=device)
    for words, call in {
        f"must share the {n} rows of dst": lambda: anyshmem.all_gather(whole, part, sizes=[2] * n),
        "one of src_sizes is -1": lambda: anyshmem.all_to_all(whole, part, src_sizes=[-1] * n),
        "the root must pass a source": lambda: anyshmem.scatter(part, root=me),
        "a factor needs": lambda: anyshmem.all_reduce(part, op="max", factor=2),
        "sum times 2.0 is not defined for i64": lambda: anyshmem.all_reduce(counts, factor=2),
        "send_counts has dtype float32": lambda: anyshmem.all_to_all_v(whole, counts, part, part),
        "rows like those of src": lambda: anyshmem.all_to_all_v(whole, counts, part[0], counts),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(TypeError, match="sizes must be a sequence of integers"):
        anyshmem.all_gather(whole, part, sizes=1)
