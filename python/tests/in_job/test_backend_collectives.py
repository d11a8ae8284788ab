"""Each collective of torch.distributed, against what one process works out."""

import functools
from datetime import timedelta

import anyshmem
import pytest
import torch
import torch.distributed as dist
from ranks import Gate, call, data, places, same  # noqa: F401
from torch.distributed import ReduceOp

# ruff: noqa: F811
# PyTorch 2.13 has new names for these two, and warns of the old.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMPLEX = [torch.complex64, torch.complex128]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
REDUCTIONS = [
    *((dtype, op) for dtype in [*INTEGERS, torch.bool] for op in FOLDS),
    *((dtype, op) for dtype in FLOATS + FP8 for op in [*list(FOLDS)[:4], ReduceOp.AVG]),
    *((dtype, op) for dtype in COMPLEX for op in [ReduceOp.SUM, ReduceOp.AVG]),
]


def reduced(parts, op):
    dtype = parts[0].dtype
    parts = [part.double() if dtype.is_floating_point else part for part in parts]
    if op == ReduceOp.AVG:
        wide = sum(torch.view_as_real(part) if dtype.is_complex else part for part in parts)
        return (torch.view_as_complex if dtype.is_complex else lambda x: x)(wide / len(parts)).to(
            dtype
        )
    return functools.reduce(FOLDS[op], parts).to(dtype)


def test_reductions_of_every_dtype(call, me, n, device):
    for dtype, op in REDUCTIONS:
        parts = [data(rank, n, 5, dtype=dtype) for rank in range(n)]
        expected = reduced(parts, op)
        total, share = parts[me].to(device, copy=True), data(9, 5, dtype=dtype, device=device)
        call(reduce_scatter_single, share, total.flatten(), op)
        call(dist.all_reduce, total, op)
        assert same(total, expected) and same(share, expected[me]), (dtype, op)

        at_root = parts[me].to(device, copy=True)
        call(dist.reduce, at_root, n - 1, op)
        assert same(at_root, expected if me == n - 1 else parts[me]), (dtype, op)


def test_a_premultiplied_sum(call, me, n, device):
    expected = sum(data(rank, n, 4) for rank in range(n)) / 4
    for factor in 0.25, torch.tensor([0.25], device=device):
        op, total = dist._make_nccl_premul_sum(factor), data(me, n, 4, device=device)
        share = torch.zeros(4, device=device)
        call(reduce_scatter_single, share, total.flatten(), op)
        call(dist.all_reduce, total, op)
        assert same(total, expected) and same(share, expected[me])
    own = dist._make_nccl_premul_sum(torch.tensor([me], device=device).half())
    call(dist.all_reduce, total := torch.ones(2, device=device).half(), own)
    assert total.tolist() == [sum(range(n))] * 2


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.int64, torch.bool, *COMPLEX, *FP8], ids=str
)
def test_moves(call, me, n, places, dtype):
    for place in places:
        for shape in (3, 2), (0,), (1,):
            check_moves(call, me, n, lambda seed: data(seed, *shape, dtype=dtype, device=place))


def test_large_parts(call, me, n, device):
    """On the CPU they are not packed, and pass in many chunks."""

    def make(seed):
        return data(seed, 3, 30_001, device=device)

    check_moves(call, me, n, make)
    call(dist.reduce_scatter, share := make(9), [make(me + to) for to in range(n)])
    assert same(share, sum(map(make, range(me, me + n))))


@pytest.mark.parametrize("count", [3, 70_000])
@pytest.mark.parametrize("shared", [0, -1])
def test_a_tensor_may_be_any_part_of_its_list(me, n, device, count, shared):
    def parts(first, step=1):
        return [data(first + step * rank, count, device=device) for rank in range(n)]

    dist.all_gather(found := parts(me, 0), found[shared])
    assert same(found, parts(0))
    found = parts(me, 0)
    dist.gather(found[shared], found if me == 1 else None, 1)
    assert me != 1 or same(found, parts(0))
    found = parts(0)
    dist.scatter(found[shared], found if me == 1 else None, 1)
    assert same(found[shared], parts(0)[me])
    found = parts(0)
    dist.reduce_scatter(found[shared], found)
    assert same(found[shared], n * parts(0)[me])


def test_tensors_that_are_not_contiguous(call, me, n, places):
    """Each rank has other strides."""
    for place in places:

        def strided(seed):
            values = data(seed, 2, 3, 4, 5, device=place)
            return [
                values.contiguous(memory_format=torch.channels_last),
                values.mT.contiguous().mT,
                torch.stack([values, values], -1)[..., 0],
            ][me % 3]

        check_moves(call, me, n, strided)
        total, share = strided(me), strided(9)
        call(dist.all_reduce, total)
        call(dist.reduce_scatter, share, [strided(me + to) for to in range(n)])
        assert same(total, sum(map(strided, range(n))))
        assert same(share, sum(map(strided, range(me, me + n))))


