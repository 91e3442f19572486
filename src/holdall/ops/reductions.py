"""Sums, extremes and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from holdall.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.sizes import at_least, product
from holdall.ir.types import INT64, ValueType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import as_float, astype, equal, where
from holdall.ops.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, sum_period
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_axes, checked_axis
from holdall.ops.views import Reshape, broadcast_to, expand_dims, moveaxis, reshape

Axes: TypeAlias = int | Sequence[int] | None
Kind: TypeAlias = Literal["sum", "max", "min"]


@dataclass(frozen=True)
class Reduce(Primitive):
    """Leaves each reduced axis with size 1."""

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

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        x, order = inputs[0], inputs[0].order()
        kept = [axis for axis in order if axis not in self.axes]
        summed = [axis for axis in order if axis in self.axes]
        along_rows = next((axis in self.axes for axis in reversed(order) if x.shape[axis] != 1), True)
        period = sum_period(tuple(x.shape[axis] for axis in summed))
        attrs = [("sum", "max", "min").index(self.kind), len(summed), period, int(along_rows)]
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
    """Along the last axis."""

    smallest: bool
    last: bool

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(at_least(inputs[0].shape[-1], 1), "needs something to choose from", inputs)
        return [ValueType(INT64, inputs[0].shape[:-1])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("arg_extreme", inputs, outputs, self.smallest, self.last, work=1)


@dataclass(frozen=True)
class Cumsum(Primitive):
    """Along the last axis."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(inputs)

    def gradient(self, back: Backward) -> Gradients:
        return [apply(self, back.grad[..., ::-1])[..., ::-1]]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("cumsum", inputs, outputs, work=1)


def reduce(kind: Kind, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = tuple(sorted(checked_axes(axis, x.ndim)))
    if not axes:
        return x
    result, kept = apply(Reduce(kind, axes), x), [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if keepdims else apply(Reshape(tuple(kept)), result)


def _countable(x: TensorLike) -> Tensor:
    """Booleans and integers of under 32 bits are counted as int64."""
    x = as_tensor(x)
    return astype(x, INT64) if x.dtype.itemsize < 4 else x


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over the given axes, or over all."""
    return reduce("sum", _countable(x), axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over the given axes, or over all."""
    x = as_float(x)
    return sum(x, axis, keepdims) / product(x.shape[index] for index in checked_axes(axis, x.ndim))


def _extreme(kind: Kind, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if any(x.shape[index] == 0 for index in checked_axes(axis, x.ndim)):
        raise InputError(f"{kind}: {x.type} has nothing to choose from")
    return reduce(kind, x, axis, keepdims)


def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest entry over the given axes, or over all."""
    return _extreme("max", as_tensor(x), axis, keepdims)


def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest entry over the given axes, or over all."""
    return _extreme("min", as_tensor(x), axis, keepdims)


def arg_extreme(primitive: ArgExtreme, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    x = _countable(x)
    positions = apply(primitive, reshape(x, -1) if axis is None else moveaxis(x, axis, -1))
    return expand_dims(positions, checked_axes(axis, x.ndim)) if keepdims else positions


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest entry."""
    return arg_extreme(ArgExtreme(smallest=False, last=False), x, axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest entry."""
    return arg_extreme(ArgExtreme(smallest=True, last=False), x, axis, keepdims)


def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """The running sum along an axis, or of the flattened tensor."""
    x = _countable(reshape(x, -1) if axis is None else x)
    axis = checked_axis(axis or 0, x.ndim)
    return moveaxis(apply(Cumsum(), moveaxis(x, axis, -1)), -1, axis)
