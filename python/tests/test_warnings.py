"""The libraries' warnings reach Python's logging."""

import sys

import pytest

# A PE that waits alone for ranks which nobody started says so after a second.
PROGRAM = """
import logging
import anyshmem

{setup}
try:
    anyshmem.init()
except anyshmem.ShmemError:
    pass
"""


@pytest.mark.parametrize(
    ("setup", "prefixes"),
    [
        ("", [""]),
        ("logging.basicConfig(format='%(name)s|%(message)s')", ["anyshmem|"]),
        ("logging.getLogger('anyshmem').setLevel(logging.ERROR)", []),
    ],
)
def test_a_warning_is_printed_redirected_or_silenced(mock_jobs, setup, prefixes):
    place = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    script = mock_jobs.script(PROGRAM.format(setup=setup))
    process = mock_jobs.start(sys.executable, script, SHMEM_TIMEOUT="2", **place)
    status, output = mock_jobs.finish(process)
    assert status == 0
    assert [line.split("anyshmem: waiting for")[0] for line in output.splitlines()] == prefixes
