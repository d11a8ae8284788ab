"""An exchange's memory as tensors, and its calls as operators with gradients."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _native
from ._memory import _tensor_over
from ._native import Array, ShmemError
from ._ordered import define

STALE = "another dispatch has come since; give rounds that overlap an exchange each"
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}

_numbers = itertools.count()
# Compiled graphs know an exchange by its number.
_workspaces: weakref.WeakValueDictionary[int, Workspace] = weakref.WeakValueDictionary()


class Workspace:
    def __init__(self, native: _native.Exchange, slots: tuple[int, int], top_k: int) -> None:
        self.native, self.slots, self.number = native, slots, next(_numbers)
        self.ids = self.over(native.received_ids(), torch.int32, [top_k])
        # What the last dispatch has brought, and its dtypes and rows.
        self.payloads: tuple[Tensor, ...] = ()
        self._rows: list[tuple[torch.dtype, torch.Size]] = []
        # How many dispatches there have been, and where the ids of the last two were.
        self.rounds, self._addresses = 0, (0, 0)
        _workspaces[self.number] = self

    def over(self, memory: Array, dtype: torch.dtype, row: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):
            return _tensor_over(memory, dtype, 0, (*self.slots, *row), ())

    def dispatch(self, ids: Tensor, payloads: Sequence[Tensor], receives: bool) -> None:
        self.native.dispatch(ids.contiguous(), [each.contiguous() for each in payloads], receives)
        self.rounds, self._addresses = self.rounds + 1, (self._addresses[1], ids.data_ptr())
        # A backward pass that has saved what was lent now raises.
        torch.autograd.graph.increment_version((self.ids, *self.payloads))
        rows = [(each.dtype, each.shape[1:]) for each in payloads]
        if rows != self._rows:
            self._rows = rows
            self.payloads = tuple(
                self.over(self.native.received(index), *row) for index, row in enumerate(rows)
            )

    def refuse(self, message: str) -> NoReturn:
        """A member that only raised would pair its next round with the others' current one."""
        with suppress(ShmemError):
            self.native.refuse()
        raise ValueError(message)

    def check_round(self, ids: Tensor) -> None:
        """Compiled code cannot count rounds, but keeps the ids of each where they are."""
        if self._addresses[0] == ids.data_ptr() != self._addresses[1]:
            self.refuse(f"combine: {STALE}")

    def copy(self, index: int) -> Tensor:
        """With zeros in the slots that have no token. Not every dtype has a `where`."""
        payload = self.payloads[index]
        words = payload.view(*self.slots, math.prod(payload.shape[2:]))
        words = words.view(_WORDS[min(payload.itemsize, 8)])
        is_used = (self.ids >= 0).any(2, keepdim=True)
        return words.where(is_used, 0).view(payload.dtype).view(payload.shape)


def _workspace(number: int) -> Workspace:
    if (workspace := _workspaces.get(number)) is None:
        raise ShmemError("this exchange was dropped; keep it until its backward pass has run")
    return workspace


def _new_ids(number: int, slots: list[int], ids: Tensor, *rest: Any) -> Tensor:
    return ids.new_empty((*slots, ids.shape[1]) if rest[-1] else 0)


def _dispatch(
    number: int, slots: list[int], ids: Tensor, payloads: list[Tensor], sends: bool, receives: bool
) -> Tensor:
    workspace = _workspace(number)
    if sends:
        workspace.dispatch(ids, payloads, receives)
    else:
        workspace.native.dispatch_receive()
    return workspace.ids.clone() if receives else ids.new_empty(0)


def _new_payload(number: int, slots: list[int], ids: Tensor, sent: Tensor, index: int) -> Tensor:
    return sent.new_empty((*slots, *sent.shape[1:]))


def _take(number: int, slots: list[int], ids: Tensor, sent: Tensor, index: int) -> Tensor:
    """It takes what was sent for the gradient's sake."""
    return _workspace(number).copy(index)


def _new_sums(
    number: int, slots: list[int], ids: Tensor, answers: Tensor, sends: bool, receives: bool
) -> Tensor:
    return answers.new_empty((ids.shape[0], *answers.shape[2:]) if receives else 0)


def _combine(
    number: int, slots: list[int], ids: Tensor, answers: Tensor, sends: bool, receives: bool
) -> Tensor:
    """With neither half, it skips the combine."""
    out = _new_sums(number, slots, ids, answers, sends, receives)
    workspace = _workspace(number)
    workspace.check_round(ids)
    workspace.native.combine(out if receives else None, answers.contiguous() if sends else None)
    return out


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, number, slots, ids, *_ = inputs
    ctx.exchange, ctx.workspace = (number, slots), _workspaces.get(number)
    ctx.save_for_backward(ids)


# Each is the other's gradient. Other rounds have come between, so each makes a whole one.


def _gradient_of_take(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    route = (*ctx.exchange, *ctx.saved_tensors)
    _dispatch_back(*route, [], True, True)
    return None, None, None, None, _combine_back(*route, grad, True, True), None


def _gradient_of_combine(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    route = (*ctx.exchange, *ctx.saved_tensors)
    _dispatch_back(*route, [grad.detach()], True, True)
    result = _take_back(*route, grad, 0)
    _combine_back(*route, grad.detach(), False, False)
    return None, None, None, None, result, None, None


_ROUTE = "int exchange, int[] slots, Tensor ids"
_HALVES = "bool sends, bool receives"
dispatch, _dispatch_back = define(
    "dispatch", f"{_ROUTE}, Tensor[] payloads, {_HALVES}", _dispatch, _new_ids
)
take, _take_back = define(
    "take", f"{_ROUTE}, Tensor sent, int index", _take, _new_payload, _keep, _gradient_of_take
)
combine, _combine_back = define(
    "combine",
    f"{_ROUTE}, Tensor answers, {_HALVES}",
    _combine,
    _new_sums,
    _keep,
    _gradient_of_combine,
)
