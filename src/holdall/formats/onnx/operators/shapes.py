"""Operators that make tensors and shapes, or arrange a tensor's elements anew."""

from __future__ import annotations

import math

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.folding import depends_on_data, known
from holdall.formats.onnx.operators.selecting import measured_range, measured_slice
from holdall.formats.onnx.operators.table import Floats, Ints, Listed, dims, numbers, operator, plain, require_among
from holdall.formats.onnx.schema import Undecided, dtype_of
from holdall.ir.layout import replaced
from holdall.ir.primitive import broadcast_shapes
from holdall.ir.sizes import Dim, Size, at_least, is_equal, is_measured, larger, names_in, product, typical
from holdall.ir.types import FLOAT32, INT64
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import FMOD
from holdall.ops.slicing import Slice, cropped, pad_constant, slice_axis, split_sizes
from holdall.ops.tensor import Tensor, as_tensor, checked_axis

_FAR = 2**31 - 1  # Exporters write an open end as the largest int32 or int64.
_OPEN = (_FAR, 2**63 - 1)  # ONNX Runtime reads these as open in a slice that runs backward too.
_HUGE = 2**40  # A step that passes the end of any axis, and whose strides still fit in 64 bits.

plain(
    {
        "Size": lambda x: ops.scalar(product(x.shape), INT64),
        "Expand": lambda x, shape: ops.broadcast_to(x, broadcast_shapes("expand", [x.shape, tuple(dims(shape))])),
    }
)


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    if value is not None:
        return value
    (given,) = (each for each in (value_float, value_floats, value_int, value_ints) if each is not None)
    return known(np.array(given), INT64 if value_float is None and value_floats is None else FLOAT32)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return ops.zeros(dims(shape)) if value is None else ops.broadcast_to(ops.reshape(value, ()), dims(shape))


