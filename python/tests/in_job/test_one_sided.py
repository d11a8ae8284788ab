import threading

import anyshmem
import pytest
import torch

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint32),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128),
]


def settle():
    """Waits for the current stream on every PE."""
    anyshmem.barrier()
    anyshmem.synchronize()


def test_ring_put(me, left, right, stream):
    inbox, outbox = anyshmem.zeros(1000), anyshmem.zeros(1000).fill_(me + 1)
    settle()
    anyshmem.put(inbox, outbox, right, stream=stream)
    anyshmem.barrier(stream=stream)
    anyshmem.synchronize(stream=stream)
    assert inbox.tolist() == [left + 1] * 1000


def test_ring_get(me, right, stream):
    inbox, outbox = anyshmem.zeros(1000), anyshmem.zeros(1000).fill_(me + 1)
    settle()
    anyshmem.get(inbox, outbox, right, stream=stream)
    anyshmem.synchronize(stream=stream)
    assert inbox.tolist() == [right + 1] * 1000


def test_a_slice_goes_into_the_same_slice_of_the_peer(me, n, left, right):
    tensor = anyshmem.zeros((n, 7), torch.int16)
    tensor[me] = me + 1
    anyshmem.put(tensor[me, 2:5], tensor[me, 2:5], right)
    anyshmem.barrier()
    expected = torch.zeros(n, 7, dtype=torch.int16)
    expected[me], expected[left, 2:5] = me + 1, left + 1
    assert torch.equal(tensor.cpu(), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves(dtype, me, n, left, right):
    def bits(pe):
        return [(index >> pe) & 1 for index in range(9 * dtype.itemsize)]

    def as_bytes(tensor):
        return tensor.view(torch.uint8)

    inbox, outbox = anyshmem.zeros(9, dtype), anyshmem.zeros(9, dtype)
    assert inbox.dtype == dtype
    as_bytes(outbox).copy_(torch.tensor(bits(me)))
    anyshmem.put(inbox, outbox, right)
    anyshmem.barrier()
    assert as_bytes(inbox).tolist() == bits(left)
    for everyone in anyshmem.zeros((n, 9), dtype), inbox.new_empty((n, 9)):
        anyshmem.all_gather(everyone, outbox)
        assert as_bytes(everyone).tolist() == [bits(pe) for pe in range(n)]


def test_put_with_signal(me, left, right, stream):
    inbox, outbox = anyshmem.zeros(1 << 16), anyshmem.zeros(1 << 16).fill_(me + 1)
    signals = anyshmem.zeros(3, torch.int64)
    settle()
    anyshmem.put_signal(inbox, outbox, signals[1], "set", 7, right, stream=stream)
    anyshmem.wait_until(signals[1], "==", 7, stream=stream)
    anyshmem.synchronize(stream=stream)
    assert inbox.eq(left + 1).all() and signals.tolist() == [0, 7, 0]


def test_signals_add_up_behind_a_fence(me, n):
    gathered, count = anyshmem.zeros(n), anyshmem.zeros(1, torch.uint64)
    mine = anyshmem.zeros(1).fill_(me + 1)
    for pe in range(n):
        anyshmem.put(gathered[me : me + 1], mine, pe)
        anyshmem.fence()
        anyshmem.send_signal(count, "add", 2, pe)
    anyshmem.quiet()
    total = 2 * n
    for cmp, value in (">=", total), (">", 0), ("!=", 0), ("<", total + 1), ("<=", total):
        anyshmem.wait_until(count, cmp, value)
    assert gathered.tolist() == list(range(1, n + 1)) and count.item() == total


def test_one_threads_wait_holds_up_no_other(me, device):
    signal, other = anyshmem.zeros(1, torch.int64), torch.get_device_module(device).Stream()
    sender = threading.Timer(0.2, anyshmem.send_signal, (signal, "set", 3, me), {"stream": other})
    sender.start()
    anyshmem.wait_until(signal, "==", 3)
    anyshmem.synchronize()
    sender.join()
    assert signal.item() == 3


def test_a_source_and_a_gets_destination_may_be_ordinary(me, left, right, device, stream):
    inbox, signal = anyshmem.zeros((2, 70_001)), anyshmem.zeros(1, torch.int64)
    mine, back = torch.arange(70_001.0, device=device) + me, torch.zeros(70_001, device=device)
    settle()
    anyshmem.put(inbox[0], mine, right, stream=stream)
    anyshmem.put_signal(inbox[1], mine, signal, "add", 1, right, stream=stream)
    anyshmem.wait_until(signal, "==", 1, stream=stream)
    anyshmem.barrier(stream=stream)
    anyshmem.get(back, inbox[0], right, stream=stream)
    anyshmem.synchronize(stream=stream)
    assert torch.equal(inbox, (mine - me + left).expand(2, -1)) and torch.equal(back, mine)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64, torch.uint64], ids=str)
def test_atomics(dtype, me, n, right):
    words, old = anyshmem.zeros(5, dtype), anyshmem.zeros(3, dtype)
    anyshmem.atomic(words[0], "or", 1 << me, 0)
    anyshmem.fetch_atomic(old[0], words[1], "add", 1, 0)
    anyshmem.fetch_atomic(old[1], words[2], "set", me + 1, 0, expected=0)
    for op, value in ("set", 0b1100), ("xor", 0b0110), ("and", 0b0011):
        anyshmem.fetch_atomic(old[2], words[3], op, value, right)
    settle()
    everyone = old.new_empty(n, 3)
    anyshmem.all_gather(everyone, old)
    tickets, claims, last = everyone.cpu().long().T.tolist()
    assert sorted(tickets) == list(range(n)) and claims.count(0) == 1 and last == [0b1010] * n
    shared = [2**n - 1, n, claims.index(0) + 1] if me == 0 else [0, 0, 0]
    assert words.tolist() == [*shared, 0b0010, 0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_atomic_min_and_max_are_signed(dtype, me, n):
    words = anyshmem.zeros(2, dtype)
    anyshmem.atomic(words[0], "min", 1 - 2 * me, 0)
    anyshmem.atomic(words[1], "max", 2 * me - 1, 0)
    settle()
    assert words.tolist() == ([min(0, 3 - 2 * n), max(0, 2 * n - 3)] if me == 0 else [0, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_floats_are_added_atomically(dtype, me, n):
    total = anyshmem.zeros(1, dtype)
    for value in 0.25, 2:
        anyshmem.atomic(total, "add", value, 0)
    settle()
    assert total.item() == (2.25 * n if me == 0 else 0)


def test_bad_atomics_are_named(me):
    words = anyshmem.zeros(2, torch.int32)
    for message, (target, op, value), more in [
        ("does not fit int32", (words[0], "add", 1 << 31), {}),
        ("target has 2 elements", (words, "add", 1), {}),
        ("value is 0.5, which does not fit int32", (words[0], "add", 0.5), {}),
        ("target has dtype float16", (words.view(torch.float16)[0], "add", 1), {}),
        ("has no atomic xor", (words.view(torch.float32)[0], "xor", 1), {}),
        ("target is not symmetric", (words[0].clone(), "add", 1), {}),
        ('op is "mul"', (words[0], "mul", 1), {}),
        ("expected needs", (words[0], "add", 1), {"expected": 0}),
    ]:
        with pytest.raises(ValueError, match=message):
            anyshmem.atomic(target, op, value, me, **more)
    anyshmem.atomic(words[1], "add", -3, me)
    anyshmem.quiet()
    assert words.tolist() == [0, -3]
