import re

import anyshmem
import distributed_programs  # noqa: F401
import plain_programs  # noqa: F401
import pytest
import triton_programs  # noqa: F401
from faults import PROGRAMS

pytestmark = pytest.mark.parametrize("program", PROGRAMS, ids=lambda it: it.function.__name__)


def check(program, fixed):
    return anyshmem.mock.run(program.n_pes, lambda: program.function(fixed), **program.options)


def test_the_fault_is_reported_at_its_lines(program, monkeypatch):
    with pytest.raises(anyshmem.mock.Report) as caught:
        check(program, fixed=False)
    report = caught.value
    assert report.kind == program.kind, report
    shown = re.findall(rf"--> \S*{program.function.__module__}\.py:(\d+)", str(report))
    assert set(map(int, shown)) == set(program.marked_lines()), report

    monkeypatch.setenv("SHMEM_SEED", str(report.seed))
    with pytest.raises(anyshmem.mock.Report) as replayed:
        check(program, fixed=False)
    assert str(replayed.value) == str(report)


def test_the_twin_passes(program):
    assert check(program, fixed=True) == [None] * program.n_pes
