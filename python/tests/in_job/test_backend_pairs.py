"""Sends and receives through torch.distributed."""

import anyshmem
import pytest
import torch
import torch.distributed as dist
from ranks import Gate, data, same

# More than any buffer on the way holds, so that a send waits for its receive.
LARGE = 3_000_001


@pytest.fixture(params=["default", "new"])
def group(request):
    """In a new one, a pair's first call is the group's first too."""
    group = dist.new_group() if request.param == "new" else None
    yield group
    if group is not None:
        dist.destroy_process_group(group)


def test_only_the_pair_takes_part(group, me, device):
    for dtype in torch.bool, torch.complex64, torch.float8_e5m2, torch.int64:
        for shape in (0,), (1,), (4, 3):
            for place in device, "cpu":
                expected = data(0, *shape, dtype=dtype, device=place)
                if me == 0:
                    dist.send(expected, 1, group)
                elif me == 1:
                    found = data(1, *shape[::-1], dtype=dtype, device=place).t()
                    assert dist.recv(found, 0, group) == 0 and same(found, expected)


def test_a_batch_goes_both_ways_round_a_ring(group, me, left, right, device):
    from_left, from_right = (torch.zeros(LARGE, device=device) for _ in range(2))
    batch = [
        dist.P2POp(dist.isend, data(me, LARGE, device=device), right, group),
        dist.P2POp(dist.isend, -data(me, LARGE, device=device), left, group),
        dist.P2POp(dist.irecv, from_left, left, group),
        dist.P2POp(dist.irecv, from_right, right, group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(from_left.cpu(), data(left, LARGE))
    assert torch.equal(from_right.cpu(), -data(right, LARGE))


@pytest.mark.parametrize("receives_first", [False, True])
def test_single_calls_go_round_a_ring(group, me, left, right, device, receives_first):
    mine, found = data(me, LARGE, device=device), torch.zeros(LARGE, device=device)
    calls = [(dist.isend, mine, right), (dist.irecv, found, left)]
    works = [post(*rest, group) for post, *rest in calls[:: -1 if receives_first else 1]]
    assert all([work.wait() for work in works])
    assert torch.equal(found.cpu(), data(left, LARGE))


def test_messages_keep_their_order_and_their_group(me, device):
    other, values = dist.new_group(), [torch.zeros(1, device=device) for _ in range(4)]
    groups = [None, None, other, other]
    if me == 0:
        sent = [value + index for index, value in enumerate(values)]
        works = [dist.isend(value, 1, group) for value, group in zip(sent, groups)]
    elif me == 1:
        works = [dist.irecv(values[index], 0, groups[index]) for index in (2, 3, 0, 1)]
    if me < 2:
        assert all([work.wait() for work in works])
    assert me != 1 or torch.cat(values).tolist() == [0, 1, 2, 3]
    dist.destroy_process_group(other)


def test_a_waiting_receive_holds_up_no_collective(me, n, device):
    gate, found, total = Gate(), torch.zeros(1, device=device), torch.ones(1, device=device)
    message = total * 7
    work = dist.irecv(found, 1) if me == 0 else None
    dist.all_reduce(total)
    assert total.item() == n
    if me == 0:
        assert not work.is_completed()
        gate.open()
        assert work.wait() and found.item() == 7
    elif me == 1:
        gate.wait()
        dist.send(message, 0)


def test_a_batch_may_send_to_its_own_rank(me, device):
    mine, found = data(me, 5, device=device), torch.zeros(5, device=device)
    batch = [dist.P2POp(dist.irecv, found, me), dist.P2POp(dist.isend, mine, me)]
    assert all([work.wait() for work in dist.batch_isend_irecv(batch)]) and same(found, mine)


def test_a_batchs_messages_may_share_memory(me, left, right, device):
    ring, twice = torch.full((3,), float(me), device=device), torch.zeros(4, device=device)
    batch = [dist.P2POp(dist.isend, ring, right), dist.P2POp(dist.irecv, ring, left)]
    for value, part in (7.0, twice[:3]), (8.0, twice[1:]):
        batch.append(dist.P2POp(dist.isend, torch.full((3,), value, device=device), right))
        batch.append(dist.P2POp(dist.irecv, part, left))
    assert all([work.wait() for work in dist.batch_isend_irecv(batch)])
    assert ring.tolist() == [left] * 3 and twice.tolist() == [7, 8, 8, 8]


def test_objects(me):
    if me == 0:
        dist.send_object_list([{"a": 1}, "b" * 1000], 1)
    elif me == 1:
        assert dist.recv_object_list(found := [None] * 2, 0) == 0
        assert found == [{"a": 1}, "b" * 1000]


def test_bad_arguments_are_named(n, right):
    tensor = torch.zeros(2, device=anyshmem.device())
    with pytest.raises(ValueError, match="src is None"):
        dist.recv(tensor)
    with pytest.raises(ValueError, match=f"dst is rank {n}"):
        dist.isend(tensor, group_dst=n)
    with pytest.raises(ValueError, match="tensor is sparse"):
        dist.isend(tensor.to_sparse(), right)
    with pytest.raises(ValueError, match="send to itself only in a batch"):
        dist.isend(tensor, anyshmem.rank())


def test_a_ring_in_a_coalescing_block_and_as_a_functional_batch(me, left, right, device):
    mine, found = data(me, 5, device=device), torch.zeros(5, device=device)
    with dist._coalescing_manager(device=torch.device(device)):
        dist.irecv(found, left)
        dist.isend(mine, right)
    assert same(found, data(left, 5))
    if torch.__version__ >= "2.13":
        operators, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        batch = ["irecv", "isend"], [right, left], [0, 0], [found, mine]
        results = [operators.wait_tensor(each) for each in operators.batch_p2p_ops(*batch, name)]
        assert same(results[0], data(right, 5))
