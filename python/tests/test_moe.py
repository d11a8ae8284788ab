from pathlib import Path

import pytest


@pytest.mark.parametrize(("n_pes", "access"), [(3, "on"), (2, "off")])
def test_rounds(jobs, n_pes, access):
    jobs.environment["SHMEM_PEER_ACCESS"] = access
    on_gpu = () if jobs.backend == "mock" else ("test_experts_cuda_graphs.py",)
    jobs.check_in_job(n_pes, "test_experts.py", *on_gpu)


def test_the_example_matches_one_process(jobs):
    status, output = jobs.launch(3, Path(__file__).parents[1] / "examples" / "experts.py")
    assert (status, output.count("the output and the gradients match")) == (0, 3)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("ids += 2", "token 0 of a dispatch chose expert 2, but there are 2"),
        ("ids = ids.float()", "PE 1 refused the arguments of a dispatch or combine that PE 0 made"),
    ],
)
def test_one_members_mistake_ends_the_job_by_name(jobs, mistake, words):
    program = f"""
        import anyshmem, anyshmem.moe, contextlib, torch
        anyshmem.init()
        exchange = anyshmem.moe.Exchange(experts=2, top_k=1, max_tokens=1, token_bytes=4)
        ids = torch.zeros(1, 1, dtype=torch.int32, device=anyshmem.device())
        if anyshmem.rank() == 1:
            {mistake}
        with contextlib.suppress(ValueError):
            exchange.dispatch(ids, borrow=True)
        anyshmem.synchronize()
    """
    status, output = jobs.run(2, program)
    assert status == 1 and words in output
