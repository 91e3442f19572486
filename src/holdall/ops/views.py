"""Primitives that show all of a tensor's elements in another arrangement, and move no data."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout, replaced
from holdall.ir.primitive import Backward, Gradients, View
from holdall.ir.sizes import Dim, Shape, at_least, must_equal, product
from holdall.ir.types import ValueType, show_shape
from holdall.ops.interpreter import apply
from holdall.ops.tensor import Tensor, TensorLike, as_shape, as_tensor, checked_axes, checked_axis


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        is_shape = all(at_least(size, 0) for size in self.shape)
        if not (is_shape and must_equal(product(self.shape), product(inputs[0].shape))):
            # Showing sizes is slow, so `require` would not do.
            self.refuse(f"needs the elements of {show_shape(self.shape)}", inputs)
        return [ValueType(inputs[0].dtype, self.shape)]

    def gradient(self, back: Backward) -> Gradients:
        return [reshape(back.grad, back.inputs[0].shape)]

    def accepts(self, index: int, layout: Layout) -> bool:
        return layout.reshape(self.shape) is not None

    def view(self, layout: Layout) -> list[Layout]:
        return [layout.reshape(self.shape) or Layout.dense(ValueType(layout.dtype, self.shape))]


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        if len(self.axes) != inputs[0].rank:
            self.refuse(f"axes {self.axes} must name every axis", inputs)
        return [ValueType(inputs[0].dtype, tuple(inputs[0].shape[axis] for axis in self.axes))]

    def gradient(self, back: Backward) -> Gradients:
        return [transpose(back.grad, [self.axes.index(axis) for axis in range(len(self.axes))])]

    def view(self, layout: Layout) -> list[Layout]:
        return [layout.transpose(self.axes)]


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        pairs = zip(reversed(inputs[0].shape), reversed(self.shape), strict=False)
        fits = inputs[0].rank <= len(self.shape) and all(old == 1 or must_equal(old, new) for old, new in pairs)
        if not (fits and all(at_least(size, 0) for size in self.shape)):
            self.refuse(f"needs a shape that broadcasts to {show_shape(self.shape)}", inputs)
        return [ValueType(inputs[0].dtype, self.shape)]

    def gradient(self, back: Backward) -> Gradients:
        return [unbroadcast(back.grad, back.inputs[0].shape)]

    def view(self, layout: Layout) -> list[Layout]:
        return [layout.broadcast_to(self.shape)]


@dataclass(frozen=True)
class StopGradient(View):
    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(inputs)

    def gradient(self, back: Backward) -> Gradients:
        return []

    def view(self, layout: Layout) -> list[Layout]:
        return [layout]


def reshape(x: TensorLike, shape: Dim | Sequence[Dim]) -> Tensor:
    """The same elements under another shape. One size may be -1."""
    x, shape = as_tensor(x), as_shape(shape)
    if shape.count(-1) == 1 and 0 not in shape:
        known, total = product(size for size in shape if size != -1), product(x.shape)
        if not must_equal(total // known * known, total):
            raise InputError(f"reshape: {x.type} does not divide into {show_shape(shape)}")
        shape = replaced(shape, shape.index(-1), total // known)
    return x if shape == x.shape else apply(Reshape(shape), x)


@plain_settings
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """x with its axes in the given order, or reversed."""
    x = as_tensor(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else checked_axes(axes, x.ndim)
    return x if order == tuple(range(x.ndim)) else apply(Transpose(order), x)


@plain_settings
def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """x with two axes exchanged."""
    x = as_tensor(x)
    axis1, axis2 = checked_axis(axis1, x.ndim), checked_axis(axis2, x.ndim)
    return transpose(x, [{axis1: axis2, axis2: axis1}.get(axis, axis) for axis in range(x.ndim)])


def transposed(x: Tensor) -> Tensor:
    """The transpose of each matrix in a stack."""
    return swapaxes(x, -1, -2)


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(checked_axis(destination, x.ndim), order.pop(checked_axis(source, x.ndim)))
    return transpose(x, order)


def broadcast_to(x: TensorLike, shape: Dim | Sequence[Dim]) -> Tensor:
    """x repeated along new axes and axes of size 1."""
    x, shape = as_tensor(x), as_shape(shape)
    return x if shape == x.shape else apply(Broadcast(shape), x)


def unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    """Sums a gradient back to the shape of an operand that was broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size == 1 and grad.shape[axis] != 1]
    return reshape(grad.sum(axes), shape)


@plain_settings
def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """x with new axes of size 1, counted in the result."""
    x = as_tensor(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sized) else 1)
    axes, old = checked_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if index in axes else next(old) for index in range(rank)])


@plain_settings
def squeeze(x: TensorLike, axis: int | Sequence[int] | None = None) -> Tensor:
    """x without the given axes of size 1, or without all of them."""
    x = as_tensor(x)
    axes = [index for index in checked_axes(axis, x.ndim) if axis is not None or x.shape[index] == 1]
    if not all(must_equal(x.shape[index], 1) for index in axes):
        raise InputError(f"squeeze: axis {axis} of {x.type} must have size 1")
    return reshape(x, [size for index, size in enumerate(x.shape) if index not in axes])


def stop_gradient(x: TensorLike) -> Tensor:
    """x, as a constant to every gradient."""
    return apply(StopGradient(), as_tensor(x))
