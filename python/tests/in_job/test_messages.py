from concurrent.futures import ThreadPoolExecutor

import anyshmem
import pytest
import torch


def of(pe, count, dtype, device):
    return ((torch.arange(count, device=device) + pe) % 5).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("count", [0, 3, 300_001])
def test_a_ring_with_a_message_to_oneself(dtype, count, me, left, right, device):
    mine = of(me, count, dtype, device)
    theirs, own = torch.zeros_like(mine), torch.zeros_like(mine)
    anyshmem.send_recv([(mine, right), (mine, me)], [(own, me), (theirs, left)])
    assert torch.equal(theirs, of(left, count, dtype, device))
    assert torch.equal(own, mine)


def test_peers_are_ranks_in_the_team(me, n, device):
    team, passed = anyshmem.team_of(range(n)[::-1]), anyshmem.zeros(2, torch.int32)
    version = passed._version
    if team.rank > 0:
        anyshmem.recv(passed, team.rank - 1, team=team)
        assert passed._version > version
    assert passed.tolist() == [sum(range(me + 1, n))] * 2
    if team.rank < n - 1:
        anyshmem.send(passed + me, team.rank + 1, team=team)


def test_threads_send_and_receive_beside_a_collective(me, n, left, right, device):
    streams = [torch.get_device_module(device).Stream() for _ in range(2)]
    mine, theirs = of(me, 100_000, torch.int32, device), of(me, 100_000, torch.int32, device)
    total = torch.ones(1, device=device)
    anyshmem.synchronize()
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(anyshmem.send, mine, right, stream=streams[0])
        anyshmem.all_reduce(total)
        anyshmem.recv(theirs, left, stream=streams[1])
        sent.result()
    for stream in streams:
        anyshmem.synchronize(stream=stream)
    assert total.item() == n
    assert torch.equal(theirs, of(left, 100_000, torch.int32, device))


def test_bad_messages_are_refused(me, n, right, device):
    values = torch.zeros(4, 4, device=device)
    for error, words, sends, recvs in [
        (ValueError, f"no rank {n}", [(values, n)], []),
        (ValueError, "recv: source is -1", [], [(values, -1)]),
        (TypeError, "to must be an integer", [(values, "1")], []),
        (ValueError, "send: src .*contiguous", [(values.T, right)], []),
        (ValueError, "overlap", [(values, right)], [(values[1], right)]),
        (ValueError, "1 sends to itself and 0 receives", [(values, me)], []),
    ]:
        with pytest.raises(error, match=words):
            anyshmem.send_recv(sends, recvs)
