"""Gathering and scattering rows, and NumPy's indexing in terms of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, same_shape
from holdall.ir.sizes import Dim, Size, product
from holdall.ir.types import BOOL, INT32, INT64, ValueType
from holdall.ops.creation import Iota, arange, zeros
from holdall.ops.interpreter import apply
from holdall.ops.slicing import pick, slice_axis
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_axis, constant
from holdall.ops.views import expand_dims, moveaxis, reshape, transpose


def row_numbers(table: Tensor) -> Tensor:
    """The operand that tells a strip of a table where it starts.

    A flat table is never cut, because its numbers would take as much room as it does.
    """
    return apply(Iota(table.shape[0] if table.ndim > 1 else 1, INT32))


def _table_labels(table: Layout) -> Labels:
    return ["rows" if table.rank > 1 else WHOLE, *range(1, table.rank)]


@dataclass(frozen=True)
class Take(Primitive):
    """Picks rows, given a table, indices and the row numbers. Negative indices count from the end."""

    checks_data = True

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        table, indices, _ = inputs
        self.require(indices.dtype in (INT32, INT64), "needs integer indices", inputs)
        return [ValueType(table.dtype, indices.shape + table.shape[1:])]

    def gradient(self, back: Backward) -> Gradients:
        table, indices, _ = back.inputs
        return [scatter_add(zeros(table.shape, table.dtype), indices, back.grad)]

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        """Keeps the table's order, with the positions where its rows are, so that picking is no transposition too."""
        count = inputs[1].rank
        order = [new for axis in inputs[0].order() for new in ([axis + count - 1] if axis else range(count))]
        return [Layout.dense(outputs[0], order)]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        table, positions = _table_labels(inputs[0]), [("position", axis) for axis in range(inputs[1].rank)]
        axes = [table, positions, table[:1], [*positions, *table[1:]]]
        return KernelCall("take", inputs, outputs, [inputs[0].shape[0]], axes)


@dataclass(frozen=True)
class ReadRows(Take):
    """Picks rows of a matrix that stays in its file, and reads only those. Lowering makes it."""

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        positions = [("position", axis) for axis in range(inputs[1].rank)]
        axes: list[Labels] = [[WHOLE, WHOLE], positions, [WHOLE], [*positions, WHOLE]]
        return KernelCall("read_rows", inputs, outputs, axes=axes)


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """Adds updates to a table's rows one at a time, given the table, indices, updates and the row numbers."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [inputs[0]]

    def gradient(self, back: Backward) -> Gradients:
        return back.each(lambda: back.grad, None, lambda: take_rows(back.grad, back.inputs[1]))

    def overwrites(self, output: int, index: int) -> bool:
        return index == 0

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        table, positions = _table_labels(inputs[0]), ["updates"] * inputs[1].rank
        axes = [table, positions, [*positions, *table[1:]], table[:1], table]
        return KernelCall("scatter_add", inputs, outputs, [inputs[0].shape[0]], axes, flops=product(inputs[2].shape))


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return apply(Take(), table, indices, row_numbers(table))


def scatter_add(table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return apply(ScatterAdd(), table, indices, updates, row_numbers(table))


@plain_settings
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The entries at `indices` along an axis, or of the flattened tensor."""
    x, indices = reshape(x, -1) if axis is None else as_tensor(x), as_tensor(indices)
    axis = checked_axis(axis or 0, x.ndim)
    if indices.dtype.kind in "iu" and indices.dtype != INT32:
        indices = indices.astype(INT64)
    rows = take_rows(moveaxis(x, axis, 0), indices)
    before = range(indices.ndim, indices.ndim + axis)
    return transpose(rows, [*before, *range(indices.ndim), *range(before.stop, rows.ndim)])


def flat_positions(sizes: Sequence[Dim], coordinates: Sequence[Tensor]) -> Tensor:
    """The row-major position of each point, from index tensors that broadcast together."""
    # Taking from a range wraps a negative index and checks it against its own axis.
    flat = take(arange(sizes[0]), coordinates[0], 0)
    for size, indices in zip(sizes[1:], coordinates[1:], strict=True):
        flat = flat * size + take(arange(size), indices, 0)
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
    grids = [reshape(arange(size), [-1, *[1] * (x.ndim - 1 - index)]) for index, size in enumerate(x.shape)]
    grids[checked_axis(axis, x.ndim)] = indices
    return take_points(x, grids)


def _index_items(item: Any) -> list[Any]:
    """One item of a key. A mask stands for the positions where it is true, one array for each of its axes."""
    if item is None or item is Ellipsis or type(item) in (int, Size):
        return [item]
    if isinstance(item, np.integer):
        return [int(item)]
    if isinstance(item, slice):
        return [slice(*map(_slice_part, (item.start, item.stop, item.step)))]
    indices = zeros(0, INT64) if isinstance(item, list) and not item else as_tensor(item)
    if indices.dtype.kind == "f" or indices.type == (BOOL, ()):
        raise InputError(f"a tensor takes integer indices or a mask, but got {indices.type}")
    if indices.dtype != BOOL:
        return [indices]
    return [*map(_MaskAxis, map(constant, np.nonzero(indices.array)), indices.shape)]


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
