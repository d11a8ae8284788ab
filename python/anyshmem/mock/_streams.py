"""What `torch.cpu`'s streams and events, which otherwise do nothing, do on a simulated PE.

Each function takes the place of the method of that name, and gets the PE first.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import _native
from .._simulated import here
from ._pe import SimulatedPe


class Module:
    @staticmethod
    def current_stream(pe: SimulatedPe, device: object = None) -> Any:
        return pe.streams[here.stream]

    @staticmethod
    def default_stream(pe: SimulatedPe, device: object = None) -> Any:
        return pe.streams[0]

    @staticmethod
    def set_stream(pe: SimulatedPe, stream: Any) -> None:
        here.stream = pe.number_of(stream)

    @staticmethod
    def synchronize(pe: SimulatedPe, device: object = None) -> None:
        pe.synchronize()


class StreamContext:
    @staticmethod
    def __enter__(pe: SimulatedPe, context: Any) -> None:
        context.prev_stream, here.stream = pe.streams[here.stream], pe.number_of(context.stream)

    @staticmethod
    def __exit__(pe: SimulatedPe, context: Any, *exception: object) -> None:
        here.stream = pe.number_of(context.prev_stream)


class Stream:
    @staticmethod
    def __init__(pe: SimulatedPe, stream: Any, *options: object, **named: object) -> None:
        pe.number_of(stream)

    @staticmethod
    def __enter__(pe: SimulatedPe, stream: Any) -> Any:
        here.outer_streams += (here.stream,)
        here.stream = pe.number_of(stream)
        return stream

    @staticmethod
    def __exit__(pe: SimulatedPe, stream: Any, *exception: object) -> None:
        here.stream, here.outer_streams = here.outer_streams[-1], here.outer_streams[:-1]

    @staticmethod
    def record_event(pe: SimulatedPe, stream: Any, event: Any = None) -> Any:
        event = event or torch.cpu.Event()
        Event.record(pe, event, stream)
        return event

    @staticmethod
    def wait_event(pe: SimulatedPe, stream: Any, event: Any) -> None:
        Event.wait(pe, event, stream)

    @staticmethod
    def wait_stream(pe: SimulatedPe, waiting: Any, stream: Any) -> None:
        _native.Event(pe.world, pe.number_of(stream)).hold_up(pe.world, pe.number_of(waiting))

    @staticmethod
    def synchronize(pe: SimulatedPe, stream: Any) -> None:
        _native.await_stream(pe.world, pe.number_of(stream), pe.line())

    @staticmethod
    def query(pe: SimulatedPe, stream: Any) -> bool:
        return _native.Event(pe.world, pe.number_of(stream)).is_done(pe.world)


class Event:
    """As on a GPU, one that has not been recorded counts as done."""

    @staticmethod
    def __init__(pe: SimulatedPe, event: Any, *options: object, **named: object) -> None:
        """It takes `enable_timing` and the like."""

    @staticmethod
    def record(pe: SimulatedPe, event: Any, stream: Any = None) -> None:
        pe.events[event] = _native.Event(pe.world, pe.number_of(stream))

    @staticmethod
    def wait(pe: SimulatedPe, event: Any, stream: Any = None) -> None:
        if event in pe.events:
            pe.events[event].hold_up(pe.world, pe.number_of(stream))

    @staticmethod
    def synchronize(pe: SimulatedPe, event: Any) -> None:
        if event in pe.events:
            pe.events[event].synchronize(pe.world)

    @staticmethod
    def query(pe: SimulatedPe, event: Any) -> bool:
        return event not in pe.events or pe.events[event].is_done(pe.world)

    @staticmethod
    def elapsed_time(pe: SimulatedPe, event: Any, end_event: Any) -> float:
        if event not in pe.events or end_event not in pe.events:
            raise ValueError("both events must be recorded before their elapsed time is asked for")
        return 1000 * pe.events[end_event].seconds_since(pe.world, pe.events[event])


def of_any_device(generic: type, own: type) -> type:
    """Stands for `torch.Stream` or `torch.Event`, whose methods cannot be replaced."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return generic(*args, **kwargs) if here.pe is None else own()

        def __instancecheck__(cls, value: object) -> bool:
            if cls is not stand_in:
                return super().__instancecheck__(value)
            return isinstance(value, generic if here.pe is None else (generic, own))

    stand_in = StandIn(generic.__name__, (generic,), {})
    return stand_in
