"""Making, using and destroying groups."""

import itertools
import time
from pathlib import Path

import anyshmem
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def members(group):
    found = [torch.zeros(1, device=anyshmem.device()) for _ in range(group.size())]
    dist.all_gather(found, found[0] + dist.get_rank(), group)
    return torch.cat(found).tolist()


def test_any_ranks_make_a_group_without_the_others(me, n):
    for size in range(1, n + 1):
        for ranks in itertools.combinations(range(n), size):
            group = dist.new_group(list(ranks), group_desc="some")
            if me in ranks:
                assert members(group) == list(ranks)
                assert (dist.get_backend(group), group.group_desc) == ("anyshmem", "some")
            dist.destroy_process_group(group)
    if me > 0:
        group = dist.new_group(list(range(1, n)), use_local_synchronization=True)
        assert members(group) == list(range(1, n))
        dist.destroy_process_group(group)


def test_200_groups_work_at_once_beside_1000_that_are_never_used(n, device):
    """The unused ones are more than there can be teams."""
    unused, used = [dist.new_group() for _ in range(1000)], [dist.new_group() for _ in range(200)]
    totals = torch.arange(200.0, device=device)
    for _ in range(2):
        for index, group in enumerate(used):
            dist.all_reduce(totals[index], group=group, async_op=True).wait()
    assert totals.tolist() == [index * n * n for index in range(200)]
    for group in unused + used:
        dist.destroy_process_group(group)


def test_a_destroyed_group_gives_its_team_back(n):
    kept = []
    for _ in range(300):
        kept.append(dist.new_group())
        assert members(kept[-1]) == list(range(n))
        dist.destroy_process_group(kept[-1])
    with pytest.raises(ValueError, match="has been destroyed"):
        kept[0].allreduce(torch.zeros(1))


def test_asynchronous_first_calls_may_come_in_any_order(me, n, device):
    groups = [dist.new_group() for _ in range(n)]
    totals = [torch.full((4,), index, device=device) for index in range(n)]
    order = [(me + turn) % n for turn in range(n)]
    works = [dist.all_reduce(totals[at], group=groups[at], async_op=True) for at in order]
    assert all([work.wait() for work in works])
    assert [total[0].item() for total in totals] == [index * n for index in range(n)]
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("late_rank_calls_first", [True, False])
def test_pes_may_allocate_while_a_first_call_is_pending(late_rank_calls_first, me, n, device):
    """The late rank completes the group just before its allocations, or between them."""
    group, total = dist.new_group(), torch.ones(4, device=device)
    is_late = me == n - 1
    if is_late:
        time.sleep(0.2)
    for turn in range(20):
        if turn == (is_late and not late_rank_calls_first):
            work = dist.all_reduce(total, group=group, async_op=True)
            time.sleep(0.1 * is_late)
        anyshmem.zeros(1)
    assert work.wait() and total[0].item() == n
    dist.destroy_process_group(group)


def test_the_default_group_can_be_made_again(me, n, device):
    """First with the ranks reversed. On a GPU it has a `device_id`, and so a mesh splits it."""
    options = {} if device == "cpu" else {"device_id": torch.device(device)}
    for turn, rank in enumerate([n - 1 - me, me]):
        dist.destroy_process_group()
        store = Path(f"store-{turn}").resolve().as_uri()
        dist.init_process_group("anyshmem", store, rank=rank, world_size=n, **options)
        mesh = init_device_mesh(torch.device(device).type, (n, 1))
        assert members(dist.group.WORLD) == list(range(n))
        assert members(mesh.get_group(1)) == [rank]
        assert members(dist.new_group()) == list(range(n))


def test_a_split(me, n, device, monkeypatch):
    """PyTorch splits only a group that is bound to an accelerator."""
    if device == "cpu":
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(type(dist.group.WORLD), "bound_device_id", torch.device("cpu", 0))
    group = dist.split_group(split_ranks=[[0, n - 1]])
    monkeypatch.undo()
    assert members(group) == [0, n - 1] if me in (0, n - 1) else group is None
