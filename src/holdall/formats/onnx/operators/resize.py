"""Resize, one axis at a time, as weighted sums of neighbouring entries."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from holdall import ops
from holdall.formats.onnx.operators.table import Ints, dims, numbers, operator, require
from holdall.ir.sizes import Dim, at_least
from holdall.ir.types import FLOAT32, INT64
from holdall.ops.tensor import Tensor, checked_axes

# From the output's positions, the scale, and the sizes before and after: the positions in the input.
_SOURCES: dict[str, Callable[[Tensor, Tensor, Dim, Dim], Tensor]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 + (old - new / scale) * 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if at_least(new, 2) else x,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / (new - 1) if at_least(new, 2) else x,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
}
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def _scaled(size: Dim, scale: float) -> Dim:
    exact = Fraction(scale)
    if exact.denominator <= 256:
        return size * exact.numerator // exact.denominator
    return int(np.float32(numbers([size])[0]) * np.float32(scale))


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ops.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


@operator("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    require(opset > 10, "Resize of opset 10")
    require(not antialias, "Resize with antialias")
    require(keep_aspect_ratio_policy == "stretch", "Resize with keep_aspect_ratio_policy")
    require(coordinate_transformation_mode in _SOURCES, f"Resize in mode {coordinate_transformation_mode!r}")
    chosen, dtype = checked_axes(axes, x.ndim), x.dtype
    if sizes is not None and dims(sizes):
        targets = [
            (new, ops.scalar(new, FLOAT32) / x.shape[axis]) for axis, new in zip(chosen, dims(sizes), strict=True)
        ]
    else:
        pairs = zip(chosen, numbers(scales if scales is not None else ()), strict=True)
        targets = [(_scaled(x.shape[axis], scale), ops.scalar(scale, FLOAT32)) for axis, scale in pairs]
    for axis, (new, scale) in zip(chosen, targets, strict=True):
        old = x.shape[axis]
        if new == old and (sizes is not None or numbers(scale) == [1]):
            continue
        source = _SOURCES[coordinate_transformation_mode](ops.arange(new, dtype=FLOAT32), scale, old, new)
        if mode == "nearest":
            x = ops.take(x, ops.clip(_NEAREST[nearest_mode](source).astype(INT64), 0, old - 1), axis)
            continue
        taps = [ops.floor(source) + offset for offset in {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]]
        weights = [
            1 - abs(source - tap) if mode == "linear" else _cubic(abs(source - tap), cubic_coeff_a) for tap in taps
        ]
        if exclude_outside:
            weights = [ops.where((tap >= 0) & (tap < old), each, 0) for tap, each in zip(taps, weights, strict=True)]
            weights = [each / ops.add_n(weights) for each in weights]
        x = ops.add_n(
            [
                ops.take(x, ops.clip(tap.astype(INT64), 0, old - 1), axis)
                * each.reshape(-1, *[1] * (x.ndim - 1 - axis))
                for tap, each in zip(taps, weights, strict=True)
            ]
        )
    return x.astype(dtype)
