"""Convolution and pooling in one or two dimensions. A line is treated as an image of height 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import sub

from holdall import ops
from holdall.errors import InputError
from holdall.formats.onnx.operators.table import Ints, numbers, operator, require
from holdall.ir.sizes import at_least, product
from holdall.ir.types import ValueType
from holdall.ops.interpreter import apply
from holdall.ops.primitive import same_shape
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Conv, ConvInputGrad, Pool, Window, convolve


def _as_image(x: Tensor, op: str) -> Tensor:
    require(x.ndim in (3, 4), f"{op} in {x.ndim - 2} dimensions")
    return x if x.ndim == 4 else ops.expand_dims(x, 2)


def _like(image: Tensor, x: Tensor) -> Tensor:
    return image if x.ndim == 4 else ops.squeeze(image, 2)


def _pair(entries: Sequence[int], neutral: int) -> tuple[int, ...]:
    return (*[neutral] * (2 - len(entries)), *entries)


def _window(image: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> Window:
    half = len(pads) // 2
    window = Window(_pair(strides, 1), _pair(dilations, 1), _pair(pads[:half], 0), _pair(pads[half:], 0))
    require(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {auto_pad!r}")
    if not auto_pad.startswith("SAME"):
        return window
    same = window.padded_to_same(image.shape[2:], kernel)
    return same if "UPPER" in auto_pad else replace(same, before=same.after, after=same.before)


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    image, weight = _as_image(x, "Conv"), _as_image(weight, "Conv")
    window = _window(image, tuple(numbers(weight.shape[2:])), strides, dilations, pads, auto_pad)
    return _like(convolve(image, weight, bias, window, group), x)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """The input gradient of the convolution that would take the result back to the shape of `x`."""
    require(not auto_pad.startswith("SAME"), f"ConvTranspose with auto_pad {auto_pad!r}")
    image, weight = _as_image(x, "ConvTranspose"), _as_image(weight, "ConvTranspose")
    kernel = tuple(numbers(weight.shape[2:]))
    window = _window(image, kernel, strides, dilations, pads, auto_pad)
    sides = zip(image.shape[2:], kernel, window.strides, window.dilations, _pair(output_padding, 0), strict=True)
    spans = [(size - 1) * step + (taps - 1) * gap + 1 + extra for size, taps, step, gap, extra in sides]
    shape = (x.shape[0], weight.shape[1] * group, *map(sub, map(sub, spans, window.before), window.after))
    (back,) = Conv(window, group).infer([ValueType(x.dtype, shape), weight.type])
    if not same_shape(back.shape, image.shape) or not all(at_least(size, 0) for size in shape):
        raise InputError(f"{x.type} does not fit a weight of {weight.type} with this padding")
    y = apply(ConvInputGrad(window, group, shape), image, weight)
    return _like(y if bias is None else y + ops.reshape(bias, (shape[1], 1, 1)), x)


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
) -> Tensor:
    image, kernel = _as_image(x, "MaxPool"), _pair(kernel_shape, 1)
    window = _window(image, kernel, strides, dilations, pads, auto_pad)
    window = window.rounded_up(image.shape[2:], kernel) if ceil_mode else window
    floats = image if x.dtype.kind == "f" else image.astype("float32")
    return _like(apply(Pool("max", kernel, window), floats), x).astype(x.dtype)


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
    image, kernel = _as_image(x, "AveragePool"), _pair(kernel_shape, 1)
    stated = _window(image, kernel, strides, dilations, pads, auto_pad)
    window = stated.rounded_up(image.shape[2:], kernel) if ceil_mode else stated
    sums = apply(Pool("sum", kernel, window), image)
    counted = image.shape[2:]
    if count_include_pad:
        counted = tuple(map(sum, zip(counted, stated.before, stated.after, strict=True)))
        window = replace(window, before=(0, 0), after=tuple(map(sub, window.after, stated.after)))
    if window.before + window.after == (0, 0, 0, 0):
        return _like(sums / product(kernel), x)
    return _like(sums / apply(Pool("sum", kernel, window), ops.ones((1, 1, *counted), x.dtype)), x)
