"""Operators that read an image between its pixels, at points that are data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from holdall import ops
from holdall.formats.onnx.operators.convolution import kernel_of, with_bias
from holdall.formats.onnx.operators.indexing import grid
from holdall.formats.onnx.operators.repeats import iterations
from holdall.formats.onnx.operators.resize import LINEAR, Taps, cubic, zero_outside
from holdall.formats.onnx.operators.table import Ints, dims, operator, require, require_among
from holdall.formats.onnx.operators.windows import MAX_TAPS, windows_over
from holdall.ir.sizes import Dim, at_least, product
from holdall.ir.types import INT64
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import FMOD, as_float
from holdall.ops.products import Matmul
from holdall.ops.reductions import reduce
from holdall.ops.tensor import Tensor

_FILTERS = {"linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(-0.75), "bicubic": cubic(-0.75)}


def _weighted_pixels(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """A term [points..., channels] for each choice of a tap on every axis. A tap outside reads the nearest edge."""
    require(math.prod(map(len, taps)) <= MAX_TAPS, f"a filter of more than {MAX_TAPS} taps")
    table = ops.moveaxis(x, 1, -1).reshape(x.shape[0] * product(x.shape[2:]), x.shape[1])
    terms = []
    for choice in iterations([*itertools.product(*taps)]):
        rows = images
        for size, (at, _) in zip(x.shape[2:], choice, strict=True):
            rows = rows * size + ops.clip(at.astype(INT64), 0, size - 1)
        weight = functools.reduce(ops.multiply, (weight for _, weight in choice))
        terms.append(ops.take(table, rows, 0) * weight[..., None])
    return terms


def _reflected(positions: Tensor, size: Dim, align_corners: int) -> Tensor:
    """Reflects positions into the image, at the centres of the outermost pixels, or else at their edges."""
    if not at_least(size, 2):
        return ops.zeros_like(positions)
    low, width = (0.0, size - 1) if align_corners else (-0.5, size)
    return low + (width - abs(FMOD(abs(positions - low), 2 * width) - width))


@operator("GridSample")
def grid_sample(
    x: Tensor, points: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require_among(mode, ("nearest", *_FILTERS), "GridSample with mode")
    require_among(padding_mode, ("zeros", "border", "reflection"), "GridSample with padding_mode")
    taps = []
    for size, share in zip(x.shape[2:], ops.moveaxis(points, -1, 0)[::-1], strict=True):
        source = (share + 1) / 2 * (size - 1) if align_corners else ((share + 1) * size - 1) / 2
        near: Taps = [(ops.round(source), ops.ones_like(source))] if mode == "nearest" else _FILTERS[mode].taps(source)
        if padding_mode == "reflection":
            near = [(_reflected(at, size, align_corners), weight) for at, weight in near]
        taps.append(zero_outside(near, size) if padding_mode == "zeros" else near)
    terms = _weighted_pixels(as_float(x), grid(x.shape[0], 0, points.ndim - 1), taps)
    return ops.moveaxis(ops.add_n(terms), -1, 1).astype(x.dtype)


def _bin_samples(start: Tensor, length: Tensor, bins: int, ratio: int, size: Dim) -> tuple[Taps, Tensor]:
    """Along one axis, for [boxes, bins, samples]: the taps, and which samples count.

    Without a ratio each box has its own number of samples, and the graph has room for the most.
    """
    step = (length / bins)[:, None, None]
    counts = ops.full(step.shape, ratio, step.dtype) if ratio > 0 else ops.ceil(step)
    most = ratio if ratio > 0 else dims(ops.maximum(reduce("max", counts, None, False), 1).astype(INT64))[0]
    samples = ops.arange(most, dtype=step.dtype)
    source = start[:, None, None] + ops.arange(bins)[:, None] * step + (samples + 0.5) * step / ops.maximum(counts, 1)
    inside = (source >= -1) & (source <= size) & (samples < counts)
    taps = LINEAR.taps(ops.clip(source, 0, size - 1))
    return [(at, ops.where(inside, weight, 0)) for at, weight in taps], samples < counts


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    convention = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    require_among(convention, ("half_pixel", "output_half_pixel"), "RoiAlign with coordinate_transformation_mode")
    require_among(mode, ("avg", "max"), "RoiAlign with mode")
    left, top, right, bottom = (boxes * spatial_scale - (0.5 if convention == "half_pixel" else 0)).T
    taps, counted = [], []
    sides = (top, bottom, output_height, x.shape[2], (2, 4)), (left, right, output_width, x.shape[3], (1, 3))
    for start, end, bins, size, others in sides:  # The points are [boxes, rows, columns, samples down, samples across].
        length = end - start if convention == "half_pixel" else ops.maximum(end - start, 1)
        near, counts = _bin_samples(start, length, bins, sampling_ratio, size)
        taps.append([(ops.expand_dims(at, others), ops.expand_dims(weight, others)) for at, weight in near])
        counted.append(ops.expand_dims(counts, others))
    terms = _weighted_pixels(x, ops.expand_dims(images, (1, 2, 3, 4)), taps)
    wanted = (counted[0] & counted[1])[..., None]
    count = ops.sum(wanted.astype(x.dtype), (3, 4))
    if mode == "avg":
        return ops.moveaxis(ops.sum(ops.add_n(terms), (3, 4)) / ops.maximum(count, 1), -1, 1)
    largest = ops.max(ops.where(wanted, functools.reduce(ops.maximum, terms), -math.inf), (3, 4))
    return ops.moveaxis(ops.where(count > 0, largest, 0), -1, 1)


@operator("DeformConv")
def deformed_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Gathers the patches, with each group of offsets as an image of its own, and multiplies them by the weight."""
    kernel = kernel_of(weight, kernel_shape)
    windows, rank = windows_over(x, kernel, strides, dilations, pads, "NOTSET"), len(kernel)
    (batch, channels, *sizes), images = x.shape, x.shape[0] * offset_group
    counts = [along.positions(size) for along, size in zip(windows, sizes, strict=True)]
    shifts, taps = ops.moveaxis(offsets.reshape(images, *kernel, rank, *counts), 1 + rank, 0), []
    for side, (along, shift) in enumerate(zip(windows, shifts, strict=True)):
        tap, position = grid(along.taps, side, 2 * rank), grid(counts[side], rank + side, 2 * rank)
        source = shift + (tap * along.dilation + position * along.stride - along.before)
        taps.append(zero_outside(LINEAR.taps(source), sizes[side]))
    grouped = x.reshape(images, channels // offset_group, *sizes)
    patches = ops.add_n(_weighted_pixels(grouped, grid(images, 0, 1 + 2 * rank), taps))
    patches = patches if mask is None else patches * mask.reshape(images, *kernel, *counts, 1)
    terms = product(weight.shape[1:])
    columns = ops.moveaxis(patches, -1, 1).reshape(batch, group, terms, product(counts))
    y = apply(Matmul(1, 1, 1), weight.reshape(group, weight.shape[0] // group, terms), ops.moveaxis(columns, 0, 2))
    return with_bias(ops.moveaxis(y, 2, 0).reshape(batch, weight.shape[0], *counts), bias)
