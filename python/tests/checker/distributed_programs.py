"""Faults in ordinary `torch.distributed` programs."""

import torch
import torch.distributed as dist
from faults import fault, gpu
from torch.distributed import _functional_collectives as functional


def start():
    dist.init_process_group("anyshmem")
    return dist.get_rank(), dist.get_world_size()


@fault()
def optimizer_steps_before_the_gradients_are_reduced(fixed):
    start()
    model = torch.nn.Linear(4, 1, bias=False)
    model(torch.ones(4)).backward()
    work = dist.all_reduce(model.weight.grad, async_op=True)  # <-
    if fixed:
        work.wait()
    with torch.no_grad():
        model.weight.sub_(model.weight.grad, alpha=0.1)  # <-
    work.wait()
    assert model.weight.grad.sum() == 8


@fault()
def only_the_last_bucket_of_two_groups_is_waited_for(fixed):
    start()
    groups, buckets = [dist.new_group(), dist.new_group()], [torch.ones(4), torch.ones(4)]
    works = []
    for group, bucket in zip(groups, buckets):
        works.append(dist.all_reduce(bucket, group=group, async_op=True))  # <-
    for work in works if fixed else works[-1:]:
        work.wait()
    flat = torch.cat(buckets)  # <-
    assert flat.sum() == 16


@fault()
def send_buffer_is_refilled_too_soon(fixed):
    rank, _ = start()
    activations = torch.zeros(4)
    for microbatch in range(2):
        if rank == 0:
            activations.fill_(microbatch)  # <-
            work = dist.isend(activations, 1)  # <-
            if fixed:
                work.wait()
        else:
            dist.recv(activations, 0)
            assert activations[0] == microbatch


@fault(n_pes=3)
def ring_attention_uses_keys_in_flight(fixed):
    rank, size = start()
    keys, incoming = torch.full((2, 2), float(rank)), torch.zeros(2, 2)
    sending = dist.P2POp(dist.isend, keys, (rank + 1) % size)
    receiving = dist.P2POp(dist.irecv, incoming, (rank - 1) % size)
    works = dist.batch_isend_irecv([sending, receiving])  # <-
    for work in works if fixed else ():
        work.wait()
    scores = torch.ones(2, 2) @ incoming  # <-
    assert scores[0, 0] == 2 * ((rank - 1) % size)


@fault()
def work_is_waited_for_on_another_stream(fixed):
    rank, size = start()
    gathered, side = torch.zeros(size), gpu().Stream()
    work = dist.all_gather_into_tensor(gathered, torch.ones(1) * rank, async_op=True)  # <-
    with gpu().stream(None if fixed else side):
        work.wait()
    values = gathered.tolist()  # <-
    assert values == [0, 1]


@fault()
def metric_is_printed_before_its_reduction_ends(fixed):
    start()
    loss = torch.tensor(1.5)
    work = dist.reduce(loss, 0, async_op=True)  # <-
    if fixed:
        work.wait()
    if dist.get_rank() == 0:
        line = f"loss {loss:.1f}"  # <-
        assert line == "loss 3.0"


@fault()
def functional_collective_is_not_waited_for(fixed):
    start()
    name = dist.group.WORLD.group_name
    total = torch.ops._c10d_functional.all_reduce(torch.ones(4), "sum", name)  # <-
    if fixed:
        total = functional.wait_tensor(total)
    halved = total / 2  # <-
    assert halved.sum() == 4


@fault("Mismatch")
def only_rank_zero_reduces_the_metric(fixed):
    rank, _ = start()
    metric, weights = torch.ones(1), torch.ones(8)
    if rank == 0 or fixed:
        dist.all_reduce(metric)  # <-
    dist.broadcast(weights, 0)  # <-


@fault("Mismatch")
def ranks_disagree_on_the_dtype(fixed):
    rank, _ = start()
    count = torch.tensor([1.0 if rank or fixed else 1])
    dist.all_reduce(count)  # <-
    assert count == 2


@fault("Mismatch")
def groups_are_used_in_opposite_orders(fixed):
    rank, _ = start()
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if rank or fixed else groups[::-1]:
        dist.all_reduce(torch.ones(1), group=group)  # <-


@fault("Mismatch")
def all_to_all_sizes_are_not_transposed(fixed):
    rank, _ = start()
    sizes = [[1, 2], [3, 4]]
    expected = [row[rank] for row in sizes] if fixed else sizes[rank]
    received, sent = torch.zeros(sum(expected)), torch.ones(sum(sizes[rank]))
    dist.all_to_all_single(received, sent, expected, sizes[rank])  # <-


@fault("Deadlock")
def both_stages_send_first(fixed):
    rank, _ = start()
    incoming = torch.zeros(2)
    if fixed and rank:
        dist.recv(incoming, 0)
    dist.send(torch.ones(2), 1 - rank)  # <-
    if not (fixed and rank):
        dist.recv(incoming, 1 - rank)  # <-


@fault("Deadlock")
def one_rank_has_a_batch_more(fixed):
    rank, _ = start()
    for _ in range(3 if fixed else 2 + rank):
        dist.all_reduce(torch.ones(4))  # <-
