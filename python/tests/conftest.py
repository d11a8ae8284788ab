"""Starts jobs of real processes. `anyshmem run` must be on PATH.

The tests in `in_job` run inside every PE of such a job. Those in `other_releases` each need certain
releases of Triton and NVSHMEM, which `.ci/python` gives them.
"""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

collect_ignore = ["in_job", "other_releases"]


class Jobs:
    def __init__(self, backend, folder):
        self.backend = backend
        self.folder = folder
        self.environment = {
            "SHMEM_TIMEOUT": "120",
            **os.environ,
            "SHMEM_BACKEND": backend,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def script(self, source):
        path = self.folder / "program.py"
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *command, **variables):
        return subprocess.Popen(
            [str(word) for word in command],
            env={**self.environment, **variables},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    @staticmethod
    def finish(process):
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.terminate()
        print(output)
        return process.returncode, output

    def launch(self, n_pes, *arguments, **variables):
        command = ("anyshmem", "run", "-n", n_pes, "--", sys.executable, *arguments)
        return self.finish(self.start(*command, **variables))

    def run(self, n_pes, source, **variables):
        return self.launch(n_pes, self.script(source), **variables)

    def check_in_job(self, n_pes, *files, start="launcher"):
        folder = Path(__file__).with_name("in_job")
        options = ("-xsq", "-p", "no:cacheprovider", f"--confcutdir={folder}", f"--start={start}")
        # Other packages' plug-ins only slow each PE's start.
        status, output = self.launch(
            n_pes,
            *("-m", "pytest", *(folder / file for file in files), *options),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        )
        assert (status, output.count(" passed")) == (0, n_pes)
        assert "skipped" not in output


@pytest.fixture(params=["mock", pytest.param("nvshmem", marks=pytest.mark.gpu)])
def jobs(request, tmp_path):
    return Jobs(request.param, tmp_path)


@pytest.fixture
def mock_jobs(tmp_path):
    return Jobs("mock", tmp_path)


@pytest.fixture
def gpu_jobs(tmp_path):
    return Jobs("nvshmem", tmp_path)


@pytest.fixture(scope="session")
def fresh_triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield
