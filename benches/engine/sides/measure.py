"""Checks and times batches of calls from Python. For a graph, measure.cuh takes the same steps."""

import itertools
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from ..cases import BATCHES, CALLS, HOST_CASES, HOST_ROUNDS
from .job import Job, Shape
from .values import Inputs, Tensors

Work = Callable[[], object]

# Each round of checks has its own inputs, so that a stale result is a wrong one.
_rounds = itertools.count()


@dataclass
class Subject:
    setting: str
    tensors: Tensors
    call: Work
    # Then only its first call has a result to check.
    overwrites_input: bool = False


def measure_all(
    job: Job, subjects: Callable[[str, int], Iterable[Subject]], seconds_each: int
) -> None:
    """`subjects` gives the ways to do a kind of call, such as "ordinary", on a number of rows."""
    for round_number, case in itertools.product(range(HOST_ROUNDS), job.cases):
        kind = case.removesuffix("_eager").removesuffix("_host")
        if round_number and case == kind:
            continue
        for shape in [Shape(1, CALLS[1])] if case in HOST_CASES else job.shapes:
            signal.alarm(seconds_each)
            for subject in subjects(kind, shape.rows):
                times = measure(job, subject, shape.calls, case.removeprefix(kind))
                again = f" round {round_number + 1}" if round_number else ""
                job.report(case, shape.rows, subject.setting + again, times)


def measure(job: Job, subject: Subject, calls: int, how: str) -> list[float] | None:
    call = subject.call

    def eager() -> None:
        for _ in range(calls):
            call()

    is_right = passes(job, subject.tensors, call, 1)
    batch = eager if how else captured(eager)
    if not subject.overwrites_input:
        is_right &= passes(job, subject.tensors, batch, calls)
    times = (host_times if how == "_host" else device_times)(job, batch)
    return [time / calls for time in times] if is_right else None


def passes(job: Job, tensors: Tensors, run: Work, calls: int) -> bool:
    inputs = Inputs(next(_rounds), job.rank, job.n_pes)
    tensors.prepare(inputs)
    was_right_before = tensors.is_right(inputs, calls)
    job.barrier()
    run()
    job.barrier()
    return tensors.is_right(inputs, calls) and not was_right_before


def captured(work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def device_times(job: Job, batch: Work) -> list[float]:
    """The first batch is untimed, and each of the others is launched while the one before runs."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(BATCHES + 1)]
    job.barrier()
    for end in ends:
        batch()
        end.record()
    job.barrier()
    return [start.elapsed_time(end) * 1e6 for start, end in itertools.pairwise(ends)]


def host_times(job: Job, batch: Work) -> list[float]:
    """Each batch starts on an idle device, so that it never waits for room in the launch queue."""
    times: list[float] = []
    for _ in range(BATCHES + 1):
        job.barrier()
        start = time.perf_counter_ns()
        batch()
        times.append(time.perf_counter_ns() - start)
    job.barrier()
    return times[1:]
