"""Primitives that move elements about, and NumPy's indexing in terms of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout, replaced
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, like_widest, same_shape
from holdall.ir.sizes import Dim, Size, at_least, product
from holdall.ir.types import BOOL, INT32, INT64, ValueType
from holdall.ops.creation import Iota
from holdall.ops.interpreter import apply
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_axis, promoted
from holdall.ops.views import Slice, expand_dims, reshape, slice_axis, split_sizes, squeeze, transpose


def _all_but(axis: int, rank: int) -> list[int | None]:
    return [WHOLE if index == axis else index for index in range(rank)]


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


def row_numbers(table: Tensor) -> Tensor:
    """The operand that tells a strip of a table where it starts.

    A flat table is never cut, because its numbers would take as much room as it does.
    """
    return apply(Iota(table.shape[0] if table.ndim > 1 else 1, INT32))


def _table_labels(table: Layout) -> Labels:
    return ["rows" if table.rank > 1 else WHOLE, *range(1, table.rank)]


@dataclass(frozen=True)
class Take(Primitive):
    """From a table, indices and the row numbers: the rows picked. Negative indices count from the end."""

    checks_data = True

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        table, indices, _ = inputs
        self.require(indices.dtype in (INT32, INT64), "needs integer indices", inputs)
        return [ValueType(table.dtype, indices.shape + table.shape[1:])]

    def gradient(self, back: Backward) -> Gradients:
        table, indices, _ = back.inputs
        return [scatter_add(ops.zeros(table.shape, table.dtype), indices, back.grad)]

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        """In the table's order, with the positions where its rows are, so that picking is no transposition too."""
        count = inputs[1].rank
        order = [new for axis in inputs[0].order() for new in ([axis + count - 1] if axis else range(count))]
        return [Layout.dense(outputs[0], order)]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        table, positions = _table_labels(inputs[0]), [("position", axis) for axis in range(inputs[1].rank)]
        axes = [table, positions, table[:1], [*positions, *table[1:]]]
        return KernelCall("take", inputs, outputs, [inputs[0].shape[0]], axes)


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """From a table, indices, updates and the row numbers: the table with the updates added, one at a time."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [inputs[0]]

    def gradient(self, back: Backward) -> Gradients:
        return back.each(lambda: back.grad, None, lambda: take_rows(back.grad, back.inputs[1]))

    def overwrites(self, output: int, index: int) -> bool:
        return index == 0

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        table, positions = _table_labels(inputs[0]), [WHOLE] * inputs[1].rank
        axes = [table, positions, [*positions, *table[1:]], table[:1], table]
        return KernelCall("scatter_add", inputs, outputs, [inputs[0].shape[0]], axes, flops=product(inputs[2].shape))


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return apply(Take(), table, indices, row_numbers(table))


def scatter_add(table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return apply(ScatterAdd(), table, indices, updates, row_numbers(table))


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


def embed(x: Tensor, axis: int, start: Dim, step: int, size: Dim) -> Tensor:
    return apply(Embed(axis, start, step, size), x)


@plain_settings
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The entries at `indices` along an axis, or of the flattened tensor."""
    x, indices = reshape(x, -1) if axis is None else as_tensor(x), as_tensor(indices)
    axis = checked_axis(axis or 0, x.ndim)
    if indices.dtype.kind in "iu" and indices.dtype != INT32:
        indices = indices.astype(INT64)
    rows = take_rows(ops.moveaxis(x, axis, 0), indices)
    before = range(indices.ndim, indices.ndim + axis)
    return transpose(rows, [*before, *range(indices.ndim), *range(before.stop, rows.ndim)])


def flat_positions(sizes: Sequence[Dim], coordinates: Sequence[Tensor]) -> Tensor:
    """The row-major position of each point, from index tensors that broadcast together."""
    # Taking from a range wraps a negative index and checks it against its own axis.
    flat = take(ops.arange(sizes[0]), coordinates[0], 0)
    for size, indices in zip(sizes[1:], coordinates[1:], strict=True):
        flat = flat * size + take(ops.arange(size), indices, 0)
    return flat


