"""The backend of torch.distributed: the tests of `in_job`, each way to start, and failures."""

import sys
from datetime import timedelta

import pytest

START = """
        import os, sys, time, anyshmem, pytest, torch, torch.distributed as dist
        from datetime import timedelta
        dist.init_process_group("anyshmem")
        me, x = dist.get_rank(), torch.ones(4, device=anyshmem.device())
"""
TRAIN = """
    def train(*place, **options):
        dist.init_process_group("anyshmem", *place, **options)
        dist.all_reduce(total := torch.ones(1))
        print(f"rank {dist.get_rank()} has {total.item()}.")
"""


def test_calls_and_groups(jobs):
    files = [f"test_backend_{name}.py" for name in ("collectives", "pairs", "groups")]
    on_gpu = [] if jobs.backend == "mock" else ["test_backend_cuda_graphs.py"]
    jobs.check_in_job(3, *on_gpu, *files, start="backend")


def test_training_and_compiling(jobs):
    jobs.check_in_job(4, "test_backend_training.py", "test_backend_compile.py", start="backend")


@pytest.mark.gpu
@pytest.mark.parametrize("nccl", ["on", "off"])
def test_training_on_pretend_hosts(gpu_jobs, nccl):
    gpu_jobs.environment |= {"SHMEM_PRETEND_HOSTS": "2", "SHMEM_NCCL": nccl}
    gpu_jobs.check_in_job(4, "test_backend_training.py", start="backend")


