"""anyshmem, through its Python package."""

import functools
import time
from collections.abc import Iterator

import anyshmem
import torch

from ..cases import ROW_LENGTH
from .experts import Round
from .job import Job
from .measure import Subject, Work, measure_all
from .values import EPS, FP8_SCALE, Inputs, Norm, Sum, ordinary

# It may compile a kernel in that time.
SECONDS_EACH = 30


@functools.cache
def subject(kind: str, rows: int) -> Subject:
    device = torch.device(anyshmem.device())
    if kind == "moe":
        exchange = Round(rows, device)
        return Subject("", exchange, exchange.call)
    if kind == "symmetric":
        x, out = (anyshmem.zeros((rows, ROW_LENGTH), torch.bfloat16) for _ in range(2))
    else:
        dtype = torch.float8_e4m3fn if kind == "norm_fp8" else torch.bfloat16
        x, out = ordinary(rows, device), ordinary(rows, device, dtype)
    if kind in ("ordinary", "symmetric"):
        return Subject("", Sum(out, x), lambda: anyshmem.all_reduce(out, x))

    residual, weight = ordinary(rows, device), ordinary(1, device)[0]
    scale = torch.full((1,), FP8_SCALE, device=device) if kind == "norm_fp8" else None
    return Subject(
        "",
        Norm(out, x, residual, weight),
        lambda: anyshmem.all_reduce_rms_norm(x, residual, weight, eps=EPS, out=out, scale=scale),
    )


def subjects(kind: str, rows: int) -> Iterator[Subject]:
    yield subject(kind, rows)


def nanoseconds(job: Job, *steps: Work) -> float:
    job.host_barrier()
    start = time.perf_counter_ns()
    for step in steps:
        step()
    return time.perf_counter_ns() - start


def time_first_call(job: Job, case: str, kind: str, spent: float) -> None:
    first, inputs = subject(kind, 1), Inputs(0, job.rank, job.n_pes)
    first.tensors.prepare(inputs)
    torch.cuda.synchronize()
    spent += nanoseconds(job, first.call, torch.cuda.synchronize)
    job.report(case, 1, "", [spent] if first.tensors.is_right(inputs, 1) else None)


def main() -> None:
    job = Job()
    init = nanoseconds(job, anyshmem.init)
    torch.cuda.set_device(anyshmem.device())
    time_first_call(job, "start", "ordinary", init)
    if any(case.startswith("norm") for case in job.cases):
        time_first_call(job, "start_norm", "norm", 0)
    measure_all(job, subjects, SECONDS_EACH)
    anyshmem.finalize()
    job.end()


if __name__ == "__main__":
    main()
