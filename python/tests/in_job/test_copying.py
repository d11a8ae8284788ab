"""Copies and pickles of models that hold teams and symmetric memory."""

import copy
import io
import pickle

import anyshmem
import pytest
import torch
import torch.distributed as dist


class Layer(torch.nn.Module):
    def __init__(self, team):
        super().__init__()
        self.team, self.array = team, anyshmem.zeros_array(4)
        self.register_buffer("workspace", anyshmem.zeros((2, 4)))
        self.row = self.workspace[1]

    def forward(self, x):
        anyshmem.all_reduce(self.row.copy_(x), team=self.team)
        anyshmem.all_reduce(self.array, self.row, team=self.team)
        return self.workspace[1] + torch.from_dlpack(self.array)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copied_model_has_the_same_team_and_its_own_memory(duplicate, mode, device):
    row, _ = anyshmem.world().split_2d(2)
    size, original = row.size, Layer(row)
    with mode():
        twin = duplicate(original)
        assert twin.team is row and twin(torch.ones(4, device=device)).eq(size + size**2).all()
    assert not original.workspace.any() and not torch.from_dlpack(original.array).any()
    del original, row
    anyshmem.barrier(team=twin.team)


def test_a_copy_of_symmetric_memory_is_ordinary_and_a_shallow_one_is_not(me, left, right):
    outbox = anyshmem.zeros(2).fill_(me)
    for inbox in anyshmem.zeros(2), anyshmem.zeros_array(2):
        anyshmem.put(copy.copy(inbox), outbox, right)
        anyshmem.barrier()
        for twin in copy.deepcopy(inbox), pickle.loads(pickle.dumps(inbox)):
            assert twin.tolist() == [left] * 2
            with pytest.raises(ValueError, match="dst is not symmetric.* not a copy"):
                anyshmem.put(twin, outbox, right)


def test_loading_a_state_dict_keeps_the_memory_symmetric(me, right):
    source, target = Layer(None), Layer(None)
    source.workspace.fill_(me + 1)
    target.load_state_dict(saved_and_loaded(source.state_dict()))
    anyshmem.barrier()
    assert anyshmem.peer_tensor(target.workspace, right).eq(right + 1).all()
    anyshmem.barrier()


def test_a_team_that_another_pe_pickled_is_this_pes_or_is_refused(me, n):
    alone = anyshmem.world().split_strided(0, 1, 1)
    first, second = (anyshmem.world().split_strided(0, 1, n) for _ in range(2))
    teams = [anyshmem.world(), second, first, alone]
    dist.broadcast_object_list(teams, 0)
    assert teams[0] is anyshmem.world() and teams[1] is second and teams[2] is first
    if me != 0:
        with pytest.raises(ValueError, match=r"PEs \(0,\) was unpickled where it did not exist"):
            anyshmem.barrier(team=teams[3])


def test_descriptions_and_errors_can_be_pickled():
    platform, error = pickle.loads(pickle.dumps((anyshmem.platform(), anyshmem.ShmemError("why"))))
    assert platform == anyshmem.platform()
    assert (type(error), error.args) == (anyshmem.ShmemError, ("why",))
