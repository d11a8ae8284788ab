"""The `ProcessGroup`. Where PyTorch 2.11 and 2.13 differ in a method's name, it has both."""

# One method takes all of PyTorch's overloads, whose parameters differ in name.
# mypy: disable-error-code="override, assignment"
from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

from .. import _collectives as plain
from .. import _eager, _world
from .._native import ShmemError
from .._simulated import here
from .._teams import Team, number_of, world
from . import patches, start
from .arguments import OPERATORS
from .call import Call
from .collectives import Collectives
from .host_queue import HostQueue
from .pairs import Pairs
from .queue import DONE
from .queues import new_queue
from .teams import LONGEST_TIMEOUT, LazyTeam, Member, TeamMaker, is_timeout_set
from .terms import Terms, terms_of
from .untraced import untraced_methods
from .work import JointWork, Work

_NUMBERS = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64}
# The operators that all of those have.
_ARITHMETIC = {key: op for key, op in OPERATORS.items() if op not in ("and", "or", "xor")}

_groups: weakref.WeakSet[Group] = weakref.WeakSet()
# For default groups of other backends.
_makers: weakref.WeakKeyDictionary[dist.ProcessGroup, TeamMaker] = weakref.WeakKeyDictionary()


def create(options: Any) -> Group:
    default, timeout = dist.group.WORLD, options.timeout
    ranks = options.global_ranks_in_group or range(options.group_size)
    if isinstance(default, Group):
        members = [default._team.members[rank] for rank in ranks]
        return Group(default._maker, options.store, members, timeout, options.group_id)

    if default is None:
        maker = TeamMaker(options.store, options.group_rank)
    elif (maker := _makers.get(default)) is None:
        maker = _makers[default] = TeamMaker(default.get_group_store(), default.rank())
    patches.install()
    if here.pe is not None:
        members = list(map(Member, ranks, ranks))
        return Group(maker, options.store, members, timeout, options.group_id)
    pes = start.find_pes(options.store, options.group_rank, len(ranks), timeout)
    # After the world's own handler, so that it runs before.
    atexit.unregister(_end_calls)
    atexit.register(_end_calls)
    group = Group(maker, options.store, list(map(Member, ranks, pes)), timeout, options.group_id)
    # All members are here, and the first team is the fastest.
    group._team.announce()
    group._team.get()
    group._pairs.uses_groups_team = True
    return group


def _end_calls() -> None:
    """A call that nobody has waited for must not be cut short on some members only."""
    if _world.current is None:
        return
    has_ended = _world.current.is_reported
    # Rank 0 may go on for long, to save or to evaluate. A rank that fails is noticed all the same.
    if not has_ended and not is_timeout_set():
        world().set_timeout(LONGEST_TIMEOUT)
    for group in list(_groups):
        if not has_ended and getattr(sys, "last_value", None) is None:
            group.drain()
        group.abort()


