import copy
import gc
import random
from multiprocessing.reduction import ForkingPickler

import anyshmem
import pytest
import torch
import torch.distributed as dist


def test_a_tensor_is_plain_zeroed_and_on_the_device(device):
    tensor = anyshmem.zeros((3, 5), torch.bfloat16)
    assert type(tensor) is torch.Tensor and tensor.is_contiguous()
    assert (tensor.shape, tensor.dtype, str(tensor.device)) == ((3, 5), torch.bfloat16, device)
    assert not tensor.any()
    assert anyshmem.zeros(()).shape == () and anyshmem.zeros((0, 4)).shape == (0, 4)


def test_an_array_is_shared_with_its_consumer(me, left, right):
    inbox, outbox = anyshmem.zeros_array((2, 3), "int16"), anyshmem.zeros_array((2, 3), "int16")
    assert (inbox.shape, inbox.dtype) == ((2, 3), "int16")
    torch.from_dlpack(outbox).fill_(me)
    anyshmem.put(inbox, outbox, right)
    anyshmem.barrier()
    legacy = torch.from_dlpack(inbox.__dlpack__())
    assert legacy.dtype == torch.int16 and legacy.tolist() == [[left] * 3] * 2
    with pytest.raises(BufferError):
        inbox.__dlpack__(copy=True)

    outbox.__dlpack__(), outbox.__dlpack__(max_version=(1, 0))
    anyshmem.free(outbox)
    with pytest.raises(ValueError, match="has been freed"):
        torch.from_dlpack(outbox)


def test_a_peers_tensor_shares_its_memory(me, left, right):
    grid = anyshmem.zeros((4, 6), torch.int32)
    assert anyshmem.peer_tensor(grid, me) is grid
    anyshmem.peer_tensor(grid[1:, 2], right).fill_(me + 1)
    anyshmem.peer_tensor(torch.from_dlpack(grid[3].__dlpack__())[4:], right).fill_(-1)
    anyshmem.barrier()
    expected = torch.zeros(4, 6, dtype=torch.int32)
    expected[1:, 2], expected[3, 4:] = left + 1, -1
    assert torch.equal(grid.cpu(), expected)


def test_heap_bases_translate_addresses(me, n, device):
    tensor, bases = anyshmem.zeros(8), anyshmem.heap_bases()
    assert (bases.dtype, bases.shape, str(bases.device)) == (torch.int64, (n,), device)
    for pe, base in enumerate(bases.tolist()):
        address = tensor.data_ptr() - bases[me].item() + base
        assert address == anyshmem.peer_tensor(tensor, pe).data_ptr()


@pytest.mark.parametrize("kind", ["slice", "peer's tensor"])
def test_a_view_keeps_the_memory(kind, me, right):
    tensor = anyshmem.zeros(1024).fill_(me + 1)
    anyshmem.barrier()
    view = tensor[512:] if kind == "slice" else anyshmem.peer_tensor(tensor, right)
    address = tensor.data_ptr()
    del tensor
    gc.collect()
    others = [anyshmem.zeros(1024).fill_(-1) for _ in range(4)]
    assert address not in [other.data_ptr() for other in others]
    assert view.eq((me if kind == "slice" else right) + 1).all()


def test_tensors_collected_in_a_different_order_on_each_pe(me, left, right):
    order, live, addresses = random.Random(me), {}, set()
    # Together these are far more than the heap's first segment, so memory must be reused.
    for step in range(1, 121):
        tensor = anyshmem.zeros((2, 1 << 19), torch.int32)
        assert not tensor.any()
        addresses.add(tensor.data_ptr())
        tensor[0] = 1000 * step + me
        anyshmem.barrier()
        anyshmem.put(tensor[1], tensor[0], right)
        anyshmem.barrier()
        live[step] = tensor
        del tensor
        for old in [old for old in live if old < step - 5 or order.random() < 0.3]:
            assert live[old][0].eq(1000 * old + me).all()
            assert live.pop(old)[1].eq(1000 * old + left).all()
    assert max(addresses) - min(addresses) < 60 * (4 << 20)


def test_free_empties_the_tensor_and_gives_the_memory_back():
    freed, addresses = [], []
    for _ in range(5):
        tensor = anyshmem.zeros(1 << 20)
        assert not tensor.any()
        addresses.append(tensor.fill_(1).data_ptr())
        anyshmem.free(tensor)
        freed.append(tensor)
    assert [tensor.numel() for tensor in freed] == [0] * 5
    # The first free may also bring back what earlier tests dropped.
    assert len(set(addresses[1:])) == 1
    anyshmem.free(anyshmem.zeros(0))


def test_free_fails_everywhere_while_one_pe_has_a_view(me):
    tensor = anyshmem.zeros(64).fill_(5)
    view = tensor[8:] if me == 1 else None
    with pytest.raises(anyshmem.ShmemError, match=r"PEs \[1\] still hold"):
        anyshmem.free(tensor)
    anyshmem.zeros(64).fill_(9)
    assert view is None or view.tolist() == [5] * 56


def test_free_fails_while_an_import_of_the_whole_tensor_lives():
    tensor = anyshmem.zeros(64).fill_(5)
    imported = torch.from_dlpack(tensor)
    with pytest.raises(anyshmem.ShmemError, match="still hold"):
        anyshmem.free(tensor)
    anyshmem.zeros(64).fill_(9)
    assert imported.tolist() == [5] * 64
    del imported
    anyshmem.free(tensor)
    assert tensor.numel() == 0


def test_an_array_has_peers_too(me, left, right):
    array = anyshmem.zeros_array((2, 3), "int16")
    torch.from_dlpack(anyshmem.peer_tensor(array, right))[1] = me + 1
    anyshmem.barrier()
    assert torch.from_dlpack(array).tolist() == [[0] * 3, [left + 1] * 3]


def test_a_registered_host_tensor_has_a_device_pointer():
    tensor = torch.ones(1 << 16)
    registration = anyshmem.register_host_memory(tensor)
    # NVIDIA's GPUs share the host's addresses.
    assert registration.device_ptr == tensor.data_ptr()
    assert tensor.is_pinned() == (anyshmem.device() != "cpu")


def test_pinned_memory_cannot_be_freed_under_the_driver():
    tensor = torch.ones(1 << 16, dtype=torch.bfloat16)
    anyshmem.register_host_memory(tensor[:8])
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_pinned_memory_is_not_moved_to_shared_memory(strategy, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    tensor = torch.ones(1 << 16)
    registration = anyshmem.register_host_memory(tensor[:8])
    for share in (torch.Tensor.share_memory_, ForkingPickler.dumps):
        with pytest.raises(ValueError, match="before registering it, or share a clone"):
            share(tensor)
    assert registration.device_ptr == tensor.data_ptr()


def test_shared_memory_can_be_pinned_and_shared_again():
    tensor = torch.ones(1 << 16).share_memory_()
    registration = anyshmem.register_host_memory(tensor)
    assert registration.device_ptr == tensor.share_memory_().data_ptr()


def test_a_copy_of_pinned_memory_can_be_shared():
    tensor = torch.ones(1 << 16)
    anyshmem.register_host_memory(tensor)
    assert copy.deepcopy(tensor).share_memory_().is_shared()


def test_the_platform_agrees_with_pytorch(device):
    if device == "cpu":
        assert (anyshmem.platform().interconnect == "no_gpu") == (not anyshmem.platform().gpus)
    else:
        gpu = anyshmem.platform().gpus[torch.device(device).index]
        assert gpu.name == torch.cuda.get_device_name()
        assert gpu.arch == "sm_{}{}".format(*torch.cuda.get_device_capability())


@pytest.mark.parametrize(
    "first, others, words",
    [
        ((4, torch.bool), (4, torch.float8_e5m2), "4 x bool .* 4 x float8_e5m2"),
        ((4, torch.complex64), ((4, 8), torch.uint8), "4 x complex64 .* 32 x uint8"),
        ((0, torch.float32), (1, torch.uint8), "0 x float32 .* 1 x uint8"),
        (((), torch.int16), (2, torch.uint8), "1 x int16 .* 2 x uint8"),
    ],
)
def test_allocations_that_differ_in_more_than_bytes_are_named(me, first, others, words):
    with pytest.raises(ValueError, match=words):
        anyshmem.zeros(*(first if me == 0 else others))


def test_unequal_allocations_are_refused_everywhere(me):
    with pytest.raises(ValueError, match="same arguments on every PE"):
        anyshmem.zeros(4 + me)
    with pytest.raises(ValueError, match="must not be negative" if me == 0 else "was refused"):
        anyshmem.zeros(me - 1)
    with pytest.raises(MemoryError, match="cannot allocate"):
        anyshmem.zeros(1 << 50)
    dist.barrier()
    assert anyshmem.zeros(4).tolist() == [0] * 4


def test_a_tensor_is_found_where_dropped_ones_lay(me, left, right):
    small = [anyshmem.zeros(1 << 18) for _ in range(32)]
    addresses = [tensor.data_ptr() for tensor in small]
    while small:
        anyshmem.free(small.pop())
    large = anyshmem.zeros((8, 1 << 18))
    assert any(0 < address - large.data_ptr() < 7 << 20 for address in addresses)
    anyshmem.put(large[7], large[6].fill_(me + 1), right)
    anyshmem.barrier()
    assert large[7].eq(left + 1).all()
