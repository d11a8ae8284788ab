"""Audits the assembly for AMD. It needs Triton 3.9, which can write bitcode.

A stand-in defines whatever the shim declares, so this does not check rocSHMEM's names.
"""

import re
from pathlib import Path

import anyshmem.triton as shmem
import pytest
from compiling import EXCHANGE, after_a_store, build, steps
from in_job import kernels
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget

SHIM = Path(shmem.__file__).with_name("rocshmem.ll").read_text()
DECLARED = re.findall(r"declare (\w+) @(rocshmem_\w+)(\(.*\))", SHIM)

# What older releases of Triton cannot read in bitcode from LLVM 23.
NEWER_FEATURES = """
define i32 @newer(i32 %a) denormal_fpenv(float: preservesign) {
  %least = call i32 @llvm.umin.i32(i32 %a, i32 7)
  ret i32 %least
}
"""

AMDGCN = {
    "store": r"(global|flat|buffer)_store",
    "write_back": r"buffer_wbl2 sc0 sc1",
    "wait": r"s_waitcnt .*vmcnt\(0\)",
    "invalidate": r"buffer_inv sc0 sc1",
    "barrier": r"s_barrier",
    "put": r"; rocshmem_putmem",
    "poll": r"(global|flat)_load_dword.* sc0 sc1",
    "call": r"; rocshmem_",
}


@pytest.fixture(params=["gfx942", "gfx950"])
def target(request, fresh_triton_cache, tmp_path, monkeypatch):
    stand_in = "".join(
        f"define {result} @{name}{parameters} {{\n"
        f'  call void asm sideeffect "; {name}.", "~{{memory}}"()\n'
        f"  ret {'void' if result == 'void' else 'i32 1'}\n}}\n"
        for result, name, parameters in DECLARED
    )
    bitcode = llvm.to_bitcode(stand_in + NEWER_FEATURES)
    assert bitcode.startswith(b"BC")
    (tmp_path / f"librocshmem_device_{request.param}.bc").write_bytes(bitcode)
    monkeypatch.setenv("ROCSHMEM_LIB_DIR", str(tmp_path))
    return GPUTarget("hip", request.param, 64)


@pytest.fixture
def exchange(target):
    return build(kernels.exchange, EXCHANGE, target).asm["amdgcn"]


def test_every_call_links(exchange):
    assert set(re.findall(r"; (rocshmem_\w+)\.", exchange)) == {name for _, name, _ in DECLARED}


def test_every_write_back_is_waited_for(exchange):
    assert set(re.findall(r"write_back (\w+)", steps(exchange, AMDGCN))) == {"wait"}


def test_the_calls_need_no_scratch_and_few_registers(exchange):
    assert re.findall(r"\.private_segment_fixed_size: +(\d+)", exchange) == ["0"]
    assert int(re.search(r"\.vgpr_count: +(\d+)", exchange)[1]) <= 128


@pytest.mark.parametrize(
    "call", ["put", "put_signal", "signal_set", "signal_add", "fence", "quiet", "sync", "barrier"]
)
def test_every_wave_releases_its_stores_before_the_barrier(target, call):
    order = steps(after_a_store(call, target).asm["amdgcn"], AMDGCN)
    released = "(wait )?write_back wait barrier "
    assert re.match(f"store {released}.*(put|call)", order)
    assert call != "put_signal" or re.search(f"put {released}call", order)


def test_a_wait_invalidates_before_the_block_goes_on(target):
    order = steps(after_a_store("wait_until", target).asm["amdgcn"], AMDGCN)
    # What follows a failure comes later in the text.
    assert re.search("poll .*invalidate (wait )?barrier ", order)
