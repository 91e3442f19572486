"""Operators that work element by element."""

from __future__ import annotations

import functools
import math

from holdall import ops
from holdall.formats.onnx import halves
from holdall.formats.onnx.folding import is_known
from holdall.formats.onnx.operators.table import numbers, operator, plain
from holdall.formats.onnx.schema import TYPE_CODES
from holdall.formats.onnx.training import DOMAIN, STOP_GRADIENT
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import DIVIDE, FMOD
from holdall.ops.tensor import Tensor, promoted

plain(
    {
        "Abs": ops.abs,
        "Add": ops.add,
        "And": ops.logical_and,
        "Ceil": ops.ceil,
        "Cos": ops.cos,
        "Div": lambda a, b: apply(DIVIDE, *promoted(a, b)),
        "Equal": ops.equal,
        "Erf": ops.erf,
        "Exp": ops.exp,
        "Floor": ops.floor,
        "Greater": ops.greater,
        "GreaterOrEqual": ops.greater_equal,
        "Identity": lambda x: x.astype(x.dtype),
        "IsNaN": ops.isnan,
        "Less": ops.less,
        "LessOrEqual": ops.less_equal,
        "Log": ops.log,
        "Max": lambda *xs: functools.reduce(ops.maximum, xs),
        "Mean": lambda *xs: ops.add_n(xs) / len(xs),
        "Min": lambda *xs: functools.reduce(ops.minimum, xs),
        "Mul": ops.multiply,
        "Neg": ops.negative,
        "Not": ops.logical_not,
        "Or": ops.logical_or,
        "PRelu": lambda x, slope: ops.where(x > 0, x, x * slope),
        "Reciprocal": lambda x: 1 / x,
        "Relu": ops.relu,
        "Round": ops.round,
        "Sigmoid": ops.sigmoid,
        "Sign": ops.sign,
        "Sin": ops.sin,
        "Softsign": lambda x: x / (1 + abs(x)),
        "Sqrt": ops.sqrt,
        "Sub": ops.subtract,
        "Sum": lambda *xs: ops.add_n(xs),
        "Tanh": ops.tanh,
        "Where": ops.where,
        "Xor": ops.not_equal,
    }
)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Converts the element type. The last two attributes are for 8-bit floats only."""
    return halves.cast(x, to)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return halves.cast(x, halves.half_code(like) or TYPE_CODES[like.dtype])


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if is_known(exponent) and exponent.array.dtype != object and exponent.array.size == 1 and exponent.ndim <= x.ndim:
        (number,) = numbers(exponent)
        return ops.power(x, int(number) if number in (1, 2, 3) else number).astype(x.dtype)
    return ops.power(x, exponent.astype(x.dtype) if x.dtype.kind == "f" else exponent).astype(x.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    rest = FMOD(a, b)
    if fmod or rest.dtype.kind == "u":
        return rest
    return ops.where(rest * ops.where(b < 0, -1, 1).astype(b.dtype) < 0, rest + b, rest)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return ops.isinf(x)
    return ops.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return ops.clip(x, min, max)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # The inner choice keeps an overflow on the unused side out of the gradient.
    return ops.where(x > 0, x, (ops.exp(ops.where(x > 0, 0, x)) - 1) * alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elu(x / alpha) * alpha


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)).astype(x.dtype)


plain({f"{DOMAIN}.{STOP_GRADIENT}": ops.stop_gradient})
