"""Each way into a world. These PEs use NumPy, and so also show that PyTorch is not needed."""

import sys

import anyshmem
import pytest

RING = """
    import numpy, pickle
    me, n = anyshmem.rank(), anyshmem.n_pes()
    inbox, outbox = (numpy.from_dlpack(anyshmem.zeros_array((2, 3), "int32")) for _ in range(2))
    outbox[:] = me
    anyshmem.put(inbox[1], outbox[0], (me + 1) % n)
    anyshmem.barrier()
    assert inbox.tolist() == [[0] * 3, [(me - 1) % n] * 3]
    total, mine = numpy.zeros(5), numpy.full(5, me + 1.0)
    mine.flags.writeable = False
    anyshmem.all_reduce(total, mine)
    anyshmem.sync()
    assert pickle.loads(pickle.dumps(anyshmem.zeros_array(2))).tolist() == [0, 0]
    assert "torch" not in sys.modules
    print(f"PE {me} of {n} has {total[4]}.")
"""
LAUNCHED = "\n    import sys, anyshmem\n    anyshmem.init()" + RING


def test_with_no_launcher(mock_jobs):
    status, output = mock_jobs.finish(mock_jobs.start(sys.executable, mock_jobs.script(LAUNCHED)))
    assert (status, output) == (0, "PE 0 of 1 has 1.0.\n")


def test_under_torchrun(mock_jobs):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    process = mock_jobs.start(*torchrun, *rendezvous, mock_jobs.script(LAUNCHED))
    status, output = mock_jobs.finish(process)
    assert (status, output.count("of 2 has 3.0.")) == (0, 2)


@pytest.mark.parametrize("local_ranks", ["01", "00"])
def test_under_a_trainer_that_gives_no_local_size(mock_jobs, local_ranks):
    script, job = mock_jobs.script(LAUNCHED), {"WORLD_SIZE": "2", "TMPDIR": str(mock_jobs.folder)}
    processes = [
        mock_jobs.start(sys.executable, script, RANK=rank, LOCAL_RANK=local, **job)
        for rank, local in zip("01", local_ranks)
    ]
    for rank, (status, output) in enumerate(map(mock_jobs.finish, processes)):
        assert status == 0 and f"PE {rank} of 2 has 3.0." in output


def test_from_the_group_of_such_a_trainer(mock_jobs):
    start = """
    import sys, anyshmem, torch.distributed as dist
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    anyshmem.init(group=dist.group.WORLD)
    print(anyshmem.world().members)"""
    command = sys.executable, mock_jobs.script(start), (mock_jobs.folder / "store").as_uri()
    processes = [mock_jobs.start(*command, r, RANK=r, LOCAL_RANK=r, WORLD_SIZE="2") for r in "01"]
    for status, output in map(mock_jobs.finish, processes):
        assert status == 0 and "(0, 1)" in output


def test_by_unique_id(mock_jobs, monkeypatch):
    monkeypatch.setenv("SHMEM_BACKEND", "mock")
    start = "anyshmem.init(unique_id=bytes.fromhex(sys.argv[1]), rank=int(sys.argv[2]), n_pes=3)"
    script = mock_jobs.script(f"\n    import sys, anyshmem\n    {start}{RING}")
    made = anyshmem.unique_id().hex()
    processes = [mock_jobs.start(sys.executable, script, made, rank) for rank in range(3)]
    outcomes = [mock_jobs.finish(process) for process in processes]
    assert outcomes == [(0, f"PE {rank} of 3 has 6.0.\n") for rank in range(3)]


def test_a_forked_child_leaves_the_world_alone(mock_jobs):
    program = """
    import os, sys, anyshmem
    anyshmem.init()
    if os.fork() == 0:
        sys.exit()
    assert os.wait()[1] == 0"""
    status, output = mock_jobs.run(2, program + RING)
    assert (status, output.count("of 2 has 3.0.")) == (0, 2)


def test_a_read_only_destination_is_refused(mock_jobs):
    program = """
        import anyshmem, numpy, pytest
        anyshmem.init()
        with pytest.raises(ValueError, match="dst is read-only"):
            anyshmem.all_reduce(numpy.frombuffer(bytes(8)))
    """
    assert mock_jobs.run(1, program)[0] == 0


def test_a_missing_package_is_named(mock_jobs):
    program = """
        import sys
        sys.modules["torch"] = sys.modules["triton"] = None
        import anyshmem, pytest
        anyshmem.init()
        with pytest.raises(ImportError, match="pip install torch"):
            anyshmem.zeros(1)
        with pytest.raises(ImportError, match="pip install triton"):
            import anyshmem.triton
    """
    assert mock_jobs.run(1, program)[0] == 0


def test_a_wrong_start_is_refused(monkeypatch):
    with pytest.raises(anyshmem.ShmemError, match="call anyshmem.init"):
        anyshmem.rank()
    with pytest.raises(ValueError, match="all of unique_id, rank and n_pes"):
        anyshmem.init(rank=0)
    with pytest.raises(ValueError, match="init_process_group"):
        anyshmem.init(group=None)
    with pytest.raises(anyshmem.ShmemError, match="unique id"):
        anyshmem.init(unique_id=b"nonsense", rank=0, n_pes=1)
    monkeypatch.setenv("SHMEM_BACKEND", "mock")
    with pytest.raises(ValueError, match="no rank 2 among 2"):
        anyshmem.init(unique_id=anyshmem.unique_id(), rank=2, n_pes=2)
    monkeypatch.setenv("SHMEM_BACKEND", "nonesuch")
    with pytest.raises(anyshmem.ShmemError, match="no backend called"):
        anyshmem.init()
