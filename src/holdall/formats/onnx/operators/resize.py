"""Resize, one axis at a time, as weighted sums of neighbouring entries."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from holdall import ops
from holdall.formats.onnx.operators.repeats import iterations, repeated
from holdall.formats.onnx.operators.table import Floats, Ints, dims, numbers, operator, require, require_among
from holdall.formats.onnx.operators.windows import MAX_TAPS
from holdall.ir.sizes import Dim, at_least
from holdall.ir.types import FLOAT32, FLOAT64, INT64, DType
from holdall.ops.slicing import slice_axis
from holdall.ops.tensor import Tensor, checked_axes

Taps: TypeAlias = Sequence[tuple[Tensor, Tensor]]  # Along one axis: the neighbours of each point, and their weights.

_CROP = "tf_crop_and_resize"
_TIE = 1e-6  # A position so near a half is a tie, which the rounding of the scale has moved.
# From the output's positions, the scale, and the sizes before and after: the positions in the input.
_SOURCES: dict[str, Callable[[Tensor, Tensor, Dim, Dim], Tensor]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 + (old - new / scale) * 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if at_least(new, 2) else x,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / (new - 1) if at_least(new, 2) else x,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
    _CROP: lambda x, scale, old, new: x * (old - 1) / (new - 1) if at_least(new, 2) else (x + (old - 1)) * 0.5,
}
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5 + _TIE),
    "floor": ops.floor,
    "ceil": ops.ceil,
}
_POLICIES = {"not_larger": min, "not_smaller": max}


class Filter(NamedTuple):
    """Gives an entry its weight by its distance from a point, which is at most `reach`."""

    reach: int
    weight: Callable[[Tensor], Tensor]

    def taps(self, source: Tensor, shrink: float = 1) -> Taps:
        """The neighbours of each point and their weights. Shrinking an image widens the filter."""
        reach, below = math.ceil(self.reach / shrink), ops.floor(source)
        require(2 * reach <= MAX_TAPS, f"a filter of more than {MAX_TAPS} taps")

        def tap(offset: int) -> tuple[Tensor, Tensor]:
            distance = source - below - offset if offset <= 0 else below + offset - source
            return below + offset, self.weight(ops.minimum(distance * shrink, self.reach) if shrink < 1 else distance)

        return repeated(tap, range(1 - reach, reach + 1))


LINEAR = Filter(1, lambda distance: 1 - distance)


def cubic(a: float) -> Filter:
    def weight(distance: Tensor) -> Tensor:
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return ops.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)

    return Filter(2, weight)


def _scaled(size: Dim, scale: float) -> Dim:
    from fractions import Fraction  # With `decimal`, it takes half a MiB.

    exact = Fraction(scale)
    if exact.denominator <= 256:
        return size * exact.numerator // exact.denominator
    return dims(ops.scalar(size, FLOAT32) * scale)[0]


def _targets(
    olds: Sequence[Dim], scales: Tensor | Floats | None, sizes: Tensor | None, policy: str, dtype: DType
) -> list[tuple[Dim, Tensor]]:
    """The new size and the scale of each axis."""
    if sizes is None or not dims(sizes):
        pairs = zip(olds, numbers(() if scales is None else scales), strict=True)
        return [(_scaled(old, scale), ops.scalar(scale, dtype)) for old, scale in pairs]
    if policy == "stretch":
        return [(new, ops.scalar(new, dtype) / old) for old, new in zip(olds, dims(sizes), strict=True)]
    scale = _POLICIES[policy](new / old for old, new in zip(numbers(olds), numbers(sizes), strict=True))
    return [(int(scale * old + 0.5), ops.scalar(scale, dtype)) for old in numbers(olds)]


def _keeps_sizes(x: Tensor, axes: Sequence[int], targets: Sequence[tuple[Dim, Tensor]]) -> bool:
    """Whether no size changes. The tensor is then copied, whatever the scales, as in ONNX Runtime and PyTorch."""
    return all(new == x.shape[axis] for axis, (new, _) in zip(axes, targets, strict=True))


def _entries_at(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return ops.take(x, ops.clip(positions.astype(INT64), 0, x.shape[axis] - 1), axis)


def _along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    return ops.expand_dims(vector, range(1, x.ndim - axis))


def zero_outside(taps: Taps, size: Dim) -> Taps:
    return [(at, ops.where((at >= 0) & (at < size), weight, 0)) for at, weight in iterations(taps)]


def _filtered(x: Tensor, axis: int, taps: Taps, exclude_outside: int, rescale: int) -> Tensor:
    if exclude_outside:
        taps = zero_outside(taps, x.shape[axis])
    if exclude_outside or rescale:
        total = ops.add_n([weight for _, weight in iterations(taps)])
        taps = repeated(lambda tap: (tap[0], tap[1] / ops.where(ops.equal(total, 0), 1, total)), taps)
    terms = (_entries_at(x, axis, at) * _along(weight, axis, x) for at, weight in iterations(taps))
    return functools.reduce(ops.add, terms)


@operator("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Floats | None = None,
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
    if opset < 11 and roi is not None:  # The second input was the scales then.
        return upsample(x, roi, mode=mode)
    require_among(mode, ("nearest", "linear", "cubic"), "Resize with mode")
    require_among(nearest_mode, _NEAREST, "Resize with nearest_mode")
    require_among(coordinate_transformation_mode, _SOURCES, "Resize with coordinate_transformation_mode")
    require_among(keep_aspect_ratio_policy, ("stretch", *_POLICIES), "Resize with keep_aspect_ratio_policy")
    chosen, y, real = checked_axes(axes, x.ndim), x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    crops = coordinate_transformation_mode == _CROP and roi is not None and 0 not in roi.shape
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy, real)
    if not crops and _keeps_sizes(x, chosen, targets):
        return x
    for index, (axis, (new, scale)) in reversed([*enumerate(zip(chosen, targets, strict=True))]):
        old, stretched = x.shape[axis], sizes is not None and keep_aspect_ratio_policy == "stretch" and dims(sizes)
        if new == 0:
            y = slice_axis(y, axis, 0, 0)
            continue
        if new == old and not crops and (stretched or antialias or numbers(scale) == [1]):
            continue
        source = _SOURCES[coordinate_transformation_mode](ops.arange(new, dtype=real), scale, old, new)
        if crops and roi is not None:
            start, end = roi[index].astype(real), roi[len(chosen) + index].astype(real)
            source = source * (end - start) + start * (old - 1)
        if mode == "nearest":
            y = _entries_at(y, axis, _NEAREST[nearest_mode](source))
        else:
            shrink = min(numbers(scale)[0], 1) if antialias and not at_least(new, old) else 1
            taps = (LINEAR if mode == "linear" else cubic(cubic_coeff_a)).taps(source, shrink)
            y = _filtered(y, axis, taps, exclude_outside, antialias)
        if crops:
            y = ops.where(_along((source < 0) | (source > old - 1), axis, y), extrapolation_value, y)
    return (ops.round(y) if antialias and y.dtype != x.dtype else y).astype(x.dtype)


@operator("Upsample")
def upsample(x: Tensor, scales: Tensor | Floats, *, mode: str = "nearest") -> Tensor:
    require_among(mode, ("nearest", "linear", "cubic"), "Resize with mode")
    real, y = FLOAT64 if x.dtype == FLOAT64 else FLOAT32, x
    targets = _targets(x.shape, scales, None, "stretch", real)
    if _keeps_sizes(x, range(x.ndim), targets):
        return x
    for axis, (new, scale) in reversed([*enumerate(targets)]):
        (factor,) = numbers(scale)
        if factor == 1:
            continue
        source = ops.arange(new, dtype=real) / scale
        if mode == "nearest":
            y = _entries_at(y, axis, ops.floor(source) if factor > 1 else ops.ceil(source))
        else:
            y = _filtered(y, axis, (LINEAR if mode == "linear" else cubic(-0.75)).taps(source), 0, 0)
    return y.astype(x.dtype)
