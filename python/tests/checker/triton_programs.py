"""Faults in Triton kernels. The correct twins run on every backend too."""

import anyshmem
import anyshmem.triton as shmem
import torch
import triton
import triton.language as tl
from faults import fault, ring, signals


def ordinary(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=anyshmem.device())


@triton.jit
def right():
    return (shmem.my_pe() + 1) % shmem.n_pes()


@shmem.jit
def shift(out, inbox, outbox, arrived, FIXED: tl.constexpr):
    offsets = tl.arange(0, 16)
    shmem.put(inbox, outbox, 16, right())  # <-
    if FIXED:
        shmem.fence()
    shmem.signal_set(arrived, 1, right())
    shmem.wait_until(arrived, "==", 1)
    tl.store(out + offsets, tl.load(inbox + offsets) * 1.5)  # <-


@fault(n_pes=3, kernels=[shift])
def kernel_signals_with_no_fence(fixed):
    me, _, left, _ = ring()
    inbox, outbox = (anyshmem.zeros(16, torch.bfloat16) for _ in "io")
    outbox.copy_(torch.arange(16) / 7 + me)
    out = ordinary(16, dtype=torch.bfloat16)
    shift[(1,)](out, inbox, outbox, signals(), fixed)
    assert torch.equal(out.cpu(), (torch.arange(16) / 7 + left).bfloat16() * 1.5)


@shmem.jit
def tiles(out, inbox, outbox, arrived, FIXED: tl.constexpr):
    tile = tl.program_id(0)
    offsets = tile * 8 + tl.arange(0, 8)
    signal = arrived + (tile if FIXED else 0)
    shmem.put_signal(inbox + tile * 8, outbox + tile * 8, 8, signal, "add", 1, right())  # <-
    shmem.wait_until(signal, ">=", 1)
    tl.store(out + offsets, tl.load(inbox + offsets))  # <-


@fault(kernels=[tiles])
def tiles_share_one_signal(fixed):
    inbox, outbox, out = anyshmem.zeros(24), anyshmem.zeros(24).fill_(2), ordinary(24)
    tiles[(3,)](out, inbox, outbox, signals(3), fixed)
    assert out.sum() == 48


@shmem.jit
def fetch(out, copy, data, FIXED: tl.constexpr):
    shmem.get_nbi(copy, data, 8, right())  # <-
    if FIXED:
        shmem.quiet()
    tl.store(out, tl.sum(tl.load(copy + tl.arange(0, 8))))  # <-
    shmem.quiet()


@fault(kernels=[fetch])
def get_is_used_before_its_quiet(fixed):
    data, copy, out = anyshmem.zeros(8).fill_(1), anyshmem.zeros(8), ordinary(1)
    anyshmem.barrier()
    fetch[(1,)](out, copy, data, fixed)
    assert out == 8
    anyshmem.barrier()


@shmem.jit
def push(out, inbox, flag, SEM: tl.constexpr):
    offsets = tl.arange(0, 32)
    tl.store(shmem.peer_ptr(inbox, right()) + offsets, offsets)  # <-
    tl.debug_barrier()
    tl.atomic_xchg(shmem.peer_ptr(flag, right()), 1, sem=SEM, scope="sys")
    while tl.atomic_cas(flag, 1, 1, sem="acquire", scope="sys") != 1:
        pass
    tl.debug_barrier()
    tl.store(out + offsets, tl.load(inbox + offsets))  # <-


@fault(kernels=[push])
def flag_is_relaxed(fixed):
    inbox, flag = anyshmem.zeros(32, torch.int32), anyshmem.zeros(1, torch.int32)
    out = ordinary(32, dtype=torch.int32)
    push[(1,)](out, inbox, flag, "release" if fixed else "relaxed")
    assert out.tolist() == list(range(32))


@triton.jit
def translate(pointer, bases, pe):
    offset = pointer.to(tl.int64) - tl.load(bases + shmem.my_pe())
    return (tl.load(bases + pe) + offset).to(pointer.dtype)


@shmem.jit
def accumulate(total, bases, SCOPE: tl.constexpr):
    target = translate(total + tl.arange(0, 4), bases, 0)
    tl.atomic_add(target, shmem.my_pe() + 1.0, scope=SCOPE)  # <-


@fault(n_pes=3, kernels=[accumulate])
def atomics_between_gpus_have_the_default_scope(fixed):
    me, n, _, _ = ring()
    total = anyshmem.zeros(4)
    accumulate[(2,)](total, anyshmem.heap_bases(), "sys" if fixed else "gpu")
    anyshmem.barrier()
    assert me or total.tolist() == [n * (n + 1)] * 4