def check_moves(call, me, n, make):
    everyone, root = [make(rank) for rank in range(n)], n - 1

    def blanks():
        return [make(99) for _ in range(n)]

    call(dist.broadcast, found := make(me), root)
    assert same(found, make(root))
    call(dist.all_gather, found := blanks(), make(me))
    assert same(found, everyone)
    call(all_gather_single, found := torch.cat(blanks()), make(me))
    assert same(found, torch.cat(everyone))
    call(dist.gather, make(me), found := blanks() if me == root else None, root)
    assert me != root or same(found, everyone)
    call(dist.scatter, found := make(99), everyone if me == root else None, root)
    assert same(found, make(me))

    sent, received = [make(n * me + to) for to in range(n)], [make(n * of + me) for of in range(n)]
    call(dist.all_to_all, found := blanks(), sent)
    assert same(found, received)
    call(dist.all_to_all_single, found := torch.cat(blanks()), torch.cat(sent))
    assert same(found, torch.cat(received))


def test_uneven_sizes(call, me, n, device):
    def part(of, to):
        return data(n * of + to, (of + 2 * to) % 4, 3, device=device)

    sent, received = [part(me, to) for to in range(n)], [part(of, me) for of in range(n)]
    call(dist.all_to_all, found := [0 * each for each in received], sent)
    assert same(found, received)
    rows = [[len(each) for each in side] for side in (received, sent)]
    call(dist.all_to_all_single, found := 0 * torch.cat(received), torch.cat(sent), *rows)
    assert same(found, torch.cat(received))

    everyone = [part(rank, 0) for rank in range(n)]
    call(dist.all_gather, found := [0 * each for each in everyone], everyone[me])
    assert same(found, everyone)
    call(dist.reduce_scatter, found := 0 * everyone[me], [each * (me + 1) for each in everyone])
    assert same(found, everyone[me] * sum(range(n + 1)))


def test_large_and_symmetric_tensors_in_place(call, me, n, device):
    count = 700_001
    everyone = [data(rank, n * count, device=device) for rank in range(n)]
    for whole in anyshmem.zeros(n * count), torch.empty(n * count, device=device):
        mine = whole.chunk(n)[me]
        call(dist.all_reduce, whole.copy_(everyone[me]))
        assert torch.equal(whole, sum(everyone))
        call(reduce_scatter_single, mine, whole.copy_(everyone[me]))
        call(all_gather_single, whole, mine)
        assert torch.equal(whole, sum(everyone))


def test_autograd_does_not_see_a_call(call, n, device):
    weight = torch.nn.Parameter(torch.ones((), device=device))
    square = weight * weight
    call(dist.all_reduce, weight)
    square.backward()
    assert weight == n and weight.grad == 2 * n
    with torch.inference_mode():
        transposed = torch.ones(2, 3, device=device).T
        call(dist.all_reduce, transposed)
    assert (transposed == n).all()


def test_a_lazily_conjugated_tensor(call, me, n, device):
    total = data(me, 4, dtype=torch.complex64, device=device).conj()
    dist.group.WORLD.allreduce(total).wait()
    assert same(total, sum(data(rank, 4, dtype=torch.complex64) for rank in range(n)).conj())


def test_objects(me, n):
    dist.all_gather_object(found := [None] * n, {"rank": "x" * me})
    assert found == [{"rank": "x" * rank} for rank in range(n)]
    dist.broadcast_object_list(found := [me, str(me)], src=1)
    assert found == [1, "1"]
    dist.gather_object(me, found := [None] * n if me == 1 else None, dst=1)
    assert me != 1 or found == list(range(n))
    dist.scatter_object_list(found := [None], [[rank] * rank for rank in range(n)], src=0)
    assert found == [[me] * me]


