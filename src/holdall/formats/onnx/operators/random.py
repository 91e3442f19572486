"""Random operators. Each run has new numbers. A seed chooses the series, which is not that of any other runtime."""

from __future__ import annotations

import math
from collections.abc import Callable

from holdall import ops
from holdall.formats.onnx.operators.table import Ints, numbers, operator
from holdall.formats.onnx.schema import TYPE_CODES, dtype_of, pb
from holdall.ir.primitive import real
from holdall.ir.sizes import Shape
from holdall.ops.functional import checked_probability, dropped, random_uniform
from holdall.ops.tensor import Tensor, as_tensor


def _uniform(shape: Shape, seed: float) -> Tensor:
    bits = real(seed) % 2**64
    return random_uniform(shape, bits ^ bits >> 32)


@operator("RandomUniform")
def uniform(*, shape: Ints, dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float = 0.0) -> Tensor:
    return _uniform(shape, seed).astype(dtype_of(dtype)) * (high - low) + low


@operator("RandomNormal")
def normal(*, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0) -> Tensor:
    """Samples normal numbers by the Box-Muller transform."""
    radius, angle = ops.sqrt(-2 * ops.log(1 - _uniform(shape, seed))), _uniform(shape, seed) * math.tau
    return (radius * ops.cos(angle)).astype(dtype_of(dtype)) * scale + mean


@operator("RandomUniformLike")
def uniform_like(x: Tensor, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float = 0.0) -> Tensor:
    return _like(uniform, x, dtype, high=high, low=low, seed=seed)


@operator("RandomNormalLike")
def normal_like(x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0) -> Tensor:
    return _like(normal, x, dtype, mean=mean, scale=scale, seed=seed)


def _like(sample: Callable[..., Tensor], x: Tensor, dtype: int, **settings: float) -> Tensor:
    return sample(shape=x.shape, dtype=dtype or TYPE_CODES[x.dtype], **settings)


@operator("Bernoulli")
def bernoulli(chances: Tensor, *, dtype: int = 0, seed: float = 0.0) -> Tensor:
    return (_uniform(chances.shape, seed) < chances).astype(dtype_of(dtype) if dtype else chances.dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: int = pb.TensorProto.INT32, sample_size: int = 1, seed: float = 0.0
) -> Tensor:
    bounds = ops.cumsum(ops.softmax(logits), -1)[:, None]
    samples = _uniform((logits.shape[0], sample_size, 1), seed) * bounds[..., -1:]
    return ops.sum(bounds[..., :-1] <= samples, -1).astype(dtype_of(dtype))


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Tensor | float | None = None, training: Tensor | None = None, *, seed: int = 0, opset: int
) -> list[Tensor]:
    if training is None or not numbers(training)[0]:
        return [x, ops.ones(x.shape, "bool" if opset >= 10 else x.dtype)]
    p, samples = checked_probability(0.5 if ratio is None else numbers(as_tensor(ratio))[0]), _uniform(x.shape, seed)
    return [dropped(x, p, samples), samples >= p]
