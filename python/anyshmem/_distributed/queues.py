"""Chooses a queue's kind. A real job never imports the checker's."""

from __future__ import annotations

import torch

from .._simulated import here
from .host_queue import HostQueue
from .queue import Queue
from .teams import LazyTeam


def new_queue(team: LazyTeam, device: torch.device, host: HostQueue) -> Queue:
    if here.pe is None:
        return Queue(team, device, host)
    from .checked_queue import CheckedQueue

    return CheckedQueue(team, device, host)
