"""A status, a trace and a timeout give Python's lines, and PyTorch's profiler sees each call."""

import json

import pytest

START = """\
    import time, torch, anyshmem
    anyshmem.init()
    x = anyshmem.zeros(256, dtype=torch.float32)
    flags = anyshmem.zeros(4, dtype=torch.int64)
"""


def test_a_status_and_a_timeout_name_lines_of_the_program(jobs):
    source = """\
    if anyshmem.rank() == 1:
        anyshmem.wait_until(flags[2:3], ">=", 1)
    else:
        anyshmem.world().set_timeout(60)  # So that PE 1's wait is the first to time out.
    anyshmem.all_reduce(x)
    anyshmem.synchronize()
    """
    status, output = jobs.run(2, START + source, SHMEM_STATUS_AFTER="0.1", SHMEM_TIMEOUT="6")
    assert status != 0
    assert output.count("PE 1 is behind.") == 1
    assert "wait at program.py:6" in output
    assert "1024 bytes into the buffer (made at program.py:3)" in output
    assert "until the signal (element 2 of those made at program.py:4) is >= 1" in output
    assert "(element 2 of those made at program.py:4) becoming >= 1" in output


def test_a_status_names_the_rank_that_is_absent_from_a_groups_first_call(mock_jobs):
    source = """\
    import time, anyshmem, torch.distributed as dist
    dist.init_process_group("anyshmem")
    group = dist.new_group()
    time.sleep(3 * (dist.get_rank() == 1))
    dist.barrier(group)
    """
    status, output = mock_jobs.run(3, source, SHMEM_STATUS_AFTER="0.5")
    assert status == 0 and "PE 1 is behind" in output
    assert "PEs 0, 2\n  host      is in team_of at program.py:5" in output


def test_a_status_shows_earlier_allocations_while_a_pe_is_in_one(mock_jobs):
    source = """\
    import time, anyshmem
    anyshmem.init()
    anyshmem.barrier()
    first = anyshmem.zeros(4)
    time.sleep(2 * anyshmem.rank())
    second = anyshmem.zeros(4)
    """
    status, output = mock_jobs.run(2, source, SHMEM_STATUS_AFTER="0.5")
    assert status == 0 and output.count("after alloc at program.py:4") == 2


def test_a_status_names_a_member_that_has_skipped_its_subgroups_first_call(mock_jobs):
    source = """\
    import anyshmem, torch.distributed as dist
    dist.init_process_group("anyshmem")
    group = dist.new_group([0, 1])
    dist.barrier()
    dist.get_rank() == 0 and dist.barrier(group)
    dist.barrier()
    """
    status, output = mock_jobs.run(3, source, SHMEM_STATUS_AFTER="1", SHMEM_TIMEOUT="4")
    assert status != 0 and "PEs 0, 1 wait for each other" in output
    assert "makes the team of PEs 0, 1\n            waits for PE 1\n" in output
    assert "after barrier at program.py:4" in output and "after team_of" not in output


@pytest.mark.parametrize(
    "call", ["dist.all_reduce(torch.ones(2), async_op=True)", "loss.backward()"]
)
def test_a_status_gives_the_line_that_made_an_asynchronous_call(mock_jobs, call):
    source = f"""\
    import time, torch, anyshmem, torch.distributed as dist
    dist.init_process_group("anyshmem")
    loss = (model := torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)))(torch.ones(2))
    dist.barrier(), time.sleep(3 * (dist.get_rank() == 1))
    work = {call}
    work and work.wait()
    """
    status, output = mock_jobs.run(2, source, SHMEM_STATUS_AFTER="1")
    assert status == 0 and "all_reduce at program.py:5" in output


