"""Faults in programs that use the package's own calls."""

import threading

import anyshmem
import torch
from faults import fault, gpu, ring, signals


@fault(n_pes=3)
def signal_overtakes_its_data(fixed):
    me, _, left, right = ring()
    inbox, arrived = anyshmem.zeros(8), signals()
    anyshmem.put(inbox, torch.full((8,), float(me)), right)  # <-
    if fixed:
        anyshmem.fence()
    anyshmem.send_signal(arrived, "set", 1, right)
    anyshmem.wait_until(arrived, "==", 1)
    total = inbox.sum()  # <-
    assert total == 8 * left


@fault(n_pes=3)
def sync_is_taken_for_a_barrier(fixed):
    me, n, _, _ = ring()
    table = anyshmem.zeros((n, 4))
    for pe in range(n):
        if pe != me:
            anyshmem.put(table[me], torch.full((4,), me + 1.0), pe)  # <-
    anyshmem.barrier() if fixed else anyshmem.sync()
    rows = table.tolist()  # <-
    assert [row[0] for row in rows] == [(pe + 1) * (pe != me) for pe in range(n)]


@fault()
def initial_values_meet_an_early_put(fixed):
    _, _, _, right = ring()
    grid = anyshmem.zeros(6)
    grid.fill_(-1)  # <-
    if fixed:
        anyshmem.barrier()
    anyshmem.put(grid[:1], torch.ones(1), right)  # <-
    anyshmem.barrier()
    assert grid.tolist() == [1, -1, -1, -1, -1, -1]


@fault()
def halo_is_overwritten_before_it_is_used(fixed):
    me, _, left, right = ring()
    halos, arrived = anyshmem.zeros((2, 4)), signals(2)
    total = torch.zeros(4)
    for step in range(4):
        side = step % 2 if fixed else 0
        edge, signal = torch.full((4,), float(me + step)), arrived[side : side + 1]
        anyshmem.put_signal(halos[side], edge, signal, "set", step + 1, right)  # <-
        anyshmem.wait_until(signal, ">=", step + 1)
        total += halos[side]  # <-
        anyshmem.quiet()
    assert total[0] == 4 * left + 6


@fault()
def chunks_share_one_counter(fixed):
    _, _, _, right = ring()
    inbox, arrived, total = anyshmem.zeros((2, 4)), signals(), 0
    for chunk in range(2):
        anyshmem.put_signal(inbox[chunk], torch.ones(4), arrived, "add", 1, right)  # <-
        if fixed:
            anyshmem.fence()
    for chunk in range(2):
        anyshmem.wait_until(arrived, ">=", chunk + 1)
        total = total + inbox[chunk]  # <-
    assert total.tolist() == [2] * 4


@fault()
def signal_is_reset_with_no_barrier(fixed):
    _, _, _, right = ring()
    ready = signals()
    for _ in range(2):
        anyshmem.send_signal(ready, "set", 1, right)  # <-
        anyshmem.wait_until(ready, "==", 1)
        ready.zero_()  # <-
        anyshmem.barrier() if fixed else anyshmem.quiet()


@fault(n_pes=3)
def one_shot_all_reduce_reads_too_soon(fixed):
    me, n, _, _ = ring()
    mine = anyshmem.zeros(16)
    mine.copy_(torch.arange(16) + me)  # <-
    if fixed:
        anyshmem.barrier()
    parts = torch.stack([anyshmem.peer_tensor(mine, pe) for pe in range(n)])  # <-
    assert parts.sum(0)[0] == sum(range(n))


@fault()
def staging_buffer_is_reused_while_peers_read_it(fixed):
    me, _, _, right = ring()
    staging = anyshmem.zeros(4)
    for layer in range(2):
        torch.full((4,), 10.0 * layer + me, out=staging)  # <-
        anyshmem.barrier()
        seen = anyshmem.peer_tensor(staging, right).clone()  # <-
        if fixed:
            anyshmem.barrier()
    assert seen[0] == 10 + right


@fault()
def columns_overlap_by_one(fixed):
    me, _, _, _ = ring()
    matrix = anyshmem.zeros((4, 8))
    width = 4 if fixed else 5
    anyshmem.peer_tensor(matrix, 0).t()[4 * me : 4 * me + width] = me + 1  # <-
    anyshmem.barrier()
    assert me or matrix[0].tolist() == [1] * 4 + [2] * 4


@fault()
def tokens_are_scattered_to_the_same_slot(fixed):
    me, _, _, _ = ring()
    slots = anyshmem.zeros((6, 4))
    chosen = torch.tensor([me, me + 2, me + 4 if fixed else 4])
    anyshmem.peer_tensor(slots, 0)[chosen] = torch.ones(3, 4)  # <-
    anyshmem.barrier()
    assert me or slots.sum() == 24


