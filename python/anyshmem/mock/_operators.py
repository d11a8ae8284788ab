"""Runs PyTorch's operators as if they were queued on the current stream, and tells the checker.

They really run on the host, which first lets the stream catch up. That orders nothing. If the stream
waits for something that the host has yet to do, the operator is queued after all, as a kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _native
from .._native import Line, Program
from .._simulated import here
from ._accesses import (
    Kind,
    Plan,
    arguments_of,
    has_memory,
    is_selective,
    plan_of,
    selected,
    tensors_in,
    whole,
)
from ._pe import SimulatedPe

if TYPE_CHECKING:
    from .._native import _Access

_BACKEND = DispatchKeySet(DispatchKey.CPU)

# Finding the elements that an index picks takes time for each that it could pick.
_MOST_TO_SELECT = 1 << 20


class _Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under the checker, and importing the compiler takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ not in ("Tensor", "Parameter", "FakeTensor") for kind in types):
            # A wrapper such as a DTensor comes back here with its plain tensors.
            return NotImplemented
        pe, plan, kwargs = here.pe, plan_of(func), kwargs or {}
        if pe is None or here.is_in_shared_import:
            return func(*args, **kwargs)
        if plan.may_resize:
            for tensor, is_written in arguments_of(plan, args, kwargs):
                if is_written and (plan.kind is Kind.FREE or not tensor.numel()):
                    pe.take_back(tensor.untyped_storage().data_ptr())
        if plan.kind is Kind.FREE:
            return func(*args, **kwargs)
        if plan.kind is Kind.COMPOSITE:
            with watching():
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        operator = _Operator(pe, plan, func, args, kwargs)
        return operator.call_watched() if plan.kind is Kind.TRANSPARENT else operator.run()


_watcher = _Watcher()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """A mode's own `with` sets flags of the whole process, which the PEs would mix up."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    if any(mode is _watcher for mode in modes):
        yield
        return
    torch._C._push_on_torch_dispatch_stack(_watcher)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def read_on_host(tensor: Tensor, name: str) -> None:
    """As a copy from a GPU does, it reads on the current stream and waits for that."""
    pe = here.pe
    with torch._C.DisableTorchFunction():
        if pe is not None and not here.is_in_shared_import and has_memory(tensor):
            line = pe.line(name)
            pe.note(tensor, line)
            _native.await_stream(pe.world, here.stream, line)
            _native.note_operator(pe.world, here.stream, [whole(tensor, False)], line)
            _native.await_stream(pe.world, here.stream, line)


