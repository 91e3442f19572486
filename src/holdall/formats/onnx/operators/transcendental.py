"""Trigonometric and hyperbolic functions, and others that are made of exp and log, in forms that keep their digits."""

from __future__ import annotations

import math

from holdall import ops
from holdall.formats.onnx.operators.table import plain
from holdall.ops.functional import log1p, softplus
from holdall.ops.pointwise import ARCTAN
from holdall.ops.tensor import Tensor

_HUGE = 2.0**28  # From here on, x * x + 1 rounds to x * x in either float type.


def _expm1(x: Tensor) -> Tensor:
    small = abs(x) < 0.5
    half = ops.tanh(ops.where(small, x, 0) * 0.5)
    return ops.where(small, 2 * half / (1 - half), ops.exp(x) - 1)


def _cosh(x: Tensor) -> Tensor:
    return (ops.exp(x) + ops.exp(-x)) * 0.5


def _asinh(x: Tensor) -> Tensor:
    size = ops.where(x < 0, -x, x)
    modest = ops.where(size > _HUGE, 0, size)
    near = log1p(modest + modest * modest / (1 + ops.sqrt(1 + modest * modest)))
    result = ops.where(size > _HUGE, ops.log(ops.maximum(size, 1)) + math.log(2), near)
    return ops.where(x < 0, -result, result)


def _acosh(x: Tensor) -> Tensor:
    return ops.where(x > _HUGE, ops.log(x) + math.log(2), log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1)))


plain(
    {
        "Acos": lambda x: 2 * ARCTAN(ops.sqrt((1 - x) / (1 + x))),
        "Acosh": _acosh,
        "Asin": lambda x: ARCTAN(x / ops.sqrt((1 - x) * (1 + x))),
        "Asinh": _asinh,
        "Atan": lambda x: ARCTAN(x),
        "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
        "Cosh": _cosh,
        "Expm1": _expm1,
        "Log1p": log1p,
        "Mish": lambda x: x * ops.tanh(softplus(x)),
        "Sinh": lambda x: ops.tanh(x) * _cosh(x),
        "Softplus": softplus,
        "Tan": lambda x: ops.sin(x) / ops.cos(x),
    }
)
