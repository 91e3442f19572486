"""Operators that pick or place elements by index."""

from __future__ import annotations

from collections.abc import Sequence

from holdall import ops
from holdall.errors import InputError
from holdall.formats.onnx.folding import is_known
from holdall.formats.onnx.operators.table import dims, operator, require
from holdall.ir.sizes import Dim, at_least, product
from holdall.ir.types import BOOL, INT32, INT64, show_shape
from holdall.ops.indexing import flat_positions, pick, scatter_add, take_points
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import DIVIDE
from holdall.ops.primitive import same_shape
from holdall.ops.tensor import Tensor, checked_axis


def grid(size: Dim, axis: int, rank: int) -> Tensor:
    """The positions along one axis, shaped to broadcast."""
    return ops.reshape(ops.arange(size), [size if index == axis else 1 for index in range(rank)])


def _element_coordinates(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    if indices.ndim != x.ndim:
        raise InputError(f"indices of {indices.type} need as many dimensions as {x.type}")
    coordinates = [grid(size, index, x.ndim) for index, size in enumerate(indices.shape)]
    coordinates[axis] = indices
    return coordinates


def _point_coordinates(x: Tensor, indices: Tensor, batch_dims: int = 0) -> list[Tensor]:
    if not at_least(x.ndim - batch_dims, indices.shape[-1]):
        raise InputError(f"indices of {indices.type} name more axes than {x.type} has")
    batches = [grid(size, axis, indices.ndim - 1) for axis, size in enumerate(x.shape[:batch_dims])]
    return [*batches, *ops.moveaxis(indices, -1, 0)]


def _scattered(x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, op: str, reduction: str) -> Tensor:
    require(reduction in ("none", "add"), f"{op} with reduction {reduction!r}")
    if x.dtype == BOOL:
        return _scattered(x.astype(INT32), coordinates, updates, op, reduction).astype(BOOL)
    points, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    rows = flat_positions(points, coordinates)
    if not same_shape(updates.shape, rows.shape + rest):
        raise InputError(f"needs updates of shape {show_shape(rows.shape + rest)}, but got {updates.type}")
    table, updates = ops.reshape(x, (product(points), *rest)), updates.astype(x.dtype)
    if reduction == "add":
        return ops.reshape(scatter_add(table, rows, updates), x.shape)
    # A position that is named twice gets the mean of its updates, where ONNX leaves the choice open.
    counts = scatter_add(ops.zeros(table.shape[:1], x.dtype), rows, ops.ones(rows.shape, x.dtype))
    counts = ops.expand_dims(counts, range(1, table.ndim))
    written = apply(DIVIDE, scatter_add(ops.zeros_like(table), rows, updates), ops.maximum(counts, 1))
    return ops.reshape(ops.where(counts > 0, written, table), x.shape)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    if is_known(indices) and indices.array.size == 1:
        return ops.expand_dims(pick(x, axis, dims(indices)[0]), range(axis, axis + indices.ndim))
    return ops.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take_points(x, _element_coordinates(x, indices, axis))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return take_points(x, _point_coordinates(x, indices, batch_dims))


@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scattered(x, _element_coordinates(x, indices, axis), updates, "ScatterElements", reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, _point_coordinates(x, indices), updates, "ScatterND", reduction)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,), indices = dims(depth), indices.astype(INT64)
    wrapped = ops.expand_dims(ops.where(indices < 0, indices + count, indices), axis)
    classes = grid(count, checked_axis(axis, wrapped.ndim), wrapped.ndim)
    return ops.where(ops.equal(wrapped, classes), values[1], values[0])
