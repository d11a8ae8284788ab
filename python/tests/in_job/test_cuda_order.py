"""A team's collectives take effect in the order in which the host queued them."""

from functools import partial

import anyshmem
import pytest
import torch

# In cycles, roughly.
MILLISECOND = 2_000_000


@pytest.fixture(params=[256, 1 << 18, 3 << 20])
def count(request):
    return request.param


@pytest.fixture(params=["ordinary", "symmetric"])
def tensors(request, count):
    made = [anyshmem.zeros(count) for _ in range(2)]
    return made if request.param == "symmetric" else [tensor.clone() for tensor in made]


def reduce_on_two_streams(tensors, streams, me, calls=None):
    """Left to the GPU, even and odd PEs would run the two in opposite orders."""
    for index, (stream, tensor) in enumerate(zip(streams, tensors, strict=True)):
        with torch.cuda.stream(stream):
            tensor.fill_(100**index)
            if (index + me) % 2:
                torch.cuda._sleep(MILLISECOND)
            calls[index]() if calls else anyshmem.all_reduce(tensor)


def are_sums(tensors, n):
    torch.cuda.synchronize()
    return all((tensor == n * 100**index).all() for index, tensor in enumerate(tensors))


def test_two_streams_share_a_team(tensors, me, n):
    streams = [torch.cuda.Stream() for _ in tensors]
    torch.cuda.synchronize()
    for _ in range(20):
        reduce_on_two_streams(tensors, streams, me)
        assert are_sums(tensors, n)


@pytest.mark.parametrize("another_capture_between", [False, True])
def test_two_streams_of_one_capture_share_a_team(tensors, another_capture_between, me, n):
    side, *streams = [torch.cuda.Stream() for _ in range(3)]
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def first():
        anyshmem.all_reduce(tensors[0])
        if another_capture_between:
            with torch.cuda.stream(side):
                other.capture_begin(capture_error_mode="relaxed")
                anyshmem.all_reduce(tensors[0])
                other.capture_end()

    mode = "relaxed" if another_capture_between else "global"
    with torch.cuda.graph(graph, capture_error_mode=mode):
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        calls = [first, partial(anyshmem.all_reduce, tensors[1])]
        reduce_on_two_streams(tensors, streams, me, calls)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
    for _ in range(20):
        graph.replay()
        assert are_sums(tensors, n)


@pytest.mark.parametrize("eager", [None, 0, 1])
def test_replays_on_two_streams_share_a_team(tensors, eager, me, n):
    streams, calls = [torch.cuda.Stream() for _ in tensors], []
    for index, tensor in enumerate(tensors):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            anyshmem.all_reduce(tensor)
        calls.append(partial(anyshmem.all_reduce, tensor) if index == eager else graph.replay)
    for _ in range(20):
        reduce_on_two_streams(tensors, streams, me, calls)
        assert are_sums(tensors, n)


def test_graphs_that_were_captured_at_once_share_a_team(tensors, me, n):
    streams = [torch.cuda.Stream() for _ in tensors]
    graphs = [torch.cuda.CUDAGraph() for _ in tensors]
    anyshmem.all_reduce(tensors[0])
    torch.cuda.synchronize()
    steps = (
        lambda graph, _: graph.capture_begin(capture_error_mode="relaxed"),
        lambda _, tensor: anyshmem.all_reduce(tensor),
        lambda graph, _: graph.capture_end(),
    )
    for step in steps:
        for stream, graph, tensor in zip(streams, graphs, tensors, strict=True):
            with torch.cuda.stream(stream):
                step(graph, tensor)
    for _ in range(20):
        reduce_on_two_streams(tensors, streams, me, [graph.replay for graph in graphs])
        assert are_sums(tensors, n)


def test_a_team_can_be_destroyed_while_its_graph_lives(n):
    team, tensor = anyshmem.world().split_strided(0, 1, n), anyshmem.zeros(4).fill_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        anyshmem.all_reduce(tensor, team=team)
    graph.replay()
    team.destroy()
    with pytest.raises(ValueError, match="a team of this graph has been destroyed"):
        graph.replay()
    assert tensor.tolist() == [n] * 4


def test_a_new_stream_does_not_wait_for_later_work_on_the_old_one(n):
    tensor, old, new = anyshmem.zeros(4).fill_(1), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda._sleep(1), torch.cuda.synchronize()
    with torch.cuda.stream(old):
        anyshmem.all_reduce(tensor)
        torch.cuda._sleep(1000 * MILLISECOND)
    anyshmem.all_reduce(tensor, stream=new)
    new.synchronize()
    assert not old.query()
    old.synchronize()
    assert tensor.tolist() == [n * n] * 4


def test_an_allocation_does_not_wait_for_a_waiting_stream(right):
    signal, side = anyshmem.zeros(1, torch.int64), torch.cuda.Stream()
    anyshmem.zeros(1 << 20)
    anyshmem.wait_until(signal, ">=", 1, stream=side)
    large = anyshmem.zeros(1 << 28)
    anyshmem.send_signal(signal, "set", 1, right)
    anyshmem.synchronize(stream=side)
    assert not large.any()
