"""Operators on the bits of integers. Arithmetic wraps, so all but `and` can be written in it."""

from __future__ import annotations

import numpy as np

from holdall import ops
from holdall.formats.onnx.operators.table import operator, plain, require, require_among
from holdall.formats.onnx.schema import HALVES, dtype_of
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import BITWISE_AND, DIVIDE, POWER, Bitcast
from holdall.ops.tensor import Tensor


def _inverted(x: Tensor) -> Tensor:
    return (-1 if x.dtype.kind == "i" else np.iinfo(x.dtype).max) - x


plain(
    {
        "BitwiseAnd": lambda a, b: BITWISE_AND(a, b),
        "BitwiseNot": _inverted,
        "BitwiseOr": lambda a, b: a + b - BITWISE_AND(a, b),
        "BitwiseXor": lambda a, b: a + b - 2 * BITWISE_AND(a, b),
    }
)


@operator("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    """Shifts bits by a product or a quotient. A count out of range makes the factor 0, and division by 0 gives 0."""
    require_among(direction, ("LEFT", "RIGHT"), "BitShift with direction")
    factor = POWER(2, count.astype(x.dtype))
    if direction == "LEFT":
        return x * factor
    if x.dtype.kind == "u":
        return apply(DIVIDE, x, factor)
    shifted = apply(DIVIDE, ops.where(x < 0, _inverted(x), x), factor)
    return ops.where(x < 0, _inverted(shifted), shifted)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    """Reads bits as another type. Halves are refused, since they are computed as float32."""
    dtype = dtype_of(to)
    require(to not in HALVES and dtype.itemsize == x.dtype.itemsize, "BitCast of halves, or between two widths")
    return x if dtype == x.dtype else apply(Bitcast(dtype), x)
