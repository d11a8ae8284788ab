"""The commands `gloo`, `nccl` and `hosts`: torch.distributed on another backend and on ours."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from engine import jobs, rivals
from engine.command import FOLDER, some_of
from engine.report import MISSING, show_ratio, table
from operations import OURS, PEERS, Row, Side, measure

CPU_OPS = (
    *("all_reduce", "all_reduce_async", "all_gather", "all_gather_list", "reduce_scatter"),
    *("broadcast", "all_to_all", "reduce", "gather", "scatter", "send_recv", "barrier"),
)
CPU_SIZES = (4, 64, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
GRAPH_OPS = ("all_reduce", "all_gather", "reduce_scatter")
GPU_OPS = (*GRAPH_OPS, *(f"{op}_host" for op in (*GRAPH_OPS, "all_reduce_async")))
GPU_SIZES = (1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
HOSTS_SIZES = (1 << 10, 16 << 10, 256 << 10, 2 << 20, 16 << 20, 128 << 20)


def add_gloo(parser: argparse.ArgumentParser) -> None:
    add_common(parser, CPU_OPS, CPU_SIZES, rounds=3)
    parser.set_defaults(run=against_gloo)


def add_nccl(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER, help="what `fetch` filled")
    add_common(parser, GPU_OPS, GPU_SIZES, rounds=1)
    parser.set_defaults(run=against_nccl)


def add_hosts(parser: argparse.ArgumentParser) -> None:
    add_nccl(parser)
    parser.set_defaults(pes=4, hosts=2, ops=GRAPH_OPS, sizes=HOSTS_SIZES)


def add_common(
    parser: argparse.ArgumentParser, ops: tuple[str, ...], sizes: tuple[int, ...], rounds: int
) -> None:
    parser.add_argument("-n", "--pes", type=int, default=2, choices=sorted(jobs.NCCL_MOST_BLOCKS))
    parser.add_argument("--rounds", type=int, default=rounds, help="how often each side runs")
    parser.add_argument("--limit", type=float, default=300, help="the seconds that a side may take")
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, metavar="BYTES")
    parser.add_argument("--ops", type=some_of(ops), default=ops, metavar="OP,...")
    parser.set_defaults(hosts=1)


def side(name: str, device: str, args: argparse.Namespace, variables: dict[str, str]) -> Side:
    settings = {"OMP_NUM_THREADS": "1", "SHMEM_TIMEOUT": os.environ.get("SHMEM_TIMEOUT", "60")}
    environment = ["env", *(f"{key}={value}" for key, value in (settings | variables).items())]
    program = [sys.executable, str(PEERS / "distributed.py"), name.lower(), device]
    where = ["--backend", "mock"] if device == "cpu" else ["--pretend-hosts", str(args.hosts)]
    launcher = [args.anyshmem, "run", *where, "-n", str(args.pes), "--"]
    command = [*launcher, *environment, *program, ",".join(args.ops), *map(str, args.sizes)]
    return Side(name, lambda _: command)


def against_gloo(args: argparse.Namespace) -> None:
    sides = [side(OURS, "cpu", args, {}), side("Gloo", "cpu", args, {"GLOO_SOCKET_IFNAME": "lo"})]
    with tempfile.TemporaryDirectory() as scratch:
        report(measure(sides, args.rounds, args.limit, Path(scratch)), "Gloo", args)


def against_nccl(args: argparse.Namespace) -> None:
    """PyTorch's own NCCL refuses ranks that share a GPU, so a newer one takes its place."""
    if not rivals.packed_nccl(args.folder).exists():
        sys.exit(f"{args.folder} has no NCCL; run `compare.py fetch` on it")
    with tempfile.TemporaryDirectory() as scratch:
        rivals.unpack_nccl(args.folder, Path(scratch))
        most = str(jobs.NCCL_MOST_BLOCKS[args.pes])
        common = jobs.NCCL_VARIABLES | {"LD_PRELOAD": f"{scratch}/{rivals.NCCL}"}
        # Between hosts, both sides use the same NCCL in the same way.
        ours = common | {"NCCL_MAX_CTAS": most} if args.hosts > 1 else {}
        sides = [side(OURS, "cuda", args, ours)] + [
            side("NCCL", "cuda", args, common | dict.fromkeys(bounds, most))
            for bounds in (["NCCL_MAX_CTAS"], ["NCCL_MAX_CTAS", "NCCL_MIN_CTAS"])
        ]
        report(measure(sides, args.rounds, args.limit, Path(scratch)), "NCCL", args)


def report(best: dict[Row, dict[str, float]], peer: str, args: argparse.Namespace) -> None:
    lines = []
    for op in args.ops:
        rows = [best.get((op, size), {}) for size in args.sizes]
        ratios = [row[peer] / row[OURS] if len(row) == 2 else None for row in rows]
        known = [ratio for ratio in ratios if ratio]
        mean = statistics.geometric_mean(known) if known else None
        times = [f"{row[OURS] / 1e3:,.1f}" if OURS in row else MISSING for row in rows]
        lines.append([f"`{op}`, µs", *times, ""])
        lines.append([f"↳ {peer}'s over ours", *map(show_ratio, [*ratios, mean])])
    heading = [f"{args.pes} PEs, bytes", *(f"{size:,}" for size in args.sizes), "Geometric mean"]
    print("\n".join(table(heading, lines)))
