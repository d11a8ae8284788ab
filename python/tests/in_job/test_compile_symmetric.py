"""Compiled code shares symmetric memory with peers, as eager code does."""

import time

import anyshmem
import pytest
import torch
from anyshmem import all_reduce, zeros
from torch._dynamo.mutation_guard import GenerationTracker

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def settle():
    anyshmem.barrier()
    anyshmem.synchronize()


def reduce_row_0(workspace, x):
    before = workspace[0].clone()
    all_reduce(workspace[0].copy_(x * 2))
    return workspace[0] + before


def write_row_0_around_a_collective(workspace, x):
    workspace[0, :2] = x[:2]
    all_reduce(x)
    workspace[0, 2:] = x[2:]
    return x + 1


def read_row_1_after_a_collective(workspace, x):
    early = workspace[0] + x
    all_reduce(x)
    return workspace[1] + early


def run_with_a_late_put(step, device):
    """The last PE puts into row 1 of PE 0, while that waits inside the step."""
    workspace, sevens = zeros((2, 4)), zeros(4).fill_(7)
    # The same graph has met ordinary memory first.
    step(workspace.clone(), torch.ones(4, device=device))
    step(workspace, torch.ones(4, device=device))
    settle()
    if anyshmem.rank() == anyshmem.n_pes() - 1:
        time.sleep(0.3)
        anyshmem.put(workspace[1], sevens, 0)
        anyshmem.quiet()
    result = step(workspace, torch.ones(4, device=device)).tolist()
    settle()
    return result, workspace.tolist()


@pytest.mark.parametrize(
    "step, options",
    [
        (reduce_row_0, {"backend": "inductor"}),
        (reduce_row_0, {"backend": "aot_eager", "dynamic": True}),
        (write_row_0_around_a_collective, {"backend": "aot_eager"}),
        (read_row_1_after_a_collective, {"backend": "aot_eager"}),
    ],
)
def test_a_peers_put_during_a_step_is_kept(step, options, me, device):
    expected = run_with_a_late_put(step, device)
    assert run_with_a_late_put(torch.compile(step, fullgraph=True, **options), device) == expected
    assert expected[1][1] == [7 if me == 0 else 0] * 4


def test_a_write_is_made_before_the_next_collective(me, right, device):
    def publish(workspace, x):
        workspace[0] = x
        all_reduce(x)
        return theirs + 0

    workspace = zeros((2, 4))
    theirs = anyshmem.peer_tensor(workspace, right)[0]
    x = torch.full((4,), me + 1.0, device=device)
    found = torch.compile(publish, fullgraph=True, backend="aot_eager")(workspace, x)
    assert found.tolist() == [right + 1] * 4
    settle()


def recording(graphs):
    def backend(module, inputs):
        calls = [node.target for node in module.graph.nodes if node.op.startswith("call")]
        graphs.append([getattr(call, "__name__", call) for call in calls])
        return module.forward

    return backend


def test_a_graph_with_no_call_of_ours_leaves_its_writes_to_eager_code(device):
    def fill(workspace, x):
        workspace[0] = x.sin()
        return (workspace[0] + workspace[1]).cos()

    graphs, x = [], torch.ones(4, device=device)
    compiled = torch.compile(fill, fullgraph=True, backend=recording(graphs))
    workspace = zeros((2, 4))
    assert torch.equal(compiled(workspace, x), x.sin().cos())
    assert graphs == [["sin"], ["add", "cos"]]

    # CUDA graphs would overwrite one piece's results if the next piece began a new step.
    before = GenerationTracker.generation
    compiled(workspace, x)
    assert GenerationTracker.generation == before + 1 and len(graphs) == 2


def test_graphs_that_need_no_cut_stay_whole(device):
    def reduce(x):
        y = x.sin()
        all_reduce(y)
        return y.cos()

    graphs = []
    torch.compile(reduce, backend=recording(graphs))(torch.ones(4, device=device))
    torch.compile(lambda rows: rows[0] + rows[1], backend=recording(graphs))(zeros((2, 4)))
    assert [len(graph) for graph in graphs] == [3, 3]


def test_one_member_may_compile_alone(me, n, device):
    step = torch.compile(reduce_row_0, backend="aot_eager") if me == 0 else reduce_row_0
    assert step(zeros((2, 4)), torch.ones(4, device=device)).tolist() == [2 * n] * 4


@pytest.mark.parametrize("is_static", [False, True])
def test_a_modules_workspace_under_modes_that_the_graph_sets(is_static, n, device):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4, 4, device=device))
            self.register_buffer("workspace", zeros((2, 4, 4), torch.bfloat16))

        def forward(self, x):
            with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
                all_reduce(self.workspace[0].copy_(x @ self.weight))
                scale = x @ self.workspace[0]
            return scale, (x @ self.weight * scale).sum()

    layer = Layer()
    if is_static:
        torch._dynamo.mark_static_address(layer.workspace, guard=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    scale, loss = compiled(torch.ones(4, 4, device=device))
    loss.backward()
    assert (scale.dtype, scale.requires_grad) == (torch.bfloat16, False)
    assert scale.eq(16 * n).all() and layer.weight.grad.eq(64 * n).all()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_memory_and_teams_are_made_inside_a_compiled_function(me, right):
    @torch.compile(backend="aot_eager")
    def exchange():
        mine, (alone, _) = zeros(2).add_(me + 1), anyshmem.world().split_2d(1)
        all_reduce(mine, team=alone)
        anyshmem.barrier()
        return anyshmem.peer_tensor(mine, right) * 2

    assert exchange().tolist() == [2 * right + 2] * 2
    settle()
