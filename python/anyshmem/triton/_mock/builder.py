"""The interpreter's loads, stores and atomics, which the engine admits and the checker sees."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from ..._lines import program_line
from ..._native import Line, Program
from .floats import Arithmetic, is_narrow, narrowed, widened

# A program that has made this many accesses and branches lets everything else run.
_SLICE = 256


class Running:
    """The program that a thread runs. If it may not wait, `refusal` makes the error."""

    def __init__(
        self, native: Program, grid: tuple[int, ...], refusal: Callable[[], Exception] | None
    ) -> None:
        self.refusal = refusal
        self.native, self.grid, number = native, grid, native.number
        self.index = number % grid[0], number // grid[0] % grid[1], number // grid[0] // grid[1]
        self._steps = 0
        # What each line's last look at a flag found.
        self._seen: dict[Line, tuple[bytes, bytes]] = {}

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > _SLICE:
            self._pause(program_line())

    def note_poll(self, line: Line, addresses: bytes, found: TensorHandle) -> None:
        before, self._seen[line] = self._seen.get(line), (addresses, found.data.tobytes())
        if before == self._seen[line]:
            self._pause(line)

    def _pause(self, line: Line) -> None:
        self._steps = 0
        self.native.pause(line)


class _Thread(threading.local):
    program: Running


running = _Thread()


class _Place:
    """The elements of one access."""

    def __init__(self, pointers: TensorHandle, mask: TensorHandle | None) -> None:
        self.program, self.line = running.program, program_line()
        self.program.count_step()
        self.pointers = pointers.data
        self.mask = np.broadcast_to(True if mask is None else mask.data, self.pointers.shape) != 0
        self.width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        self.addresses = self.pointers[self.mask].tobytes()
        self.program.native.admit(self.addresses, self.width, self.line)

    def touch(self, how: str, only: Any = True) -> None:
        addresses = self.addresses if only is True else self.pointers[self.mask & only].tobytes()
        self.program.native.touch(addresses, self.width, how, self.line)

    def order(self, releases: bool, semantic: Any, scope: Any) -> None:
        if ("RELEASE" if releases else "ACQUIRE") in semantic.name:
            self.program.native.fence(releases, scope.name)


class Builder(Arithmetic):
    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False, debug=True)

    @property
    def grid_idx(self) -> tuple[int, ...]:
        return running.program.index

    @property
    def grid_dim(self) -> tuple[int, ...]:
        return running.program.grid

    def create_int_to_ptr(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        if "peer" not in src.attr:
            running.program.native.makes_pointers = True
        return super().create_int_to_ptr(src, dst_type)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition:
            raise AssertionError(message)

    def create_masked_load(self, ptrs: Any, mask: Any, other: Any, *rest: Any, **named: Any) -> Any:
        # Every release of Triton passes `is_volatile` last.
        place, is_flag = _Place(ptrs, mask), (*rest, *named.values())[-1]
        found = super().create_masked_load(ptrs, mask, other, *rest, **named)
        place.touch("flag load" if is_flag else "load")
        if is_flag:
            place.program.note_poll(place.line, place.addresses, found)
        return found

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *options: Any) -> Any:
        _Place(ptrs, mask).touch("store")
        return super().create_masked_store(ptrs, value, mask, *options)

    def create_atomic_cas(self, ptr: Any, cmp: Any, val: Any, sem: Any, scope: Any) -> Any:
        def changed(old: Any) -> Any:
            return old.data == cmp.data

        perform = super().create_atomic_cas
        return self._update(
            ptr, None, sem, scope, lambda: perform(ptr, cmp, val, sem, scope), changed
        )

    def create_atomic_rmw(
        self, op: Any, ptr: Any, val: Any, mask: Any, sem: Any, scope: Any
    ) -> Any:
        def changed(old: Any) -> Any:
            # Adding zero is how a program reads with an order, and swapping the same is how it spins.
            if op == ir.ATOMIC_OP.XCHG:
                return old.data != val.data
            return op not in (ir.ATOMIC_OP.ADD, ir.ATOMIC_OP.OR) or val.data != 0

        def perform() -> Any:
            if is_narrow(val):
                return self._add_narrow(ptr, val, mask)
            return Arithmetic.create_atomic_rmw(self, op, ptr, val, mask, sem, scope)

        return self._update(ptr, mask, sem, scope, perform, changed)

    def _update(
        self, ptr: Any, mask: Any, sem: Any, scope: Any, perform: Callable[[], Any], changed: Any
    ) -> Any:
        place = _Place(ptr, mask)
        place.order(True, sem, scope)
        old = perform()
        place.touch(scope.name, only=np.asarray(changed(old)))
        place.touch("flag load", only=~np.asarray(changed(old)))
        place.order(False, sem, scope)
        place.program.note_poll(place.line, place.addresses, old)
        return old

    def _add_narrow(self, ptr: Any, val: Any, mask: Any) -> TensorHandle:
        """By compare-and-swap of the word around each element, since PEs may be processes."""
        old, dtype = np.zeros_like(val.data), val.dtype.scalar
        swap = functools.partial(Arithmetic.create_atomic_cas, self)
        for index in zip(*np.nonzero(mask.data)):
            word, half = divmod(int(ptr.data[index]) // 2, 2)
            at = TensorHandle(np.array([4 * word], np.uint64), ptr.dtype)
            expected, found = None, np.zeros(1, np.uint32)
            while expected != found:
                expected, halves = found, found.view(np.uint16).copy()
                old[index] = halves[half]
                terms = widened(TensorHandle(np.array([old[index], val.data[index]]), dtype))
                halves[half] = narrowed(terms.data.sum(), dtype).data
                words = (TensorHandle(it.view(np.uint32), tl.uint32) for it in (expected, halves))
                found = swap(at, *words, ir.MEM_SEMANTIC.ACQUIRE_RELEASE, None).data
        return TensorHandle(old, dtype)

    # Triton 3.9 has these too.

    def create_atomic_load(self, ptr: Any, mask: Any, sem: Any, scope: Any) -> Any:
        def perform() -> Any:
            return Arithmetic.create_masked_load(self, ptr, mask, None, None, True)

        return self._update(ptr, mask, sem, scope, perform, lambda old: False)

    def create_atomic_store(self, ptr: Any, val: Any, mask: Any, sem: Any, scope: Any) -> Any:
        place = _Place(ptr, mask)
        place.order(True, sem, scope)
        place.touch("flag store")
        return Arithmetic.create_masked_store(self, ptr, val, mask, None)

    def create_atomic_poll(
        self, ptr: Any, expected: Any, timeout: Any, sem: Any, scope: Any
    ) -> Any:
        everywhere, polls = TensorHandle(np.ones_like(ptr.data, dtype=bool), tl.int1), 0
        while True:
            matched = self.create_atomic_load(ptr, everywhere, sem, scope).data == expected.data
            polls += 1
            if matched.all() or (timeout is not None and polls > _SLICE):
                return TensorHandle(matched, tl.int1)
