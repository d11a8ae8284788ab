"""A call that writes a tensor is an in-place operation to autograd."""

import anyshmem
import pytest
import torch
from anyshmem import rank, zeros


def part(tensor):
    return tensor[: len(tensor) // anyshmem.n_pes()].clone()


def whole(tensor):
    return tensor.repeat(anyshmem.n_pes())


def signal():
    return zeros(1, torch.int64)


COLLECTIVES = {
    "all_reduce": anyshmem.all_reduce,
    "all_reduce of a view": lambda saved: anyshmem.all_reduce(saved[2:4]),
    "all_reduce of a detached tensor": lambda saved: anyshmem.all_reduce(saved.detach()),
    "all_to_all": anyshmem.all_to_all,
    "all_gather": lambda saved: anyshmem.all_gather(saved, part(saved)),
    "reduce_scatter": lambda saved: anyshmem.reduce_scatter(saved, whole(saved)),
    "broadcast": lambda saved: anyshmem.broadcast(saved, saved + 1, root=0),
}
TRANSFERS = {
    "get": lambda saved: anyshmem.get(saved, zeros(6), 0),
    "put to itself": lambda saved: anyshmem.put(saved, zeros(6), rank()),
    "put_signal to itself": lambda saved: anyshmem.put_signal(
        saved, zeros(6), signal(), "set", 1, rank()
    ),
    "a signal to itself": lambda saved: anyshmem.send_signal(
        saved.view(torch.int64)[0], "set", 1, rank()
    ),
}


def gradient_after(call):
    saved = zeros(6).fill_(3)
    weight = torch.ones_like(saved, requires_grad=True)
    loss = (weight * saved).sum()
    call(saved)
    loss.backward()
    return weight.grad.tolist()


@pytest.mark.parametrize("name", COLLECTIVES | TRANSFERS)
def test_overwriting_a_saved_tensor_fails_the_backward_pass(name):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient_after((COLLECTIVES | TRANSFERS)[name])


def test_reading_a_saved_tensor_leaves_the_gradient(right):
    def read(saved):
        anyshmem.all_reduce(zeros(6), saved)
        anyshmem.put(zeros(6), saved, right)
        with pytest.raises(ValueError, match="op is"):
            anyshmem.all_reduce(saved, op="mean")

    assert gradient_after(read) == [3] * 6


def test_a_broadcast_in_place_only_reads_the_root(me):
    def broadcast(saved):
        anyshmem.broadcast(saved, root=1)

    if me == 1:
        assert gradient_after(broadcast) == [3] * 6
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient_after(broadcast)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_reduced_where_gradients_are_off(mode, n):
    weight = torch.nn.Parameter(zeros(4).fill_(1))
    loss = weight.square().sum()
    with mode():
        anyshmem.all_reduce(weight)
    assert weight.tolist() == [n] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_work_in_and_out_of_their_mode(n, device):
    with torch.inference_mode():
        tensors = zeros(2).fill_(1), torch.ones(2, device=device)
        for tensor in tensors:
            anyshmem.all_reduce(tensor)
    for tensor in tensors:
        anyshmem.all_reduce(tensor)
        assert tensor.is_inference() and tensor.tolist() == [n * n] * 2
    del tensor
    anyshmem.free(tensors[0])
