"""Activations, dropout and losses: short compositions of other ops."""

from __future__ import annotations

import math

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.sizes import Shape, product
from holdall.ops import reductions
from holdall.ops.creation import arange
from holdall.ops.indexing import take
from holdall.ops.normalization import class_losses
from holdall.ops.pointwise import UNIFORM, as_float, erf, exp, log, maximum, not_equal, sigmoid, square, tanh, where
from holdall.ops.tensor import Tensor, TensorLike, Variable, as_tensor, checked_number
from holdall.ops.views import reshape

IGNORED_LABEL = -100
KEY_STRIDE = 0x2545F4914F6CDD1D  # Odd and large, so that the row keys of different draws do not meet.

# Each draw takes the next key. In a graph that is an ordinary value, so a recomputed dropout repeats its mask.
RANDOM_KEY = Variable(0, name="random_key", trainable=False)


def key_of_seed(seed: int) -> int:
    """The first random key of a seed. Those of different seeds are far apart, since each draw takes the next."""
    if not hasattr(seed, "__index__") or seed < 0:
        raise InputError(f"a seed is an integer from 0 on, but got {seed!r}")
    return int(seed) * 0x9E3779B97F4A7C15 % 2**62


@plain_settings
def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit: x times its normal distribution function. `"tanh"` is GPT-2's approximation."""
    x = as_float(x)
    if approximate == "none":
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    raise InputError(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}")


def silu(x: TensorLike) -> Tensor:
    """The sigmoid linear unit: x * sigmoid(x)."""
    x = as_float(x)
    return x * sigmoid(x)


@plain_settings
def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, else x * negative_slope."""
    x = as_float(x)
    return where(x > 0, x, x * negative_slope)


def embedding(indices: TensorLike, weight: TensorLike) -> Tensor:
    """The rows of `weight` at `indices`."""
    return take(weight, indices, 0)


def keyed_uniform(shape: Shape, key: Tensor | Variable) -> Tensor:
    """Uniform random numbers from an int64 key. Each row has its own, so that no counter is as large as the result."""
    return reshape(UNIFORM(arange(product(shape[-1:])), _row_seeds((*shape[:-1], 1), key)), shape)


def _row_seeds(shape: Shape, key: Tensor | Variable) -> Tensor:
    return key * KEY_STRIDE + reshape(arange(product(shape)), shape)


def random_row_seeds(shape: Shape) -> Tensor:
    """The seeds that `random_uniform` would give its rows, for a kernel that draws for itself."""
    seeds = _row_seeds(shape, RANDOM_KEY)
    RANDOM_KEY.assign_add(1)
    return seeds


def random_uniform(shape: Shape, seed: int = 0) -> Tensor:
    """New random numbers in [0, 1), from the next key."""
    draws = keyed_uniform(shape, RANDOM_KEY + key_of_seed(seed) if seed else RANDOM_KEY)
    RANDOM_KEY.assign_add(1)
    return draws


def checked_probability(p: float) -> float:
    if not 0 <= checked_number("dropout: p", p) <= 1:
        raise InputError(f"dropout: p is a probability from 0 to 1, not {p}")
    return float(p)


@plain_settings
def dropout(x: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each entry with probability `p`, and scales the others to keep the mean."""
    x, p = as_float(x), checked_probability(p)
    if not training or p == 0:
        return x
    return dropped(x, p, random_uniform(x.shape))


def dropped(x: Tensor, p: float, draws: Tensor) -> Tensor:
    return where(draws >= p, x * (1 / (1 - p) if p < 1 else 0.0), 0)


def _checked_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


@plain_settings
def cross_entropy(
    logits: TensorLike, labels: TensorLike, *, ignore_index: int = IGNORED_LABEL, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of logits, with classes on the last axis, and integer labels. The mean of no labels is 0."""
    labels = as_tensor(labels)
    losses = class_losses(as_tensor(logits), labels, ignore_index)
    if _checked_reduction(reduction) == "mean":
        return reductions.sum(losses) / maximum(reductions.sum(not_equal(labels.astype("int64"), ignore_index)), 1)
    return losses if reduction == "none" else reductions.sum(losses)


@plain_settings
def mse_loss(x: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared difference of `x` and `target`: its mean, its sum, or each element's with `reduction="none"`."""
    losses = square(as_float(x) - target)
    if _checked_reduction(reduction) == "mean":
        return reductions.mean(losses)
    return losses if reduction == "none" else reductions.sum(losses)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x), with a second term that gives back what the sum with 1 rounded away."""
    total = 1 + x
    ordinary = (total > 0) & (total < 2.0**28)
    return log(total) - where(ordinary, total - 1 - x, 0) / where(ordinary, total, 1)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return where(x > 0, x, 0) + log1p(exp(where(x > 0, -x, x)))
