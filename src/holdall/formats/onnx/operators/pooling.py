"""Pools. A sum or maximum over a box can be taken axis by axis, so the two-dimensional kernels serve every rank."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.operators.indexing import scattered
from holdall.formats.onnx.operators.repeats import iterations, repeated
from holdall.formats.onnx.operators.table import Ints, dims, operator, require
from holdall.formats.onnx.operators.windows import (
    MAX_TAPS,
    AxisWindow,
    as_image,
    like,
    stated_windows,
    window_of,
    windows_over,
)
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Shape, product
from holdall.ir.types import INT64
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import as_float
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Pool


def _pooled(kind: Literal["max", "sum"], x: Tensor, windows: Sequence[AxisWindow]) -> Tensor:
    if len(windows) <= 2:
        kernel = (1, *(along.taps for along in windows))[-2:]
        return like(apply(Pool(kind, kernel, window_of(windows)), as_image(x)), x)
    batch, channels, planes, *rest = x.shape
    inner = _pooled(kind, x.reshape(batch, channels * planes, *rest), windows[1:])
    outer = _pooled(kind, inner.reshape(batch, channels, planes, product(inner.shape[2:])), [windows[0], AxisWindow()])
    return outer.reshape(*outer.shape[:3], *inner.shape[2:])


def _with_ceiling(windows: Sequence[AxisWindow], x: Tensor, ceil_mode: int) -> list[AxisWindow]:
    return list(map(AxisWindow.rounded_up, windows, x.shape[2:]) if ceil_mode else windows)


def _numbered(shape: Shape) -> Tensor:
    return ops.reshape(ops.arange(product(shape)), shape)


def _seen(x: Tensor, windows: Sequence[AxisWindow], fill: Tensor) -> list[Tensor]:
    """For each tap of the whole window, what it meets at each position."""
    taps = [x]
    for axis, along in enumerate(windows, 2):
        taps = [seen for row in repeated(functools.partial(along.seen, axis=axis, fill=fill), taps) for seen in row]
    return taps


def _places_of_largest(x: Tensor, largest: Tensor, windows: Sequence[AxisWindow], column_major: int) -> Tensor:
    """Where each window's maximum is first met, as a position in all of `x`."""
    require(product(along.taps for along in windows) in range(MAX_TAPS + 1), f"the indices of over {MAX_TAPS} taps")
    image = x.shape[2:]
    zero, nowhere = ops.scalar(0, x.dtype), ops.scalar(product(image), INT64)
    taps = [*zip(_seen(x, windows, zero), _seen(_numbered((1, 1, *image)), windows, nowhere), strict=True)]
    found = (ops.where(ops.equal(x, largest) | ops.isnan(x), at, nowhere) for x, at in iterations(taps))
    first = functools.reduce(ops.minimum, found)
    if column_major:
        first = ops.take(_numbered(image[::-1]).T, first)
    return first + _numbered((*x.shape[:2], *[1] * len(image))) * product(image)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> list[Tensor]:
    windows = _with_ceiling(windows_over(x, kernel_shape, strides, dilations, pads, auto_pad), x, ceil_mode)
    largest = _pooled("max", as_float(x), windows).astype(x.dtype)
    return [largest] if outputs == 1 else [largest, _places_of_largest(x, largest, windows, storage_order)]


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    stated = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows, counted = _with_ceiling(stated, x, ceil_mode), x.shape[2:]
    sums = _pooled("sum", x, windows)
    if count_include_pad:
        # Taps that only `ceil_mode` adds count in the standard. Not so in PyTorch, whose pools are never dilated.
        if any(along.dilation > 1 for along in windows):
            return sums / product(kernel_shape)
        counted = tuple(size + each.before + each.after for size, each in zip(counted, stated, strict=True))
        windows = [
            replace(each, before=0, after=each.after - old.after) for each, old in zip(windows, stated, strict=True)
        ]
    if all(along.before == along.after == 0 for along in windows):
        return sums / product(kernel_shape)
    return sums / _pooled("sum", ops.ones((1, 1, *counted), x.dtype), windows)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = _with_ceiling(windows_over(x, kernel_shape, strides, dilations, pads, auto_pad), x, ceil_mode)
    return _pooled("sum", abs(x) ** p, windows) ** (1 / p)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor, places: Tensor, shape: Tensor | None = None, *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Tensor:
    if not same_shape(x.shape, places.shape):
        raise InputError(f"needs an index for each entry of {x.type}, but got {places.type}")
    windows = zip(stated_windows(kernel_shape, strides, (), pads), x.shape[2:], strict=True)
    sizes = [*x.shape[:2], *(along.covered(count) for along, count in windows)] if shape is None else dims(shape)
    return ops.reshape(scattered(ops.zeros(product(sizes), x.dtype), [places], x), sizes)
