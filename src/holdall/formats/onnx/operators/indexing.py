"""Operators that pick or place elements by index."""

from __future__ import annotations

from collections.abc import Sequence

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.folding import is_known
from holdall.formats.onnx.operators.arithmetic import mod
from holdall.formats.onnx.operators.table import dims, operator, require, require_among
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Dim, at_least, product
from holdall.ir.types import BOOL, INT32, INT64, show_shape
from holdall.ops.indexing import flat_positions, scatter_add, take_points
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import DIVIDE, FMOD
from holdall.ops.selection import TopK, Update, scatter
from holdall.ops.slicing import pick
from holdall.ops.tensor import Tensor, checked_axis

_UPDATES: dict[str, Update] = {"none": "replace", "mul": "multiply", "max": "maximum", "min": "minimum"}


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


def scattered(x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, reduction: str = "none") -> Tensor:
    """`x` with updates at the points of index tensors that broadcast together, one for each leading axis."""
    require_among(reduction, (*_UPDATES, "add", "mean"), "scattering with reduction")
    if x.dtype == BOOL and reduction != "none":
        return scattered(x.astype(INT32), coordinates, updates, reduction).astype(BOOL)
    points, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    rows = flat_positions(points, coordinates)
    if not same_shape(updates.shape, rows.shape + rest):
        raise InputError(f"needs updates of shape {show_shape(rows.shape + rest)}, but got {updates.type}")
    table, updates = ops.reshape(x, (product(points), *rest)), updates.astype(x.dtype)
    if reduction in _UPDATES:
        table = scatter(_UPDATES[reduction], table, rows, updates)
    else:
        table = scatter_add(table, rows, updates) if reduction == "add" else _means(table, rows, updates)
    return ops.reshape(table, x.shape)


def _means(table: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """Averages the updates of each row with the table's own entry. Integers round down."""
    wide = table.dtype if table.dtype.kind == "f" or table.dtype.itemsize == 8 else INT64
    counts = scatter_add(ops.ones(table.shape[:1], wide), rows, ops.ones(rows.shape, wide))
    counts = ops.expand_dims(counts, range(1, table.ndim))
    totals = scatter_add(table.astype(wide), rows, updates.astype(wide))
    return apply(DIVIDE, totals if wide.kind == "f" else totals - mod(totals, counts), counts).astype(table.dtype)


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


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return scattered(x, _element_coordinates(x, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if indices.shape[-1] == 0:  # Each update is to the whole tensor.
        return scattered(x[None], [ops.zeros(indices.shape[:-1], INT64)], updates, reduction)[0]
    return scattered(x, _point_coordinates(x, indices), updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    require_among(mode, ("linear", "circular"), "TensorScatter with mode")
    rank = checked_axis(axis, cache.ndim) + 1
    *leading, positions = (grid(size, index, rank) for index, size in enumerate(update.shape[:rank]))
    positions = positions if starts is None else positions + ops.expand_dims(starts, range(1, rank))
    return scattered(cache, [*leading, FMOD(positions, cache.shape[axis]) if mode == "circular" else positions], update)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "ReverseSequence on other axes than the first two")
    coordinates = [grid(size, axis, 2) for axis, size in enumerate(x.shape[:2])]
    steps, ends = coordinates[time_axis], ops.expand_dims(lengths, time_axis)
    coordinates[time_axis] = ops.where(steps < ends, ends - 1 - steps, steps)
    return take_points(x, coordinates)


@operator("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """The k largest or smallest entries and their positions, in order even where `sorted` would allow any."""
    (count,) = dims(k) if isinstance(k, Tensor) else [k]
    positions = ops.moveaxis(apply(TopK(count, not largest), ops.moveaxis(x, axis, -1)), -1, axis)
    return [gather_elements(x, positions, axis=axis), positions]


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    (count,), indices = dims(depth), indices.astype(INT64)
    wrapped = ops.expand_dims(ops.where(indices < 0, indices + count, indices) if opset >= 11 else indices, axis)
    classes = grid(count, checked_axis(axis, wrapped.ndim), wrapped.ndim)
    return ops.where(ops.equal(wrapped, classes), values[1], values[0])
