"""What is measured. Every side takes these figures, so that all are timed alike."""

from dataclasses import dataclass

OURS = "anyshmem"
PES = (2, 4, 8)
ROW_LENGTH = 7168
EXPERTS, TOP_K = 256, 8
# For each number of rows, the calls in a batch.
CALLS = {1: 200, 16: 200, 128: 100, 2048: 20}
BATCHES = 7
# A virtual CPU can be half as fast for a while, so cases that depend on it get several chances.
HOST_ROUNDS = 3


@dataclass(frozen=True)
class Case:
    title: str
    # The rivals' cases that do the same job.
    against: tuple[str, ...]


# A name ends in how the call is made, unless that is from a graph.
DEVICE_CASES = {
    "ordinary": Case("Ordinary tensors, graph", ("ordinary",)),
    "symmetric": Case("Symmetric tensors, graph", ("symmetric", "ordinary")),
    "norm": Case("With residual and norm, graph", ("norm",)),
    "norm_fp8": Case("With residual and norm, to FP8, graph", ("norm_fp8",)),
    "moe": Case("Dispatch and combine, graph", ("moe",)),
    "ordinary_eager": Case("Ordinary tensors, eager", ("ordinary_eager",)),
    "symmetric_eager": Case("Symmetric tensors, eager", ("symmetric_eager", "ordinary_eager")),
}
# The time that the host takes to queue a call on one row.
HOST_CASES = {
    "ordinary_host": Case("Ordinary tensors", ("ordinary_host",)),
    "symmetric_host": Case("Symmetric tensors", ("symmetric_host", "ordinary_host")),
    "norm_host": Case("With residual and norm", ()),
}
CASES = DEVICE_CASES | HOST_CASES
# Every job of ours times these first calls, in which it compiles what the cache lacks.
STARTS = {"start": "`init` and the first all-reduce", "start_norm": "The first norm"}
