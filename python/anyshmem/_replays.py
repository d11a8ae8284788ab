"""Gives each replay of a `torch.cuda.CUDAGraph` its place in the order of its teams' calls.

Otherwise PEs could run two graphs on two streams in opposite orders, and pair the wrong collectives.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from . import _native, _world
from ._imports import when_imported
from ._tensors import raw_stream


@functools.cache
def install() -> None:
    when_imported("torch.cuda.graphs", _hook)


def _hook(module: ModuleType) -> None:
    kind = module.CUDAGraph
    begin, end, launch = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *arguments: Any, **keywords: Any) -> None:
        begin(graph, *arguments, **keywords)
        graph._anyshmem_capture = graph._anyshmem_calls = None
        if (world := _world.current) is not None:
            graph._anyshmem_capture = _native.begin_capture(world, raw_stream(None, world.device))

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        try:
            end(graph)
        finally:
            world, capture = _world.current, graph._anyshmem_capture
            if world is not None and capture is not None:
                graph._anyshmem_calls = _native.end_capture(world, capture)

    @functools.wraps(launch)
    def replay(graph: Any) -> None:
        if (calls := graph._anyshmem_calls) is None:
            return launch(graph)
        stream = raw_stream(None, calls.device)
        calls.before_replay(stream)
        launch(graph)
        calls.after_replay(stream)

    kind._anyshmem_capture = kind._anyshmem_calls = None
    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay
