"""Runs a function on each PE under each seed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import _distributed_c10d

from .. import _native
from .._native import ShmemError
from .._simulated import here
from . import _patches, _threads
from ._globals import Globals
from ._operators import watching
from ._options import Options, check_count, has_run
from ._pe import Seed, SimulatedPe
from ._report import report_of

_Result = TypeVar("_Result")

# How long a PE has to notice that its world has ended, before it is left behind.
_GRACE_SECONDS = 5
_LOOK_SECONDS = 0.1

# The PEs of two checks would take each other's variables.
_one_at_a_time = threading.Lock()


def check(
    n_pes: int,
    function: Callable[[], _Result],
    options: Options,
    around_seed: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> list[_Result]:
    __tracebackhide__ = True
    check_count("n_pes", n_pes)
    if here.pe is not None:
        raise ShmemError("a checked run cannot start another; call anyshmem.mock.run outside it")
    first: tuple[int, list[_Result]] | None = None
    with _one_at_a_time, _patches.installed():
        for run in _native.Session(n_pes, options.hosts(n_pes), options):
            with around_seed():
                results = _run_seed(run, n_pes, function)
                first = first or (run.seed, results)
                if options.compare_results:
                    _compare(first, (run.seed, results))
    assert first is not None
    return first[1]


def _run_seed(run: _native.Run, n_pes: int, function: Callable[[], _Result]) -> list[_Result]:
    __tracebackhide__ = True
    outside = Globals()
    seed = Seed(run, n_pes, outside)
    results: list[Any] = [None] * n_pes

    def run_pe(pe: SimulatedPe) -> None:
        __tracebackhide__ = True
        _native.sleep_if_ended()
        try:
            pe.enter()
            _threads.pass_on_daemon(False)
            with watching():
                results[pe.rank] = has_run(function())
            _threads.join_all(pe)
            pe.world.finish([])
        except BaseException as error:
            pe.fail(error.with_traceback(error.__traceback__.tb_next))  # type: ignore[union-attr]
        finally:
            _distributed_c10d._unregister_all_process_groups()

    pes = [SimulatedPe(seed, rank, Globals.of_pe(rank, n_pes)) for rank in range(n_pes)]
    threads = [
        threading.Thread(target=run_pe, args=[pe], name=f"PE {pe.rank}", daemon=True) for pe in pes
    ]
    try:
        for thread in threads:
            thread.start()
        _join(run, threads)
    except BaseException as error:
        run.stop(f"the check was interrupted by {type(error).__name__}")
        _join(run, [thread for thread in threads if thread.ident])
        raise
    finally:
        verdict = run.verdict()
        run.close()
        for held in list(seed.queued.values()):
            held.clear()
        # DTensor's caches keep a mesh for good, and its groups would keep the world.
        for mesh in seed.meshes.values():
            vars(mesh).get("_pg_registry", {}).clear()
        seed.put_in_place(outside, for_good=True)
        for pe in pes:
            outside.undo_exports(pe.variables)
    if verdict is not None:
        raise report_of(verdict) from (seed.failures[0][1] if seed.failures else None)
    if seed.failures:
        raise seed.failures[0][1]
    return results


def _join(run: _native.Run, threads: list[threading.Thread]) -> None:
    looks_left = _GRACE_SECONDS / _LOOK_SECONDS
    for thread in threads:
        while thread.is_alive() and looks_left > 0:
            thread.join(_LOOK_SECONDS)
            looks_left -= thread.is_alive() and run.verdict() is not None


def _compare(first: tuple[int, list[Any]], other: tuple[int, list[Any]]) -> None:
    __tracebackhide__ = True
    for pe, (expected, found) in enumerate(zip(first[1], other[1])):
        if (difference := _difference(expected, found, "result")) is not None:
            texts = (first[0], difference[0]), (other[0], difference[1])
            raise report_of(_native.Session.unstable(pe, texts))


def _difference(one: Any, other: Any, path: str) -> tuple[str, str] | None:
    """Both values at the first place where two results differ. A NaN equals a NaN."""
    if one is other:
        return None
    if type(one) is type(other):
        if isinstance(one, (list, tuple)) and len(one) == len(other):
            one, other = dict(enumerate(one)), dict(enumerate(other))
        if isinstance(one, dict) and one.keys() == other.keys():
            parts = (_difference(one[key], other[key], f"{path}[{key!r}]") for key in one)
            return next(filter(None, parts), None)
        if hasattr(one, "__dlpack__") and (one.shape, one.dtype) == (other.shape, other.dtype):
            one, other = torch.as_tensor(one).detach(), torch.as_tensor(other).detach()
            places = ((one != other) & ((one == one) | (other == other))).nonzero()
            if not len(places):
                return None
            place = tuple(places[0].tolist())
            path, one, other = f"{path}{list(place) or ''}", one[place].item(), other[place].item()
    is_array = hasattr(one, "__dlpack__") or hasattr(other, "__dlpack__")
    if not is_array and (one == other or (one != one and other != other)):
        return None
    return f"{path} is {one!r}", f"{path} is {other!r}"
