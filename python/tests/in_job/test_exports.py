"""No form of an exported program writes a symmetric tensor's old values back over peers' puts."""

import copy
import io
import pickle

import pytest
import torch
from anyshmem import zeros
from torch.export import export, unflatten
from torch.fx.passes.split_module import split_module

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class DoublesIntoRow0(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.register_buffer("steps", steps)

    def forward(self, x, factor, *, workspace):
        workspace[0] = x * factor
        self.steps[0] += 1
        return x + 1


def test_an_exported_program_never_writes_symmetric_memory_back(device):
    x, workspace = zeros(4).fill_(1), zeros((2, 4))
    module = DoublesIntoRow0(x.clone())
    program = torch.export.export(module, (x.clone(), 2), {"workspace": workspace.clone()})
    program.module()(x, 2, workspace=workspace)
    assert workspace.tolist() == [[2] * 4, [0] * 4]

    decomposed, ordinary = program.run_decompositions().module(), workspace * 0
    assert decomposed(x, 2, workspace=ordinary).tolist() == [2] * 4 and ordinary.equal(workspace)
    with pytest.raises(ValueError, match="writes all of workspace, which is symmetric"):
        decomposed(x, 2, workspace=workspace)
    decomposed.validate_inputs = False
    assert decomposed(x, factor=2, workspace=ordinary).tolist() == [2] * 4
    decomposed.steps = zeros(4)
    with pytest.raises(ValueError, match="writes all of steps, which is symmetric"):
        decomposed(x, 2, workspace=ordinary)


class Row(torch.nn.Module):
    def forward(self, x, workspace, row):
        workspace[row] = x * 2


class TwoRows(torch.nn.Module):
    """Unflattened, the submodule that writes the tensor back is not the one that reads it."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Row(), Row()

    def forward(self, x, workspace):
        self.first(x, workspace, 0)
        self.second(x, workspace, 1)
        return x + 1


class Stages(torch.nn.Module):
    def forward(self, x, workspace):
        total = workspace.sum(0)
        workspace.copy_(x.expand(3, 4) * 2)
        workspace[2] = 7
        return total - total + x + 1


class Around(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, workspace):
        return self.inner(x, workspace[:])


def examples(device):
    return torch.ones(4, device=device), torch.full((3, 4), 7.0, device=device)


def compiled(module):
    return torch.compile(module, backend="aot_eager")


def pickled(program):
    """PyTorch cannot pickle a module's hooks, guards or tracer, and this one has none."""
    return pickle.loads(pickle.dumps(copy.copy(reloaded(program).module(check_guards=False))))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def split(module):
    parts = split_module(module, module, lambda it: int(it.target is torch.ops.aten.copy_.default))
    return lambda *inputs: parts(*inputs)[0]


def traced(module, inputs):
    return torch.jit.trace(module, inputs, check_trace=False)


def saved_script(program, inputs):
    torch.jit.save(traced(Around(program.module()), inputs), file := io.BytesIO())
    file.seek(0)
    script = torch.jit.load(file)
    return lambda x, workspace: script.forward(x, workspace=workspace)


def script_function(program, inputs):
    module = program.module()
    script = traced(lambda named: module(*named["pair"]), ({"pair": inputs},))
    return lambda *pair: script({"pair": pair})


ROUTES = {
    "script": lambda program, inputs: traced(program.module(), inputs),
    "saved script": saved_script,
    "script function": script_function,
    "compile around a script": lambda program, inputs: compiled(saved_script(program, inputs)),
    "split": lambda program, _: split(program.module(check_guards=False)),
    "forward": lambda program, _: program.module().forward,
    "copy": lambda program, _: copy.copy(program.module()),
    "deepcopy": lambda program, _: copy.deepcopy(program.module()),
    "pickle": lambda program, _: pickled(program),
    "interpreter": lambda program, _: torch.fx.Interpreter(program.module()).run,
    "compile": lambda program, _: compiled(program.module()),
    "compile around": lambda program, _: compiled(Around(program.module())),
    "unflatten": lambda program, _: unflatten(program),
    "compile unflattened": lambda program, _: compiled(unflatten(program)),
    "save": lambda program, _: reloaded(program).module(),
    "export": lambda program, inputs: export(program.module(), inputs).module(),
    "export and unflatten": lambda program, inputs: unflatten(export(program.module(), inputs)),
    "export around": lambda program, inputs: export(Around(program.module()), inputs).module(),
}


def check_it_runs(module, x, workspace):
    assert module(x, workspace.fill_(7)).tolist() == [2] * 4
    assert workspace.tolist() == [[2] * 4, [2] * 4, [7] * 4]


@pytest.mark.parametrize("route", ROUTES)
def test_a_decomposed_program_writes_only_ordinary_tensors(route, device):
    program = export(TwoRows(), examples(device)).run_decompositions()
    module, (x, ordinary) = ROUTES[route](program, examples(device)), examples(device)
    workspace = zeros((3, 4))
    for _ in "first", "after ordinary memory":
        with pytest.raises(ValueError, match="writes all of .*, which is symmetric"):
            module(x, workspace)
        assert not workspace.any()
        check_it_runs(module, x, ordinary)
    check_it_runs(module, zeros(4).fill_(1), ordinary)


@pytest.mark.parametrize("model", [TwoRows, Stages])
@pytest.mark.parametrize(
    "route", ["compile", "unflatten", "compile unflattened", "export", "script"]
)
def test_a_program_that_is_not_decomposed_writes_symmetric_tensors(route, model, device):
    module = ROUTES[route](export(model(), examples(device)), examples(device))
    check_it_runs(module, examples(device)[0], zeros((3, 4)))


@pytest.mark.parametrize("route", ["forward", "script"])
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_taking_only_a_tensors_shape_is_no_read(is_decomposed, route, device):
    class Overwrites(torch.nn.Module):
        def forward(self, x, workspace):
            rows = x.type_as(workspace).expand_as(workspace)
            workspace.copy_(rows + torch.ones_like(workspace) + workspace.new_ones(4))
            return x + 1

    program, workspace = export(Overwrites(), examples(device)), zeros((3, 4))
    program = program.run_decompositions() if is_decomposed else program
    ROUTES[route](program, examples(device))(examples(device)[0], workspace)
    assert workspace.eq(3).all()


def test_a_graph_break_does_not_hide_the_write(device):
    class Breaks(TwoRows):
        def forward(self, x, workspace):
            return super().forward(x, workspace) * x[0].item()

    module = export(Breaks(), examples(device)).run_decompositions().module()
    module, (x, ordinary) = torch.compile(module, backend="eager"), examples(device)
    with torch._dynamo.config.patch(capture_scalar_outputs=False):
        check_it_runs(module, x, ordinary)
        with pytest.raises(ValueError, match="writes all of .*workspace.*, which is symmetric"):
            module(x, zeros((3, 4)))


@pytest.mark.parametrize(
    "route", ["deepcopy", "compile", "unflatten", "export and unflatten", "script"]
)
def test_a_symmetric_buffer_is_not_written_back(route, device):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(4, device=device))

        def forward(self, x, workspace):
            self.steps[0] += 1
            return x + 1

    program = export(Around(Counts()), examples(device)).run_decompositions()
    module = ROUTES[route](program, examples(device))
    module.inner.steps = steps = zeros(4)
    with pytest.raises(ValueError, match="writes all of .*steps.*, which is symmetric"):
        module(*examples(device))
    assert not steps.any()


def test_a_script_may_write_part_of_a_symmetric_tensor():
    source = "def step(rows):\n  rows[0] += 1\n  rows[1] = rows[0] * 2\n  rows.mul(2).copy_(rows)\n"
    torch.jit.CompilationUnit(source).step(rows := zeros((3, 1)))
    assert rows.tolist() == [[1], [2], [0]]


def test_a_scripts_loop_is_not_taken_for_a_write_back(device):
    source = (
        "def halve(s, w):\n  for _ in range(2):\n    s.copy_(s / 2)\n    s = s + w\n  return s\n"
    )
    halve = torch.jit.CompilationUnit(source).halve
    assert halve(torch.full((1,), 8.0, device=device), zeros(1)).item() == 2


def test_a_method_of_a_class_in_cpp_still_runs():
    timer = torch.classes.profiling._ScriptProfile()
    assert timer._dump_stats() == []
