"""Whatever PyTorch can hand to a call gives the right result, or an error that names the argument."""

import contextlib
import sys

import anyshmem
import pytest
import torch
from anyshmem import all_reduce, zeros
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor


def ones(*shape):
    return torch.ones(shape, device=anyshmem.device())


def with_storage_of(size):
    tensor = ones(4, 256)[2:]
    tensor.untyped_storage().resize_(size)
    return tensor


def grown_in_vain():
    """The memory cannot grow, but some versions of PyTorch change the shape first."""
    tensor = zeros(4)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    return tensor


def dtensor():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    mesh = init_device_mesh("cpu", (anyshmem.n_pes(),))
    return DTensor.from_local(torch.ones(4, 256), mesh, [Replicate()])


def pending_result():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(ones(4, 256))


HOLLOW = {
    "a wrapper": (lambda: TwoTensor(ones(8), ones(8)), "is a TwoTensor with no memory"),
    "rows of a wrapper": (lambda: pending_result()[2:], "is a AsyncCollectiveTensor with no"),
    "rows of a DTensor": (lambda: dtensor()[2:], "is (a DTensor with no memory|on device cpu)"),
    "fake": (lambda: FakeTensorMode().from_tensor(ones(8))[2:], "is a FakeTensor with no memory"),
    "meta": (lambda: torch.ones(8, device="meta")[2:], "is on device meta"),
    "zero": (lambda: torch._efficientzerotensor(8, device=anyshmem.device()), "(is a|needs)"),
    "freed storage": (lambda: with_storage_of(0), "needs 4096 bytes, but its storage has 0"),
    "shrunk storage": (lambda: with_storage_of(4092), "needs 4096 bytes, but its storage has 4092"),
    "nested": (lambda: torch.nested.nested_tensor([ones(2), ones(3)]), "is not contiguous"),
    "expanded": (lambda: ones(1).expand(1 << 20), "is not contiguous"),
    "negated": (lambda: ones(4)._neg_view(), "is a lazily conjugated or negated"),
    "conjugated": (lambda: ones(4).cfloat().conj(), "is a lazily conjugated or negated"),
    "sparse rows": (lambda: ones(2, 2).to_sparse_csr(), "is not contiguous"),
    "quantized": (
        lambda: torch.quantize_per_tensor(ones(4), 0.5, 0, torch.qint8),
        "is quantized",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_that_is_not_its_bytes_is_refused(kind, n):
    make, words = HOLLOW[kind]
    tensor = make()
    with pytest.raises(ValueError, match=f"dst {words}"):
        all_reduce(tensor)
    with pytest.raises(ValueError, match=f"src {words}"):
        anyshmem.all_gather(zeros(4), tensor)
    with pytest.raises(ValueError, match=f"src {words}"):
        anyshmem.put(zeros(4), tensor, 0)
    with pytest.raises(ValueError, match=f"signal {words}"):
        anyshmem.wait_until(tensor, "==", 1)
    with pytest.raises(ValueError, match="the tensor to register"):
        anyshmem.register_host_memory(tensor)
    with pytest.raises(ValueError, match="not symmetric|negated"):
        anyshmem.peer_tensor(tensor, 0)
    with pytest.raises(ValueError, match="not symmetric"):
        anyshmem.free(tensor)
    total = ones(2)
    all_reduce(total)
    assert total.tolist() == [n, n]


def test_a_failed_resize_exposes_no_other_memory():
    tensor, neighbour = grown_in_vain(), zeros(4).fill_(1)
    with contextlib.suppress(ValueError):
        all_reduce(tensor)
    assert neighbour.tolist() == [1] * 4


def test_a_subclass_is_not_believed_about_its_memory(n):
    class Boastful(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            found = super().__torch_function__(function, types, args, kwargs)
            if isinstance(found, torch.Size):
                return torch.Size([1 << 30])
            return 8 if function is torch.Tensor.data_ptr else found

    plain = ones(8)
    all_reduce(plain[2:6].as_subclass(Boastful))
    assert plain.tolist() == [1, 1, n, n, n, n, 1, 1]


def test_a_mode_is_not_believed_and_is_left_on(n):
    class Boastful(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.storage_offset:
                return 1 << 30
            return function(*args, **kwargs or {})

    plain = ones(8)
    middle = plain[2:6]
    with Boastful():
        all_reduce(middle)
        assert middle.storage_offset() == 1 << 30
    assert plain.tolist() == [1, 1, n, n, n, n, 1, 1]


def test_a_dtype_that_dlpack_calls_uint8_is_not_reduced():
    with pytest.raises(ValueError, match="dtype uint4 cannot be reduced"):
        all_reduce(ones(4).view(torch.uint4))


def test_only_an_uncommon_tensor_is_left_to_python(stream, device):
    def is_described(tensor):
        called = []
        anyshmem.synchronize()
        sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name))
        try:
            all_reduce(tensor, stream=stream)
        finally:
            sys.setprofile(None)
        anyshmem.synchronize(stream=stream)
        assert device == "cpu" or "raw_stream" not in called
        return "describe" in called

    frozen = torch.nn.Parameter(ones(4), requires_grad=False)
    assert not any(map(is_described, [ones(2, 3)[1], zeros(4), frozen]))
    assert is_described(ones(4).as_subclass(type("Other", (torch.Tensor,), {})))


def with_a_tangent():
    with forward_ad.dual_level():
        all_reduce(forward_ad.make_dual(ones(2), ones(2)))


def reduced(tensor):
    all_reduce(tensor)
    return tensor


TRANSFORMS = {
    "vmap": (lambda: torch.vmap(reduced)(ones(2, 4)), "no memory"),
    "grad": (lambda: torch.func.grad(lambda x: reduced(x * 2).sum())(ones(4)), "no memory"),
    "functionalize": (lambda: torch.func.functionalize(reduced)(ones(4)), "no memory"),
    "forward AD": (with_a_tangent, "has a tangent"),
    "jit.trace": (lambda: torch.jit.trace(reduced, ones(4)), "is being traced"),
    "make_fx": (lambda: make_fx(reduced)(ones(4)), "is being traced"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_that_would_miss_the_call_is_refused(name):
    transform, words = TRANSFORMS[name]
    with pytest.raises(ValueError, match=f"dst .*{words}"):
        transform()


@pytest.mark.parametrize("make", [zeros, ones])
def test_a_view_with_another_dtype_and_offset(make, me, n):
    words = make(8).zero_().view(torch.int16)
    words[3:9] = me + 1
    all_reduce(words.view(torch.uint8)[6:14].view(torch.int16))
    assert words.tolist() == [0] * 3 + [n * (n + 1) // 2] * 4 + [me + 1] * 2 + [0] * 7


def test_a_lazy_clone_is_written_alone(n):
    original = ones(4)
    assert reduced(original._lazy_clone()).tolist() == [n] * 4 and original.tolist() == [1] * 4


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_zeros_is_real_in_a_mode_that_makes_hollow_tensors(mode, me, left, right):
    with mode():
        inbox = zeros(2)
    anyshmem.put(inbox, zeros(2).fill_(me), right)
    anyshmem.barrier()
    assert inbox.tolist() == [left] * 2
