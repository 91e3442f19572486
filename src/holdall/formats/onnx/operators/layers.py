"""Matrix products, norms and softmax."""

from __future__ import annotations

from collections.abc import Callable

from holdall import ops
from holdall.formats.onnx.operators.indexing import grid
from holdall.formats.onnx.operators.reductions import euclidean_norm
from holdall.formats.onnx.operators.repeats import iterations
from holdall.formats.onnx.operators.shapes import flatten, pad_axis
from holdall.formats.onnx.operators.table import Ints, numbers, operator, require, require_among
from holdall.ops.functional import log1p
from holdall.ops.normalization import normalize
from holdall.ops.reductions import reduce
from holdall.ops.tensor import Tensor, checked_axis

_MAX_DETERMINANT = 256  # Each column is a step of the graph.


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return a @ b
    rows, columns = a if b.ndim == 1 else a[..., None], b if min(a.ndim, b.ndim) == 1 else b[..., None, :, :]
    return ops.sum(rows * columns, -1 if b.ndim == 1 else -2).astype(a.dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """Computes determinants by elimination, with the largest entry of each column as its pivot."""
    (size,), result = numbers(x.shape[-1:]), ops.ones(x.shape[:-2], x.dtype)
    require(size <= _MAX_DETERMINANT, f"Det of more than {_MAX_DETERMINANT} rows")
    x = ops.reshape(x, (*result.shape, size, size))
    for rows in iterations(range(size, 0, -1)):
        best = ops.argmax(abs(x[..., :1]), -2, keepdims=True)
        row = ops.take_along_axis(x, best, -2)
        pivot = row[..., :1]
        result = result * ops.where(ops.equal(best, 0), pivot, -pivot)[..., 0, 0]
        others = ops.where(ops.equal(ops.arange(1, rows)[:, None], best), x[..., :1, :], x[..., 1:, :])
        x = others[..., 1:] - others[..., :1] / ops.where(ops.equal(pivot, 0), 1, pivot) * row[..., 1:]
    return result


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(ops.swapaxes(a, -1, -2) if transA else a, ops.swapaxes(b, -1, -2) if transB else b)
    y = y if alpha == 1 else y * alpha
    return (y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)).astype(a.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def build(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        axis = checked_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        return ops.reshape(function(flatten(x, axis=axis), -1), x.shape)

    return build


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """A log-softmax that keeps the sum's largest term, 1, apart, so that a probability near 1 keeps its logarithm."""
    shifted = x - ops.stop_gradient(reduce("max", x, axis, keepdims=True))
    largest = ops.equal(shifted, 0).astype(x.dtype)
    ties = ops.sum(largest, axis, keepdims=True) - 1
    return shifted - log1p(ops.sum(ops.exp(shifted) - largest, axis, keepdims=True) + ties)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = grid(x.shape[axis], checked_axis(axis, x.ndim), x.ndim)
    return ops.equal(ops.argmax(x, axis, keepdims=True), positions).astype(x.dtype)


softmax = operator("Softmax")(_along_axis(ops.softmax))
operator("LogSoftmax")(_along_axis(_log_softmax))
operator("Hardmax")(_along_axis(_hardmax))


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes = range(checked_axis(axis, x.ndim), x.ndim)
    y, factor = normalize(x, len(axes), epsilon, centered=True)
    return [y * scale if bias is None else y * scale + bias, ops.mean(x, axes, keepdims=True), factor]


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return ops.rms_norm(x, x.shape[checked_axis(axis, x.ndim) :], scale, epsilon)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return ops.reshape(vector, (-1, *[1] * (x.ndim - 2)))


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> list[Tensor]:
    require(training_mode == 1 or outputs == 1, "BatchNormalization in the training mode of opsets before 14")
    if not spatial:  # Each position has statistics of its own.
        return [(x - mean) * (scale / ops.sqrt(variance + epsilon)) + bias]
    running = []
    if training_mode:
        axes = [0, *range(2, x.ndim)]
        stored, mean = (mean, variance), ops.mean(x, axes)
        variance = ops.mean(ops.square(x - _per_channel(mean, x)), axes)
        running = [old * momentum + new * (1 - momentum) for old, new in zip(stored, (mean, variance), strict=True)]
    factor = scale / ops.sqrt(variance + epsilon)
    return [(x - _per_channel(mean, x)) * _per_channel(factor, x) + _per_channel(bias, x), *running]


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require(size <= 1024, "LRN over more than 1024 channels")
    squares = pad_axis(x * x, 1, (size - 1) // 2, size // 2, "constant", ops.scalar(0, x.dtype))
    total = ops.add_n([squares[:, start : start + x.shape[1]] for start in iterations(range(size))])
    return x / (bias + total * (alpha / size)) ** beta


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return ops.layer_norm(x, x.shape[2:], _per_channel(scale, x), _per_channel(bias, x), epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, -1)
    if opset < 21:  # The scale and bias then had an entry for each group.
        return ops.reshape(instance_norm(groups, scale, bias, epsilon=epsilon), x.shape)
    y = ops.reshape(ops.layer_norm(groups, groups.shape[2:], eps=epsilon), x.shape)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centered = x - ops.mean(x, axes, keepdims=True)
    return centered / (ops.sqrt(ops.mean(centered * centered, axes, keepdims=True)) + epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_among(p, (1, 2), "LpNormalization with p")
    norm = ops.sum(abs(x), axis, keepdims=True) if p == 1 else euclidean_norm(x, [axis])
    return x / ops.where(ops.equal(norm, 0), 1, norm)
