"""A PyTorch that brings its own HIP, and a rocSHMEM that was linked to another. All are empty."""

import subprocess
import sys

import pytest

PROGRAM = """
    import anyshmem, ctypes, os, types

    def launch(watchdog):
        ctypes.CDLL(os.environ["ROCSHMEM_HOME"] + "/lib/librocshmem.so")
        return types.SimpleNamespace(backend="rocshmem", abort=lambda why: print("aborted"))

    if os.environ["STARTS"]:
        anyshmem._native.launch = launch
    try:
        anyshmem.init()
    except anyshmem.ShmemError as error:
        print(error)
    import torch
    print({line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line})
"""


def library(path, *needed):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = f"-Wl,-soname,{path.name},-rpath,{path.parent},-z,nodelete,--no-as-needed"
    subprocess.run(["cc", "-shared", flags, "-o", path, *needed, "-xc", "/dev/null"], check=True)
    return path


def run(jobs, pytorchs_release, starts=False):
    rocm, torch = jobs.folder / "rocm", jobs.folder / "torch"
    system = library(rocm / "lib/libamdhip64.so.7")
    bundled = library(torch / f"lib/libamdhip64.so.{pytorchs_release}")
    library(rocm / "lib/librocshmem.so", system)
    (torch / "lib/libtorch_hip.so").touch()
    (torch / "__init__.py").write_text(f"import ctypes\nctypes.CDLL({str(bundled)!r})\n")
    variables = {"ROCSHMEM_HOME": str(rocm), "STARTS": "1" * starts, "SHMEM_BACKEND": "rocshmem"}
    status, output = jobs.finish(jobs.start(sys.executable, jobs.script(PROGRAM), **variables))
    assert status == 0
    return output, str(system), str(bundled)


def test_rocshmem_shares_the_runtime_of_a_pytorch_that_is_imported_later(mock_jobs):
    output, _, bundled = run(mock_jobs, 7)
    assert output.splitlines()[-1] == str({bundled}) and "HIP runtimes" not in output


@pytest.mark.parametrize("starts", [False, True])
def test_two_runtimes_are_refused_by_name(mock_jobs, starts):
    output, system, bundled = run(mock_jobs, 6, starts)
    assert f"2 HIP runtimes, {system} and {bundled}; " in output
    assert ("aborted" in output) == starts
