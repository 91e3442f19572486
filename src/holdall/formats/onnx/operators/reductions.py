"""Operators that reduce axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from holdall import ops
from holdall.formats.onnx.operators.table import Listed, numbers, operator, plain
from holdall.ops.reductions import ArgExtreme, arg_extreme, reduce
from holdall.ops.slicing import pad_constant, pick, slice_axis
from holdall.ops.tensor import Tensor, checked_axes, checked_axis

Reducer = Callable[[Tensor, Sequence[int]], Tensor]  # Leaves each axis with size 1.


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.sum(x, axes, keepdims=True)


def euclidean_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The L2 norm, whose gradient at 0 is 0, as in PyTorch, and not NaN."""
    squares = _sum(x * x, axes)
    empty = ops.equal(squares, 0)
    return ops.where(empty, 0, ops.sqrt(ops.where(empty, 1, squares)))


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Multiplies halves together until one entry is left."""
    for axis in axes:
        (size,), spare = numbers([x.shape[axis]]), []
        if size == 0:
            x = ops.ones_like(_sum(x, [axis]))
        while size > 1:
            if size % 2:
                spare.append(ops.expand_dims(pick(x, axis, size - 1), axis))
            size //= 2
            x = slice_axis(x, axis, 0, size) * slice_axis(x, axis, size, 2 * size)
        x = functools.reduce(ops.multiply, spare, x)
    return x


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": euclidean_norm,
    "ReduceLogSum": lambda x, axes: ops.log(_sum(x, axes)),
    "ReduceLogSumExp": lambda x, axes: ops.logsumexp(x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: reduce("max", x, axes, keepdims=True),
    "ReduceMean": lambda x, axes: ops.mean(x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: reduce("min", x, axes, keepdims=True),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def build(x: Tensor, axes: Listed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = [] if axes is None else numbers(axes)
        chosen = checked_axes(listed if listed or noop_with_empty_axes else None, x.ndim)
        result = reducer(x, chosen).astype(x.dtype)
        return result if keepdims else ops.squeeze(result, chosen)

    return build


def _position(smallest: bool) -> Callable[..., Tensor]:
    def build(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        return arg_extreme(ArgExtreme(smallest, bool(select_last_index)), x, axis, bool(keepdims))

    return build


for _name, _reducer in _REDUCERS.items():
    operator(_name)(_reduction(_reducer))
operator("ArgMax")(_position(smallest=False))
operator("ArgMin")(_position(smallest=True))
plain(
    {
        "GlobalAveragePool": lambda x: ops.mean(x, range(2, x.ndim), keepdims=True),
        "GlobalMaxPool": lambda x: ops.max(x, range(2, x.ndim), keepdims=True),
    }
)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return euclidean_norm(x, range(2, x.ndim)) if p == 2 else _sum(abs(x) ** p, range(2, x.ndim)) ** (1 / p)


def _running_product(x: Tensor, axis: int) -> Tensor:
    """A cumulative product, in passes that each double the stretch that an entry has taken in."""
    (size,), reach = numbers([x.shape[axis]]), 1
    while reach < size:
        x, reach = x * pad_constant(x, axis, reach, -reach, ops.scalar(1, x.dtype)), 2 * reach
    return x


def _running(accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    def build(x: Tensor, along: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis, step = checked_axis(numbers(along)[0], x.ndim), -1 if reverse else 1
        totals = accumulate(slice_axis(x, axis, None, None, step), axis).astype(x.dtype)
        if exclusive:
            totals = pad_constant(totals, axis, 1, -1, ops.scalar(neutral, x.dtype))
        return slice_axis(totals, axis, None, None, step)

    return build


operator("CumSum")(_running(ops.cumsum, 0))
operator("CumProd")(_running(_running_product, 1))
