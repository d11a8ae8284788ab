"""`python -m anyshmem.mock`: checks a whole script as it is."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType

from .._native import ShmemError
from .._simulated import here
from .._tensors import require_torch
from ._options import Options
from ._report import Report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m anyshmem.mock",
        description="Runs a script on simulated PEs under many schedules, and reports races, deadlocks "
        "and mismatched collectives. SHMEM_SEED replays one schedule.",
    )
    add = parser.add_argument
    add("-n", "--n-pes", type=int, default=2, help="how many PEs run it (default: 2)")
    add("--seeds", type=int, help="how many schedules to try (default: 32, or SHMEM_SEEDS)")
    add("--no-peer-access", dest="peer_access", action="store_false", help="as between hosts")
    add("--pretend-hosts", default="1", metavar="HOSTS", help="how many, or sizes such as 3+5")
    add("--vary-reduction-order", action="store_true", help="as a vendor's reductions may")
    add("--heap-size", type=int, metavar="BYTES", help="of each PE's symmetric heap")
    add("--max-teams", type=int, help="that can exist at once")
    add("--poll-limit", type=int, help="polls in a row that may show nothing new")
    add("--call-limit", type=int, help="calls and operators that a PE may make")
    add("--wall-limit", type=float, default=60, metavar="SECONDS", help="that a PE may stay away")
    add("script", type=Path)
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _run_script(code: CodeType) -> None:
    pe, module = here.pe, ModuleType("__main__")
    assert pe is not None
    module.__file__ = code.co_filename
    sys.modules["__main__"] = module
    pe.variables.own_modules = {"__main__": module}
    try:
        exec(code, vars(module))
    except SystemExit as leaving:
        if leaving.code:
            raise
    if not pe.has_called_init:
        raise ShmemError(
            "the script has called neither anyshmem.init nor init_process_group, so nothing was "
            "checked; if it starts other processes, check the script that they run"
        )


def main() -> None:
    parser = _parser()
    named = vars(parser.parse_args())
    n_pes, script, arguments = named.pop("n_pes"), named.pop("script"), named.pop("arguments")
    try:
        code = compile(script.read_bytes(), str(script.absolute()), "exec", dont_inherit=True)
    except OSError as error:
        parser.error(f"cannot read {script}: {error.strerror}")
    except (SyntaxError, ValueError) as error:
        sys.exit("".join(traceback.format_exception_only(error)).rstrip())
    require_torch()
    from ._session import check

    sys.argv, sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    seeds, this_module = itertools.count(), sys.modules["__main__"]

    @contextlib.contextmanager
    def around_seed() -> Iterator[None]:
        """Only the first seed's output is shown, and a failing one's."""
        output = io.TextIOWrapper(io.BytesIO(), "utf-8", "replace", write_through=True)
        try:
            with contextlib.redirect_stdout(output if next(seeds) else sys.stdout):
                yield
        except Report:
            print(output.buffer.getvalue().decode(errors="replace"), end="")
            raise
        finally:
            sys.modules["__main__"] = this_module

    try:
        check(n_pes, functools.partial(_run_script, code), Options(**named), around_seed)
    except Report as report:
        sys.stdout.flush()
        if (cause := report.__cause__) is not None:
            steps = cause.__traceback__
            while steps is not None and steps.tb_frame.f_code is not code:
                steps = steps.tb_next
            traceback.print_exception(type(cause), cause, steps)
        sys.exit(str(report))
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    count = next(seeds)
    print(
        f"anyshmem: no fault in {count} schedule{'s' * (count > 1)} of {n_pes} PEs", file=sys.stderr
    )


if __name__ == "__main__":
    main()
