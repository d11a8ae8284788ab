"""The tutorial's programs do what it says."""

import re
import sys
from pathlib import Path

import anyshmem
import pytest

TEXT = "".join(page.read_text() for page in Path(__file__).with_name("tutorial").glob("*.md"))
PROGRAMS = {
    source.split()[1]: source for source in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
}


def corrected(name, folder):
    path = folder / name
    path.write_text(PROGRAMS[name].replace("# anyshmem.fence()", "anyshmem.fence()"))
    return path


@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_it_runs(jobs, name):
    status, output = jobs.launch(4 if name == "put.py" else 3, corrected(name, jobs.folder))
    assert status == 0
    printed = re.findall(r"PE \d heard from PE \d\n", output)
    assert len(printed) == (4 if name == "put.py" else 0)
    assert all(line in TEXT for line in printed)


@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_it_is_clean_under_the_checker(tmp_path, name):
    path = corrected(name, tmp_path)
    code = compile(path.read_text(), path, "exec")
    assert anyshmem.mock.run(3, lambda: exec(code, {"__name__": name}), seeds=8) == [None] * 3


def test_the_race_gives_the_report_that_is_shown(mock_jobs):
    (mock_jobs.folder / "race.py").write_text(PROGRAMS["race.py"])
    command = sys.executable, "-m", "anyshmem.mock", "-n", 2, "race.py"
    status, output = mock_jobs.finish(mock_jobs.start(*command))
    assert status == 1 and f"```text\n{output}```" in TEXT
