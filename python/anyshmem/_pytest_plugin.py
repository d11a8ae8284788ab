"""Runs a test that is marked `shmem` on several PEs: under the checker, or as real processes."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

import anyshmem

from ._tensors import require_torch
from .mock._options import Options, has_run

# Set in the PEs of a real job: the test to run, and the folder for their reports.
_JOB = "ANYSHMEM_PYTEST_JOB"

_FAILED_REPORT = pytest.StashKey[pytest.TestReport]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("anyshmem").addoption(
        "--shmem-processes",
        action="store_true",
        help="run tests marked `shmem` as real processes on this machine's backend, with `anyshmem run`",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "shmem(n_pes=2, **options): run the test on each of that many PEs, under anyshmem's checker "
        "with the options of anyshmem.mock.run, or with --shmem-processes as real processes",
    )


def _job() -> dict[str, str] | None:
    return json.loads(os.environ.get(_JOB, "null"))  # type: ignore[no-any-return]


def _read_mark(n_pes: int = 2, **options: Any) -> tuple[int, Options]:
    return n_pes, Options(**options)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if job := _job():
        items[:] = [item for item in items if item.nodeid == job["test"]]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Every kind of test calls its `obj`, a method of `unittest` too."""
    if (mark := item.get_closest_marker("shmem")) is None or not isinstance(item, pytest.Function):
        return
    n_pes, options = _read_mark(*mark.args, **mark.kwargs)
    test = getattr(item.obj, "_on_one_pe", item.obj)

    @functools.wraps(test)
    def on_all_pes(*args: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True
        call = functools.partial(test, *args, **fixtures)
        if _job():
            _run_as_pe(call)
        elif item.config.option.shmem_processes:
            _start_processes(item, n_pes, options)
        else:
            _check(item, call, n_pes, options)

    on_all_pes._on_one_pe = test  # type: ignore[attr-defined]
    item.obj = on_all_pes


def _check(item: pytest.Item, test: Any, n_pes: int, options: Options) -> None:
    __tracebackhide__ = True
    try:
        named = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        anyshmem.mock.run(n_pes, test, **named)
        return
    except anyshmem.mock.Report as report:
        text, error = str(report), report.__cause__
    if error is None:
        pytest.fail(text, pytrace=False)
    item.add_report_section("call", "anyshmem", text)
    raise error


def _run_as_pe(test: Any) -> None:
    __tracebackhide__ = True
    anyshmem.init()
    if anyshmem.device() != "cpu":
        require_torch().cuda.set_device(anyshmem.device())
    # As under the checker, a test may call these too.
    with mock.patch.multiple(anyshmem, init=lambda **_: None, finalize=anyshmem.barrier):
        has_run(test())
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
    anyshmem.finalize()


def _start_processes(item: pytest.Item, n_pes: int, options: Options) -> None:
    __tracebackhide__ = True
    if (launcher := shutil.which("anyshmem")) is None:
        message = "--shmem-processes needs `anyshmem`; run `cargo install --locked --path cli`"
        pytest.fail(message, pytrace=False)
    if options.kills or options.failed_allocations:
        pytest.skip("only the checker can inject a fault")
    config = item.config
    settings = {"SHMEM_SYMMETRIC_SIZE": options.heap_size, "SHMEM_MAX_TEAMS": options.max_teams}
    variables = {name: str(value) for name, value in settings.items() if value is not None}
    variables["SHMEM_PRETEND_HOSTS"] = options.hosts(n_pes)
    variables |= {} if options.peer_access else {"SHMEM_PEER_ACCESS": "0"}
    with tempfile.TemporaryDirectory() as folder:
        variables[_JOB] = json.dumps({"test": item.nodeid, "folder": folder})
        # The PEs must not write the parent's cache and reports, or start workers of their own.
        command = [
            sys.executable,
            "-m",
            "pytest",
            str(item.path),
            "-qs",
            "--tb=" + config.option.tbstyle,
        ]
        command += [
            "-o",
            "addopts=",
            "-o",
            f"cache_dir={folder}/cache",
            f"--rootdir={config.rootpath}",
        ]
        command += ["-c", str(config.inipath)] if config.inipath else []
        job = subprocess.run(
            [launcher, "run", "-n", str(n_pes), "--", *command],
            env={**os.environ, "PYTEST_ADDOPTS": "", **variables},
            cwd=config.invocation_params.dir,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        paths = sorted(Path(folder).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        written = [(path.stem, json.loads(path.read_text())) for path in paths]
    load = config.hook.pytest_report_from_serializable
    reports = [(rank, load(config=config, data=data)) for rank, data in written]
    for rank, report in reports:
        if not report.passed:
            item.stash[_FAILED_REPORT] = report
            item.add_report_section("call", "anyshmem", f"this is PE {rank} of {n_pes}")
            pytest.fail(f"PE {rank} has failed")
    if job.returncode or len(reports) != n_pes:
        pytest.fail(f"the job ended with status {job.returncode}:\n{job.stdout}", pytrace=False)
    print(job.stdout, end="")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call" and (theirs := item.stash.get(_FAILED_REPORT, None)):
        report.outcome, report.longrepr = theirs.outcome, theirs.longrepr
        if hasattr(theirs, "wasxfail"):
            report.wasxfail = theirs.wasxfail
    if (job := _job()) and (call.when == "call" or not report.passed):
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        # Before the peers hear of it, so that the first report is the cause.
        path = Path(job["folder"], os.environ["ANYSHMEM_RANK"])
        path.write_text(json.dumps(data))
        path.rename(path.with_suffix(".json"))
        if not report.passed and (world := anyshmem._world.current) is not None:
            world.abort(f"its test has {report.outcome}")
    return report
