"""The commands `gpu` and `cpu`: each peer's time for each operation, as a multiple of ours."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
OURS = "anyshmem"
HEADING = "op,bytes,ns"

Row = tuple[str, int]


@dataclass
class Side:
    """A program that prints rows of op,bytes,ns. Its command gets the name of an unused file."""

    name: str
    command: Callable[[Path], list[str]]
    # Whether it prints its heading right after its first barrier.
    times_launch: bool = False


def gpu_sides(args: argparse.Namespace, build: Path) -> list[Side]:
    spec = find_spec("nvidia.nvshmem")
    if spec is None or not spec.submodule_search_locations:
        sys.exit("NVSHMEM's wheel is needed: pip install nvidia-nvshmem-cu13")
    home, peer = next(iter(spec.submodule_search_locations)), str(build / "nvshmem")
    link = [f"-L{home}/lib", "-l:libnvshmem_host.so.3", "-Xlinker", f"-rpath={home}/lib"]
    source = ["-O2", "-x", "c++", str(PEERS / "nvshmem.cu"), f"-I{home}/include"]
    subprocess.run(["nvcc", *source, "-o", peer, *link], check=True)

    sizes = [str(size) for size in args.sizes or (1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20)]
    shared = "barrier_all,all_reduce_f32,all_to_all,all_gather,reduce_scatter,broadcast"
    run = [args.anyshmem, "run", "-n", str(args.pes), "--"]
    bench = [args.anyshmem, "bench", "--csv", "-n", str(args.pes), "--sizes", ",".join(sizes)]
    return [
        Side(OURS, lambda _: [*bench, "--graph", "--ops", f"copy,all_reduce_bf16,{shared}"]),
        Side(OURS, lambda _: [*bench, "--ops", "put_bw"]),
        Side("NVSHMEM", lambda file: [*run, peer, str(file), "graph", shared, *sizes]),
        Side("NVSHMEM", lambda file: [*run, peer, str(file), "calls", "put_bw", *sizes]),
        Side(
            "PyTorch",
            lambda file: [*run, sys.executable, str(PEERS / "pytorch.py"), str(file), *sizes],
        ),
    ]


def cpu_sides(args: argparse.Namespace, build: Path) -> list[Side]:
    """The peers are Debian's: apt-get install libopenmpi-dev libmpich-dev"""
    sizes = [str(size) for size in args.sizes or (8, 4 << 10, 64 << 10, 1 << 20, 64 << 20)]
    words = "put_quiet,get,fetch_add,pingpong_rtt"
    ops = args.ops or f"{words},barrier_all,put_bw,all_reduce_f32,all_to_all,broadcast"
    heap = f"{4 * max(map(int, sizes)) // (1 << 20) + 64}M"
    open_mpi = ["--allow-run-as-root", "--mca", "btl", "self,vader"]
    open_mpi += ["--mca", "oob_tcp_if_include", "lo", "-x", f"SHMEM_SYMMETRIC_HEAP_SIZE={heap}"]
    # With its memory patcher, Open MPI 4.1's OpenSHMEM crashes as it shuts down.
    open_mpi += ["--mca", "memory", "^patcher", "-x", "UCX_TLS=sm,self"]
    mpich = ["-genv", "UCX_TLS", "sm,self", "-iface", "lo"]
    if args.pes > len(os.sched_getaffinity(0)):
        open_mpi += ["--oversubscribe", "--bind-to", "none"]
    else:
        mpich += ["-bind-to", "core"]

    def peer(name: str, compiler: list[str], launcher: list[str]) -> Side:
        if shutil.which(compiler[0]) is None:
            sys.exit(f"{name} needs {compiler[0]}; install it, or pass --without {name}")
        program = str(build / name)
        subprocess.run([*compiler, "-O2", str(PEERS / "cpu.c"), "-o", program], check=True)
        return Side(name, lambda _: [*launcher, "-n", str(args.pes), program, ops, *sizes], True)

    peers = {
        "OpenSHMEM": (["oshcc", "-DOPENSHMEM"], ["oshrun", *open_mpi]),
        "OpenMPI": (["mpicc.openmpi"], ["mpirun.openmpi", *open_mpi]),
        "MPICH": (["mpicc.mpich"], ["mpirun.mpich", *mpich]),
    }
    bench = [args.anyshmem, "bench", "--csv", "--backend", "mock", "-n", str(args.pes)]
    ours = Side(OURS, lambda _: [*bench, "--ops", ops, "--sizes", ",".join(sizes)], True)
    return [ours, *(peer(name, *how) for name, how in peers.items() if name not in args.without)]


