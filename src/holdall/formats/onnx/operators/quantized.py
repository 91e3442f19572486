"""Quantised operators: ONNX's own, and those of ONNX Runtime that its quantisers write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.operators.convolution import conv
from holdall.formats.onnx.operators.shapes import pad_axis
from holdall.formats.onnx.operators.table import operator, require
from holdall.formats.onnx.schema import dtype_of
from holdall.ir.layout import replaced
from holdall.ir.sizes import product
from holdall.ir.types import FLOAT32, INT32, DType
from holdall.ops.compressed import CodedMatmul, IntegerMatmul, dequantized, nibbles, wide_integer_product
from holdall.ops.interpreter import apply
from holdall.ops.tensor import Tensor, checked_axis

_UINT8 = np.dtype("uint8")
_INT8_ACCURACY = 4  # The `accuracy_level` at which MatMulNBits may round its input to int8.


def _or_zero(zeros: Tensor | None, dtype: DType = FLOAT32) -> Tensor:
    return ops.scalar(0, dtype) if zeros is None else zeros


def _along(steps: Tensor, axis: int, rank: int) -> Tensor:
    """One scale or zero point, or one for each position on an axis, ready to broadcast."""
    if product(steps.shape) == 1:
        return ops.reshape(steps, ())
    return ops.reshape(steps, replaced((1,) * rank, checked_axis(axis, rank), product(steps.shape)))


def _stepwise(
    function: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, steps: tuple[Tensor, Tensor], axis: int, block: int
) -> Tensor:
    """`function` of each element with its scale and zero point, which with `block` serve that many along the axis."""
    if block <= 0:
        return function(x, *(_along(each, axis, x.ndim) for each in steps))
    axis = checked_axis(axis, x.ndim)
    size, blocks = x.shape[axis], steps[0].shape[axis]
    if blocks != (size + block - 1) // block:
        raise InputError(f"{x.type} in blocks of {block} on axis {axis} does not fit the scales {steps[0].type}")
    if size != blocks * block:
        x = pad_axis(x, axis, 0, blocks * block - size, "constant", ops.scalar(0, x.dtype))
    blocked = ops.reshape(x, (*x.shape[:axis], blocks, block, *x.shape[axis + 1 :]))
    result = function(blocked, *(ops.expand_dims(each, axis + 1) if each.ndim else each for each in steps))
    return ops.reshape(result, x.shape)[(*[slice(None)] * axis, slice(size))]


def _quantized(x: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Rounds to codes in the type of `zeros`."""
    whole, limits = ops.round(x.astype(scales.dtype) / scales) + zeros.astype(scales.dtype), np.iinfo(zeros.dtype)
    return ops.minimum(ops.maximum(whole, limits.min), limits.max).astype(zeros.dtype)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """Quantises a tensor. Whatever the `precision`, it divides in float32 at least."""
    zero = _or_zero(zero, dtype_of(output_dtype) if output_dtype else _UINT8)
    return _stepwise(_quantized, x, (scale, zero), axis, block_size)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    return _stepwise(dequantized, x, (scale, _or_zero(zero)), axis, block_size)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    """Quantises by the range of the whole tensor, so an example's result depends on the rest of its batch."""
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = ops.round(-low / scale).astype(_UINT8)
    return [_quantized(x, scale, zero), scale, zero]


def _for_rows(steps: Tensor) -> Tensor:
    return steps if steps.ndim > 1 else _along(steps, 0, 2)


@operator("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a_zero, b_zero = _for_rows(_or_zero(a_zero)), _or_zero(b_zero)
    if b.ndim != 2 or a_zero.ndim or b_zero.ndim > 1:
        return wide_integer_product(a, b, a_zero, b_zero)
    return apply(IntegerMatmul(), a, b, a_zero.astype(INT32), ops.broadcast_to(b_zero.astype(INT32), b.shape[1:]))


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = integer_product(a, b, a_zero, b_zero).astype(FLOAT32) * (_for_rows(a_scale) * b_scale)
    return y if bias is None else y + bias


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize(a)
    return scaled_product(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QLinearMatMul")
def quantized_product(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    return quantize(scaled_product(a, b, a_scale, b_scale, a_zero, b_zero), scale, zero, axis=-2)


@operator("ConvInteger", passing_to=conv)
def integer_conv(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **window: Any
) -> Tensor:
    """Convolves integers in float32, which is exact for sums below 2**24."""
    one = ops.scalar(1, FLOAT32)
    return conv(dequantize(x, one, x_zero), dequantize(weight, one, weight_zero, axis=0), **window).astype(INT32)


@operator("QLinearConv", passing_to=conv)
def quantized_conv(*inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    total = integer_conv(x, weight, x_zero, weight_zero, **window)
    if bias and bias[0] is not None:
        total = total + _along(bias[0], 1, total.ndim)
    return quantize(dequantize(total, x_scale * weight_scale), scale, zero)


@operator("com.microsoft.MatMulNBits")
def blockwise_product(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """Multiplies by quantised blocks: in float32, unless `accuracy_level` allows int8 and the blocks suit it."""
    require(bits in (4, 8), f"MatMulNBits with {bits} bits")
    require(groups is None, "MatMulNBits with g_idx")
    blocks = -(-K // block_size)
    if zeros is None:
        zeros = ops.full((N, blocks), 2.0 ** (bits - 1))
    elif zeros.dtype == _UINT8 and bits == 4:
        zeros = nibbles(ops.reshape(zeros, (N, -1)))[:, :blocks]
    steps = (ops.reshape(each, (N, blocks)).astype(FLOAT32).T for each in (scales, zeros))
    columns = ops.reshape(codes, (N, -1))[:, : -(-K * bits // 8)]
    exact = CodedMatmul(f"uint{bits}", block_size)
    product = replace(exact, rounds=accuracy_level == _INT8_ACCURACY and exact.can_round(a.shape[-1]))
    y = apply(product, a, columns.T, *steps)
    return y if bias is None else y + bias
