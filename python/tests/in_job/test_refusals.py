"""Every PE makes the same mistake, hears why, and can go on."""

import anyshmem
import pytest
import torch
from anyshmem import all_gather, all_reduce, all_to_all, broadcast, get, put, zeros


def ordinary(*shape):
    return torch.zeros(shape, device=anyshmem.device())


def elsewhere():
    return torch.zeros(4, device="meta" if anyshmem.device() == "cpu" else "cpu")


def signal(count=1):
    return zeros(count, torch.int64)


def overlapping(tensor):
    return tensor[:4], tensor[2:6]


def peers():
    return anyshmem.peer_tensor(zeros(4), (anyshmem.rank() + 1) % anyshmem.n_pes())


MISTAKES = {
    "get: src is not symmetric": lambda: get(zeros(4), peers(), 0),
    "put: dst is not symmetric": lambda: put(ordinary(4), zeros(4), 0),
    "the tensor is not symmetric": lambda: anyshmem.peer_tensor(ordinary(4), 0),
    "free: the tensor is not symmetric": lambda: anyshmem.free(ordinary(4)),
    "put: dst is not contiguous": lambda: put(zeros(8)[::2], zeros(4), 0),
    "all_reduce: dst is not contiguous": lambda: all_reduce(ordinary(3, 4).T),
    "dst is not contiguous": lambda: all_reduce(ordinary(4).to_sparse()),
    "put: src is on device (cpu|meta), but must be on": lambda: put(zeros(4), elsewhere(), 0),
    "all_reduce: dst is on device": lambda: all_reduce(elsewhere()),
    "source has 5 elements, but must have 4": lambda: put(zeros(4), zeros(5), 0),
    "source has 3 elements, but must have 4": lambda: all_reduce(ordinary(4), ordinary(3)),
    "destination has 7 elements": lambda: all_gather(zeros(7), zeros(2)),
    "float32 and src has dtype int32": lambda: get(zeros(4), zeros(4, torch.int32), 0),
    "bool and src has dtype uint8": lambda: all_to_all(zeros(6, torch.bool), zeros(6, torch.uint8)),
    "dst's 5 rows do not divide among": lambda: all_to_all(zeros((5, 6))),
    "dtype bool cannot be reduced": lambda: all_reduce(zeros(4, torch.bool), op="avg"),
    "dtype float8_e8m0fnu cannot be reduced": lambda: all_reduce(zeros(4, torch.float8_e8m0fnu)),
    "xor is not defined for f32": lambda: all_reduce(zeros(4), op="xor"),
    'op is "mean"': lambda: all_reduce(zeros(4), op="mean"),
    "all_reduce: dst and src overlap": lambda: all_reduce(*overlapping(zeros(8))),
    "broadcast: dst and src overlap": lambda: broadcast(*overlapping(ordinary(8)), root=0),
    "requires grad": lambda: all_reduce(ordinary(4).requires_grad_()),
    "resolve_conj": lambda: broadcast(zeros(4, torch.complex64).conj(), root=0),
    "conjugated or negated": lambda: anyshmem.peer_tensor(zeros(4, torch.complex64).conj(), 0),
    "does not fit 64 bits": lambda: broadcast(zeros(4), root=1 << 70),
    "no rank 9 among": lambda: put(zeros(4), zeros(4), 9),
    "root: there is no rank 8 among": lambda: broadcast(ordinary(4), root=8),
    "pe is -1": lambda: get(zeros(4), zeros(4), -1),
    "signal has dtype float32": lambda: anyshmem.wait_until(zeros(2), "==", 0),
    "signal has 2 elements": lambda: anyshmem.send_signal(signal(2), "set", 1, 0),
    "the value is -1": lambda: anyshmem.send_signal(signal(), "set", -1, 0),
    'op is "xor"': lambda: anyshmem.send_signal(signal(), "xor", 1, 0),
    'cmp is "="': lambda: anyshmem.wait_until(signal(), "=", 0),
    'dtype "float" is not one of float32': lambda: anyshmem.zeros_array(1, "float"),
    "stride is -1": lambda: anyshmem.world().split_strided(0, -1, 1),
    "do not pick members": lambda: anyshmem.world().split_strided(0, 1, 9),
    "destroy": lambda: anyshmem.world().destroy(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_value_error_names_the_cause(message, n):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
    ones = ordinary(2) + 1
    all_reduce(ones)
    assert ones.tolist() == [n, n]


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match="not list"):
        put([1], [2], 0)
    with pytest.raises(TypeError, match="torch.cuda.Stream or None, not int"):
        anyshmem.quiet(stream=7)
    with pytest.raises(TypeError, match="torch.dtype"):
        zeros(1, "float32")
    with pytest.raises(TypeError, match="dtype must be a name"):
        anyshmem.zeros_array(1, torch.float32)
    with pytest.raises(TypeError, match='op must be a name such as "sum"'):
        all_reduce(zeros(1), op=torch.distributed.ReduceOp.SUM)
    with pytest.raises(TypeError, match="anyshmem.Team or None, not ProcessGroup"):
        anyshmem.barrier(team=torch.distributed.group.WORLD)
    with pytest.raises(TypeError, match="pe must be an integer"):
        anyshmem.peer_tensor(zeros(1), None)


def test_a_wrong_type_on_one_pe_fails_a_host_collective_on_all(me):
    with pytest.raises(TypeError if me == 0 else ValueError):
        zeros(4, "float32" if me == 0 else torch.float32)
    with pytest.raises(TypeError if me == 0 else ValueError):
        anyshmem.world().split_2d("2" if me == 0 else 2)
    assert zeros(4).tolist() == [0] * 4


def test_a_second_init_is_refused():
    with pytest.raises(anyshmem.ShmemError, match="running already"):
        anyshmem.init()
