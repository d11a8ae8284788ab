"""It needs NVSHMEM 3.4.5, whose bitcode has no IBGDA."""

import anyshmem
import pytest
from anyshmem.triton._library import library
from compiling import plug_in

pytestmark = pytest.mark.usefixtures("fresh_triton_cache")


def test_ibgda_cannot_be_the_only_way_to_a_peer(tmp_path):
    usual = library(90)
    with plug_in(tmp_path, "ibgda"):
        assert library(90) == usual
        with pytest.raises(anyshmem.ShmemError, match="IBGDA.*NVSHMEM_REMOTE_TRANSPORT=ibrc"):
            library(90, is_all_mapped=False)
        with plug_in(tmp_path, "ibrc"):
            assert library(90, is_all_mapped=False) == usual
