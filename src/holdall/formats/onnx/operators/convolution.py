"""Convolutions. The kernels know two spatial axes, so each further one is a sum over its taps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.operators.repeats import iterations, repeated
from holdall.formats.onnx.operators.table import Ints, dims, numbers, operator
from holdall.formats.onnx.operators.windows import AxisWindow, as_image, like, stated_windows, window_of, windows_over
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Dim, Shape, at_least, larger, product, smaller
from holdall.ir.types import ValueType
from holdall.ops.interpreter import apply
from holdall.ops.slicing import pad_constant
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Conv, ConvInputGrad


def kernel_of(weight: Tensor, kernel_shape: Ints) -> Shape:
    if kernel_shape and not same_shape(kernel_shape, weight.shape[2:]):
        raise InputError(f"a kernel_shape of {list(kernel_shape)} does not fit a weight of {weight.type}")
    return weight.shape[2:]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + ops.reshape(bias, (y.shape[1], *[1] * (y.ndim - 2)))


def _on_planes(function: Callable[..., Tensor], x: Tensor, *others: object) -> Tensor:
    """Applies a function with the first spatial axis counted as part of the batch."""
    batch, channels, planes, *rest = x.shape
    y = function(ops.swapaxes(x, 1, 2).reshape(batch * planes, channels, *rest), *others)
    return ops.swapaxes(y.reshape(batch, planes, *y.shape[1:]), 1, 2)


def _convolved(x: Tensor, weight: Tensor, windows: Sequence[AxisWindow], group: int) -> Tensor:
    if len(windows) <= 2:
        return like(apply(Conv(window_of(windows), group), as_image(x), as_image(weight)), x)
    taps = iterations([*enumerate(windows[0].seen(x, 2, ops.scalar(0, x.dtype)))])
    return ops.add_n([_on_planes(_convolved, seen, weight[:, :, tap], windows[1:], group) for tap, seen in taps])


def _transposed(x: Tensor, weight: Tensor, windows: Sequence[AxisWindow], group: int, sizes: Shape) -> Tensor:
    """The input gradient of the convolution that would take a result of these sizes back to the shape of `x`."""
    if len(windows) > 2:
        rest = windows[1:], group, sizes[1:]
        parts = repeated(lambda tap: _on_planes(_transposed, x, tap, *rest), windows[0].by_tap(weight, 2))
        return windows[0].overlapped(parts, 2, sizes[0])
    image, filters, window = as_image(x), as_image(weight), window_of(windows)
    shape = (x.shape[0], weight.shape[1] * group, *(1, *sizes)[-2:])
    (back,) = Conv(window, group).infer([ValueType(x.dtype, shape), filters.type])
    if not same_shape(back.shape, image.shape):
        raise InputError(f"{x.type} does not fit a weight of {weight.type}")
    return like(apply(ConvInputGrad(window, group, shape), image, filters), x)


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
    windows = windows_over(x, kernel_of(weight, kernel_shape), strides, dilations, pads, auto_pad)
    return with_bias(_convolved(x, weight, windows, group), bias)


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
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = stated_windows(kernel_of(weight, kernel_shape), strides, dilations, pads, auto_pad)
    reached: list[Dim] = []  # By the kernel. Any more of the result is zeros.
    wanted: list[Dim] = []
    for side, (along, count) in enumerate(zip(windows, x.shape[2:], strict=True)):
        extra = output_padding[side] if output_padding else 0
        size = along.covered(count) + extra
        if output_shape or auto_pad.startswith("SAME"):
            whole = size + along.before + along.after
            size = output_shape[side - len(windows)] if output_shape else smaller(count * along.stride, whole)
            along = along.padded_by(larger(whole - size, 0), auto_pad != "SAME_UPPER")
        if not at_least(size, 1):
            raise InputError(f"{x.type} does not fit a weight of {weight.type} with this padding")
        windows[side] = along = replace(along, after=larger(along.after - extra, 0))
        reached.append(smaller(size, along.covered(count) + along.stride - 1))
        wanted.append(size)
    y = _transposed(x, weight, windows, group, tuple(reached))
    for axis, size in enumerate(wanted, 2):
        y = pad_constant(y, axis, 0, size - y.shape[axis], ops.scalar(0, y.dtype))
    return with_bias(y, bias)


@operator("Col2Im")
def columns_to_image(
    x: Tensor, image_shape: Tensor, block_shape: Tensor, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Tensor:
    sizes, kernel = dims(image_shape), tuple(numbers(block_shape))
    windows = stated_windows(kernel, strides, dilations, pads)
    counts = [along.positions(size) for along, size in zip(windows, sizes, strict=True)]
    x = x.reshape(x.shape[0], x.shape[1] // product(kernel), *kernel, *counts)
    for side, (along, size) in enumerate(zip(windows, sizes, strict=True)):
        x = along.overlapped(along.by_tap(x, 2), x.ndim - 1 - len(windows) + side, size)
    return x