def take_points(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """`x[i, j, ...]` for index tensors that broadcast together, one for each leading axis."""
    sizes = x.shape[: len(coordinates)]
    return take(reshape(x, (product(sizes), *x.shape[len(sizes) :])), flat_positions(sizes, coordinates), 0)


@plain_settings
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """For each position of `indices`, the entry of `x` that it names along an axis."""
    x, indices = as_tensor(x), as_tensor(indices)
    if indices.ndim != x.ndim:
        raise InputError(f"take_along_axis: {indices.type} needs as many dimensions as {x.type}")
    grids = [reshape(ops.arange(size), [-1, *[1] * (x.ndim - 1 - index)]) for index, size in enumerate(x.shape)]
    grids[checked_axis(axis, x.ndim)] = indices
    return take_points(x, grids)


def pick(x: Tensor, axis: int, index: Dim) -> Tensor:
    """One position along an axis, which disappears."""
    size = x.shape[axis]
    start = index if at_least(index, 0) else index + size
    if not (at_least(start, 0) and at_least(size, start + 1)):
        raise InputError(f"index {index} is out of range for axis {axis} of {x.type}")
    return squeeze(apply(Slice(axis, start, 1, 1), x), axis)


def _index_items(item: Any) -> list[Any]:
    """One item of a key. A mask stands for the positions where it is true, one array for each of its axes."""
    if item is None or item is Ellipsis or type(item) in (int, Size):
        return [item]
    if isinstance(item, np.integer):
        return [int(item)]
    if isinstance(item, slice):
        return [slice(*map(_slice_part, (item.start, item.stop, item.step)))]
    indices = ops.zeros(0, INT64) if isinstance(item, list) and not item else as_tensor(item)
    if indices.dtype.kind == "f" or indices.type == (BOOL, ()):
        raise InputError(f"a tensor takes integer indices or a mask, but got {indices.type}")
    if indices.dtype != BOOL:
        return [indices]
    return [*map(_MaskAxis, map(ops.constant, np.nonzero(indices.array)), indices.shape)]


class _MaskAxis(NamedTuple):
    positions: Tensor
    size: Dim


def _slice_part(part: Any) -> Dim | None:
    if part is None or isinstance(part, Size):
        return part
    if np.dtype(getattr(part, "dtype", type(part))).kind not in "iu":
        raise InputError(f"a slice takes integers, but got {part!r}")
    return int(part)


def getitem(x: TensorLike, key: Any) -> Tensor:
    """NumPy's indexing with integers, slices, None, the ellipsis, integer arrays, and masks whose numbers are known."""
    x, keys = as_tensor(x), [each for item in (key if isinstance(key, tuple) else [key]) for each in _index_items(item)]
    spare = x.ndim - sum(each is not None and each is not Ellipsis for each in keys)
    if spare < 0 or sum(each is Ellipsis for each in keys) > 1:
        raise InputError(f"too many indices for {x.type}")
    has_arrays = any(isinstance(each, Tensor | _MaskAxis) for each in keys)
    axis, arrays, places = 0, {}, []
    for place, each in enumerate(keys):
        if each is Ellipsis:
            axis += spare
            continue
        if each is None:
            x = expand_dims(x, axis)
        elif isinstance(each, slice):
            x = slice_axis(x, axis, each.start, each.stop, 1 if each.step is None else each.step)
        elif has_arrays:
            if isinstance(each, _MaskAxis) and not same_shape((each.size,), (x.shape[axis],)):
                raise InputError(f"a mask of {each.size} entries does not fit axis {axis} of {x.type}")
            arrays[axis] = each.positions if isinstance(each, _MaskAxis) else as_tensor(each)
            places.append(place)
        else:
            x, axis = pick(x, axis, each), axis - 1
        axis += 1
    if not arrays:
        return x
    rest = [index for index in range(x.ndim) if index not in arrays]
    picked = take_points(transpose(x, [*arrays, *rest]), list(arrays.values()))
    # NumPy leaves the picked axes in place when the arrays are neighbours, and puts them first otherwise.
    new, before = picked.ndim - len(rest), min(arrays) if places[-1] - places[0] < len(places) else 0
    return transpose(picked, [*range(new, new + before), *range(new), *range(new + before, picked.ndim)])
