"""Tensors made from nothing: numbers, constant arrays, ranges."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from holdall import _native
from holdall.base.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.primitive import Backward, KernelCall, Primitive, real
from holdall.ir.sizes import Dim, Size, larger
from holdall.ir.types import FLOAT32, INT64, Array, DType, ValueType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import Pointwise, astype
from holdall.ops.tensor import Tensor, TensorLike, as_shape, as_tensor, checked_dtype
from holdall.ops.views import broadcast_to, reshape


@dataclass(frozen=True)
class Scalar(Pointwise):
    number: float | Size = field(compare=False)
    dtype: DType = field(repr=False)
    word: Dim = field(repr=False)  # Compared in place of the number, to tell 0.0 from -0.0 and make NaN equal itself.

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(self.dtype, ())]

    def instruction(self, dtype: DType, arguments: Sequence[int]) -> list[Dim]:
        return [_native.MAP_OPS.index("constant"), _native.DTYPES.index(dtype.name), self.word, 0, 0]


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    """An array inside a graph. It runs no kernel: its readers use the array where it is."""

    array: Array = field(repr=False)

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(self.array.dtype, self.array.shape)]


@dataclass(frozen=True)
class Iota(Primitive):
    """The integers from 0 up to `count`."""

    count: Dim
    dtype: DType

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(self.dtype, (self.count,))]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return KernelCall("iota", [], outputs)


def scalar(number: float | Size, dtype: DType) -> Tensor:
    if isinstance(number, Size):
        return astype(apply(Scalar(number, INT64, number)), dtype)
    return apply(_rounded(number, dtype, "" if number else repr(number)))


@functools.lru_cache(maxsize=256)
def _rounded(number: float, dtype: DType, zero: str) -> Scalar:
    """A number's primitive, rounded to its type. `zero` keeps 0.0 and -0.0 apart in the cache."""
    try:
        with np.errstate(over="ignore"):
            number = np.array(number, dtype).item()
    except (OverflowError, ValueError):
        raise InputError(f"{number} does not fit in {dtype}") from None
    return Scalar(number, dtype, real(number) if dtype.kind == "f" else (int(number) + 2**63) % 2**64 - 2**63)


def literal(array: Array) -> Tensor:
    """An array that nobody will change, in the form that rewrites understand best."""
    if array.size == 1:
        return reshape(scalar(array.item(), array.dtype), array.shape)
    return apply(Constant(np.ascontiguousarray(array)))


def full(shape: Dim | Sequence[Dim], fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with one number everywhere."""
    value = as_tensor(fill_value, None if dtype is None else checked_dtype(dtype))
    return broadcast_to(value if dtype is None else value.astype(dtype), shape)


def zeros(shape: Dim | Sequence[Dim], dtype: DTypeLike | None = FLOAT32) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, FLOAT32 if dtype is None else dtype)


def ones(shape: Dim | Sequence[Dim], dtype: DTypeLike | None = FLOAT32) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, FLOAT32 if dtype is None else dtype)


def zeros_like(x: TensorLike) -> Tensor:
    """Zeros of the type and shape of `x`."""
    x = as_tensor(x)
    return zeros(x.shape, x.dtype)


def ones_like(x: TensorLike) -> Tensor:
    """Ones of the type and shape of `x`."""
    x = as_tensor(x)
    return ones(x.shape, x.dtype)


def grads_or_zeros(back: Backward) -> list[Tensor]:
    """The gradient of each output, with zeros for one that reaches no target."""
    return [zeros_like(y) if grad is None else grad for grad, y in zip(back.grads, back.outputs, strict=True)]


def count_steps(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of `range(start, stop, step)`."""
    if step == 0:
        raise InputError("a step cannot be 0")
    return larger(((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step), 0)


def arange(start: Dim, stop: Dim | None = None, step: int = 1, dtype: DTypeLike | None = INT64) -> Tensor:
    """The integers of `range(start, stop, step)`. The ends may be symbolic sizes."""
    if stop is None:
        start, stop = 0, start
    if not all(isinstance(end, int | np.integer | Size) for end in (start, stop, step)):
        raise InputError(f"arange takes integers, but got {start}, {stop}, {step}; scale its result instead")
    (start, stop), step = as_shape((start, stop)), int(step)
    numbers = apply(Iota(count_steps(start, stop, step), INT64))
    numbers = numbers if step == 1 else numbers * step
    return astype(numbers if start == 0 else numbers + start, INT64 if dtype is None else dtype)
