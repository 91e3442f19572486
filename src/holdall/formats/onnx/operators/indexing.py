"""Operators that pick or place elements by index."""

from __future__ import annotations

from holdall import ops
from holdall.formats.onnx.folding import is_known
from holdall.formats.onnx.operators.table import dims, operator
from holdall.ir.sizes import Dim
from holdall.ir.types import INT64
from holdall.ops.indexing import pick, take_points
from holdall.ops.tensor import Tensor, checked_axis


def _grid(size: Dim, axis: int, rank: int) -> Tensor:
    """The positions along one axis, shaped to broadcast."""
    return ops.reshape(ops.arange(size), [size if index == axis else 1 for index in range(rank)])


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    if is_known(indices) and indices.array.size == 1:
        return ops.expand_dims(pick(x, axis, dims(indices)[0]), range(axis, axis + indices.ndim))
    return ops.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    coordinates = [_grid(size, index, x.ndim) for index, size in enumerate(indices.shape)]
    coordinates[axis] = indices
    return take_points(x, coordinates)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [_grid(size, axis, indices.ndim - 1) for axis, size in enumerate(x.shape[:batch_dims])]
    return take_points(x, [*batches, *ops.moveaxis(indices, -1, 0)])


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,), indices = dims(depth), indices.astype(INT64)
    wrapped = ops.expand_dims(ops.where(indices < 0, indices + count, indices), axis)
    classes = _grid(count, checked_axis(axis, wrapped.ndim), wrapped.ndim)
    return ops.where(ops.equal(wrapped, classes), values[1], values[0])