class _Operator:
    def __init__(self, pe: SimulatedPe, plan: Plan, func: Any, args: Any, kwargs: Any) -> None:
        self.pe, self.plan, self.func, self.args, self.kwargs = pe, plan, func, args, kwargs
        self.arguments = arguments_of(plan, args, kwargs)

    def run(self) -> Any:
        pe, plan, stream = self.pe, self.plan, here.stream
        if not self.arguments and plan.kind is Kind.PLAIN:
            return self.func(*self.args, **self.kwargs)
        world, line = pe.world, pe.line("item" if plan.name == "_local_scalar_dense" else plan.name)
        known = {pe.note(tensor, line) for tensor, _ in self.arguments}
        is_caught_up = _native.catch_up(world, stream, line)
        synchronizes = plan.synchronizes or self._has_mask_for_index()
        if not is_caught_up and plan.kind is not Kind.FACTORY:
            if not synchronizes and (promised := self._promise_results()) is not None:
                return self._queue(promised[0], line)
            _native.await_stream(world, stream, line)
            is_caught_up = True

        accesses: list[_Access] = []
        calls = pe.calls
        try:
            results = self.call_watched() if plan.kind is Kind.CUSTOM else self._call()
        except Exception:
            # Stale values may be why.
            if is_caught_up and pe.calls == calls:
                _native.note_operator(world, stream, [whole(*it) for it in self.arguments], line)
            raise
        for result in tensors_in(results):
            if pe.note(result, line) not in known and plan.writes_results:
                accesses.append(whole(result, True))
        # If its body has made calls of ours, those and its own operators have said what it does.
        if is_caught_up and pe.calls == calls:
            _native.note_operator(world, stream, self._accesses() + accesses, line)
            if synchronizes:
                _native.await_stream(world, stream, line)
        return results

    def _call(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def call_watched(self) -> Any:
        if not self.arguments:
            return self._call()
        with watching():
            return self.func.redispatch(_BACKEND, *self.args, **self.kwargs)

    def _has_mask_for_index(self) -> bool:
        masks = (it for it, _ in self.arguments[1:] if it.dtype in (torch.bool, torch.uint8))
        return self.plan.name == "index" and next(masks, None) is not None

    def _accesses(self) -> list[_Access]:
        accesses = [whole(*argument) for argument in self.arguments]
        if is_selective(self.plan) and has_memory(self.args[0]):
            may_be_shared = len(self.pe.streams) > 1 and self.args[0].numel() <= _MOST_TO_SELECT
            if may_be_shared or _native.in_heaps(self.pe.world, [self.args[0].data_ptr()]):
                accesses[:1] = selected(self.plan, self.func, self.args, self.kwargs)
        return accesses

    def _promise_results(self) -> tuple[Any] | None:
        """Its results, not yet filled, if their shapes can be told."""
        if self.plan.kind is Kind.CUSTOM:
            return None
        originals = {}

        def to_meta(tensor: Tensor) -> Tensor:
            meta = _empty_as(tensor, "meta")
            originals[id(meta)] = tensor, meta
            return meta

        def to_real(meta: Tensor) -> Tensor:
            return originals[id(meta)][0] if id(meta) in originals else _empty_as(meta, "cpu")

        args, kwargs = tree_map_only(Tensor, to_meta, (self.args, self.kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("meta")
        try:
            results = self.func(*args, **kwargs)
        except Exception:
            return None
        is_resized = any(tensor.shape != meta.shape for tensor, meta in originals.values())
        return None if is_resized else (tree_map_only(Tensor, to_real, results),)

    def _queue(self, results: Any, line: Line) -> Any:
        pe, stream, given = self.pe, here.stream, {id(tensor) for tensor, _ in self.arguments}
        # The program may change the shapes of its own tensors meanwhile.
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (self.args, self.kwargs))
        later = _Operator(pe, self.plan, self.func, args, kwargs)
        outputs = [it.detach() if id(it) not in given else None for it in tensors_in(results)]
        is_random = torch.Tag.nondeterministic_seeded in self.func.tags
        held: list[Any] = [later, outputs, int(torch.randint(1 << 62, ())) if is_random else None]
        queued = pe.seed.queued
        queued[id(held)] = held
        for tensor in [it for it, _ in later.arguments] + list(tensors_in(outputs)):
            pe.lend(tensor, stream)

        def body(program: Program) -> None:
            program.touch_views(_Operator._run_queued(*held), line)
            queued.pop(id(held)).clear()

        storages = [it.untyped_storage() for it, _ in later.arguments]
        memory = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
        _native.launch_interpreted(pe.world, stream, self.plan.name, (1, 1, 1), memory, body)
        return results

    def _run_queued(self, outputs: list[Tensor | None], seed: int | None) -> list[_Access]:
        """It runs on a thread of the checker's, while any PE's generator is in place."""
        generator = torch.default_generator
        state = generator.get_state()
        with torch._C._AutoDispatchBelowADInplaceOrView():
            generator.manual_seed(seed or 0)
            try:
                results = [it for it in tree_leaves(self._call()) if isinstance(it, Tensor)]
            finally:
                generator.set_state(state)
            # The CPU leaves some results empty that only a backward pass would use.
            pairs = [it for it in zip(outputs, results) if it[0] is not None and it[1].numel()]
            return self._accesses() + [whole(output.copy_(it), True) for output, it in pairs]  # type: ignore[union-attr]


def _empty_as(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
