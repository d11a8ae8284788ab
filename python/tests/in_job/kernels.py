"""Triton kernels that between them make every device call."""

import anyshmem.triton as shmem
import triton
import triton.language as tl


@triton.jit
def right():
    return (shmem.my_pe() + 1) % shmem.n_pes()


@shmem.jit
def ring(inbox, outbox, arrived, laps, BLOCK: tl.constexpr):
    """Each program passes its block round the ring, and every PE adds its rank plus one."""
    start, me = tl.program_id(0) * BLOCK, shmem.my_pe()
    offsets, signal = start + tl.arange(0, BLOCK), arrived + tl.program_id(0)
    for lap in range(laps):
        shmem.wait_until(signal, ">=", lap + (me != 0).to(tl.int32))
        tl.store(outbox + offsets, tl.load(inbox + offsets) + me + 1)
        shmem.put_signal(inbox + start, outbox + start, BLOCK, signal, "add", 1, right())
    shmem.wait_until(signal, "==", laps)


@shmem.jit
def meet(arrived, met, target, WAITS: tl.constexpr = True):
    """Each program tells every PE that it has begun, and may wait until `target` of them have."""
    for pe in range(shmem.n_pes()):
        shmem.signal_add(arrived, 1, pe)
    if WAITS:
        shmem.wait_until(arrived, ">=", tl.load(target))
    shmem.quiet()
    tl.atomic_add(met, 1)


@shmem.jit(do_not_specialize=["count"])
def exchange(rows, signals, flag, count):
    """Row 0 is this PE's. Rows 1 and 2 get the right one's, and rows 3 and 4 the left one's."""
    shmem.sync()
    tl.store(flag + 2, tl.load(shmem.peer_ptr(flag + 1, shmem.my_pe())))
    shmem.get(rows + count, rows, count, right())
    shmem.get_nbi(rows + 2 * count, rows, count, right())
    shmem.quiet()
    shmem.put(rows + 3 * count, rows, count, right())
    shmem.fence()
    shmem.signal_add(signals, 5, right())
    shmem.signal_set(signals + 1, 1 << 40, right())
    shmem.put_signal(rows + 4 * count, rows, count, signals + 2, "set", 9, right())
    shmem.wait_until(signals, ">", 0)
    shmem.wait_until(signals, "<=", 6)
    shmem.wait_until(signals, ">=", 4)
    shmem.wait_until(signals + 1, "!=", 0)
    shmem.put(flag, flag + 1, 1, right())
    shmem.quiet()
    shmem.wait_until(flag, "==", 7)
    shmem.wait_until(flag, "<", 8)
    shmem.barrier()
