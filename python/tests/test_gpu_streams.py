"""What only a GPU shows: many streams, a full device, and work that runs on after a call."""

import pytest

pytestmark = pytest.mark.gpu

START = """
        import time, anyshmem, torch
        anyshmem.init(watchdog=WATCHDOG)
        torch.cuda.set_device(anyshmem.device())
        me, n = anyshmem.rank(), anyshmem.n_pes()
"""


def program(source, watchdog=True):
    return START.replace("WATCHDOG", str(watchdog)) + source


@pytest.mark.parametrize(
    "n_pes, variables",
    [(2, {}), (3, {}), (2, {"SHMEM_PEER_ACCESS": "off"})],
    ids=["2", "3", "unmapped"],
)
def test_order_across_streams(gpu_jobs, n_pes, variables):
    gpu_jobs.environment |= variables
    gpu_jobs.check_in_job(n_pes, "test_cuda_order.py")


@pytest.mark.parametrize("queues", [8, 32])
def test_as_many_teams_as_queues_can_wait_at_once(gpu_jobs, queues):
    source = f"""
        teams = [anyshmem.world().split_strided(0, 1, n) for _ in range({queues})]
        streams = [torch.cuda.Stream() for _ in teams]
        for count in (1, 40_000, 1 << 20, 1 << 23, 20 << 20):
            tensors = [anyshmem.zeros(count, torch.float32).fill_(me + 1) for _ in teams]
            torch.cuda.synchronize()
            for team, stream, tensor in list(zip(teams, streams, tensors))[:: 1 if me else -1]:
                anyshmem.all_reduce(tensor, team=team, stream=stream)
                time.sleep(0.002)
            torch.cuda.synchronize()
            assert all((tensor == 3).all() for tensor in tensors), count
    """
    variables = {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues), "SHMEM_MAX_TEAMS": str(queues)}
    assert gpu_jobs.run(2, program(source), **variables)[0] == 0


@pytest.mark.parametrize("collectives", ["auto", "vendor"])
def test_computation_may_outlast_the_timeout(gpu_jobs, collectives):
    source = """
        tensor = anyshmem.zeros(4).fill_(1)
        start = time.monotonic()
        torch.cuda._sleep(26_000_000_000)
        anyshmem.all_reduce(tensor)
        anyshmem.synchronize()
        assert time.monotonic() - start > 11.5 and tensor.tolist() == [2] * 4
    """
    variables = {"SHMEM_PEER_ACCESS": "off", "SHMEM_COLLECTIVES": collectives}
    assert gpu_jobs.run(2, program(source), SHMEM_TIMEOUT="10", **variables)[0] == 0


def test_unseen_replays_that_overlap_on_a_team_are_an_error(gpu_jobs):
    source = """
        tensors, graphs = [anyshmem.zeros(4).fill_(1) for _ in range(2)], []
        for tensor in tensors:
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                anyshmem.all_reduce(tensor)
        # PE 0's first collective is still waiting for PE 1 when its second begins.
        time.sleep(me)
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch._C._CUDAGraph.replay(graph)
        print("got", tensors[1].device, torch.cuda.synchronize())
    """
    status, output = gpu_jobs.run(2, program(source))
    assert status == 1 and "got cuda" not in output
    assert "PE 0 began a collective on the team of PEs [0, 1] during another" in output


@pytest.mark.parametrize(
    "failure",
    [
        "anyshmem.all_reduce(tensor[: 4 + me])",
        "anyshmem.all_reduce(tensor[: (1 << 22) + me])",
        "anyshmem.all_reduce(ordinary[: 4 + me])",
        "me or anyshmem.wait_until(word, '==', 1)",
    ],
)
def test_the_output_of_failed_work_never_reaches_the_program(gpu_jobs, failure):
    source = f"""
        tensor, word = anyshmem.zeros(1 << 23), anyshmem.zeros(1, torch.int64)
        ordinary = tensor.clone()
        {failure}
        if me == 0:
            print("got", tensor[0].item())
        time.sleep(100)
    """
    status, output = gpu_jobs.run(2, program(source), SHMEM_TIMEOUT="10")
    assert status == 1 and "the watchdog ends PE 0" in output and "got 0" not in output