@operator("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if any(map(depends_on_data, (start, limit, delta))):
        return measured_range(start, limit, delta)
    (step,) = numbers(delta)
    ends = [*dims(start), *dims(limit)]
    if step == int(step) and [start.array.item(), limit.array.item()] == ends:
        return ops.arange(ends[0], ends[1], int(step), start.dtype)
    count = math.ceil((numbers(limit)[0] - numbers(start)[0]) / step)
    return ops.multiply(ops.arange(count, dtype=start.dtype), step) + ops.reshape(start, ())


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    diagonal = ops.equal(ops.arange(rows)[:, None] + k, ops.arange(columns))
    return diagonal.astype(x.dtype if dtype is None else dtype_of(dtype))


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return known(x.shape[start:end])


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    own = names_in(*x.shape)
    # A 0 has a meaning of its own, so a size that only the data decides is assumed not to be one.
    sizes = [
        0 if is_measured(size) and not names_in(size) <= own and is_equal(size, 0) else size for size in dims(shape)
    ]
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)]
    if 0 in sizes and 0 not in x.shape and own:
        raise Undecided(f"needs an empty tensor, but got {x.type}")
    if 0 in sizes and sizes.count(-1) == 1:  # Any size would fit. ONNX Runtime works it out from those that are not 0.
        given, wanted = (product(size for size in each if size not in (0, -1)) for each in (x.shape, sizes))
        sizes[sizes.index(-1)] = given // wanted
    return ops.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Listed = None) -> Tensor:
    if axes is None or not numbers(axes):
        return ops.reshape(x, [size for size in x.shape if size == 0 or at_least(size, 2)])
    return ops.squeeze(x, sorted({checked_axis(axis, x.ndim) for axis in numbers(axes)}))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor | Ints) -> Tensor:
    return ops.expand_dims(x, numbers(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return ops.transpose(x, perm)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return ops.concatenate([part for part in parts if part.shape[axis] != 0] or parts, axis)


@operator("Split")
def split(x: Tensor, split: Listed = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Tensor]:
    if split is not None and dims(split):
        return split_sizes(x, dims(split), axis)
    size = x.shape[axis]
    part = size // outputs if not num_outputs else (size + outputs - 1) // outputs
    return split_sizes(x, [*[part] * (outputs - 1), size - part * (outputs - 1)], axis)


@operator("Slice")
def slice_of(
    x: Tensor, starts: Tensor | Ints, ends: Tensor | Ints, axes: Listed = None, steps: Listed = None
) -> Tensor:
    count = len(starts)
    _require_axes(count, x)
    chosen = range(count) if axes is None else numbers(axes)
    strides = [1] * count if steps is None else [max(-_HUGE, min(step, _HUGE)) for step in numbers(steps)]
    if isinstance(starts, Tensor) and isinstance(ends, Tensor) and any(map(depends_on_data, (starts, ends))):
        for axis, first, last, step in zip(chosen, starts, ends, strides, strict=True):
            x = measured_slice(x, checked_axis(axis, x.ndim), first, _opened(last) if step < 0 else last, step)
        return x
    for axis, start, end, step in zip(chosen, dims(starts), dims(ends), strides, strict=True):
        axis = checked_axis(axis, x.ndim)
        if step < 0 and not at_least(start, -x.shape[axis]):
            start = 0  # Where Python would give nothing, ONNX starts at the first entry.
        x = slice_axis(x, axis, _unless_open(start, -step), None if end in _OPEN else _unless_open(end, step), step)
    return x


def _opened(end: Tensor) -> Tensor:
    end = end.astype(INT64)
    return ops.where(ops.equal(end, _OPEN[0]) | ops.equal(end, _OPEN[1]), -_HUGE, end)


def _require_axes(count: int, x: Tensor) -> None:
    if count > x.ndim:
        raise InputError(f"names {count} axes of {x.type}")


def _unless_open(end: Dim, direction: int) -> Dim | None:
    return end if isinstance(end, Size) or (end if direction > 0 else -end) < _FAR else None


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    for axis, count in enumerate(dims(repeats)):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = ops.broadcast_to(ops.expand_dims(x, axis), (*before, count, size, *after))
            x = ops.reshape(copies, (*before, count * size, *after))
    return x


@operator("Pad")
def pad(
    x: Tensor, pads: Tensor | Ints, value: Tensor | float | None = None, axes: Listed = None, *, mode: str = "constant"
) -> Tensor:
    require_among(mode, ("constant", "edge", "reflect", "wrap"), "Pad with mode")
    chosen, widths = range(x.ndim) if axes is None else numbers(axes), dims(pads)
    _require_axes(len(chosen), x)
    fill = as_tensor(0 if value is None else value, x.dtype).astype(x.dtype)
    fill = ops.scalar(0, x.dtype) if 0 in fill.shape else ops.reshape(fill, ())
    for axis, before, after in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        x = pad_axis(x, checked_axis(axis, x.ndim), before, after, mode, fill)
    return x


def pad_axis(x: Tensor, axis: int, before: Dim, after: Dim, mode: str, fill: Tensor) -> Tensor:
    """Pads one axis in any of ONNX's modes. A negative width crops."""
    if mode == "constant":
        return pad_constant(x, axis, before, after, fill)
    x, before, after = cropped(x, axis, before, after), larger(before, 0), larger(after, 0)
    if before == 0 and after == 0:
        return x
    size = x.shape[axis]
    if isinstance(before, int) and isinstance(after, int) and _is_narrower(max(before, after), size):
        lead, tail = ([_margin(x, axis, width, mode)] if width else [] for width in (-before, after))
        return ops.concatenate([*lead, x, *tail], axis)
    positions = ops.arange(-before, size + after)
    if mode == "edge" or size == 1:
        positions = ops.clip(positions, 0, size - 1)
    elif mode == "wrap":
        positions = FMOD(positions, size)
    else:
        positions = size - 1 - abs(FMOD(abs(positions), 2 * size - 2) - (size - 1))
    return ops.take(x, positions, axis)


def _is_narrower(width: int, size: Dim) -> bool:
    """Whether a width is less than a size. It assumes nothing about a symbolic one unless the answer is yes."""
    return typical(size) > width and at_least(size, width + 1)


def _margin(x: Tensor, axis: int, width: int, mode: str) -> Tensor:
    """A view of what goes after `x`, or with a negative width before it."""
    count, last = abs(width), x.shape[axis] - 1
    if mode == "edge":
        return ops.broadcast_to(apply(Slice(axis, last if width > 0 else 0, 1, 1), x), replaced(x.shape, axis, count))
    if mode == "wrap":
        return apply(Slice(axis, last + 1 - count if width < 0 else 0, count, 1), x)
    return apply(Slice(axis, last - 1 if width > 0 else count, count, -1), x)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = ops.arange(x.shape[-2])[:, None], ops.arange(x.shape[-1])
    diagonal = rows if k is None else rows + ops.reshape(k, ())
    return ops.where(columns >= diagonal if upper else columns <= diagonal, x, ops.scalar(0, x.dtype))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_among(mode, ("DCR", "CRD"), "DepthToSpace with mode")
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    channels //= blocksize**2
    if mode == "DCR":
        x = ops.transpose(x.reshape(batch, *block, channels, height, width), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(x.reshape(batch, channels, *block, height, width), (0, 1, 4, 2, 5, 3))
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_among(mode, ("DCR", "CRD"), "SpaceToDepth with mode")
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.transpose(blocks, order).reshape(batch, channels * blocksize**2, height, width)
