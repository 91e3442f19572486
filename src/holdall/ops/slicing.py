"""Slicing, joining and padding along an axis. Each primitive stands beside the one that is its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout, replaced
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Primitive, View, like_widest, same_shape
from holdall.ir.sizes import Dim, Shape, at_least, larger, must_equal, smaller
from holdall.ir.types import ValueType, show_shape
from holdall.ops.creation import count_steps, grads_or_zeros
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.tensor import Tensor, TensorLike, as_shape, as_tensor, checked_axis, promoted
from holdall.ops.views import broadcast_to, expand_dims, squeeze


def _all_but(axis: int, rank: int) -> list[int | None]:
    return [WHOLE if index == axis else index for index in range(rank)]


@dataclass(frozen=True)
class Slice(View):
    axis: int
    start: Dim
    count: Dim
    step: int

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(inputs[0].dtype, replaced(inputs[0].shape, self.axis, self.count))]

    def gradient(self, back: Backward) -> Gradients:
        return [embed(back.grad, self.axis, self.start, self.step, back.inputs[0].shape[self.axis])]

    def view(self, layout: Layout) -> list[Layout]:
        return [layout.slice(self.axis, self.start, self.count, self.step)]


@dataclass(frozen=True)
class Embed(Primitive):
    """Spreads its input along an axis of `size` zeros: the transpose of a slice."""

    axis: int
    start: Dim
    step: int
    size: Dim

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(inputs[0].dtype, replaced(inputs[0].shape, self.axis, self.size))]

    def gradient(self, back: Backward) -> Gradients:
        return [apply(Slice(self.axis, self.start, back.inputs[0].shape[self.axis], self.step), back.grad)]

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [like_widest(inputs, outputs[0])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        rank = outputs[0].rank
        attrs = [word for axis in range(rank) for word in ((self.start, self.step) if axis == self.axis else (0, 1))]
        return KernelCall("embed", inputs, outputs, attrs, [_all_but(self.axis, rank)] * 2)


@dataclass(frozen=True)
class Split(View):
    axis: int
    counts: Shape

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        dtype, shape = inputs[0]
        if not (all(at_least(count, 0) for count in self.counts) and must_equal(sum(self.counts), shape[self.axis])):
            self.refuse(f"parts of {show_shape(self.counts)} must make up axis {self.axis}", inputs)
        return [ValueType(dtype, replaced(shape, self.axis, count)) for count in self.counts]

    def gradient(self, back: Backward) -> Gradients:
        return [concatenate(grads_or_zeros(back), self.axis)]

    def view(self, layout: Layout) -> list[Layout]:
        starts = accumulate(self.counts, initial=0)
        return [layout.slice(self.axis, start, count) for start, count in zip(starts, self.counts, strict=False)]


@dataclass(frozen=True)
class Concatenate(Primitive):
    axis: int

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        dtype, shape = inputs[0]
        others = replaced(shape, self.axis, 0)
        fits = all(x.rank == len(shape) and same_shape(replaced(x.shape, self.axis, 0), others) for x in inputs)
        self.require(fits, f"shapes may differ on axis {self.axis} only", inputs)
        return [ValueType(dtype, replaced(shape, self.axis, sum(x.shape[self.axis] for x in inputs)))]

    def gradient(self, back: Backward) -> Gradients:
        return split_sizes(back.grad, [x.shape[self.axis] for x in back.inputs], self.axis)

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [like_widest(inputs, outputs[0])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        axes = [_all_but(self.axis, outputs[0].rank)] * (len(inputs) + 1)
        return KernelCall("concat", inputs, outputs, [self.axis], axes)


def slice_axis(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Tensor:
    """Python's slice along one axis."""
    size = x.shape[axis]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(end: Dim | None, default: Dim) -> Dim:
        if end is None:
            return default
        return smaller(end, high) if at_least(end, 0) else larger(end + size, low)

    first = clamped(start, low if step > 0 else high)
    count = count_steps(first, clamped(stop, high if step > 0 else low), step)
    if count == size and step == 1:
        return x
    return apply(Slice(axis, 0 if count == 0 else first, count, 1 if count in (0, 1) else step), x)


def pick(x: Tensor, axis: int, index: Dim) -> Tensor:
    """One position along an axis, which disappears."""
    size = x.shape[axis]
    start = index if at_least(index, 0) else index + size
    if not (at_least(start, 0) and at_least(size, start + 1)):
        raise InputError(f"index {index} is out of range for axis {axis} of {x.type}")
    return squeeze(apply(Slice(axis, start, 1, 1), x), axis)


def embed(x: Tensor, axis: int, start: Dim, step: int, size: Dim) -> Tensor:
    return apply(Embed(axis, start, step, size), x)


def split_sizes(x: Tensor, counts: Sequence[Dim], axis: int) -> list[Tensor]:
    return apply_all(Split(checked_axis(axis, x.ndim), tuple(counts)), x)


@plain_settings
def split(x: TensorLike, indices_or_sections: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """Splits a tensor along an axis: into so many equal parts, or at the given positions."""
    x = as_tensor(x)
    size = x.shape[checked_axis(axis, x.ndim)]
    if isinstance(indices_or_sections, int | np.integer):
        if indices_or_sections < 1:
            raise InputError(f"split needs at least one part, but got {indices_or_sections}")
        return split_sizes(x, [size // int(indices_or_sections)] * int(indices_or_sections), axis)
    cuts = [cut + size if isinstance(cut, int) and cut < 0 else cut for cut in as_shape(indices_or_sections)]
    return split_sizes(x, [stop - start for start, stop in pairwise([0, *cuts, size])], axis)


@plain_settings
def concatenate(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """The tensors joined along an axis."""
    if not (parts := [*arrays]):
        raise InputError("there is nothing to join: give at least one tensor")
    tensors = promoted(*parts)
    axis = checked_axis(axis, tensors[0].ndim)
    return tensors[0] if len(tensors) == 1 else apply(Concatenate(axis), *tensors)


@plain_settings
def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return concatenate([expand_dims(array, axis) for array in arrays], axis)


def pad_constant(x: Tensor, axis: int, before: Dim, after: Dim, fill: Tensor) -> Tensor:
    """Pads one axis with `fill`. A negative width crops."""
    lead, tail = (broadcast_to(fill, replaced(x.shape, axis, larger(width, 0))) for width in (before, after))
    parts = [part for part in (lead, x, tail) if part.shape[axis] != 0]
    return cropped(concatenate(parts or [x], axis), axis, before, after)


def cropped(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    """The tensor without what the negative widths take away."""
    return slice_axis(x, axis, None if at_least(before, 0) else -before, None if at_least(after, 0) else after)
