"""PyTorch's all-reduces on its symmetric memory, to which an ordinary source is copied first."""

import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

from ..cases import ROW_LENGTH
from .job import Job
from .measure import Subject, measure_all
from .values import Sum, ordinary

DEVICE = torch.device("cuda:0")
# Its kernels have no deadline.
SECONDS_EACH = 15


@functools.cache
def symmetric(world: dist.ProcessGroup, rows: int) -> torch.Tensor:
    tensor = symm_mem.empty((rows, ROW_LENGTH), dtype=torch.bfloat16, device=DEVICE)
    symm_mem.rendezvous(tensor, world.group_name)
    return tensor


def subjects(world: dist.ProcessGroup, kind: str, rows: int) -> Iterator[Subject]:
    # Naming the overload saves the host the search for one.
    one_shot = torch.ops.symm_mem.one_shot_all_reduce_out.default
    copy_and_one_shot = torch.ops.symm_mem.one_shot_all_reduce_copy_out.default
    two_shot = torch.ops.symm_mem.two_shot_all_reduce_out.default
    group, mapped, out = world.group_name, symmetric(world, rows), ordinary(rows, DEVICE)
    if kind == "symmetric":
        tensors = Sum(out, mapped)
        yield Subject("one-shot", tensors, lambda: one_shot(mapped, "sum", group, out))
        yield Subject(
            "two-shot", tensors, lambda: two_shot(mapped, "sum", group, out), overwrites_input=True
        )
    else:
        x = ordinary(rows, DEVICE)
        tensors = Sum(out, x)
        yield Subject("one-shot", tensors, lambda: copy_and_one_shot(mapped, x, "sum", group, out))
        yield Subject("two-shot", tensors, lambda: two_shot(mapped.copy_(x), "sum", group, out))


def main() -> None:
    job = Job()
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("gloo", f"file://{job.file}.store", rank=job.rank, world_size=job.n_pes)
    assert dist.group.WORLD is not None
    measure_all(job, functools.partial(subjects, dist.group.WORLD), SECONDS_EACH)
    job.end()


if __name__ == "__main__":
    main()
