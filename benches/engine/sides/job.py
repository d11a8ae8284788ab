"""One PE of a side's job: its arguments, and a barrier between the hosts. job.cuh is its twin.

anyshmem run -n N -- python3 -m engine.sides.SIDE BARRIER_FILE CASE,... ROWS:CALLS,...
"""

import mmap
import os
import sys
from typing import NamedTuple, NoReturn

import torch


class Shape(NamedTuple):
    rows: int
    calls: int


class Job:
    def __init__(self) -> None:
        self.file, cases, shapes = sys.argv[1:]
        self.cases = cases.split(",")
        self.shapes = [Shape(*map(int, shape.split(":"))) for shape in shapes.split(",")]
        self.rank = int(os.environ["ANYSHMEM_RANK"])
        self.n_pes = int(os.environ["ANYSHMEM_N_PES"])
        descriptor = os.open(self.file, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(descriptor, 8 * self.n_pes)
        self._arrivals = memoryview(mmap.mmap(descriptor, 0)).cast("Q")

    def host_barrier(self) -> None:
        self._arrivals[self.rank] += 1
        while min(self._arrivals) < self._arrivals[self.rank]:
            os.sched_yield()

    def barrier(self) -> None:
        """Returns once every PE's device is idle."""
        torch.cuda.synchronize()
        self.host_barrier()

    def report(self, case: str, rows: int, setting: str, nanoseconds: list[float] | None) -> None:
        """There are no times for a wrong result."""
        times = "wrong" if nanoseconds is None else " ".join(f"{ns:.1f}" for ns in nanoseconds)
        print(f"{case},{rows},{setting},{self.rank},{times}", flush=True)

    def end(self) -> NoReturn:
        """Skips the interpreter's shutdown, which is slow with PyTorch in it."""
        self.host_barrier()
        os._exit(0)
