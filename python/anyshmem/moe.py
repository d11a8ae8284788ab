"""Dispatch and combine for mixtures of experts. Importing this imports PyTorch.

Calls go on the current stream. They can be captured and compiled, and have gradients, for which every
member must run the backward pass.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native, _teams, _world
from ._refusal import as_int64, taking_part_if_refused
from ._teams import Team
from ._tensors import untraced
from ._threads import host_collective

__all__ = ["Answered", "Exchange", "Groups", "Received", "Sent"]

_ANSWER_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Sent(NamedTuple):
    """A dispatch between its halves."""

    ids: Tensor
    payloads: tuple[Tensor, ...]
    exchange: int
    # Compiled code knows neither.
    round: int | None
    version_of_ids: int | None


class Received(NamedTuple):
    """What a dispatch has brought. Token `t` of the member with rank `r` is at `[r, t]` of each tensor."""

    # Each is one of this member's experts, or -1. A slot with no token has only -1.
    ids: Tensor
    payloads: tuple[Tensor, ...]
    sent: Sent


class Answered(NamedTuple):
    """A combine between its halves."""

    answers: Tensor
    sent: Sent


@host_collective
def _allocate(team: Team | None, **sizes: int) -> _native.Exchange:
    world = _world.outside_capture("Exchange")
    with taking_part_if_refused(_native.Exchange, world, 0, (0, 0, 0, 0)):
        for name, size in sizes.items():
            if as_int64(name, size) < 1:
                raise ValueError(f"{name} is {size}, but must be at least 1")
        number = _teams.number_of(team)
        _native.team_members(world, number)
    return _native.Exchange(world, number, tuple(sizes.values()))


class Exchange:
    """One member's part in the rounds of a team, each of which is a dispatch and then a combine.

    Making one is collective over the world, where each PE passes its own team of one split. `token_bytes`
    is the most in one token's payloads together, and in one answer. All layers can share one.
    """

    def __init__(
        self,
        *,
        experts: int,
        top_k: int,
        max_tokens: int,
        token_bytes: int,
        team: Team | None = None,
    ) -> None:
        native = _allocate(
            team, experts=experts, top_k=top_k, max_tokens=max_tokens, token_bytes=token_bytes
        )
        from . import _experts

        self.top_k, self.max_tokens, self.token_bytes = (
            int(top_k),
            int(max_tokens),
            int(token_bytes),
        )
        self._first_expert, self._end_expert, self.nbytes = native.sizes()
        self._slots = ((team or _teams.world()).size, self.max_tokens)
        self._workspace = _experts.Workspace(native, self._slots, self.top_k)
        self._name, self._operators = (self._workspace.number, self._slots), _experts
        self._device = self._workspace.ids.device

    @property
    def local_experts(self) -> range:
        """This member's experts. If they do not divide evenly, the first members have one more."""
        return range(self._first_expert, self._end_expert)

    def dispatch(self, ids: Tensor, *payloads: Tensor, borrow: bool = False) -> Received:
        """Sends each token's rows of up to four `payloads` once to every member that has one of its experts.

        `ids` is `[tokens, top_k]`, with -1 for no expert. Members may have different numbers of tokens.
        The result is new tensors, with zeros where no token came. With `borrow` it saves that copy: it has
        no gradient, holds anything where no token came, and is valid only until the combine begins.
        """
        return self._received(self._send(ids, payloads, True, borrow), borrow)

    def dispatch_send(self, ids: Tensor, *payloads: Tensor) -> Sent:
        """The first half of a `dispatch`, which waits for no member once the last round has ended."""
        return self._send(ids, payloads, False, False)

    def dispatch_receive(self, sent: Sent, *, borrow: bool = False) -> Received:
        """The second half of a `dispatch`."""
        if flaw := self._staleness(sent) or _gradient_flaw(sent.payloads, borrow):
            raise ValueError(f"dispatch_receive: {flaw}")
        if not torch.compiler.is_compiling():
            untraced(self._workspace.native.dispatch_receive)
            return self._received(sent, borrow)
        return self._copied(sent, self._operators.dispatch(*self._name, sent.ids, [], False, True))

    def answers(self, row_len: int, dtype: torch.dtype) -> Tensor:
        """A row for each slot, from where a combine needs no copy.

        It may be written between a dispatch and its combine, as a product's `out` for example.
        """
        if dtype not in _ANSWER_TYPES or not 0 < row_len * dtype.itemsize <= self.token_bytes:
            raise ValueError(f"answers: {self._answers_flaw(dtype, row_len)}")
        if torch.compiler.is_compiling():
            return torch.empty(*self._slots, row_len, dtype=dtype, device=self._device)
        memory = self._workspace.native.answers(row_len * dtype.itemsize)
        return untraced(self._workspace.over, memory, dtype, [row_len])

    def combine(self, answers: Tensor, received: Received, *, out: Tensor | None = None) -> Tensor:
        """The sum, for each token of this member, of its answers from the members that it went to.

        `answers` is `[members, max_tokens, ...]`. The sum is in rank order and in float32, or float64, and
        rounds once. With `out` there is no gradient.
        """
        if flaw := self._combine_flaw(answers, received.sent, out):
            untraced(self._workspace.refuse, f"combine: {flaw}")
        return self._sum(answers, received.sent, out, True)

    def combine_send(self, answers: Tensor, received: Received) -> Answered:
        """The first half of a `combine`, which waits for no member."""
        if flaw := self._combine_flaw(answers, received.sent, None):
            untraced(self._workspace.refuse, f"combine_send: {flaw}")
        self._operators.combine(*self._name, received.sent.ids, answers.detach(), True, False)
        return Answered(answers, received.sent)

    def combine_receive(self, answered: Answered, *, out: Tensor | None = None) -> Tensor:
        """The second half of a `combine`."""
        if flaw := self._combine_flaw(*answered, out):
            raise ValueError(f"combine_receive: {flaw}")
        return self._sum(*answered, out, False)

    def skip_combine(self, received: Received) -> None:
        """Ends a round with no answers. The next dispatch does so by itself, except in a CUDA graph."""
        if flaw := self._staleness(received.sent):
            untraced(self._workspace.refuse, f"skip_combine: {flaw}")
        ids = received.sent.ids
        self._operators.combine(*self._name, ids, ids, False, False)

    def _send(
        self, ids: Tensor, payloads: tuple[Tensor, ...], receives: bool, borrow: bool
    ) -> Sent:
        if flaw := self._dispatch_flaw(ids, payloads) or _gradient_flaw(payloads, borrow):
            untraced(self._workspace.refuse, f"dispatch: {flaw}")
        if ids.dtype is torch.int64:
            ids = ids.clamp(-(2**31), 2**31 - 1).int()
        elif torch.is_grad_enabled():
            # The backward pass needs them as they are now.
            ids = ids.clone()
        detached = [each.detach() if each.requires_grad else each for each in payloads]
        if torch.compiler.is_compiling():
            self._operators.dispatch(*self._name, ids, detached, True, False)
            return Sent(ids, payloads, self._name[0], None, None)
        untraced(self._workspace.dispatch, ids, detached, receives)
        version = None if ids.is_inference() else ids._version
        return Sent(ids, payloads, self._name[0], self._workspace.rounds, version)

    def _received(self, sent: Sent, borrow: bool) -> Received:
        if torch.compiler.is_compiling():
            return self.dispatch_receive(sent)
        if borrow:
            return Received(self._workspace.ids, self._workspace.payloads, sent)
        return self._copied(sent, self._workspace.ids.clone())

    def _copied(self, sent: Sent, ids: Tensor) -> Received:
        take, route = self._operators.take, (*self._name, sent.ids)
        copies = [take(*route, payload, index) for index, payload in enumerate(sent.payloads)]
        return Received(ids, tuple(copies), sent)

    def _sum(self, answers: Tensor, sent: Sent, out: Tensor | None, sends: bool) -> Tensor:
        if torch.compiler.is_compiling() or (answers.requires_grad and torch.is_grad_enabled()):
            sums = self._operators.combine(*self._name, sent.ids, answers, sends, True)
            return sums if out is None else out.copy_(sums)
        out = answers.new_empty(sent.ids.shape[0], *answers.shape[2:]) if out is None else out
        untraced(self._workspace.native.combine, out, answers.contiguous() if sends else None)
        return out

    def _tensor_flaw(self, name: str, tensor: object, *start: int) -> str | None:
        if not isinstance(tensor, Tensor):
            return f"{name} must be a tensor, not {type(tensor).__name__}"
        if tensor.device != self._device:
            return f"{name} is on device {tensor.device}, but must be on {self._device}"
        if tensor.layout is not torch.strided:
            return f"{name} is not dense; use to_dense()"
        if tensor.shape[: len(start)] != start:
            return f"{name} has shape {list(tensor.shape)}, but that must start with {list(start)}"
        return None

    def _dispatch_flaw(self, ids: Tensor, payloads: tuple[Tensor, ...]) -> str | None:
        if flaw := self._tensor_flaw("ids", ids):
            return flaw
        if ids.shape[1:] != (self.top_k,) or ids.dtype not in (torch.int32, torch.int64):
            return (
                f"ids is {ids.dtype} of shape {list(ids.shape)}, "
                f"but must be int32 or int64 of shape [tokens, {self.top_k}]"
            )
        for index, payload in enumerate(payloads):
            if flaw := self._tensor_flaw(f"payload {index}", payload, ids.shape[0]):
                return flaw
            if 0 in payload.shape[1:]:
                return f"payload {index} has shape {list(payload.shape)}, so its rows are empty"
        return None

    def _staleness(self, sent: Sent) -> str | None:
        if sent.exchange != self._name[0]:
            return "the round is another exchange's; use the one that began it"
        if torch.compiler.is_compiling() or sent.round in (None, self._workspace.rounds):
            return None
        return self._operators.STALE

    def _answers_flaw(self, dtype: torch.dtype, row_len: int) -> str:
        return (
            f"an answer is {row_len} of {dtype}, but must be float16, bfloat16, float32 or float64, "
            f"and from 1 to the exchange's token_bytes of {self.token_bytes}"
        )

    def _combine_flaw(self, answers: Tensor, sent: Sent, out: Tensor | None) -> str | None:
        if flaw := self._staleness(sent) or self._tensor_flaw("answers", answers, *self._slots):
            return flaw
        row_len = math.prod(answers.shape[2:])
        if answers.dtype not in _ANSWER_TYPES or row_len * answers.itemsize > self.token_bytes:
            return self._answers_flaw(answers.dtype, row_len)
        needs_ids = answers.requires_grad and torch.is_grad_enabled()
        if needs_ids and not torch.compiler.is_compiling():
            if sent.version_of_ids is not None and sent.version_of_ids != sent.ids._version:
                return "the gradient needs the ids, which have changed; dispatch a copy of them"
        if out is None:
            return None
        shape = (sent.ids.shape[0], *answers.shape[2:])
        if flaw := self._tensor_flaw("out", out):
            return flaw
        if (out.shape, out.dtype) != (shape, answers.dtype) or not out.is_contiguous():
            return (
                f"out is {out.dtype} of shape {list(out.shape)}, "
                f"but must be contiguous {answers.dtype} of shape {list(shape)}"
            )
        if torch.is_grad_enabled() and (answers.requires_grad or out.requires_grad):
            return "with out there is no gradient; leave it out, or use torch.no_grad()"
        return None


