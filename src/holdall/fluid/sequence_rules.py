"""What the ops on sequences mean. A batch is all its sequences' rows, end to end, and a length for each sequence.

The lengths are numbers that a run reads, so one graph serves every batch, and nothing is padded.
"""

from __future__ import annotations

import math

from holdall import ops
from holdall.base.errors import InputError
from holdall.ir.types import INT64
from holdall.ops.indexing import scatter_add, take_rows
from holdall.ops.selection import scatter
from holdall.ops.tensor import Tensor

POOL_TYPES = ("average", "sum", "sqrt", "max", "first", "last")


def _places(x: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its sequence, and how many rows of that come before it and after it."""
    count, ends = x.shape[0], ops.cumsum(length)
    ending_at = scatter_add(ops.zeros(count + 1, INT64), ends, ops.ones_like(ends))
    owners, rows = ops.cumsum(ending_at[:count]), ops.arange(count)
    return owners, rows - take_rows(ends - length, owners), take_rows(ends, owners) - 1 - rows


def sequence_pool(x: Tensor, length: Tensor, pooltype: str, pad_value: float = 0.0) -> Tensor:
    kind, trailing = str(pooltype).lower(), range(1, x.ndim)
    if kind not in POOL_TYPES:
        raise InputError(f"pool_type is one of {', '.join(POOL_TYPES)}, not {pooltype!r}")
    if x.dtype.kind != "f":
        raise InputError("only floats are pooled")
    (owners, before, after), shape = _places(x, length), (*length.shape, *x.shape[1:])
    if kind in ("first", "last"):
        x = ops.where(ops.expand_dims(ops.equal(before if kind == "first" else after, 0), trailing), x, 0)
    if kind == "max":
        pooled = scatter("maximum", ops.full(shape, -math.inf, x.dtype), owners, x)
    else:
        pooled = scatter_add(ops.zeros(shape, x.dtype), owners, x)
    counts = ops.expand_dims(length, trailing)
    if kind in ("average", "sqrt"):
        divisor = ops.maximum(counts, 1).astype(x.dtype)
        pooled = pooled / (divisor if kind == "average" else ops.sqrt(divisor))
    return ops.where(counts > 0, pooled, pad_value)


def sequence_conv(x: Tensor, length: Tensor, filter: Tensor, contextStart: int, contextLength: int) -> Tensor:
    if x.ndim != 2:
        raise InputError("the rows of a sequence must be vectors")
    _, before, after = _places(x, length)
    shifts = ops.arange(contextLength) + contextStart
    inside = (shifts >= -before[:, None]) & (shifts <= after[:, None])
    neighbours = take_rows(x, ops.arange(x.shape[0])[:, None] + ops.where(inside, shifts, 0))
    windows = ops.where(inside[..., None], neighbours, 0)
    return ops.reshape(windows, (x.shape[0], contextLength * x.shape[1])) @ filter
