"""The jobs that make up a comparison: each side at each number of PEs, in each of its settings."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import rivals
from .cases import CASES, OURS

# In the order in which they run, with the cases that each can do.
SIDES = {
    OURS: tuple(CASES),
    "FlashInfer": ("ordinary", "norm", "norm_fp8", "moe"),
    "vLLM": ("ordinary", "symmetric"),
    "PyTorch": tuple(case for case in CASES if case.startswith(("ordinary", "symmetric"))),
    "NCCL": ("ordinary", "symmetric"),
}

PYTORCH_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
NCCL_VARIABLES = {
    # Several ranks on one GPU, and no socket but on loopback.
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_GIN_ENABLE": "0",
    # No events around the calls in a graph, and no clusters of blocks.
    "NCCL_GRAPH_MIXING_SUPPORT": "0",
    "NCCL_CGA_CLUSTER_SIZE": "0",
}
# All of NCCL's blocks must run at once. MPS gives a PE 66, 32 or 14 SMs, and NCCL takes at most 64.
NCCL_MOST_BLOCKS = {2: 64, 4: 32, 8: 14}


@dataclass(frozen=True)
class Job:
    side: str
    n_pes: int
    cases: Sequence[str]
    command: Sequence[str] = ()
    variables: dict[str, str] = field(default_factory=dict)
    setting: str = ""

    def __str__(self) -> str:
        return f"{self.side} at {self.n_pes} PEs" + (f" ({self.setting})" if self.setting else "")


def plan(
    sides: Sequence[str], pes: Sequence[int], cases: Sequence[str], folder: Path, scratch: Path
) -> Iterator[Job]:
    """`folder` has the rivals' programs, and `scratch` is to have NCCL's library."""
    against = {rival_case for case in cases for rival_case in CASES[case].against}
    for side, can_do in SIDES.items():
        wanted = [case for case in can_do if case in (cases if side == OURS else against)]
        if side not in sides or not wanted:
            continue
        for n_pes in pes:
            job = Job(side, n_pes, wanted)
            if side == OURS:
                setting = "empty cache" if n_pes == pes[0] else "filled cache"
                yield in_python(replace(job, setting=setting), "ours", our_variables(scratch))
            elif side == "PyTorch":
                yield in_python(job, "pytorch", PYTORCH_VARIABLES)
            elif side == "NCCL":
                yield from nccl_jobs(built(job, folder, "nccl"), scratch)
            elif side == "FlashInfer":
                yield from flashinfer_jobs(job, folder)
            else:
                yield built(job, folder, side.lower())


def our_variables(scratch: Path) -> dict[str, str]:
    return {
        "SHMEM_TIMEOUT": os.environ.get("SHMEM_TIMEOUT", "20"),
        "SHMEM_CACHE_DIR": f"{scratch}/kernels",
        # The driver has a cache of its own, for the PTX that it compiles.
        "CUDA_CACHE_PATH": f"{scratch}/driver",
    }


def in_python(job: Job, module: str, variables: dict[str, str]) -> Job:
    path = with_entry("PYTHONPATH", Path(__file__).resolve().parent.parent)
    command = [sys.executable, "-m", f"{__package__}.sides.{module}"]
    return replace(job, command=command, variables=variables | path | {"OMP_NUM_THREADS": "1"})


def built(job: Job, folder: Path, name: str) -> Job:
    return replace(job, command=[str(rivals.program(folder.resolve(), name))])


def flashinfer_jobs(job: Job, folder: Path) -> Iterator[Job]:
    if "moe" in job.cases:
        yield built(replace(job, cases=["moe"], setting="experts"), folder, "flashinfer_moe")
    if sums := [case for case in job.cases if case != "moe"]:
        yield built(replace(job, cases=sums), folder, "flashinfer")
        if job.n_pes == 8:
            yield built(replace(job, cases=sums, setting="72 registers"), folder, "flashinfer_72")


def nccl_jobs(job: Job, scratch: Path) -> Iterator[Job]:
    most = NCCL_MOST_BLOCKS[job.n_pes]
    common = NCCL_VARIABLES | with_entry("LD_LIBRARY_PATH", scratch) | {"NCCL_MAX_CTAS": str(most)}
    for case in job.cases:
        has_windows = case == "symmetric"
        memory = "windows" if has_windows else "plain"
        yield replace(job, cases=[case], variables=common, setting=memory)
        for blocks in (4, most // 2, most) if has_windows else (most // 2, most):
            names = ["NCCL_SYM_CTAS"] if has_windows else ["NCCL_MIN_CTAS", "NCCL_MAX_CTAS"]
            variables = common | dict.fromkeys(names, str(blocks))
            setting = f"{memory} {blocks} blocks"
            yield replace(job, cases=[case], variables=variables, setting=setting)


def with_entry(search_path: str, folder: Path) -> dict[str, str]:
    return {search_path: os.pathsep.join(filter(None, [str(folder), os.environ.get(search_path)]))}