@shmem.jit
def split_k(out, partials, done, FIXED: tl.constexpr):
    me, count = tl.program_id(0), tl.num_programs(0)
    tl.store(partials + me, me + 1.0)  # <-
    if tl.atomic_add(done, 1, sem="acq_rel" if FIXED else "relaxed") == count - 1:
        tl.store(out, tl.sum(tl.load(partials + tl.arange(0, 4))))  # <-


@fault(n_pes=1, kernels=[split_k])
def last_program_sums_partials_that_it_has_not_acquired(fixed):
    out = ordinary(1)
    split_k[(4,)](out, ordinary(4), ordinary(1, dtype=torch.int32), fixed)
    assert out == 10


@shmem.jit
def scan(sums, ready, FIXED: tl.constexpr):
    me = tl.program_id(0)
    before = 0.0
    if me > 0:
        if FIXED:
            shmem.wait_until(ready + me - 1, "==", 1)
        before = tl.load(sums + me - 1)  # <-
    tl.store(sums + me, before + me)  # <-
    shmem.signal_set(ready + me, 1, shmem.my_pe())


@fault(n_pes=1, kernels=[scan])
def program_does_not_wait_for_the_one_before(fixed):
    sums = ordinary(5)
    scan[(5,)](sums, signals(5), fixed)
    assert sums.tolist() == [0, 1, 3, 6, 10]


@shmem.jit
def pull_and_multiply(out, a, b):
    rows, inner = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for pe in range(shmem.n_pes()):
        theirs = tl.load(shmem.peer_ptr(a, pe) + rows * 16 + inner)  # <-
        total += tl.dot(theirs, tl.load(b + rows * 16 + inner))
    tl.store(out + rows * 16 + inner, total.to(tl.bfloat16))


@fault(kernels=[pull_and_multiply])
def product_pulls_shards_that_pytorch_still_writes(fixed):
    me, n, _, _ = ring()
    a, out = anyshmem.zeros((16, 16), torch.bfloat16), ordinary(16, 16, dtype=torch.bfloat16)
    b = (torch.arange(256).view(16, 16) % 7).to(out)
    a.fill_(me + 0.5)  # <-
    if fixed:
        anyshmem.barrier()
    pull_and_multiply[(1,)](out, a, b)
    assert torch.equal(out[3], (b.float().sum(0) * n * n / 2).bfloat16())
    anyshmem.barrier()


@shmem.jit
def scatter(table, row):
    for pe in range(shmem.n_pes()):
        shmem.put(table + 4 * shmem.my_pe(), row, 4, pe)  # <-


@fault(kernels=[scatter])
def end_of_a_kernel_is_taken_to_land_its_puts(fixed):
    _, n, _, _ = ring()
    table, row = anyshmem.zeros((n, 4)), anyshmem.zeros(4).fill_(1)
    scatter[(1,)](table, row)
    anyshmem.barrier() if fixed else anyshmem.sync()
    total = table.sum()  # <-
    assert total == 4 * n


@shmem.jit
def scale(x, count, FIXED: tl.constexpr):
    offsets = tl.arange(0, 16)
    mask = offsets < (count if FIXED else 16)
    tl.store(x + offsets, 3.0, mask=mask)  # <-


@fault("Failed", kernels=[scale])
def tail_has_no_mask(fixed):
    x = anyshmem.zeros(10)
    scale[(1,)](x, 10, fixed)
    assert x.sum() == 30


@shmem.jit
def greet(arrived, FIXED: tl.constexpr):
    neighbour = right() if FIXED else shmem.my_pe() + 1
    shmem.signal_set(arrived, 1, neighbour)  # <-
    shmem.quiet()


@fault("Failed", kernels=[greet])
def last_pe_has_no_right_neighbour(fixed):
    arrived = signals()
    greet[(1,)](arrived, fixed)
    anyshmem.barrier()
    assert arrived == 1


@shmem.jit
def count_arrivals(arrived, expected):
    shmem.signal_add(arrived, 1, right())
    shmem.wait_until(arrived, ">=", expected)  # <-


@fault("Deadlock", kernels=[count_arrivals])
def wait_counts_elements_for_programs(fixed):
    count_arrivals[(3,)](signals(), 3 if fixed else 24)


@shmem.jit
def count_programs(counter, FIXED: tl.constexpr):
    tl.atomic_add(counter, 1, scope="gpu" if FIXED else "cta")  # <-


@fault(n_pes=1, kernels=[count_programs])
def an_atomic_reaches_only_its_own_program(fixed):
    counter = ordinary(1, dtype=torch.int32)
    count_programs[(4,)](counter, fixed)
    assert counter.item() == 4
