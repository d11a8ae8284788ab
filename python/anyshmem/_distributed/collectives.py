"""Each of PyTorch's collectives, checked and put in terms of the plain calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _collectives as plain
from .._tensors import is_external
from .arguments import Reduction, admit, check_count, check_like, check_rank, only
from .arguments import reduction, split_sizes
from .call import Call
from .teams import LazyTeam
from .terms import Terms

# On the CPU, a call for each part of this many bytes costs less than packing them.
_LARGE_PART = 256 << 10


class Collectives:
    """Arguments have the names that `torch.distributed`'s functions give them."""

    def __init__(self, team: LazyTeam, device: torch.device) -> None:
        self._team, self._device = team, device

    def barrier(self, terms: Terms) -> Call:
        return Call([], [], lambda *_: plain.barrier(team=self._team.get()), is_barrier=True)

    def broadcast(self, terms: Terms, tensors: Any) -> Call:
        is_root = self._is_root("src", terms)
        tensor = admit("tensor", only("tensors", tensors), self._device, is_written=not is_root)

        def run(outputs: list[Tensor], _: list[Tensor]) -> None:
            plain.broadcast(outputs[0], root=terms.root, team=self._team.get())

        return Call([tensor], [], run, is_written=not is_root)

    def all_reduce(self, terms: Terms, tensors: Any) -> Call:
        tensor = self._output("tensor", only("tensors", tensors))
        how = reduction(terms.op, tensor.dtype)
        return Call([tensor], [], lambda out, _: self._reduce(plain.all_reduce, how, out[0], None))

    def reduce(self, terms: Terms, tensors: Any) -> Call:
        is_root = self._is_root("dst", terms)
        tensor = admit("tensor", only("tensors", tensors), self._device, is_written=is_root)
        how = reduction(terms.op, tensor.dtype)

        def run(outputs: list[Tensor], _: list[Tensor]) -> None:
            dst, src = (outputs[0], None) if is_root else (None, outputs[0])
            self._reduce(plain.reduce, how, dst, src, root=terms.root)

        return Call([tensor], [], run, is_written=is_root)

    def all_gather_single(self, terms: Terms, output: Any, input: Any) -> Call:
        output, input = self._output("output_tensor", output), self._input("input_tensor", input)
        check_like("output_tensor", output, "input_tensor", input, self._team.size)
        return Call(
            [output], [input], lambda out, src: plain.all_gather(*out, *src, team=self._team.get())
        )

    def all_gather(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        tensor = self._input("tensor", only("tensors", inputs))
        parts = self._parts("tensor_list", outputs, tensor, is_written=True, is_even=False)

        def run(parts: list[Tensor], inputs: list[Tensor]) -> None:
            if self._moves_singly(parts):
                own = self._apart(inputs[0], parts).view(-1)
                for root, part in enumerate(parts):
                    src = own if root == self._team.rank else None
                    plain.broadcast(part.view(-1), src, root=root, team=self._team.get())
                return
            whole, sizes = _room_for(parts), _sizes(parts)
            uneven = sizes if len(set(sizes)) > 1 else None
            plain.all_gather(whole, inputs[0].view(-1), sizes=uneven, team=self._team.get())
            _unpack(parts, whole)

        return Call(parts, [tensor], run)

    def gather(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        is_root, tensor = (
            self._is_root("dst", terms),
            self._input("tensor", only("tensors", inputs)),
        )
        parts = self._parts("gather_list", outputs, tensor, is_written=True) if is_root else []

        def run(parts: list[Tensor], inputs: list[Tensor]) -> None:
            if self._moves_singly(inputs):
                own = self._apart(inputs[0], parts)
                for rank in range(self._team.size):
                    self._move(parts[rank] if is_root else own, terms.root, own, rank)
                return
            whole = _room_for(parts) if is_root else None
            plain.gather(whole, inputs[0].view(-1), root=terms.root, team=self._team.get())
            if whole is not None:
                _unpack(parts, whole)

        return Call(parts, [tensor], run)

    def scatter(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        is_root, tensor = (
            self._is_root("src", terms),
            self._output("tensor", only("tensors", outputs)),
        )
        parts = self._parts("scatter_list", inputs, tensor, is_written=False) if is_root else []

        def run(outputs: list[Tensor], parts: list[Tensor]) -> None:
            if self._moves_singly(outputs):
                own = self._apart(outputs[0], parts)
                for rank in range(self._team.size):
                    self._move(own, rank, parts[rank] if is_root else own, terms.root)
                return _copy_back(outputs[0], own)
            whole = _packed(parts) if is_root else None
            plain.scatter(outputs[0].view(-1), whole, root=terms.root, team=self._team.get())

        return Call([tensor], parts, run)

    def reduce_scatter_single(self, terms: Terms, output: Any, input: Any) -> Call:
        output, input = self._output("output", output), self._input("input", input)
        check_like("input", input, "output", output, self._team.size)
        how = reduction(terms.op, input.dtype)
        return Call(
            [output], [input], lambda out, src: self._reduce(plain.reduce_scatter, how, *out, *src)
        )

    def reduce_scatter(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        tensor = self._output("output", only("outputs", outputs))
        parts = self._parts("input_list", inputs, tensor, is_written=False, is_even=False)
        how = reduction(terms.op, tensor.dtype)

        def run(outputs: list[Tensor], parts: list[Tensor]) -> None:
            if len(set(_sizes(parts))) == 1 and not self._moves_singly(parts):
                return self._reduce(plain.reduce_scatter, how, outputs[0], _packed(parts))
            own = self._apart(outputs[0], parts)
            for root, part in enumerate(parts):
                dst = own if root == self._team.rank else None
                self._reduce(plain.reduce, how, dst, part, root=root)
            _copy_back(outputs[0], own)

        return Call([tensor], parts, run)

    def all_to_all_single(
        self, terms: Terms, output: Any, input: Any, output_rows: Any, input_rows: Any
    ) -> Call:
        output, input = self._output("output", output), self._input("input", input)
        check_like("output", output, "input", input, None)
        taken = split_sizes("output", output_rows, output, self._team.size)
        given = split_sizes("input", input_rows, input, self._team.size)
        is_even = not (output_rows or input_rows)
        if is_even:
            check_like("output", output, "input", input)
        sizes = (None, None) if is_even else (taken, given)
        return Call([output], [input], lambda out, src: self._exchange(out[0], src[0], *sizes))

    def all_to_all(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        for name, tensors in ("output_tensor_list", outputs), ("input_tensor_list", inputs):
            check_count(name, tensors, self._team.size, "one for each rank")
        model = self._input("input_tensor_list", inputs[self._team.rank])
        outputs = self._parts("output_tensor_list", outputs, model, is_written=True, is_even=False)
        inputs = self._parts("input_tensor_list", inputs, model, is_written=False, is_even=False)

        def run(outputs: list[Tensor], inputs: list[Tensor]) -> None:
            whole = _room_for(outputs)
            self._exchange(whole, _packed(inputs), _sizes(outputs), _sizes(inputs))
            _unpack(outputs, whole)

        return Call(outputs, inputs, run)

    def all_reduce_coalesced(self, terms: Terms, tensors: Any) -> Call:
        return Call.joined([self.all_reduce(terms, [tensor]) for tensor in tensors])

    def all_gather_coalesced(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        check_count("output_tensor_lists", outputs, self._team.size, "one for each rank")
        for ranks_outputs in outputs:
            check_count("a list of outputs", ranks_outputs, len(inputs), "one for each input")
        by_input = [[list(parts)] for parts in zip(*outputs)]
        return self._each(self.all_gather, terms, by_input, inputs)

    def all_gather_single_coalesced(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        return self._each(self.all_gather_single, terms, outputs, inputs)

    def reduce_scatter_single_coalesced(self, terms: Terms, outputs: Any, inputs: Any) -> Call:
        return self._each(self.reduce_scatter_single, terms, outputs, inputs)

    def _each(self, plan: Callable[..., Call], terms: Terms, outputs: Any, inputs: Any) -> Call:
        check_count("the list of outputs", outputs, len(inputs), "one for each input")
        return Call.joined([plan(terms, *pair) for pair in zip(outputs, inputs)])

    def _input(self, name: str, tensor: object) -> Tensor:
        return admit(name, tensor, self._device, is_written=False)

    def _output(self, name: str, tensor: object) -> Tensor:
        return admit(name, tensor, self._device, is_written=True)

    def _is_root(self, name: str, terms: Terms) -> bool:
        check_rank(name, terms.root, self._team.size)
        return terms.root == self._team.rank

    def _parts(
        self, name: str, lists: Any, own: Tensor, *, is_written: bool, is_even: bool = True
    ) -> list[Tensor]:
        """A tensor for each rank. This rank's is like `own`, and if they are even, all are."""
        tensors = lists if lists and isinstance(lists[0], Tensor) else only(name, lists)
        check_count(name, tensors, self._team.size, "one for each rank")
        parts = []
        for rank, tensor in enumerate(tensors):
            parts.append(admit(f"{name}[{rank}]", tensor, self._device, is_written))
            times = 1 if is_even or rank == self._team.rank else None
            check_like(f"{name}[{rank}]", parts[-1], "this rank's own tensor", own, times)
        return parts

    def _moves_singly(self, parts: list[Tensor]) -> bool:
        return self._device.type == "cpu" and max(part.nbytes for part in parts) >= _LARGE_PART

    def _apart(self, own: Tensor, parts: list[Tensor]) -> Tensor:
        """A copy if it shares memory with another rank's part, since the parts move in turn."""
        start, rank = own.data_ptr(), self._team.rank
        for part in parts[:rank] + parts[rank + 1 :]:
            if start < part.data_ptr() + part.nbytes and part.data_ptr() < start + own.nbytes:
                return own.clone()
        return own

    def _move(self, dst: Tensor, to: int, src: Tensor, source: int) -> None:
        """From one rank to another, as a collective, since a message could meet the program's own."""
        me, ranks = self._team.rank, range(self._team.size)
        if to == source:
            if me == to:
                dst.view(-1).copy_(src.view(-1))
            return
        taken = [dst.numel() * (me == to and rank == source) for rank in ranks]
        given = [src.numel() * (me == source and rank == to) for rank in ranks]
        self._exchange(dst.view(-1)[: sum(taken)], src.view(-1)[: sum(given)], taken, given)

    def _exchange(
        self, dst: Tensor, src: Tensor, taken: list[int] | None, given: list[int] | None
    ) -> None:
        dst, src = dst.view(-1), src.view(-1)
        plain.all_to_all(dst, src, dst_sizes=taken, src_sizes=given, team=self._team.get())

    def _reduce(
        self,
        call: Callable[..., None],
        how: Reduction,
        dst: Tensor | None,
        src: Tensor | None,
        **options: int,
    ) -> None:
        team = self._team.get()
        if not isinstance(how.factor, Tensor):
            return call(dst, src, op=how.op, factor=how.factor, team=team, **options)
        # The host must not read it, and ranks may differ in it.
        if not how.factor.is_cpu and not is_external(
            now := torch.cuda.current_stream(self._device)
        ):
            how.factor.record_stream(now)
        source = dst if src is None else src
        assert source is not None
        wide = source.dtype if source.dtype.is_complex or source.itemsize > 2 else torch.float32
        scaled = source.to(wide) * how.factor.to(self._device, wide).reshape(())
        total = None if dst is None else torch.empty_like(dst, dtype=wide)
        call(total, scaled, team=team, **options)
        if dst is not None and total is not None:
            dst.copy_(total)


def _copy_back(output: Tensor, result: Tensor) -> None:
    if result is not output:
        output.copy_(result)


def _sizes(parts: Sequence[Tensor]) -> list[int]:
    return [part.numel() for part in parts]


def _room_for(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].new_empty(sum(_sizes(parts)))


def _packed(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.view(-1) for part in parts])


def _unpack(parts: Sequence[Tensor], whole: Tensor) -> None:
    for part, piece in zip(parts, whole.split(_sizes(parts))):
        part.view(-1).copy_(piece)
