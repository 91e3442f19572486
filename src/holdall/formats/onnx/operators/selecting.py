"""Operators that decide by their data how much to give. Each works out a count, which a run measures."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.loops import looped
from holdall.control.tracing import Inner
from holdall.formats.onnx.folding import folder, is_known
from holdall.formats.onnx.operators.repeats import iterations, spelt_out
from holdall.formats.onnx.operators.table import dims, numbers, operator
from holdall.ir.sizes import Dim, at_least, product, smaller
from holdall.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from holdall.ops.indexing import scatter_add
from holdall.ops.interpreter import apply, using
from holdall.ops.pointwise import DIVIDE, FMOD
from holdall.ops.selection import TopK
from holdall.ops.tensor import Tensor, checked_axis


def _counted(count: Tensor) -> Dim:
    """Measures a count, even one that depends on the inputs' sizes alone, which `dims` would not."""
    measurer = folder().measurer
    return dims(count)[0] if is_known(count) else measurer.entries(count, measurer.role_of(count))[0]


def _true_positions(mask: Tensor) -> Tensor:
    """The flat positions of a mask's true entries. The false ones all land in a first slot, which is dropped."""
    ones = ops.reshape(mask.astype(BOOL), product(mask.shape)).astype(INT64)
    slots = ops.zeros(_counted(ops.sum(ones)) + 1, INT64)
    return scatter_add(slots, ops.cumsum(ones, 0) * ones, ops.arange(ones.shape[0]))[1:]


def _coordinates(positions: Tensor, shape: Sequence[Dim]) -> list[Tensor]:
    """Unravels flat positions. No divisor is 0, which ONNX Runtime would refuse should this be exported."""
    sizes = (ops.scalar(product(shape[axis:]), INT64) for axis in range(len(shape) + 1))
    spans = [ops.maximum(size if is_known(positions) else folder().placed(size), 1) for size in sizes]
    return [apply(DIVIDE, FMOD(positions, outer), inner) for outer, inner in pairwise(spans)]


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    """Finds the nonzero entries. Exporters repeat it for each use of a mask, so those share one count and stage."""
    found = folder().shared
    if (key := ("NonZero", x)) not in found:
        positions = _true_positions(x)
        found[key] = ops.stack(_coordinates(positions, x.shape)) if x.ndim else ops.zeros((0, *positions.shape), INT64)
    return found[key]


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = ops.reshape(x, product(x.shape)) if axis is None else x
    length = smaller(condition.shape[0], x.shape[axis or 0])
    return ops.take(x, _true_positions(condition[:length]), axis or 0)


def measured_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = (ops.reshape(each, ()) for each in (start, limit, delta))
    steps = (limit - start).astype(FLOAT64) / delta.astype(FLOAT64)
    count = ops.where(ops.equal(delta, 0), 0, ops.maximum(ops.ceil(steps), 0))
    return ops.arange(_counted(count.astype(INT64)), dtype=start.dtype) * delta + start


def measured_slice(x: Tensor, axis: int, start: Tensor, end: Tensor, step: int) -> Tensor:
    """Slices between bounds that are data. Only the count is measured, so a window that moves needs no new plan."""
    if step == 0:
        raise InputError("a step cannot be 0")
    size = x.shape[axis]
    start, end = (ops.where(each < 0, each + size, each) for each in (start.astype(INT64), end.astype(INT64)))
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)
    start, end = ops.minimum(ops.maximum(start, 0), highest), ops.minimum(ops.maximum(end, lowest), highest)
    return ops.take(x, measured_range(start, end, ops.scalar(step, INT64)), axis)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """Picks, in each iteration, the best box left of every class and example, and drops those that it covers."""
    if most is None or not at_least(product(scores.shape), 1):
        return ops.zeros((0, 3), INT64)
    first, second = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    corners = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    low, high = ops.minimum(*corners), ops.maximum(*corners)
    overlap = ops.scalar(0, FLOAT32) if overlap is None else overlap
    left = ~ops.isnan(scores) if threshold is None else scores > ops.reshape(threshold, ())
    outside = folder()
    placed = [outside.placed(each) for each in (scores, low, high, ops.reshape(overlap, ()), ops.reshape(most, ()))]

    def pick(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        (iteration, left), (scores, low, high, overlap, most) = carried, map(inner.taken, placed)
        with using(inside := outside.inside(inner)):
            best = ops.argmax(left & ops.equal(scores, ops.max(ops.where(left, scores, -float("inf")), -1, True)), -1)
            own_low, own_high = (ops.take_along_axis(each, best[..., None, None], 2) for each in (low, high))
            shared = _area(ops.maximum(low, own_low), ops.minimum(high, own_high))
            covered = shared / (_area(low, high) + _area(own_low, own_high) - shared) > overlap
            remaining = left & ~covered & ops.not_equal(ops.arange(scores.shape[2]), best[..., None])
            goes_on = _any(remaining) & (iteration + 1 < most)
            results = [goes_on, iteration + 1, remaining, ops.where(_any(left, -1), best, -1)]
            return [*map(inside.placed, results)]

    start = _any(left) & (placed[-1] > 0)
    picks = ops.moveaxis(looped(start, pick, [ops.scalar(0, INT64), left], outside.measurer.site)[2], 0, 2)
    positions = _true_positions(picks >= 0)
    return ops.stack(
        [*_coordinates(positions, picks.shape)[:2], ops.take(picks.reshape(product(picks.shape)), positions)], 1
    )


def _area(low: Tensor, high: Tensor) -> Tensor:
    sides = ops.maximum(high - low, 0)
    return sides[..., 0] * sides[..., 1]


def _any(mask: Tensor, axis: int | None = None) -> Tensor:
    return ops.sum(mask.astype(INT32), axis) > 0


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    """Finds distinct rows by stable sorts, from the last column to the first, which keep equal rows in order."""
    x, axis = (ops.reshape(x, product(x.shape)), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    rows = ops.moveaxis(x.astype(INT32) if x.dtype == BOOL else x, axis, 0)
    count, (width,) = rows.shape[0], numbers([product(rows.shape[1:])])
    rows, order = ops.reshape(rows, (count, width)), ops.arange(count)
    for column in iterations(spelt_out(width, "entries in each slice that Unique compares")[::-1]):
        order = ops.take(order, _ascending(ops.take(rows[:, column], order)))
    ranked, places = ops.take(rows, order, 0), ops.arange(count)
    is_first = ops.equal(places, 0) | _any(ops.not_equal(ranked, ops.take(ranked, places - 1, 0)), 1)
    firsts = ops.take(order, _true_positions(is_first))
    groups = ops.take(ops.cumsum(is_first.astype(INT64), 0) - 1, _ascending(order))
    if not sorted:
        by_arrival = _ascending(firsts)
        firsts, groups = ops.take(firsts, by_arrival), ops.take(_ascending(by_arrival), groups)
    counts = scatter_add(ops.zeros_like(firsts), groups, ops.ones_like(groups))
    return [ops.take(x, firsts, axis), firsts, groups, counts]


def _ascending(x: Tensor) -> Tensor:
    return apply(TopK(x.shape[0], smallest=True), x)