@fault()
def embedding_row_is_read_during_its_update(fixed):
    table = anyshmem.zeros((8, 4))
    if anyshmem.rank() == 0:
        table.index_add_(0, torch.tensor([1, 5]), torch.ones(2, 4))  # <-
    else:
        ids, theirs = torch.tensor([0, 6 if fixed else 5]), anyshmem.peer_tensor(table, 0)
        rows = torch.nn.functional.embedding(ids, theirs)  # <-
        assert rows.sum() == 0


@fault(n_pes=3)
def counter_is_updated_by_get_and_put(fixed):
    _, n, _, _ = ring()
    counter, value = signals(), torch.zeros(1, dtype=torch.int64)
    if fixed:
        anyshmem.atomic(counter, "add", 1, 0)
    else:
        anyshmem.get(value, counter, 0)  # <-
        anyshmem.put(counter, value + 1, 0)  # <-
    anyshmem.barrier()
    assert anyshmem.rank() or counter.item() == n


@fault()
def flag_is_polled_with_item(fixed):
    flag = signals()
    if anyshmem.rank() == 0:
        anyshmem.send_signal(flag, "set", 1, 1)  # <-
        return
    if fixed:
        anyshmem.wait_until(flag, "!=", 0)
    while flag.item() == 0:  # <-
        pass


@fault()
def side_stream_reduces_before_the_product_is_there(fixed):
    side = gpu().Stream()
    y = torch.ones(4, 4) @ torch.ones(4, 4)  # <-
    if fixed:
        side.wait_stream(gpu().current_stream())
    anyshmem.all_reduce(y, stream=side)  # <-
    side.synchronize()
    assert y[0, 0] == 8


@fault()
def prefetched_weights_are_used_with_no_event(fixed):
    me, n, _, _ = ring()
    side, fetched = gpu().Stream(), gpu().Event()
    with gpu().stream(side):
        weights = torch.empty(n * 2, 4)
        anyshmem.all_gather(weights, torch.full((2, 4), me + 1.0))  # <-
        fetched.record()
    if fixed:
        fetched.wait()
    y = torch.nn.functional.linear(torch.ones(4), weights)  # <-
    assert y.tolist() == [4, 4, 8, 8]


@fault()
def event_is_taken_to_land_a_put(fixed):
    _, _, _, right = ring()
    inbox, arrived, side = anyshmem.zeros(4), signals(), gpu().Stream()
    with gpu().stream(side):
        anyshmem.put(inbox, torch.ones(4), right)  # <-
        if fixed:
            anyshmem.quiet()
    gpu().current_stream().wait_stream(side)
    anyshmem.send_signal(arrived, "set", 1, right)
    anyshmem.wait_until(arrived, "==", 1)
    values = inbox.cpu().numpy()  # <-
    assert values.sum() == 4


@fault()
def receiver_stream_is_queued_first_and_waits_for_too_little(fixed):
    _, _, _, right = ring()
    inbox, arrived, receiver = anyshmem.zeros((2, 4)), signals(), gpu().Stream()
    with gpu().stream(receiver):
        anyshmem.wait_until(arrived, ">=", 2 if fixed else 1)
        doubled = inbox * 2  # <-
        total = doubled.sum()
    for row in inbox:
        anyshmem.put_signal(row, torch.ones(4), arrived, "add", 1, right)  # <-
    receiver.synchronize()
    assert total == 16


@fault()
def backward_pass_reads_a_saved_inbox(fixed):
    _, _, _, right = ring()
    inbox, weight = anyshmem.zeros(4), torch.ones(4, requires_grad=True)
    anyshmem.put(inbox, torch.ones(4), right)
    anyshmem.barrier()
    loss = (weight * (inbox.clone() if fixed else inbox)).sum()
    anyshmem.barrier()
    anyshmem.put(inbox, torch.zeros(4), right)  # <-
    loss.backward()  # <-
    assert weight.grad.sum() == 4


@fault()
def worker_thread_is_not_joined(fixed):
    side, x = gpu().Stream(), torch.ones(4)
    side.wait_stream(gpu().current_stream())

    def reduce():
        anyshmem.all_reduce(x, stream=side)  # <-
        side.synchronize()

    worker = threading.Thread(target=reduce)
    worker.start()
    if fixed:
        worker.join()
    total = x.sum()  # <-
    worker.join()
    assert total == 8


@fault("Mismatch")
def last_batch_is_shorter_on_one_pe(fixed):
    losses = torch.ones(4 if fixed else 4 - anyshmem.rank())
    anyshmem.all_reduce(losses)  # <-
    assert losses[0] == 2


@fault("Deadlock")
def both_wait_before_they_signal(fixed):
    me, _, _, right = ring()
    turn = signals()
    if fixed and me == 0:
        anyshmem.send_signal(turn, "set", 1, right)
    anyshmem.wait_until(turn, "==", 1)  # <-
    if me or not fixed:
        anyshmem.send_signal(turn, "set", 1, right)
