"""It needs NVSHMEM 3.9.1, whose bitcode has the transports in which a GPU drives the network."""

import re

import pytest
from compiling import HOPPER, after_a_store, plug_in

pytestmark = pytest.mark.usefixtures("fresh_triton_cache")


def transports():
    """Those whose state a kernel reads. NVSHMEM must find the variables of all."""
    compiled = after_a_store("signal_add", HOPPER, is_all_mapped=False)
    for name in (b"ibgda", b"gpunetio"):
        assert b"nvshmemi_%s_device_state_d\0" % name in compiled.asm["cubin"]
    return set(re.findall(r"ld\.const.*\[nvshmemi_(\w+)_device_state_d\b", compiled.asm["ptx"]))


@pytest.mark.parametrize("name", ["ibgda", "gpunetio"])
def test_a_kernel_has_a_transport_only_while_its_plug_in_is_loaded(tmp_path, name):
    assert transports() == set()
    with plug_in(tmp_path, name):
        assert transports() == {name}
