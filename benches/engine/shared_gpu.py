"""Runs jobs whose PEs share one GPU, under an MPS daemon that outlives each of them."""

import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

PIPES = "CUDA_MPS_PIPE_DIRECTORY"
# Beyond the time that `anyshmem run` takes to end its PEs and its daemon.
GRACE_SECONDS = 15


class Outcome(NamedTuple):
    output: str
    errors: str
    failure: str | None


def first_gpu() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip() or "0"


def describe() -> str:
    query = ["--query-gpu=name,driver_version", "--format=csv,noheader", f"--id={first_gpu()}"]
    try:
        answer = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"this needs an NVIDIA GPU: {error}")
    return answer.strip().replace(", ", " with driver ")


class SharedGpu:
    """Starting MPS for each job would take longer than most jobs do.

    So an idle job holds one daemon for all. It ends when its input closes, however this process
    does, and `anyshmem run` then quits the daemon.
    """

    def __init__(self, anyshmem: str) -> None:
        self._launcher = [anyshmem, "run", "--assume-gpus", "1", "-n"]
        self._holder: subprocess.Popen[str] | None = None
        self._pipes = ""

    def run(
        self, n_pes: int, command: list[str], variables: dict[str, str], limit: float
    ) -> Outcome:
        if self._holder is None:
            self._start_daemon()
        env = os.environ | variables | {PIPES: self._pipes}
        # The daemon has applied this, and its clients see only that GPU.
        env.pop("CUDA_VISIBLE_DEVICES", None)
        with (
            tempfile.TemporaryFile("w+", errors="replace") as output,
            tempfile.TemporaryFile("w+", errors="replace") as errors,
        ):
            job = subprocess.Popen(
                [*self._launcher, str(n_pes), "--", *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=env,
            )
            try:
                failure = f"failed with status {job.returncode}" if job.wait(limit) else None
            except subprocess.TimeoutExpired:
                failure = f"was stopped after {limit:.0f} s"
            finally:
                job.terminate()
                reap(job)
            # A PE that dies inside a spinning kernel can leave the server unfit for the next job.
            if failure:
                self.close()
            output.seek(0)
            errors.seek(0)
            return Outcome(output.read(), errors.read(), failure)

    def _start_daemon(self) -> None:
        idle = f'if [ "$ANYSHMEM_RANK" = 0 ]; then echo "${PIPES}"; cat; fi'
        self._holder = subprocess.Popen(
            [*self._launcher, "2", "--", "sh", "-c", idle],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu()},
            text=True,
        )
        assert self._holder.stdout is not None
        self._pipes = self._holder.stdout.readline().strip()
        if not self._pipes:
            raise OSError("`anyshmem run` started no MPS daemon, and the PEs need one")

    def close(self) -> None:
        holder, self._holder = self._holder, None
        if holder is not None and holder.stdin is not None:
            holder.stdin.close()
            reap(holder)


def reap(launcher: subprocess.Popen) -> None:
    try:
        launcher.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        # It has a process of its own that cleans up after this.
        launcher.kill()
        launcher.wait()
