"""What a call tells a DLPack producer about the stream that will use its array."""

from types import SimpleNamespace

import anyshmem
import numpy
import pytest
import torch
from anyshmem import _one_sided, _tensors

CPU, CUDA, ROCM = 1, 2, 10


class Producer:
    """Claims any device, but exports the mock's memory."""

    def __init__(self, device_type):
        self.device_type, self.streams = device_type, []
        self.array = numpy.from_dlpack(anyshmem.zeros_array(4))

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.array.__dlpack__(max_version=max_version)


class OldProducer(Producer):
    def __dlpack__(self, *, stream=None):
        return super().__dlpack__(stream=stream)


def pretend_stream(monkeypatch, raw):
    """A stream with this handle on the mock's device, which ignores handles."""
    monkeypatch.setattr(torch.cuda, "Stream", SimpleNamespace)
    return SimpleNamespace(device="cpu", cuda_stream=raw, stream_id=3)


@pytest.fixture(autouse=True)
def world(monkeypatch):
    monkeypatch.setenv("SHMEM_BACKEND", "mock")
    anyshmem.init(watchdog=False)
    yield
    monkeypatch.undo()
    anyshmem.finalize()


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize(
    "device_type, raw, is_capturing, named",
    [
        (CUDA, 0x7000, False, 0x7000),
        (CUDA, 0, False, 1),
        (CUDA, 0x7000, True, -1),
        (ROCM, 0x7000, False, 0x7000),
        (ROCM, 0, False, 0),
        (CPU, 0x7000, False, None),
    ],
)
def test_the_producer_hears_of_the_stream(monkeypatch, kind, device_type, raw, is_capturing, named):
    dst, src = kind(device_type), kind(device_type)
    monkeypatch.setattr(_one_sided, "raw_stream", lambda stream, device: raw)
    monkeypatch.setattr(_tensors, "is_capturing", lambda: is_capturing)
    anyshmem.put(dst, src, 0)
    anyshmem.all_reduce(dst, src, stream=pretend_stream(monkeypatch, raw))
    assert dst.streams == src.streams == [named, named]


def test_a_producer_need_not_name_its_device():
    values = numpy.ones(4)

    class Bare:
        def __dlpack__(self, **options):
            return values.__dlpack__(**options)

    total = numpy.zeros(4)
    anyshmem.all_reduce(total, Bare())
    assert total.tolist() == [1] * 4
