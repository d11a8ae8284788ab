"""Sends and receives. Each peer and direction has a queue, so that none holds up another."""

from __future__ import annotations

import inspect
import sys
import weakref
from datetime import timedelta
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _messages, _world
from .._simulated import here
from .arguments import admit, check_rank, only
from .call import Call
from .host_queue import HostQueue
from .queue import Queue
from .queues import new_queue
from .teams import LazyTeam, TeamMaker
from .work import JointWork, Work

_BATCH = inspect.unwrap(dist.batch_isend_irecv).__code__
# Wrappers and function modes add frames between `batch_isend_irecv` and us.
_MOST_FRAMES = 10


class _Route(NamedTuple):
    peer: int
    is_send: bool


class _Message(NamedTuple):
    route: _Route
    tensor: Tensor
    tag: int


class Pairs:
    def __init__(self, maker: TeamMaker, group: LazyTeam, device: torch.device) -> None:
        self._maker, self._group, self._device = maker, group, device
        self._runs_on_host = device.type == "cpu" and here.pe is None
        # The other members take no part, so unless all have made the group's team a pair needs one.
        self.uses_groups_team = group.size <= 2
        self._teams: dict[int, LazyTeam] = {}
        self._launchers: dict[LazyTeam, HostQueue] = {}
        self._queues: dict[_Route, Queue] = {}
        self._latest: weakref.WeakValueDictionary[_Route, Work] = weakref.WeakValueDictionary()
        self._batch: list[_Message] | None = None
        self._batch_works: list[Work] = []
        self._batch_frame: FrameType | None = None

    def post(self, tensors: list[Tensor], peer: int, tag: int, is_send: bool) -> Work:
        check_rank("dst" if is_send else "src", peer, self._group.size)
        tensor = admit("tensor", only("tensors", tensors), self._device, is_written=not is_send)
        # NCCL ignores tags, but a program for Gloo may count on them.
        message = _Message(_Route(peer, is_send), tensor, tag if self._runs_on_host else 0)
        frame = _batching_frame()
        if frame is not self._batch_frame:
            # An error may have cut the last batch short.
            self._batch = self._batch_frame = None
            if frame is not None:
                self.start_batch(frame)
        if self._batch is None:
            return self._submit([message])

        self._batch.append(message)
        work = JointWork(self._batch_works, [tensor])
        if frame is not None and len(self._batch) == len(frame.f_locals["p2p_op_list"]):
            self.end_batch()
        return work

    def start_batch(self, frame: FrameType | None = None) -> None:
        self._batch, self._batch_works, self._batch_frame = [], [], frame

    def end_batch(self) -> None:
        batch, self._batch, self._batch_frame = self._batch or [], None, None
        works, self._batch_works = self._batch_works, []
        by_team: dict[LazyTeam, list[_Message]] = {}
        # With all ranks in one order, even streams that share a queue of the GPU's cannot deadlock.
        for message in sorted(batch, key=lambda message: message.route.peer):
            by_team.setdefault(self._team_with(message.route.peer), []).append(message)
        works += map(self._submit, by_team.values())

    def _submit(self, messages: list[_Message]) -> Work:
        me, routes = self._group.rank, [message.route for message in messages]
        if routes.count(_Route(me, True)) != routes.count(_Route(me, False)):
            raise ValueError("a rank can send to itself only in a batch that has the receive too")
        team = self._team_with(routes[0].peer)
        sent = [message for message in messages if message.route.is_send]
        received = [message for message in messages if not message.route.is_send]
        to, sources = (
            [team.members.index(self._group.members[message.route.peer]) for message in side]
            for side in (sent, received)
        )
        # A batch has one queue, but keeps its place on each of its routes.
        earlier = list(filter(None, map(self._latest.get, routes)))

        def run(outputs: list[Tensor], inputs: list[Tensor]) -> None:
            while earlier:
                earlier.pop().await_end(None)
            sends, _ = _with_tags(sent, inputs, to)
            targets = _apart(outputs, inputs)
            receives, tags = _with_tags(received, targets, sources)
            _messages.send_recv(sends, receives, team=team.get())
            for output, target in zip(outputs, targets):
                if target is not output:
                    output.copy_(target)
            for message, found in tags:
                _check_tag(message, int(found))

        call = Call([each.tensor for each in received], [each.tensor for each in sent], run)
        work = self._queue((sent or received)[0].route, team).submit(call, is_async=True)
        if self._runs_on_host:
            self._latest.update(dict.fromkeys(routes, work))
        return work

    def _team_with(self, peer: int) -> LazyTeam:
        group = self._group
        if self.uses_groups_team:
            return group
        if peer not in self._teams:
            group.check_open()
            members = [group.members[rank] for rank in sorted({group.rank, peer})]
            name = f"a pair of {group.name}"
            self._teams[peer] = LazyTeam(self._maker, name, members, group.timeout)
        return self._teams[peer]

    def _queue(self, route: _Route, team: LazyTeam) -> Queue:
        if route not in self._queues:
            # On a GPU the plain calls keep each route's order, if they are launched in order.
            shared = self._launchers.setdefault(team, HostQueue())
            host = HostQueue() if self._runs_on_host else shared
            self._queues[route] = new_queue(team, self._device, host)
        return self._queues[route]

    def set_timeout(self, timeout: timedelta) -> None:
        for team in self._teams.values():
            team.set_timeout(timeout)

    def drain(self) -> None:
        """A receive that nobody has answered by now never will be."""
        for route, queue in list(self._queues.items()):
            if route.is_send:
                queue.drain()
            else:
                queue.disown()

    def close(self) -> None:
        for team in self._teams.values():
            team.close()
        for queue in list(self._queues.values()):
            queue.leave_store()


def _apart(outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """New room for receives that share memory with another message, as those of pipelines do."""
    spans = [(each.data_ptr(), each.nbytes, index) for index, each in enumerate(outputs + inputs)]
    shared: set[int] = set()
    reach = furthest = 0
    for start, length, index in sorted(spans):
        if start < reach:
            shared |= {index, furthest}
        if start + length > reach:
            reach, furthest = start + length, index
    return [torch.empty_like(each) if at in shared else each for at, each in enumerate(outputs)]


def _with_tags(
    messages: list[_Message], tensors: list[Tensor], peers: list[int]
) -> tuple[list[tuple[Tensor, int]], list[tuple[_Message, Tensor]]]:
    """A tag other than 0 goes ahead of its tensor, in a type that few programs send."""
    batch, tags = [], []
    for message, tensor, peer in zip(messages, tensors, peers):
        if message.tag:
            tags.append((message, tag := torch.tensor(message.tag, device="cpu")))
            batch.append((tag.view(torch.uint64), peer))
        batch.append((tensor, peer))
    return batch, tags


def _check_tag(receive: _Message, found: int) -> None:
    if found != receive.tag:
        _world.running().mismatch(
            f"a receive with tag {receive.tag} met the send of rank {receive.route.peer} with tag "
            f"{found}; messages are matched in order and not by tag, so post both in one order"
        )


def _batching_frame() -> FrameType | None:
    """That of `batch_isend_irecv`, which tells only a backend in C++ where a batch starts and ends."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code is _BATCH:
            return frame
        frame = frame.f_back
    return None
