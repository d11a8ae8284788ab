"""Tensors whose inputs every PE can compute for every other, and the checks of their results."""

from dataclasses import dataclass
from typing import Protocol

import torch

from ..cases import ROW_LENGTH

EPS = 1e-6
FP8_SCALE = 1 / 64
# Inputs repeat after a prime number of elements, so that no misplaced row or share looks right.
PERIOD = 10_007


def ordinary(rows: int, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(rows, ROW_LENGTH, dtype=dtype, device=device)


def tiled(period: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    repeated = period.to(like.device).repeat(like.numel() // PERIOD + 1)
    return repeated[: like.numel()].view(like.shape)


class Inputs:
    """Sixteenths from -1 to 1, so that sums over 8 PEs are exact in bf16, in any order."""

    def __init__(self, seed: int, rank: int, n_pes: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randint(-16, 17, (n_pes + 2, PERIOD), generator=generator).bfloat16() / 16
        self.sources, self.source, self.sum = drawn[:n_pes], drawn[rank], drawn[:n_pes].sum(0)
        self.residual, self.weight = drawn[n_pes:]


class Tensors(Protocol):
    def prepare(self, inputs: Inputs) -> None:
        """Fills the inputs, and poisons the outputs."""

    def is_right(self, inputs: Inputs, calls: int) -> bool: ...


@dataclass
class Sum:
    out: torch.Tensor
    x: torch.Tensor

    def prepare(self, inputs: Inputs) -> None:
        self.x.copy_(tiled(inputs.source, self.x))
        # These bytes are NaN in bf16 and in FP8.
        self.out.view(torch.uint8).fill_(0xFF)

    def is_right(self, inputs: Inputs, calls: int) -> bool:
        return torch.equal(self.out, tiled(inputs.sum, self.out))


@dataclass
class Norm(Sum):
    residual: torch.Tensor
    weight: torch.Tensor

    def prepare(self, inputs: Inputs) -> None:
        super().prepare(inputs)
        self.residual.copy_(tiled(inputs.residual, self.residual))
        self.weight.copy_(tiled(inputs.weight, self.weight))

    def is_right(self, inputs: Inputs, calls: int) -> bool:
        residual = inputs.residual
        for _ in range(calls):
            residual = residual + inputs.sum
        if not torch.equal(self.residual, tiled(residual, self.residual)):
            return False
        x = self.residual.float()
        y = x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPS) * tiled(inputs.weight, x[0])
        if self.out.dtype == torch.bfloat16:
            found, tolerance = self.out.float(), y.abs() / 250
        else:
            found, tolerance = self.out.float() * FP8_SCALE, y.abs() / 15 + FP8_SCALE / 1000
        return bool(((found - y).abs() <= tolerance).all())
