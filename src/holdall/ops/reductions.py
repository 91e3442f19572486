"""Sums, extremes and running sums."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, sum_period
from holdall.ir.sizes import Shape, at_least, product, typical
from holdall.ir.types import INT64, ValueType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import as_float, astype, equal, where
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_axes, checked_axis
from holdall.ops.views import Reshape, broadcast_to, expand_dims, moveaxis, reshape

Axes: TypeAlias = int | Sequence[int] | None
Kind: TypeAlias = Literal["sum", "max", "min"]


@dataclass(frozen=True)
class Reduce(Primitive):
    """A sum, maximum or minimum, which leaves each reduced axis with size 1.

    Its arithmetic follows the shape alone, so a pass may change any layout.
    """

    kind: Kind = field(repr=False)
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        dtype, shape = inputs[0]
        return [ValueType(dtype, tuple(1 if axis in self.axes else size for axis, size in enumerate(shape)))]

    def gradient(self, back: Backward) -> Gradients:
        x = back.inputs[0]
        if self.kind == "sum":
            return [broadcast_to(back.grad, x.shape)]
        chosen = equal(x, back.outputs[0])
        return [where(chosen, back.grad / sum(chosen.astype(x.dtype), self.axes, keepdims=True), 0)]

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], inputs[0].order())]

    def _folds_rows(self, shape: Shape) -> bool:
        """Whether its terms usually lie side by side. The pixels of a channel do not, once a convolution made them."""
        if len(shape) == 4 and set(self.axes) - {0} == {2, 3} and isinstance(shape[1], int) and shape[1] >= 8:
            return False
        return next((axis in self.axes for axis in reversed(range(len(shape))) if shape[axis] != 1), True)

    def _adds_examples(self, shape: Shape) -> bool:
        """Whether each term is an example's positions, as in the gradient of their table. Each is then a block."""
        return self.axes == (0,) and len(shape) > 2 and shape[1] != 1 and typical(shape[-1]) >= 32

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        x, summed = inputs[0], sorted(self.axes)
        kept = [axis for axis in x.order() if axis not in summed]
        period = 1 if self._adds_examples(x.shape) else sum_period(tuple(x.shape[axis] for axis in summed))
        attrs = [("sum", "max", "min").index(self.kind), len(summed), period, int(self._folds_rows(x.shape))]
        axes: list[Labels] = [[*kept, *["terms"] * len(summed)], kept]
        return KernelCall(
            "reduce", [x.transpose(kept + summed)], [outputs[0].transpose(kept)], attrs, axes, period, product(x.shape)
        )


def along_rows(kernel: str, inputs: Sequence[Layout], outputs: Sequence[Layout], *attrs: int, work: int) -> KernelCall:
    """The call of a kernel that needs each row of its first input whole, and does `work` flops an element."""
    leading = inputs[0].rank - 1
    axes = [[*range(leading), WHOLE][: operand.rank] for operand in (*inputs, *outputs)]
    return KernelCall(kernel, inputs, outputs, attrs, axes, flops=product(inputs[0].shape) * work)


@dataclass(frozen=True)
class ArgExtreme(Primitive):
    """The position of the largest or `smallest` entry along the last axis: the first such, or the `last`."""

    smallest: bool
    last: bool

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(at_least(inputs[0].shape[-1], 1), "needs something to choose from", inputs)
        return [ValueType(INT64, inputs[0].shape[:-1])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("arg_extreme", inputs, outputs, self.smallest, self.last, work=1)


@dataclass(frozen=True)
class Cumsum(Primitive):
    """The running sum along the last axis."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(inputs)

    def gradient(self, back: Backward) -> Gradients:
        return [apply(self, back.grad[..., ::-1])[..., ::-1]]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("cumsum", inputs, outputs, work=1)


def reduce(kind: Kind, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    shape = x.type.shape
    axes = checked_axes(axis, len(shape))
    if not axes:
        return x
    reduction, squeezing = _reduction(kind, axes, shape)
    return apply(reduction, x) if keepdims else apply(squeezing, apply(reduction, x))


@functools.lru_cache(maxsize=256)
def _reduction(kind: Kind, axes: tuple[int, ...], shape: Shape) -> tuple[Reduce, Reshape]:
    """A reduction's primitives, cached because making one takes as long as running it on a small tensor."""
    kept = (size for axis, size in enumerate(shape) if axis not in axes)
    return Reduce(kind, tuple(sorted(axes))), Reshape(tuple(kept))


def _countable(x: TensorLike) -> Tensor:
    """The tensor in a type that can hold its sum: booleans and integers of under 32 bits become int64."""
    x = as_tensor(x)
    return astype(x, INT64) if x.dtype.itemsize < 4 else x


@plain_settings
def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over the given axes, or over all."""
    return reduce("sum", _countable(x), axis, keepdims)


@plain_settings
def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over the given axes, or over all."""
    x = as_float(x)
    return sum(x, axis, keepdims) / product(x.shape[index] for index in checked_axes(axis, x.ndim))


def _extreme(kind: Kind, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if any(x.shape[index] == 0 for index in checked_axes(axis, x.ndim)):
        raise InputError(f"{kind}: {x.type} has nothing to choose from")
    return reduce(kind, x, axis, keepdims)


@plain_settings
def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest entry over the given axes, or over all."""
    return _extreme("max", as_tensor(x), axis, keepdims)


@plain_settings
def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest entry over the given axes, or over all."""
    return _extreme("min", as_tensor(x), axis, keepdims)


def arg_extreme(primitive: ArgExtreme, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    x = _countable(x)
    positions = apply(primitive, reshape(x, -1) if axis is None else moveaxis(x, axis, -1))
    return expand_dims(positions, checked_axes(axis, x.ndim)) if keepdims else positions


@plain_settings
def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest entry."""
    return arg_extreme(ArgExtreme(smallest=False, last=False), x, axis, keepdims)


@plain_settings
def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest entry."""
    return arg_extreme(ArgExtreme(smallest=True, last=False), x, axis, keepdims)


@plain_settings
def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """The running sum along an axis, or of the flattened tensor."""
    x = _countable(reshape(x, -1) if axis is None else x)
    axis = checked_axis(axis or 0, x.ndim)
    return moveaxis(apply(Cumsum(), moveaxis(x, axis, -1)), -1, axis)
