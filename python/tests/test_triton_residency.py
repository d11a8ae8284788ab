"""Launches compiled kernels through Triton's own code, on a driver that only records the launches."""

from types import SimpleNamespace

import anyshmem.triton as shmem
import pytest
import torch
import triton
import triton.language as tl
from anyshmem import _world
from anyshmem.triton import _jit, _library, _residency
from compiling import HOPPER

pytestmark = pytest.mark.usefixtures("fresh_triton_cache")


@pytest.fixture
def launches(monkeypatch):
    """Of a PE with 10 multiprocessors that hold 16 warps each."""
    made = []

    def launcher(source, metadata):
        return lambda x, y, z, *_: made.append((x * y * z, metadata.launch_cooperative_grid))

    properties = {"max_shared_mem": 1 << 16}
    utils = SimpleNamespace(
        get_device_properties=lambda _: properties,
        load_binary=lambda *_: (1, 2, 32, 0, 1024),
        unload_module=lambda _: None,
    )
    driver = SimpleNamespace(
        utils=utils,
        launcher_cls=launcher,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: HOPPER,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(_world, "_identity", (0, 3, "nvshmem", "cuda:0"))
    world = SimpleNamespace(register_module=lambda _: None, resident_blocks=lambda each: 10 * each)
    monkeypatch.setattr(_world, "current", world)
    monkeypatch.setattr(_world, "kept", set())
    monkeypatch.setattr(_jit, "_library_of", lambda *_: _library.library(HOPPER.arch))
    monkeypatch.setattr(
        _residency, "_blocks_per_multiprocessor", lambda it: 16 // it.metadata.num_warps
    )
    return made


@triton.jit
def wait(signal):
    shmem.wait_until(signal, "==", 1)


def call(signal, CALL: tl.constexpr):
    if CALL == "wait":
        wait(signal)
    elif CALL == "barrier":
        shmem.barrier()
    else:
        shmem.signal_set(signal, 1, 0)


SIGNAL = torch.zeros(1, dtype=torch.int64)


@pytest.mark.parametrize("name", ["wait", "barrier"])
def test_a_kernel_that_waits_is_cooperative_and_must_fit(launches, name):
    kernel, refusal = shmem.jit(call), "`call` is launched with 42 programs.* only 40 fit"
    compiled = kernel.warmup(SIGNAL, name, grid=(42,))
    with pytest.raises(ValueError, match=refusal):
        kernel[lambda _: (7, 3, 2)](SIGNAL, name)
    with pytest.raises(ValueError, match=refusal):
        compiled[(42, 1, 1)](SIGNAL, name)
    assert kernel[(40,)](SIGNAL, name) is compiled
    opted_out = kernel[(42,)](SIGNAL, name, launch_cooperative_grid=False)
    assert launches == [(40, True), (42, False)] and opted_out.hash == compiled.hash


def test_another_kernel_is_cooperative_only_if_asked(launches):
    kernel = shmem.jit(call)
    kernel[(41,)](SIGNAL, "signal")
    kernel[(40,)](SIGNAL, "signal", launch_cooperative_grid=True)
    with pytest.raises(ValueError, match="only 40 fit"):
        kernel[(41,)](SIGNAL, "signal", launch_cooperative_grid=True)
    assert launches == [(41, False), (40, True)]


def test_tuning_passes_over_a_configuration_that_does_not_fit(launches):
    def time(launch, quantiles):
        launch()
        return [1.0] * len(quantiles)

    configs = [triton.Config({}, num_warps=8), triton.Config({}, num_warps=4)]
    kernel = triton.heuristics({"CALL": lambda _: "wait"})(shmem.jit(call))
    tuned = triton.autotune(configs, key=[], do_bench=time)(kernel)
    tuned[(30,)](SIGNAL)
    assert tuned.best_config.num_warps == 4 and launches == [(30, True)] * 2
