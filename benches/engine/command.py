"""The commands `engine`, `fetch` and `build`."""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from . import rivals, shared_gpu
from .cases import CALLS, CASES, OURS, PES
from .jobs import SIDES, Job, plan
from .report import Results, markdown
from .rows import Row, combine, read_csv, write_csv

T = TypeVar("T")
FOLDER = Path(__file__).parents[2] / "target" / "rivals"


def add_fetch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER)
    parser.add_argument("--without-nccl", action="store_true", help="most of the size is NCCL")
    parser.set_defaults(run=lambda args: rivals.fetch(args.folder, not args.without_nccl))


def add_build(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER)
    parser.set_defaults(run=lambda args: rivals.build(args.folder))


def add_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=FOLDER, help="what `fetch` and `build` filled")
    for flags, choices, default in (
        (["-n", "--pes"], PES, list(PES)),
        (["--rows"], CALLS, list(CALLS)),
        (["--cases"], CASES, list(CASES)),
        (["--sides"], SIDES, None),
    ):
        add(*flags, type=some_of(choices), default=default, help=f"some of {listed(choices)}")
    add("--csv", type=Path, metavar="FILE", help="also write the time of every setting")
    add(
        "--rivals-from",
        type=Path,
        metavar="FILE",
        help="take the rivals that --sides does not name from an earlier --csv, for tuning",
    )
    add("--limit", type=float, default=60, help="the seconds that a job may take [60]")
    add("--total-limit", type=float, default=300, help="the seconds that all may take [300]")
    parser.set_defaults(run=compare)


def listed(choices: Iterable[object]) -> str:
    return ",".join(map(str, choices))


def some_of(choices: Iterable[T]) -> Callable[[str], list[T]]:
    named = {str(choice).lower(): choice for choice in choices}

    def parse(text: str) -> list[T]:
        words = dict.fromkeys(word.strip().lower() for word in text.split(","))
        if not words.keys() <= named.keys():
            raise argparse.ArgumentTypeError(f"expected some of {listed(choices)}, not {text!r}")
        return [named[word] for word in words]

    return parse


def compare(args: argparse.Namespace) -> None:
    sides = args.sides or ([OURS] if args.rivals_from else list(SIDES))
    results = Results(args.cases, args.pes, args.rows)
    if args.rivals_from:
        results.borrowed = borrow(args.rivals_from, args.csv, but=[OURS, *sides])
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as scratch:
        jobs = list(plan(sides, args.pes, args.cases, args.folder, Path(scratch)))
        check_programs(jobs, args.folder)
        try:
            run_all(jobs, args, Path(scratch), results)
        except (KeyboardInterrupt, OSError) as error:
            results.failures.append(f"The run ended early: {str(error) or 'it was interrupted'}.")
    print(markdown(results))
    sys.exit(1 if results.failures else 0)


def borrow(path: Path, csv: Path | None, but: list[str]) -> list[Row]:
    try:
        if csv is not None and csv.exists() and csv.samefile(path):
            sys.exit(f"--csv would overwrite the rivals' rows in {path}; name another file")
        rows = [row for row in read_csv(path) if row.side not in but]
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path} as a file that --csv wrote: {error}")
    if not rows:
        sys.exit(f"{path} has no rows of a rival that this run leaves out")
    return rows


def check_programs(jobs: list[Job], folder: Path) -> None:
    if not jobs:
        sys.exit("none of these sides has one of these cases; change --sides or --cases")
    for job in jobs:
        lacks_nccl = job.side == "NCCL" and not rivals.packed_nccl(folder).exists()
        if lacks_nccl or not Path(job.command[0]).exists():
            sys.exit(
                f"{folder} has no current build of {job.side}; run `compare.py fetch` and "
                f"`compare.py build` on it, or leave {job.side} out with --sides"
            )


def run_all(jobs: list[Job], args: argparse.Namespace, scratch: Path, results: Results) -> None:
    start, gpu_name = time.monotonic(), shared_gpu.describe()
    shapes = ",".join(f"{rows}:{CALLS[rows]}" for rows in args.rows)
    if args.csv:
        write_csv(args.csv, [])
    with contextlib.closing(shared_gpu.SharedGpu(args.anyshmem)) as gpu:
        for index, job in enumerate(jobs):
            if job.side == "NCCL" and not (scratch / rivals.NCCL).exists():
                rivals.unpack_nccl(args.folder, scratch)
            left = args.total_limit - (time.monotonic() - start)
            if left <= 0:
                raise TimeoutError(f"--total-limit left out {len(jobs) - index} jobs, from {job}")
            command = [*job.command, f"{scratch}/job-{index}", listed(job.cases), shapes]
            outcome = gpu.run(job.n_pes, command, job.variables, min(args.limit, left))
            record(job, outcome, gpu_name, results)
            print(f"[{time.monotonic() - start:3.0f} s] {job}", file=sys.stderr)
            if args.csv:
                write_csv(args.csv, results.measured)


def record(job: Job, outcome: shared_gpu.Outcome, gpu_name: str, results: Results) -> None:
    times, wrong = combine(outcome.output, job.n_pes)
    for (case, rows, setting), ns in times.items():
        setting = f"{setting} {job.setting}".strip()
        results.measured.append(Row(job.side, case, job.n_pes, rows, setting, ns, gpu_name))
    if wrong:
        names = (f"{case} of {rows} rows {setting}".strip() for case, rows, setting in wrong)
        results.failures.append(f"{job} gave wrong results: {', '.join(names)}.")
    if outcome.failure or not (times or wrong):
        failure = f"{job} {outcome.failure or 'measured nothing'}."
        results.failures.append(failure)
        print(failure, *outcome.errors.splitlines()[-20:], sep="\n  ", file=sys.stderr)
