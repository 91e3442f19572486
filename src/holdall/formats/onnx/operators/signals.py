"""Fourier transforms, as matrix products. The last axis holds a number's real part, and perhaps its imaginary one."""

from __future__ import annotations

import math

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.operators.table import dims, numbers, operator
from holdall.formats.onnx.schema import dtype_of
from holdall.ir.sizes import at_least, product
from holdall.ir.types import FLOAT64, DType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import FMOD
from holdall.ops.products import Matmul
from holdall.ops.slicing import pad_constant
from holdall.ops.tensor import Tensor, checked_axis

_LONGEST_DIRECT = 512  # A longer transform is made of shorter ones, if its length has a small enough factor.
# Exporters spell a phase as atan(imaginary / real), plus pi if imaginary > 0 and else minus pi. For a negative bin with
# no imaginary part that is -pi, where PyTorch and ONNX Runtime's rounding give pi. A tilt far below rounding gives pi.
_TILT = 1e-18


def _roots(rows: int, columns: int, length: int, sign: int, dtype: DType) -> Tensor:
    """exp(sign * 2 pi i * row * column / length), as [rows, columns, 2]."""
    angles = ops.arange(length, dtype=FLOAT64) * (sign * math.tau / length)
    cosines, sines = (ops.where(abs(each) < 1e-15, 0, each) for each in (ops.cos(angles), ops.sin(angles)))
    circle = ops.stack([cosines, sines - _TILT * cosines], -1).astype(dtype)
    return ops.take(circle, FMOD(ops.arange(rows)[:, None] * ops.arange(columns), length), 0)


def _times_i(z: Tensor) -> Tensor:
    return ops.stack([-z[..., 1], z[..., 0]], -1)


def _transformed(x: Tensor, sign: int, bins: int) -> Tensor:
    """The first bins of the transform of each row of [rows, length, 1 or 2]."""
    rows, (length, parts) = x.shape[0], numbers(x.shape[1:])
    factors = range(min(math.isqrt(length), _LONGEST_DIRECT), 0, -1)
    first = next(factor for factor in factors if length % factor == 0)
    if length <= _LONGEST_DIRECT or first == 1:
        roots = _roots(length, bins, length, sign, x.dtype)
        return apply(Matmul(0, 1, 2), x, ops.stack([roots, _times_i(roots)][:parts], 1))
    second = length // first  # One step of Cooley and Tukey's method.
    columns = ops.swapaxes(x.reshape(rows, first, second, parts), 1, 2).reshape(rows * second, first, parts)
    inner = _transformed(columns, sign, first).reshape(rows, second, first, 2)
    twiddles = _roots(second, first, length, sign, x.dtype)
    twiddled = inner[..., :1] * twiddles + inner[..., 1:] * _times_i(twiddles)
    outer = _transformed(ops.swapaxes(twiddled, 1, 2).reshape(rows * first, second, 2), sign, second)
    return ops.swapaxes(outer.reshape(rows, first, second, 2), 1, 2).reshape(rows, length, 2)[:, :bins]


def _with_length(x: Tensor, length: int) -> Tensor:
    return pad_constant(x, x.ndim - 2, 0, length - x.shape[-2], ops.scalar(0, x.dtype))


def _fourier(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """Transforms along the last axis but one."""
    if length < 1 or x.shape[-1] not in (1, 2):
        raise InputError(f"needs a length from 1 on and a last axis of 1 or 2, but got {length} and {x.type}")
    half = length // 2 + 1
    if inverse and onesided:  # Most bins stand for their mirror images too.
        bins = ops.arange(half)[:, None]
        x = _with_length(x, half) * ops.where((bins > 0) & (bins * 2 < length), 2, 1)
    rows = _with_length(x, length).reshape(product(x.shape[:-2]), length, x.shape[-1])
    y = _transformed(rows, 1 if inverse else -1, half if onesided and not inverse else length)
    y = y[..., : 1 if onesided else 2] / length if inverse else y
    return y.reshape(*x.shape[:-2], *y.shape[1:])


@operator("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    stated = numbers(axis)[0] if isinstance(axis, Tensor) else axis
    along = checked_axis((-2 if opset >= 20 else 1) if stated is None else stated, x.ndim)
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    (count,) = numbers([natural] if length is None else length)
    return ops.moveaxis(_fourier(ops.moveaxis(x, along, -2), count, inverse, onesided), -2, along)


@operator("STFT")
def stft(
    signal: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    signal = signal if signal.ndim == 3 else signal[..., None]
    (hop,), total = numbers(step), signal.shape[1]
    (width,) = numbers(length if length is not None else [total] if window is None else window.shape)
    if hop < 1 or not at_least(total, width):
        raise InputError(f"frames of {width} with a step of {hop} do not fit {signal.type}")
    frames = ops.take(signal, ops.arange(0, total - width + 1, hop)[:, None] + ops.arange(width), 1)
    return _fourier(frames if window is None else frames * window[:, None], width, 0, onesided)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Tensor, dft_length: Tensor, sample_rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int = 1
) -> Tensor:
    (count,), (length,) = dims(bands), dims(dft_length)
    lowest, highest = (ops.log(1 + hertz.astype(FLOAT64) / 700) for hertz in (low, high))
    hertz = 700 * (ops.exp(ops.arange(count + 2) * ((highest - lowest) / (count + 2)) + lowest) - 1)
    edges, bins = ops.floor(hertz * (length + 1) / sample_rate), ops.arange(length // 2 + 1)[:, None]
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    slope = ops.where(bins < centre, centre - left, right - centre)
    return ops.relu(1 - abs(bins - centre) / ops.maximum(slope, 1)).astype(dtype_of(output_datatype))