def test_a_trace_and_the_profiler_have_each_call(jobs):
    source = """\
    anyshmem.barrier()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            anyshmem.all_reduce(x)
    anyshmem.synchronize()
    names = [event.name for event in profile.events()]
    assert [name for name in names if "anyshmem" in name] == ["anyshmem::all_reduce"] * 3, names
    """
    status, output = jobs.run(2, START + source, SHMEM_TRACE="trace.json")
    assert (status, output.count("time per PE")) == (0, 1)
    events = json.loads((jobs.folder / "trace.json").read_text())
    sums = [it["args"] for it in events if it["name"] == "all_reduce" and it["cat"] == "stream"]
    found = {(it["line"], it["made_at"], it["bytes"]) for it in sums}
    assert len(sums) >= 6
    assert found == {("program.py:8", "program.py:3", 1024)}


def test_a_killed_jobs_trace_has_the_streams_own_times(jobs):
    source = """\
    import os
    big = anyshmem.zeros((2, 1 << 21))
    anyshmem.barrier(), anyshmem.synchronize()
    time.sleep(0.5 * anyshmem.rank())
    anyshmem.all_reduce(x)
    anyshmem.put(big[0], big[1], 1 - anyshmem.rank())
    anyshmem.barrier()
    time.sleep(2), os.kill(os.getpid(), 9)
    """
    assert jobs.run(2, START + source, SHMEM_TRACE="trace.json")[0] != 0
    text = (jobs.folder / "trace.json").read_text().rstrip("],\n") + "]"
    events = [it for it in json.loads(text) if it.get("cat") == "stream" and it["pid"] == 0]
    starts = {it["name"]: it["ts"] for it in events if it["ph"] != "E"}
    ends = {it["name"]: it["ts"] + it.get("dur", 0) for it in events if it["ph"] != "B"}
    assert starts["put"] - starts["all_reduce"] > 200_000
    assert starts["put"] + 1 < ends["put"] <= starts["barrier"] + 1


@pytest.mark.gpu
def test_a_streams_first_call_shows_behind_its_computation(gpu_jobs):
    source = """\
    torch.cuda.set_device(anyshmem.device())
    torch.cuda._sleep(1), anyshmem.all_reduce(x), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        anyshmem.all_reduce(x)
    torch.cuda.synchronize()
    """
    assert gpu_jobs.run(2, START + source, SHMEM_TRACE="trace.json")[0] == 0
    events = json.loads((gpu_jobs.folder / "trace.json").read_text())
    sums = [it for it in events if it["name"] == "all_reduce" and it["ph"] != "E"]
    for pe in range(2):
        own = [it for it in sums if it["pid"] == pe and it["args"]["line"] == "program.py:9"]
        starts = {it["cat"]: it["ts"] for it in own}
        assert starts["stream"] - starts["queue"] > 400_000


def test_a_failed_jobs_trace_ends_with_the_call_that_failed(jobs):
    source = """\
    for _ in range(100):
        anyshmem.all_reduce(x)
    anyshmem.all_reduce(x[: 1 + anyshmem.rank()])
    anyshmem.barrier(), anyshmem.synchronize()
    """
    assert jobs.run(2, START + source, SHMEM_TRACE="trace.json")[0] != 0
    text = (jobs.folder / "trace.json").read_text().rstrip("],\n") + "]"
    events = [it for it in json.loads(text) if it.get("cat") == "stream" and it["ph"] in "XE"]
    assert {it["name"] for it in events} == {"all_reduce"}
    # The PE that finds the mismatch has ended all earlier calls.
    assert max(sum(it["pid"] == pe for it in events) for pe in range(2)) == 100


def test_a_fork_can_watch_a_world_of_its_own(mock_jobs):
    source = """\
    import multiprocessing, time, anyshmem

    def alone():
        anyshmem.init(rank=0, n_pes=1, unique_id=anyshmem.unique_id())
        time.sleep(1.2)
        anyshmem.finalize()

    anyshmem.init()
    time.sleep(0.1)
    child = multiprocessing.get_context("fork").Process(target=alone)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode
    """
    assert mock_jobs.run(1, source)[0] == 0
