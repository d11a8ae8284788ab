"""`compare.py engine` with scripts in place of the rivals and of NVIDIA's tools."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from engine.rivals import program
from engine.rows import read_csv

COMPARE = Path(__file__).parents[1] / "compare.py"
ONE_ROW = 'echo "ordinary,1,,$ANYSHMEM_RANK,2000"'


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def compare(folder, *options):
    script(folder / "nvidia-smi", "echo 'card, 1.0'")
    script(folder / "nvidia-cuda-mps-control", f'echo "${{1:-$(cat)}}" >>"{folder}/daemon"')
    options = ["-n", "2", "--sides", "FlashInfer,vLLM", "--cases", "ordinary,norm", *options]
    options += ["--csv", folder / "rows.csv"]
    return subprocess.run(
        [sys.executable, COMPARE, "engine", folder, *options],
        env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SHMEM_BACKEND": "nvshmem"},
        capture_output=True,
        text=True,
        timeout=100,
    )


@pytest.mark.parametrize(
    ("then", "said", "daemons"),
    [
        ("echo norm,1,,0,wrong", "gave wrong results: norm of 1 rows", 1),
        ("sleep 0.5; exit 3", "failed with status 3", 2),
        ("exec sleep 100", "was stopped after 3 s", 2),
    ],
)
def test_a_failure_is_named_and_loses_no_other_row(tmp_path, then, said, daemons):
    script(program(tmp_path, "flashinfer"), f"{ONE_ROW}; {then}")
    script(program(tmp_path, "vllm"), ONE_ROW)
    done = compare(tmp_path, "--limit", "3")
    assert done.returncode == 1 and f"- FlashInfer at 2 PEs {said}." in done.stdout, done
    assert [row.side for row in read_csv(tmp_path / "rows.csv")] == ["FlashInfer", "vLLM"]
    assert (tmp_path / "daemon").read_text().split() == ["-d", "quit"] * daemons


def test_a_missing_program_is_refused_before_anything_runs(tmp_path):
    script(program(tmp_path, "flashinfer"), ONE_ROW)
    done = compare(tmp_path)
    assert done.returncode == 1 and "no current build of vLLM" in done.stderr, done
    assert not (tmp_path / "daemon").exists()
