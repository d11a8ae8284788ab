"""Runs the tests of `in_job`, many to a job, because importing PyTorch is slow."""

import pytest

EAGER = (
    *("test_memory.py", "test_one_sided.py", "test_collectives.py", "test_refusals.py"),
    *("test_tensor_kinds.py", "test_autograd.py", "test_copying.py", "test_norm.py"),
    "test_messages.py",
)


@pytest.mark.parametrize("n_pes, start", [(2, "launcher"), (3, "group")])
def test_eager_calls(jobs, n_pes, start):
    on_gpu = () if jobs.backend == "mock" else ("test_cuda_streams.py",)
    jobs.check_in_job(n_pes, *EAGER, *on_gpu, start=start)


def test_compiled_calls(mock_jobs):
    mock_jobs.check_in_job(2, "test_compile.py", "test_compile_norm.py", "test_functional.py")


@pytest.mark.parametrize(
    "files", ["test_compile_symmetric.py test_exports.py", "test_compile_random.py"]
)
def test_compiled_code_gives_what_eager_code_gives(jobs, files):
    jobs.check_in_job(2, *files.split())


def test_pytorch_can_be_imported_after_the_start(mock_jobs):
    program = """
        import anyshmem
        anyshmem.init()
        import torch

        @torch.compile(fullgraph=True, backend="aot_eager")
        def double(x):
            y = x + 1
            anyshmem.all_reduce(y)
            return y

        assert double(torch.ones(1)).item() == 4
    """
    assert mock_jobs.run(2, program)[0] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("n_pes", [2, 3])
def test_compiled_calls_and_cuda_graphs(gpu_jobs, n_pes):
    norm = ["test_compile_norm.py"] if n_pes == 2 else []
    gpu_jobs.check_in_job(
        n_pes, "test_compile.py", "test_cuda_graphs.py", "test_functional.py", *norm
    )


@pytest.mark.parametrize("n_pes", [2, 3])
def test_triton_kernels(jobs, n_pes):
    jobs.check_in_job(n_pes, "test_triton_kernels.py")


def test_an_unmapped_peer_and_tensors_that_outlive_the_world(jobs):
    program = """
        import anyshmem, pytest, torch
        anyshmem.init()
        me, peer = anyshmem.rank(), 1 - anyshmem.rank()
        mine, theirs = anyshmem.zeros(4).fill_(me + 1), anyshmem.zeros(4)
        with pytest.raises(ValueError, match=f"PE {peer} is not mapped.*anyshmem.get"):
            anyshmem.peer_tensor(mine, peer)
        assert anyshmem.peer_tensor(mine, me) is mine
        assert anyshmem.heap_bases()[peer] == 0 and anyshmem.shared().members == (me,)
        anyshmem.barrier()
        anyshmem.get(theirs, mine, peer)
        total = theirs.clone()
        anyshmem.all_reduce(total)
        anyshmem.finalize()
        assert theirs.add_(10).tolist() == [peer + 11] * 4 and total.tolist() == [3] * 4
        with pytest.raises(anyshmem.ShmemError, match="call anyshmem.init"):
            anyshmem.get(theirs, mine, peer)
    """
    assert jobs.run(2, program, SHMEM_PEER_ACCESS="off")[0] == 0