def test_a_dead_peer_is_named_in_a_backward_pass(jobs):
    program = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(x.device))
        dist.barrier()
        if me == 1:
            os._exit(0)
        model(x).sum().backward()
        dist.barrier()
        print("went on")
    """
    status, output = jobs.run(2, START + program)
    assert status != 0 and "PE 1 failed" in output and "went on" not in output


def test_a_mismatch_is_named(jobs):
    program = """
        dist.all_reduce(x[: 2 + me])
        dist.barrier()
        print("went on")
    """
    status, output = jobs.run(2, START + program)
    assert status == 1 and "different collectives" in output and "went on" not in output


def test_a_groups_timeout_names_the_late_rank(jobs):
    program = """
        group = dist.new_group(timeout=timedelta(seconds=60))
        dist.barrier(group)
        group.set_timeout(timedelta(seconds=0.25))
        if me == 1:
            time.sleep(60)
        dist.barrier(group)
    """
    status, output = jobs.run(2, START + program)
    assert status == 1 and "waited 250ms for barrier, which PE 1 never reached" in output


def test_after_each_failure_the_mock_can_start_again(mock_jobs):
    program = """
        def fails(message, call):
            with pytest.raises(anyshmem.ShmemError, match=message):
                call()
            dist.destroy_process_group()
            store = dist.FileStore(f"store {message}")
            dist.init_process_group("anyshmem", store=store, rank=me, world_size=2)

        def refuse_on_one_rank():
            if me == 1:
                with pytest.raises(ValueError, match="tensor is sparse"):
                    dist.all_reduce(x.to_sparse())
            dist.all_reduce(x)

        def come_late():
            group = dist.new_group(timeout=timedelta(seconds=0.1))
            if me == 1:
                dist.recv(x, 0)
            dist.barrier(group)

        fails("were refused", refuse_on_one_rank)
        fails("ranks .1. never reached", come_late)
        fails("all_gather", lambda: dist.all_gather([x, x], x) if me else dist.broadcast(x, 0))
        fails("4 x f32", lambda: dist.recv(x, 0) if me else [dist.send(x[:1], 1), dist.barrier()])
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
    """
    assert mock_jobs.run(2, START + program)[0] == 0


def test_an_exit_ends_calls_that_nobody_has_waited_for(mock_jobs):
    program = """
        if me == 0:
            dist.isend(x * 5, 1)
            dist.all_reduce(x, async_op=True)
        else:
            time.sleep(0.5)
            dist.all_reduce(x)
            dist.recv(five := torch.zeros(4), 0)
            print("got", x[0].item(), five[0].item())
    """
    assert mock_jobs.run(2, START + program) == (0, "got 2.0 5.0\n")


def run_to_a_prompt_end(jobs, n_pes, program, ending):
    """The pause lets asynchronous calls begin to wait."""
    last_line = f"    import signal; signal.alarm(30); time.sleep(0.2); {ending}"
    status, output = jobs.run(n_pes, START + program + last_line)
    assert "SIGALRM" not in output and "SIGABRT" not in output
    return status, output


def assert_receives_were_dropped(status, output):
    # A receive that sees its sender finish first is a mismatch.
    assert status == 0 or ("entered recv" in output and "entered finish" in output)


def test_an_exit_does_not_wait_for_a_receive_that_nobody_answers(jobs):
    program = """
        work = dist.irecv(x.cpu() if me else x, 1 - me)
        dist.barrier()
    """
    assert_receives_were_dropped(*run_to_a_prompt_end(jobs, 2, program, "pass"))


# On the group's own team, on a pair's team, and on one that is never made.
UNANSWERED = """
        after, before = (me + 1) % 3, (me - 1) % 3
        used, unused = dist.new_group(), dist.new_group()
        for work in [dist.isend(x, after, used), dist.irecv(x.clone(), before, used)]:
            work.wait()
        works = [dist.irecv(x.clone(), before, group) for group in (None, used, unused)]
        dist.barrier()
    """


def test_destroying_groups_does_not_wait_for_receives_that_nobody_answers(mock_jobs):
    ending = "dist.destroy_process_group()"
    assert_receives_were_dropped(*run_to_a_prompt_end(mock_jobs, 3, UNANSWERED, ending))


def test_an_exception_does_not_wait_for_receives_that_nobody_answers(mock_jobs):
    status, output = run_to_a_prompt_end(mock_jobs, 3, UNANSWERED, "1 / 0")
    assert status == 1 and "ZeroDivisionError" in output


@pytest.mark.parametrize(
    ("ending", "cause"), [("1 / 0", "ZeroDivisionError"), ("dist.barrier(hasty)", "never reached")]
)
def test_a_rank_that_fails_while_groups_wait_for_members_keeps_its_status(mock_jobs, ending, cause):
    program = """
        hasty = dist.new_group(timeout=timedelta(seconds=0.1))
        groups = [dist.new_group() for _ in range(16)]
        if me == 1:
            time.sleep(60)
        works = [dist.all_reduce(x.clone(), group=group, async_op=True) for group in groups]
    """
    status, output = run_to_a_prompt_end(mock_jobs, 2, program, ending)
    assert status == 1 and cause in output


def test_under_torchrun_with_pytorch_imported_first(mock_jobs):
    script = mock_jobs.script(f"""
    import torch, torch.distributed as dist, anyshmem
    {TRAIN}
    for _ in range(2):
        train()
        dist.destroy_process_group()
    """)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    status, output = mock_jobs.finish(mock_jobs.start(*torchrun, *rendezvous, script))
    assert (status, output.count("has 2.0.")) == (0, 4)


def test_forked_ranks_may_end_at_different_times(mock_jobs):
    script = mock_jobs.script(f"""
    import sys, time, anyshmem
    assert "torch" not in sys.modules
    import torch, torch.distributed as dist
    {TRAIN}
    def run(rank):
        train("file://{mock_jobs.folder}/store", rank=rank, world_size=2)
        time.sleep(3 * rank)

    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """)
    status, output = mock_jobs.finish(mock_jobs.start(sys.executable, script))
    assert (status, output.count("has 2.0.")) == (0, 2)


def test_a_forked_rank_that_raises_is_named_to_the_others(mock_jobs):
    script = mock_jobs.script(f"""
    import multiprocessing, anyshmem, torch, torch.distributed as dist
    {TRAIN}
    def run(rank):
        train("file://{mock_jobs.folder}/store", rank=rank, world_size=2)
        dist.barrier() if rank else {{}}["layer"]

    for rank in range(2):
        multiprocessing.get_context("fork").Process(target=run, args=[rank]).start()
    """)
    _, output = mock_jobs.finish(mock_jobs.start(sys.executable, script))
    assert "PE 0 failed: KeyError: 'layer'" in output


def test_tags_in_different_orders_are_named(mock_jobs):
    program = """
        post = dist.irecv if me else dist.isend
        for tags in (7, -1), (1, 2)[:: -1 if me else 1]:
            assert all([work.wait() for work in [post(x + 0, 1 - me, tag=tag) for tag in tags]])
            dist.barrier()
            print("passed", tags)
    """
    status, output = mock_jobs.run(2, START + program)
    assert status == 1 and "a receive with tag 2 met the send of rank 0 with tag 1" in output
    assert output.count("passed") == output.count("passed (7, -1)") == 2


def test_groups_of_ours_under_another_default_backend(mock_jobs):
    program = """
        import anyshmem, pytest, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        me = dist.get_rank()
        for ranks in [1, 2], [2]:
            group = dist.new_group(ranks, backend="anyshmem")
            if me in ranks:
                dist.all_reduce(total := torch.tensor([me]), group=group)
                assert total == sum(ranks) and anyshmem.rank() == me - 1
        with pytest.raises(anyshmem.ShmemError, match=r"are PEs \\[None, 0, 1\\]"):
            dist.new_group(backend="anyshmem")
        dist.barrier()
    """
    assert mock_jobs.run(3, program)[0] == 0


def test_a_rank_that_never_starts_is_named():
    import anyshmem
    import torch.distributed as dist

    with pytest.raises(anyshmem.ShmemError, match=r"ranks \[0, 2\] of the group did not come"):
        dist.init_process_group(
            "anyshmem", store=dist.HashStore(), rank=1, world_size=3, timeout=timedelta(seconds=0.1)
        )
