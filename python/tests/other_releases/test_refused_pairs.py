"""It needs Triton 3.6 and NVSHMEM 3.9.1."""

import anyshmem
import pytest
from compiling import HOPPER, after_a_store
from triton.backends.compiler import GPUTarget

pytestmark = pytest.mark.usefixtures("fresh_triton_cache")


def test_newer_bitcode_is_an_error_that_names_a_working_pair():
    message = r"Triton 3\.6\.0 cannot read .*sm_90\.bc.*Triton 3\.9 works with NVSHMEM .*3\.9\.1"
    with pytest.raises(anyshmem.ShmemError, match=message):
        after_a_store("quiet", HOPPER)


def test_amd_needs_a_later_triton():
    with pytest.raises(anyshmem.ShmemError, match=r"gfx942 need Triton 3\.8 or later: 3\.6\.0"):
        after_a_store("quiet", GPUTarget("hip", "gfx942", 64))
