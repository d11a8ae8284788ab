"""Compiles and links the kernels with no GPU. It needs Triton and NVSHMEM's wheel."""

import re

import anyshmem.triton as shmem
import pytest
import triton
import triton.language as tl
from anyshmem.triton import _bitcode, _library
from compiling import EXCHANGE, HOPPER, after_a_store, build, plug_in, steps
from in_job import kernels

pytestmark = pytest.mark.usefixtures("fresh_triton_cache")

PTX = {
    "store": r"st\.global",
    "barrier": r"bar(rier)?(\.cta)?\.sync",
    "fence": r"membar\.sys|fence\.(sc|acq_rel)\.sys",
    "signal": r"st\.volatile|(atom|red)\.[\w.]*add",
}


def order_in(call):
    ptx = after_a_store(call, HOPPER).asm["ptx"]
    return steps(re.search(r"\.entry .*?-- End function", ptx, re.DOTALL)[0], PTX)


def reason(error):
    """The whole text also quotes the source, in which every message stands."""
    while error.__cause__ is not None:
        error = error.__cause__
    return getattr(error, "error_message", None) or str(error).splitlines()[-1]


def test_every_call_links_with_nvshmem():
    compiled = build(kernels.exchange, EXCHANGE, HOPPER)
    # The backend initialises only a module that has this variable.
    assert b"nvshmemi_device_state_d" in compiled.asm["cubin"]
    # And it tells a module of its PE through this one.
    assert re.search(r"\.visible \.const .* anyshmem_context\[", compiled.asm["ptx"])
    assert not re.search(r"\.extern \.func .*shmem", compiled.asm["ptx"])
    # The time to compile follows this size. With every transport of NVSHMEM 3.9.1 it is 2.5 MB.
    assert len(compiled.asm["ptx"]) < 600_000


def test_a_lazy_link_gives_what_a_whole_one_gives():
    shims, rounds = _library._shims("nvshmem"), []

    def link(path):
        rounds.append(_library._link(shims, path))
        return rounds[-1]

    bitcode = _library._native.device_bitcode("sm_90")
    lazy = _bitcode.link_lazily(bitcode.read_bytes(), link)
    assert rounds[0].count("nvshmemi") < lazy.count("nvshmemi") / 10, (
        "the first round must have had stubs"
    )
    is_same = lazy == link(str(bitcode))  # pytest would take minutes to show a difference
    assert is_same


def test_a_fence_waits_for_the_network():
    ptx = after_a_store("fence", HOPPER).asm["ptx"]
    assert "nvshmemi_transfer_quiet" in ptx and "nvshmemi_transfer_fence" not in ptx


@pytest.mark.parametrize("call", ["signal_set", "signal_add"])
def test_a_signal_follows_a_barrier_and_a_system_fence(call):
    assert re.match("store barrier fence .*signal", order_in(call))


@pytest.mark.parametrize("call", ["fence", "quiet", "sync", "barrier"])
def test_an_ordering_call_fences_for_the_whole_block(call):
    assert re.match("store barrier .*fence .*barrier", order_in(call))


def test_a_wait_acquires_and_flushes_the_network_before_the_block_goes_on():
    code = re.sub(r"//.*|\.loc.*|\$L__tmp.*", "", after_a_store("wait_until", HOPPER).asm["ptx"])
    met = re.search(r"ld\.acquire\.sys.*\s+setp\.eq.*\s+@%p\d+ bra\s+(\S+);", code)[1]
    flush, onwards = re.search(
        rf"{re.escape(met)}:(.*?)bra\.uni\s+(\S+);", code, re.DOTALL
    ).groups()
    assert "update_mem" in flush or "enforce_consistency" in flush
    assert re.search(rf"{re.escape(onwards)}:\s+bar(rier)?(\.cta)?\.sync", code)


@pytest.mark.parametrize("call", ["wait_until", "sync", "barrier"])
def test_a_wait_has_a_deadline_and_uses_no_shared_memory(call):
    compiled = after_a_store(call, HOPPER)
    assert "%globaltimer" in compiled.asm["ptx"] and "ld.shared" not in compiled.asm["ptx"]


@shmem.jit
def misuse(words, floats, MISTAKE: tl.constexpr):
    if MISTAKE == "same dtype":
        shmem.put(words, floats, 1, 0)
    elif MISTAKE == "int64 or uint64":
        shmem.signal_add(floats, 1, 0)
    elif MISTAKE == "take scalars":
        shmem.get(words + tl.arange(0, 4), words + tl.arange(0, 4), 1, 0)
    elif MISTAKE == "must be one of":
        shmem.wait_until(words, "=", 1)
    else:
        shmem.put_signal(floats, floats, 1, words, "xor", 1, 0)


@pytest.mark.parametrize(
    "mistake", ["same dtype", "int64 or uint64", "take scalars", "must be one of", '"set" or "add"']
)
def test_a_mistake_does_not_compile(mistake):
    signature = {"words": "*i64", "floats": "*fp32", "MISTAKE": "constexpr"}
    with pytest.raises(triton.CompilationError) as raised:
        build(misuse, signature, HOPPER, MISTAKE=mistake)
    assert mistake in reason(raised.value)


@pytest.mark.parametrize("call", ["signal_add", "put_signal"])
def test_an_add_needs_atomics_or_a_network(tmp_path, call):
    with plug_in(tmp_path, "ibrc"):
        after_a_store(call, HOPPER, has_atomics=False)
    after_a_store("signal_set", HOPPER, has_atomics=False)
    with pytest.raises(triton.CompilationError) as raised:
        after_a_store(call, HOPPER, has_atomics=False)
    assert "links have no atomics" in reason(raised.value)
    with plug_in(tmp_path, "ucx"), pytest.raises(triton.CompilationError):
        after_a_store(call, HOPPER, has_atomics=False)


def test_a_world_knows_whether_it_has_atomics(jobs):
    program = "import anyshmem; anyshmem.init(); assert anyshmem._world.running().has_atomics"
    assert jobs.run(2, program)[0] == 0
