"""Arithmetic on bfloat16 and FP8, which the interpreter holds as integers and would add as such."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_IN_TORCH = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def is_narrow(handle: TensorHandle) -> bool:
    # The interpreter gives a comparison its operands' type.
    return getattr(handle.dtype.scalar, "name", "") in _IN_TORCH and handle.data.dtype != bool


def widened(handle: TensorHandle) -> TensorHandle:
    if not is_narrow(handle):
        return handle
    bits = torch.from_numpy(np.array(handle.data)).view(_IN_TORCH[handle.dtype.scalar.name])
    return TensorHandle(bits.float().numpy(), tl.float32)


def narrowed(data: Any, dtype: Any) -> TensorHandle:
    """It rounds to the nearest. As on a GPU, FP8 saturates."""
    target, values = _IN_TORCH[dtype.name], torch.from_numpy(np.array(data, dtype=np.float32))
    if target.itemsize == 1:
        values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
    bits = values.to(target).view(torch.uint8 if target.itemsize == 1 else torch.uint16)
    return TensorHandle(bits.numpy(), dtype)


def _like(operand: TensorHandle, result: TensorHandle) -> TensorHandle:
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return narrowed(result.data, operand.dtype.scalar) if is_narrow(operand) else result


class Arithmetic(InterpreterBuilder):
    def get_bf16(self, value: float) -> TensorHandle:
        return narrowed([value], tl.bfloat16)

    def cast_impl(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        if dst_type.scalar.name in _IN_TORCH:
            return narrowed(widened(src).data, dst_type.scalar)
        return super().cast_impl(widened(src), dst_type)

    def create_fp_to_fp(self, src: TensorHandle, dst_type: Any, rounding_mode: Any) -> TensorHandle:
        is_known = "fp8e4b15" not in (src.dtype.scalar.name, dst_type.scalar.name)
        if is_known and getattr(rounding_mode, "name", "RTNE") == "RTNE":
            return self.cast_impl(src, dst_type)
        return super().create_fp_to_fp(src, dst_type, rounding_mode)

    def unary_op(self, arg: TensorHandle, op: Any) -> TensorHandle:
        return _like(arg, super().unary_op(widened(arg), op))

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
        return _like(lhs, super().binary_op(widened(lhs), widened(rhs), op))

    def create_clampf(self, arg: Any, low: Any, high: Any, propagate_nans: Any) -> TensorHandle:
        return _like(arg, super().create_clampf(*map(widened, (arg, low, high)), propagate_nans))

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return _like(z, super().create_fma(*map(widened, (x, y, z))))

    def create_dot(self, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return super().create_dot(widened(a), widened(b), *rest)