def _gradient_flaw(payloads: tuple[Tensor, ...], borrow: bool) -> str | None:
    for index, payload in enumerate(payloads):
        if payload.requires_grad and torch.is_grad_enabled():
            if borrow or payload.dtype not in _ANSWER_TYPES:
                which = "what is borrowed" if borrow else payload.dtype
                return f"payload {index} requires grad, but {which} has none; use detach()"
    return None


class Groups:
    """What has arrived in order of expert, for a grouped matrix product.

    There is a row for each id of each slot. First come those of this member's first expert, in order of slot,
    and last those of no expert. Shapes are fixed, so the host learns no count.
    """

    def __init__(self, exchange: Exchange, received: Received) -> None:
        ids, first = received.ids.flatten().long(), exchange._first_expert
        experts = exchange._end_expert - first
        groups, self._choices = (ids - first).where(ids >= 0, experts).sort(stable=True)
        limits = torch.arange(experts, device=ids.device)
        # Where each local expert's rows end, as `grouped_mm` takes it.
        self.ends = torch.searchsorted(groups, limits, right=True, out_int32=True)
        self._is_row_used, self._is_chosen = groups < experts, received.ids >= 0

    @property
    def counts(self) -> Tensor:
        """How many rows each local expert has."""
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def gather(self, payload: Tensor) -> Tensor:
        """Each row's slot of a received payload, and zeros in the rows of no expert."""
        rows = payload.flatten(0, 1)[self._choices // self._is_chosen.shape[2]]
        return rows.where(_like_rows(self._is_row_used, rows), rows.new_zeros(()))

    def scatter(self, results: Tensor, weights: Tensor) -> Tensor:
        """Each slot's answer: the sum of its rows of `results`, each times its id's received weight."""
        if results.shape[0] != self._choices.shape[0]:
            raise ValueError(
                f"scatter: results has {results.shape[0]} rows, "
                f"but must have all {self._choices.shape[0]} that gather gives"
            )
        wide = torch.promote_types(results.dtype, torch.float32)
        places = self._choices.argsort().view(self._is_chosen.shape)
        factors = weights.where(self._is_chosen, 0).to(wide)
        total = results.new_zeros((), dtype=wide)
        # One id at a time, so that no more than the answers is ever in the wider type.
        for place, factor, is_chosen in zip(
            *(each.unbind(2) for each in (places, factors, self._is_chosen))
        ):
            rows = results[place]
            total = total + rows.where(_like_rows(is_chosen, rows), 0) * _like_rows(factor, rows)
        return total.to(results.dtype)


def _like_rows(each_row: Tensor, rows: Tensor) -> Tensor:
    return each_row.view(*each_row.shape, *[1] * (rows.dim() - each_row.dim()))
