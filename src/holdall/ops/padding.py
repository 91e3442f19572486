"""Padding and cropping along one axis, for the formats that have to spell them out."""

from holdall import ops
from holdall.ir.layout import replaced
from holdall.ir.sizes import Dim, at_least, larger
from holdall.ops.slicing import slice_axis
from holdall.ops.tensor import Tensor


def pad_constant(x: Tensor, axis: int, before: Dim, after: Dim, fill: Tensor) -> Tensor:
    """A negative width crops."""
    lead, tail = (ops.broadcast_to(fill, replaced(x.shape, axis, larger(width, 0))) for width in (before, after))
    parts = [part for part in (lead, x, tail) if part.shape[axis] != 0]
    return cropped(ops.concatenate(parts or [x], axis), axis, before, after)


def cropped(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    """Without what the negative widths take away."""
    return slice_axis(x, axis, None if at_least(before, 0) else -before, None if at_least(after, 0) else after)