@untraced_methods
class Group(dist.ProcessGroup):
    def __init__(
        self,
        maker: TeamMaker,
        store: dist.Store,
        members: list[Member],
        timeout: timedelta,
        name: str,
    ) -> None:
        self._team = LazyTeam(maker, f"group {name}", members, timeout)
        super().__init__(self._team.rank, len(members))  # type: ignore[call-arg, arg-type]
        self._maker, self._store = maker, store
        self._name, self._description = name, ""
        self._device = torch.device(_world.device())
        self._is_on_cpu = self._device.type == "cpu"
        self._collectives = Collectives(self._team, self._device)
        self._queue = new_queue(self._team, self._device, HostQueue())
        self._pairs = Pairs(maker, self._team, self._device)
        self._coalesced: list[Work] | None = None
        if here.pe is None:
            _groups.add(self)
        else:
            # A simulated PE cannot wait for the others in a store.
            self._team.make()
            self._team.check_open()
            self._pairs.uses_groups_team = True

    # The commonest calls skip everything that their arguments do not need.

    def allreduce(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Work:
        if type(tensors) is list and len(tensors) == 1 and self._is_direct(opts, tensors[0]):
            if op := _ARITHMETIC.get(opts.reduceOp.op):
                return self._run_directly(opts, plain.all_reduce, [tensors[0].data], op=op)
        terms = terms_of(opts, *more, **named)
        return self._submit("all_reduce", Collectives.all_reduce, terms, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if self._is_direct(opts, output, input):
            return self._run_directly(opts, plain.all_gather, [output.data, input.data])
        plan = Collectives.all_gather_single
        return self._submit("all_gather", plan, terms_of(opts), output, input)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if self._is_direct(opts, input, output):
            if op := _ARITHMETIC.get(opts.reduceOp.op):
                tensors = [output.data, input.data]
                return self._run_directly(opts, plain.reduce_scatter, tensors, op=op)
        plan = Collectives.reduce_scatter_single
        return self._submit("reduce_scatter", plan, terms_of(opts), output, input)

    def _is_direct(self, opts: Any, whole: Tensor, part: Tensor | None = None) -> bool:
        """Whether one plain call, on this thread, is all that there is to do."""
        return (
            (is_async := getattr(opts, "asyncOp", None)) is not None
            and not (is_async and self._is_on_cpu)
            and self._team.made is not None
            and type(whole) is Tensor
            and whole.dtype in _NUMBERS
            and whole.device == self._device
            and whole.layout is torch.strided
            and whole.is_contiguous()
            and not self._queue.host.pending
            and (
                part is None
                or (
                    type(part) is Tensor
                    and part.dtype is whole.dtype
                    and part.device == self._device
                    and part.layout is torch.strided
                    and part.is_contiguous()
                    and part.numel() * self._team.size == whole.numel()
                )
            )
        )

    def _run_directly(
        self, opts: Any, call: Callable[..., None], tensors: list[Tensor], **options: str
    ) -> Work:
        """The first tensor is the output."""
        if not opts.asyncOp:
            call(*tensors, team=self._team.made, **options)
            return DONE
        task = functools.partial(call, *tensors, team=self._team.made, **options)
        assert self._queue.gpu is not None
        return self._note(self._queue.gpu.submit(task, tensors[:1], tensors))

    def barrier(self, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        if not terms.timeout:
            return self._submit("barrier", Collectives.barrier, terms)
        work = self._submit("barrier", Collectives.barrier, terms._replace(is_async=True))
        if not terms.is_async:
            work.wait(terms.timeout)
        return work

    def broadcast(self, tensors: Any, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        return self._submit("broadcast", Collectives.broadcast, terms, tensors)

    def reduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        return self._submit("reduce", Collectives.reduce, terms_of(*options, **named), tensors)

    def allgather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        return self._submit("all_gather", Collectives.all_gather, terms, outputs, inputs)

    def gather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        return self._submit("gather", Collectives.gather, terms, outputs, inputs)

    def scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        return self._submit("scatter", Collectives.scatter, terms, outputs, inputs)

    def reduce_scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        return self._submit("reduce_scatter", Collectives.reduce_scatter, terms, outputs, inputs)

    def alltoall(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        terms = terms_of(*options, **named)
        return self._submit("all_to_all", Collectives.all_to_all, terms, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *options: Any,
        **named: Any,
    ) -> Work:
        terms, sizes = terms_of(*options, **named), (output_split_sizes, input_split_sizes)
        return self._submit(
            "all_to_all", Collectives.all_to_all_single, terms, output, input, *sizes
        )

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit("all_reduce", Collectives.all_reduce_coalesced, terms_of(opts), tensors)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        plan = Collectives.all_gather_coalesced
        return self._submit("all_gather", plan, terms_of(opts), outputs, inputs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        plan = Collectives.all_gather_single_coalesced
        return self._submit("all_gather", plan, terms_of(opts), outputs, inputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        plan = Collectives.reduce_scatter_single_coalesced
        return self._submit("reduce_scatter", plan, terms_of(opts), outputs, inputs)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _submit(self, name: str, plan: Callable[..., Call], terms: Terms, *tensors: Any) -> Work:
        try:
            call = plan(self._collectives, terms, *tensors)
        except (TypeError, ValueError) as error:
            refusal = Call([], [], lambda *_: _refuse(name, self._team.get()))
            self._queue.submit(refusal, is_async=True)
            raise type(error)(f"{name}: {error}") from None
        return self._note(self._queue.submit(call, terms.is_async))

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        if _allow_inflight_collective_as_graph_input():
            work.register()
        return work

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return self._note(self._pairs.post(tensors, dstRank, tag, is_send=True))

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        return self._note(self._pairs.post(tensors, srcRank, tag, is_send=False))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise ValueError("recv: src is None, but as with NCCL it must name the sender")

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []
        self._pairs.start_batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        self._pairs.end_batch()
        return JointWork(works, [tensor for work in works for tensor in work.result()])

    # Its life.

    def drain(self) -> None:
        self._queue.drain()
        self._pairs.drain()

    def shutdown(self) -> None:
        self.drain()
        self.abort()

    def abort(self) -> None:
        self._team.close()
        self._pairs.close()
        self._queue.leave_store()

    def set_timeout(self, timeout: timedelta) -> None:
        self._team.set_timeout(timeout)
        self._pairs.set_timeout(timeout)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> Group | None:
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        members = [self._team.members[rank] for rank in ranks]
        store = dist.PrefixStore(f"{name}/", self._store)
        group = Group(self._maker, store, members, timeout or self._team.timeout, name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    # What C++ asks a subclass.

    def getBackendName(self) -> str:
        return "anyshmem"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    # PyTorch expects a backend for each device, which only C++ can define. The group stands in.

    supports_splitting = True
    supports_coalescing = True
    supports_shrinking = False
    supports_time_estimate = False
    options = None

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dict.fromkeys([self._device.type, "cpu"])]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device != self._device:
            raise ValueError(
                f"device_id is {device}, but this PE's device is {self._device}; call "
                "torch.cuda.set_device before init_process_group"
            )
        self.bound_device_id = device

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only members take part in making a group."""

    def _set_sequence_number_for_group(self) -> None:
        """Members compare their calls themselves."""


def _refuse(name: str, team: Team) -> None:
    """A rank that only raised would pair its next call with the others' current one."""
    with contextlib.suppress(TypeError, ValueError, ShmemError):
        _eager.collective(name, (None,) * 2, (None,) * 5, number_of(team))
