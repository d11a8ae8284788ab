"""Programs that have a fault, each with its correct twin.

A program takes `fixed`. The lines that end in `# <-` are those that its report must show.
"""

import inspect
from typing import NamedTuple

import anyshmem
import torch


class Program(NamedTuple):
    function: object
    kind: str
    n_pes: int
    kernels: tuple
    options: dict

    def marked_lines(self):
        for function in self.function, *(kernel.fn for kernel in self.kernels):
            lines, first = inspect.getsourcelines(function)
            yield from (first + at for at, line in enumerate(lines) if line.endswith("# <-\n"))


PROGRAMS = []


def fault(kind="Race", n_pes=2, kernels=(), **options):
    def register(function):
        PROGRAMS.append(Program(function, kind, n_pes, kernels, options))
        return function

    return register


def ring():
    """This PE, the size of the world, and its left and right neighbours."""
    me, n = anyshmem.rank(), anyshmem.n_pes()
    return me, n, (me - 1) % n, (me + 1) % n


def signals(count=1):
    return anyshmem.zeros(count, torch.int64)


def gpu():
    return torch.get_device_module(anyshmem.device())