def test_a_failed_stream_goes_on_once_the_program_has_the_error(gpu_jobs):
    source = """
        tensor = anyshmem.zeros(8)
        try:
            anyshmem.all_reduce(tensor[: 4 + me])
            anyshmem.synchronize()
        except anyshmem.ShmemError as error:
            print("heard:", error, "and computed", torch.ones(3, device="cuda").sum().item())
    """
    _, output = gpu_jobs.run(2, program(source, watchdog=False))
    assert output.count("different collectives") >= 2 and output.count("and computed 3.0") == 2


def test_a_call_that_needs_an_idle_gpu_does_not_hang_behind_a_wait(gpu_jobs):
    source = """
        import pytest
        gate, host = anyshmem.zeros(1, torch.int64), torch.arange(1 << 21, dtype=torch.int32)
        waiting, copied = torch.cuda.Stream(), torch.empty(1 << 20, dtype=torch.int32, device="cuda")
        anyshmem.zeros(12 << 20, torch.uint8)
        anyshmem.register_host_memory(host[: 3 << 19])
        anyshmem.wait_until(gate, ">=", 1, stream=waiting)

        part = host[1001:][: 1 << 20]
        shared = anyshmem.register_host_memory(part)
        assert shared.device_ptr == part.data_ptr() and part.is_pinned()
        assert copied.copy_(part, non_blocking=True).cpu().equal(part)
        del shared
        for call in (
            lambda: anyshmem.zeros(12 << 20, torch.uint8),
            lambda: anyshmem.register_host_memory(host),
        ):
            with pytest.raises(anyshmem.ShmemError, match="no room for .* have not in 2s"):
                call()

        anyshmem.send_signal(gate, "set", 1, me)
        torch.cuda._sleep(500_000_000)
        assert not anyshmem.zeros(12 << 20, torch.uint8).any()
        assert anyshmem.register_host_memory(host).device_ptr == host.data_ptr()
    """
    variables = {"SHMEM_SYMMETRIC_SIZE": "16M", "SHMEM_RECLAIM_TIMEOUT": "2s"}
    assert gpu_jobs.run(2, program(source), **variables)[0] == 0


@pytest.mark.parametrize("access", ["on", "off"])
def test_an_external_stream_may_be_destroyed_between_calls(gpu_jobs, access):
    source = """
        import contextlib, ctypes, gc, threading
        driver = ctypes.CDLL("libcuda.so.1")

        @contextlib.contextmanager
        def short_lived():
            torch.cuda.current_stream().synchronize()
            raw = ctypes.c_void_p()
            assert driver.cuStreamCreate(ctypes.byref(raw), 1) == 0
            yield torch.cuda.ExternalStream(raw.value)
            assert driver.cuStreamDestroy_v2(raw) == 0

        symmetric, got = anyshmem.zeros(1 << 16).fill_(1), anyshmem.zeros(1 << 16)
        graph = torch.cuda.CUDAGraph()
        with short_lived() as stream, torch.cuda.graph(graph, stream=stream):
            anyshmem.all_reduce(symmetric)
        for _ in range(3):
            with short_lived() as stream, torch.cuda.stream(stream):
                torch.cuda._sleep(100_000_000)
                anyshmem.all_reduce(symmetric)
                graph.replay()
        ordinary = torch.full_like(got, me + 1)
        with short_lived() as stream:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(500_000_000)
            anyshmem.put(got, ordinary, 1 - me, stream=stream)
            anyshmem.all_reduce(ordinary, stream=stream)
        del ordinary
        others = [torch.full_like(got, -1) for _ in range(8)]
        anyshmem.barrier()
        torch.cuda.synchronize()
        assert (symmetric == 64).all() and (got == 2 - me).all()
        assert all((other == -1).all() for other in others)
        # The second stream may get the first one's handle, and must not follow its work.
        flag = anyshmem.zeros(1, torch.int64)
        with short_lived() as stream:
            anyshmem.wait_until(flag, ">=", 1, stream=stream)
        with short_lived() as stream:
            anyshmem.send_signal(flag, "set", 1, 1 - me, stream=stream)
        torch.cuda.synchronize()
        assert flag.item() == 1
        del graph, stream
        gc.collect()
        anyshmem.free(symmetric)
        anyshmem.zeros(4)
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
    """
    assert gpu_jobs.run(2, program(source), SHMEM_PEER_ACCESS=access)[0] == 0
