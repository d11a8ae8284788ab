"""`python -m anyshmem.mock`, and the pytest plugin."""

import signal
import sys
import textwrap


def check(jobs, source, *options, arguments=(), **variables):
    command = sys.executable, "-m", "anyshmem.mock", *options, jobs.script(source), *arguments
    return jobs.finish(jobs.start(*command, **variables))


SCRIPT = """
    import os, sys
    import torch, torch.distributed as dist
    import state

    if __name__ == "__main__":
        dist.init_process_group("nccl", rank=int(os.environ["RANK"]))
        state.rank = dist.get_rank()
        total = torch.ones(2)
        work = dist.all_reduce(total, async_op=True)
        if sys.argv[1:] == ["--wait"]:
            work.wait()
        print("total", (total * 1).tolist(), "on", state.rank)
        dist.destroy_process_group()
        sys.exit(0)
"""


def test_a_script_is_checked_as_it_is(mock_jobs):
    (mock_jobs.folder / "state.py").write_text("rank = None")
    status, output = check(mock_jobs, SCRIPT, "-n", "3", arguments=["--wait"])
    assert status == 0
    assert sorted(output.splitlines()) == [
        "anyshmem: no fault in 32 schedules of 3 PEs",
        *(f"total [3.0, 3.0] on {rank}" for rank in range(3)),
    ]
    status, output = check(mock_jobs, SCRIPT, SHMEM_SEED="7")
    assert status == 1
    for part in "data race", "--> program.py:10", "--> program.py:13", "SHMEM_SEED=7":
        assert part in output


def test_a_pe_may_wait_inside_an_import(mock_jobs):
    library = mock_jobs.folder / "site-packages"
    library.mkdir()
    (library / "tables.py").write_text("import torch; [torch.ones(1) for _ in range(600)]")
    (mock_jobs.folder / "state.py").write_text("import anyshmem; inbox = anyshmem.zeros(4)")
    program = f"""
        import sys, anyshmem
        sys.path.append({str(library)!r})
        anyshmem.init()
        import tables, state
    """
    status, output = check(mock_jobs, program, "--seeds", "2", "--wall-limit", "10")
    assert status == 0, output


def test_a_script_that_spawns_its_ranks(mock_jobs):
    program = """
        import torch.distributed as dist, torch.multiprocessing as mp

        def main(rank, size):
            dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=size)
            assert rank == 0, "not the first"

        mp.spawn(main, args=(2,), nprocs=2)
    """
    status, output = check(mock_jobs, program)
    assert status == 1 and "PE 1 failed: AssertionError: not the first" in output
    assert output.split("Traceback")[1].splitlines()[1].endswith("line 8, in <module>")


def test_a_script_that_starts_no_job_does_not_pass(mock_jobs):
    status, output = check(mock_jobs, "print('hello')")
    assert status == 1 and "nothing was checked" in output


def test_an_interrupt_ends_a_check(mock_jobs):
    program = """
        import anyshmem
        anyshmem.init()
        print("started")
        while True:
            anyshmem.barrier()
    """
    # A shell's background job inherits an ignored SIGINT.
    command = "env", "--default-signal=INT", sys.executable, "-m", "anyshmem.mock"
    process = mock_jobs.start(*command, mock_jobs.script(program))
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    assert mock_jobs.finish(process)[0] == -signal.SIGINT


TESTS = """
    import anyshmem, pytest, torch

    @pytest.mark.shmem(3, seeds=4)
    @pytest.mark.parametrize("value", [2])
    def test_sum(value, tmp_path):
        total = torch.tensor([value], device=anyshmem.device())
        anyshmem.all_reduce(total)
        assert total.item() == 6 and anyshmem.backend_name() == "{backend}"

    @pytest.mark.shmem
    def test_assertion():
        assert [anyshmem.rank(), 5] == [0, 5]
        anyshmem.barrier()

    @pytest.mark.shmem
    def test_race():
        anyshmem.peer_tensor(anyshmem.zeros(1), 0).fill_(1)

    def test_unmarked():
        pytest.raises(anyshmem.ShmemError, anyshmem.rank)
"""


def run_tests(jobs, backend, *options):
    (jobs.folder / "test_it.py").write_text(textwrap.dedent(TESTS.format(backend=backend)))
    status, output = jobs.finish(jobs.start(sys.executable, "-m", "pytest", "-q", *options))
    assert status == 1
    assert ">       assert [anyshmem.rank(), 5] == [0, 5]" in output
    assert "At index 0 diff: 1 != 0" in output and "_session" not in output
    return output


def test_marked_tests_run_under_the_checker(mock_jobs):
    output = run_tests(mock_jobs, "check")
    assert "2 failed, 2 passed" in output and "error: data race" in output
    assert "PE 1 failed" in output and "replay: SHMEM_SEED=0" in output


def test_marked_tests_run_as_processes(jobs):
    output = run_tests(jobs, jobs.backend, "--shmem-processes", "-k", "not race")
    assert "1 failed, 2 passed" in output and "this is PE 1 of 2" in output
