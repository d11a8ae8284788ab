"""Times the checker from Python: a test of 4 PEs under 32 seeds, at one and ten times its length."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import anyshmem
import torch
import torch.distributed as dist

N_PES = 4


def ring(operations: int) -> None:
    """Two operators and three calls a step."""
    right = (anyshmem.rank() + 1) % N_PES
    inbox, arrived, total = anyshmem.zeros(256), anyshmem.zeros(1, torch.int64), torch.ones(256)
    for step in range(operations // 5):
        anyshmem.put_signal(inbox, total, arrived, "add", 1, right)
        anyshmem.wait_until(arrived, ">", step)
        total = total + inbox
        anyshmem.all_reduce(total)
        total /= 2 * N_PES
    assert total[0] == 1


def gradients(operations: int) -> None:
    """Two operators, an asynchronous collective and its wait a step."""
    dist.init_process_group("anyshmem")
    weight = torch.ones(256)
    for _ in range(operations // 4):
        gradient = weight / N_PES
        work = dist.all_reduce(gradient, async_op=True)
        work.wait()
        weight += gradient
    assert weight[0] > 1


def seconds(program: Callable[[int], None], operations: int) -> float:
    start = time.perf_counter()
    anyshmem.mock.run(N_PES, lambda: program(operations), seeds=32)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    rounds = parser.parse_args().rounds
    print("| Program | 100 operations on each PE | 1,000 | Ratio |\n|---|--:|--:|--:|")
    for program in ring, gradients:
        short, long = (
            statistics.median(seconds(program, operations) for _ in range(rounds))
            for operations in (100, 1000)
        )
        print(f"| `{program.__name__}` | {short:.2f} s | {long:.1f} s | {long / short:.1f} |")


if __name__ == "__main__":
    main()
