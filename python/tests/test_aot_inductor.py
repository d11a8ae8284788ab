"""Programs that were made before `init`, and AOTInductor's, keep what peers put in symmetric memory."""

PROGRAM = """
    import os, zipfile, pytest, torch
    from pathlib import Path
    from torch.export.pt2_archive._package import load_pt2

    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(4, device=device))

        def forward(self, x, workspace):
            workspace[0] += x[0]
            self.steps[0] += 1
            return x + 1

    device, is_first = "cuda", os.environ["ANYSHMEM_RANK"] == "0"
    if os.environ["SHMEM_BACKEND"] == "mock":
        device = "cpu"
    ones, ordinary = torch.ones(4, device=device), torch.zeros(1 << 16, 2, device=device).T
    if is_first:
        program = torch.export.export(Counts(), (ones, ordinary))
        early = program.run_decompositions().module()
        quick = {"compile_wrapper_opt_level": "O0", "precompile_headers": False}
        with torch._inductor.config.patch({f"aot_inductor.{it}": quick[it] for it in quick}):
            path = torch._inductor.aoti_compile_and_package(program, package_path="counts.pt2")
        package = torch._inductor.aoti_load_package(path)
        zipfile.ZipFile(path).extractall("files")
        library = torch._export.aot_load(str(next(Path("files").resolve().rglob("*.so"))), device)
        compiled = torch.compile(lambda *inputs: package(*inputs) * 1, backend="eager")
        models = [package, load_pt2(path).aoti_runners["model"], library, compiled]

    import anyshmem
    anyshmem.init()
    x, workspace = anyshmem.zeros(4).fill_(1), anyshmem.zeros((1 + (1 << 16), 2))[1:].T
    done = anyshmem.zeros(1, torch.int64)

    # PE 1 counts in row 1 while PE 0's model writes row 0.
    for number in range(4):
        workspace[:], calls = 0, 0
        if is_first:
            assert models[number](ones, ordinary).tolist() == [2] * 4
            assert ordinary[0].eq(number + 1).all() and not ordinary[1].any()
            models[number](x, workspace)
        anyshmem.barrier()
        if is_first:
            while calls == 0 or done.item() == number:
                assert models[number](x, workspace).tolist() == [2] * 4
                calls += 1
        else:
            for _ in range(3000):
                anyshmem.atomic(workspace[1, :1], "add", 1.0, 0)
            anyshmem.quiet()
            anyshmem.send_signal(done, "set", number + 1, 0)
        anyshmem.barrier()
        if is_first:
            assert workspace[0].eq(calls + 1).all()
            assert workspace[1].sum() == 3000, f"model {number} has undone the peer's writes"

    if is_first:
        with pytest.raises(ValueError, match="writes all of workspace, which is symmetric"):
            early(x, workspace)

        with pytest.raises(ValueError, match="its constant steps, which is symmetric"):
            package.load_constants({"steps": x}, check_full_update=False, user_managed=True)
        package.load_constants({"steps": x}, check_full_update=False)
        package(ones, ordinary)
        assert x.tolist() == [1] * 4
        package.load_constants({"steps": ones}, check_full_update=False, user_managed=True)
        package(x, ordinary)
        assert ones.tolist() == [2, 1, 1, 1]

        with pytest.raises(anyshmem.ShmemError, match="input 0 is symmetric.*pass a clone"):
            package.loader.run([x, ordinary], stream_handle=1)
"""


def test_every_way_to_run_a_package(jobs):
    # PE 1 waits at the start while PE 0 compiles.
    assert jobs.run(2, PROGRAM, SHMEM_TIMEOUT="250")[0] == 0
