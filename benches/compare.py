"""Times anyshmem and other libraries in one run, and prints their times as multiples of ours.

python3 benches/compare.py fetch && python3 benches/compare.py build
python3 benches/compare.py engine --csv rows.csv
python3 benches/compare.py gpu -n 2
python3 benches/compare.py cpu --rounds 9
python3 benches/compare.py gloo
python3 benches/compare.py nccl -n 4
"""

import argparse
import shutil

import backends
import operations
from engine import command as engine


def runnable(command: str) -> str:
    if shutil.which(command) is None:
        raise argparse.ArgumentTypeError(f"cannot run {command}; install it, or give its path")
    return command


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_options, purpose in (
        ("engine", engine.add_engine, "the calls of an inference engine, on Hopper"),
        ("gpu", operations.add_options, "each operation, against NVSHMEM and PyTorch"),
        ("cpu", operations.add_options, "each operation, against OpenSHMEM, Open MPI and MPICH"),
        ("gloo", backends.add_gloo, "torch.distributed on the CPU, against its Gloo backend"),
        ("nccl", backends.add_nccl, "torch.distributed on one GPU, against its NCCL backend"),
        ("hosts", backends.add_hosts, "the same on two pretend hosts, with sockets between them"),
    ):
        comparison = commands.add_parser(name, help=purpose)
        add_options(comparison)
        comparison.add_argument(
            "--anyshmem", type=runnable, default="anyshmem", help="the command, as a release build"
        )
    engine.add_fetch(commands.add_parser("fetch", help="download the rivals of `engine` with pip"))
    engine.add_build(commands.add_parser("build", help="compile them with nvcc; it needs no GPU"))
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
