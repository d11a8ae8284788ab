"""A checked call, which has yet to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Call:
    outputs: list[Tensor]
    inputs: list[Tensor]
    # It gets contiguous stand-ins for the outputs and the inputs, on the PE's device.
    body: Callable[[list[Tensor], list[Tensor]], None]
    # On some members of a broadcast or a reduce, the one tensor is only read.
    is_written: bool = True
    # A wait for it holds up the host on a GPU too.
    is_barrier: bool = False

    def __post_init__(self) -> None:
        if len({tensor.is_cpu for tensor in self.outputs + self.inputs}) > 1:
            raise ValueError("some tensors are on the CPU and some on the GPU; use one device")

    @staticmethod
    def joined(calls: Sequence[Call]) -> Call:
        def body(outputs: list[Tensor], inputs: list[Tensor]) -> None:
            next_outputs, next_inputs = iter(outputs), iter(inputs)
            for call in calls:
                call.body(
                    [next(next_outputs) for _ in call.outputs],
                    [next(next_inputs) for _ in call.inputs],
                )

        outputs = [tensor for call in calls for tensor in call.outputs]
        return Call(outputs, [tensor for call in calls for tensor in call.inputs], body)

    def run(self) -> None:
        """Elements pair by index, so members may differ in their strides."""
        # Only in this mode may a thread write a tensor that another has made in it.
        with torch._C._InferenceMode(True):
            outputs = list(map(_plain, self.outputs))
            self.body(outputs, list(map(_plain, self.inputs)))
            self.write_back(outputs)

    def write_back(self, results: list[Tensor]) -> None:
        for tensor, result in zip(self.outputs, results):
            if self.is_written and result is not tensor:
                tensor.copy_(result)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()