def rows_of(side: Side, unused_file: Path, limit: float) -> Iterator[tuple[Row, float]]:
    command, start = side.command(unused_file), time.monotonic_ns()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        watchdog = threading.Timer(limit, process.terminate)
        watchdog.start()
        for line in process.stdout or ():
            if line.strip() == HEADING:
                if side.times_launch:
                    yield ("launch", 0), time.monotonic_ns() - start
            elif line.count(",") == 2:
                op, size, nanoseconds = line.split(",")
                yield (op, int(size)), float(nanoseconds)
        status = process.wait()
        watchdog.cancel()
        errors.seek(0)
        if time.monotonic_ns() - start > limit * 1e9:
            print(f"warning: {side.name} was stopped after {limit} s", file=sys.stderr)
        elif status != 0:
            sys.exit(f"{side.name} failed: {' '.join(command)}\n{errors.read()}")
        sys.stderr.writelines(line for line in errors if line.startswith("warning:"))


def measure(
    sides: list[Side], rounds: int, limit: float, scratch: Path
) -> dict[Row, dict[str, float]]:
    """Each side's best time for each row. Taking turns spreads the machine's moods over all."""
    best: dict[Row, dict[str, float]] = defaultdict(dict)
    for turn, side in enumerate(sides * rounds):
        print(f"turn {turn + 1} of {len(sides) * rounds}: {side.name}", file=sys.stderr)
        for row, nanoseconds in rows_of(side, scratch / f"turn-{turn}", limit):
            best[row][side.name] = min(nanoseconds, best[row].get(side.name, float("inf")))
    return best


def report(best: dict[Row, dict[str, float]], peers: list[str]) -> None:
    print("| op | bytes | anyshmem, us | " + " | ".join(peers) + " |")
    print("|---|--:|--:|" + "--:|" * len(peers))
    ratios: dict[str, list[float]] = defaultdict(list)
    for (op, size), times in best.items():
        if OURS not in times:
            sys.exit(f"{OURS} gave no time for {op} of {size} bytes")
        cells = []
        for peer in peers:
            if peer in times:
                ratios[peer].append(times[peer] / times[OURS])
            cells.append(f"{ratios[peer][-1]:.2f}x" if peer in times else "")
        print(f"| {op} | {size} | {times[OURS] / 1e3:.3f} | " + " | ".join(cells) + " |")
    for peer, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{peer}: least {min(found):.2f}x, geometric mean {mean:.2f}x of {len(found)} rows")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--pes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help="how often each side runs")
    parser.add_argument("--limit", type=float, default=120, help="the seconds that a side may take")
    parser.add_argument("--sizes", type=int, nargs="+", metavar="BYTES")
    parser.add_argument("--ops", metavar="OP,...", help="on the CPU, only these operations")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER")
    parser.set_defaults(run=compare)


def compare(args: argparse.Namespace) -> None:
    os.environ.setdefault("SHMEM_TIMEOUT", "60")
    with tempfile.TemporaryDirectory() as folder:
        every = (gpu_sides if args.command == "gpu" else cpu_sides)(args, Path(folder))
        sides = [side for side in every if side.name not in args.without]
        peers = list(dict.fromkeys(side.name for side in sides if side.name != OURS))
        report(measure(sides, args.rounds, args.limit, Path(folder)), peers)