@pytest.mark.parametrize("names_device", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_coalescing(me, n, device, names_device, is_async):
    def coalesced(function, *lists):
        named = torch.device(device) if names_device else None
        with dist._coalescing_manager(device=named, async_ops=is_async) as manager:
            for arguments in zip(*lists):
                function(*arguments)
        manager.wait()

    def tensors(rank, times=1):
        return [data(rank, times * size, device=device) for size in (1, 7, 300)]

    sums = [sum(parts) for parts in zip(*(tensors(rank, n) for rank in range(n)))]
    coalesced(dist.all_reduce, found := tensors(me, n))
    assert same(found, sums)
    coalesced(reduce_scatter_single, found := tensors(9), tensors(me, n))
    assert same(found, [total.chunk(n)[me] for total in sums])
    coalesced(all_gather_single, found := tensors(9, n), tensors(me))
    assert same(found, [torch.cat(parts) for parts in zip(*map(tensors, range(n)))])

    found = [tensors(9) for _ in range(n)]
    dist.group.WORLD.allgather_coalesced(found, tensors(me)).wait()
    assert same(found, [tensors(rank) for rank in range(n)])


def test_an_asynchronous_call_runs_beside_the_program(me, n, places):
    """Rank 0 computes, and lets the others come, while its calls wait for them."""
    for place in places:
        gate, total = Gate(), torch.ones(1000, device=place)
        gathered = torch.zeros(n * 1000, device=place)
        # A GPU waits for its other kernels before it first runs one.
        assert (torch.ones(4, device=place) * 2).sum().item() == 8
        if me != 0:
            gate.wait()
        first = dist.all_reduce(total, async_op=True)
        second = all_gather_single(gathered, torch.full((1000,), 5.0, device=place), async_op=True)
        if me == 0:
            assert (torch.ones(4, device=place) * 2).sum().item() == 8
            # This would take the memory of the dropped input, if nothing kept that.
            torch.full((1000,), 7.0, device=place)
            assert not first.is_completed()
            gate.open()
        while not first.is_completed():
            pass
        assert second.wait() and first.is_success()
        assert (total == n).all() and (gathered == 5).all()


def test_calls_take_effect_in_order_whether_or_not_they_wait(n, places):
    for place in places:
        total = torch.ones(50_000, device=place)
        for _ in range(4):
            dist.all_reduce(total, async_op=True)
            dist.all_reduce(total)
        assert (total == n**8).all()


def test_a_futures_callback_can_wait_for_another_call(me, n, device):
    def again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    work = dist.all_reduce(torch.ones(3, device=device), async_op=True)
    assert work.get_future().then(again).wait().tolist() == [n * (n + 1)] * 3
    assert work.get_future().wait()[0].tolist() == work.result()[0].tolist() == [n] * 3


def test_a_barrier_holds_the_host_and_a_wait_can_time_out(me):
    gate = Gate()
    if me != 0:
        gate.wait()
    work = dist.barrier(async_op=True)
    if me == 0:
        with pytest.raises(anyshmem.ShmemError, match="wait's timeout"):
            work.wait(timedelta(milliseconds=20))
        gate.open()
    assert work.wait() and work.is_completed()


def test_the_groups_own_short_forms(me, n, device):
    group, tensor = dist.group.WORLD, torch.full((2,), me, device=device)
    group.allreduce(tensor, op=ReduceOp.MAX).wait()
    group.broadcast(tensor.add_(me), 1).wait()
    group.allgather(found := [0 * tensor for _ in range(n)], tensor).wait()
    assert torch.cat(found).tolist() == [n] * 2 * n


def test_bad_arguments_are_named_and_leave_the_group_usable(call, n, device):
    def zeros(*shape, **options):
        return torch.zeros(shape, device=device, **options)

    for message, function, *arguments in [
        ("tensor is sparse", dist.all_reduce, zeros(2).to_sparse()),
        ("tensor is on meta", dist.all_reduce, torch.zeros(2, device="meta")),
        ("tensor is expanded", dist.all_reduce, zeros(1).expand(2)),
        ("op is BAND.*float32", dist.all_reduce, zeros(2), ReduceOp.BAND),
        ("op is AVG.*bool", dist.all_reduce, zeros(2, dtype=torch.bool), ReduceOp.AVG),
        (f"src is rank {n}", functools.partial(dist.broadcast, group_src=n), zeros(2)),
        (f"output_tensor has 1 elements.*{2 * n}", all_gather_single, zeros(1), zeros(2)),
        ("output_tensor has dtype", all_gather_single, zeros(n).half(), zeros(1)),
        (f"input has 1 elements.*{n}", reduce_scatter_single, zeros(1), zeros(1)),
        (f"tensor_list has 1 items.*{n}", dist.all_gather, [zeros(1)], zeros(1)),
        (r"tensor_list\[\d\] has 2 elements", dist.all_gather, [zeros(2)] * n, zeros(1)),
        ("rows, which do not divide", dist.all_to_all_single, zeros(n + 1), zeros(n + 1)),
        ("input_split_sizes is", dist.all_to_all_single, zeros(n), zeros(n), [1] * n, [2] * n),
    ]:
        with pytest.raises(ValueError, match=message):
            call(function, *arguments)
        # This also leaves the group idle, when calls take their shortest way.
        call(dist.all_reduce, total := zeros(1) + 1)
        assert total == n
