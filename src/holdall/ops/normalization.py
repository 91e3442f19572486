"""Primitives that rescale whole rows: norms, softmax, and the statistics of cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall import _native
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout
from holdall.ir.primitive import Backward, Gradients, KernelCall, Primitive, real, same_shape
from holdall.ir.sizes import Dim, product
from holdall.ir.types import INT32, INT64, ValueType, show_shape
from holdall.ops import reductions
from holdall.ops.creation import Iota
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.pointwise import add_n, as_float, equal, exp, isinf, log, sqrt, where
from holdall.ops.reductions import Axes, along_rows, mean
from holdall.ops.tensor import Tensor, TensorLike, as_shape, as_tensor, checked_axis, checked_number
from holdall.ops.views import moveaxis, reshape, squeeze, stop_gradient

RMS_EPS = 2.0**-23  # PyTorch's default for float32.


@dataclass(frozen=True)
class Normalize(Primitive):
    """Rows of the last axis at unit variance (unit mean square, if not `centered`), and the factor applied to each."""

    eps: float
    centered: bool

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        return [inputs[0], ValueType(inputs[0].dtype, (*inputs[0].shape[:-1], 1))]

    def gradient(self, back: Backward) -> Gradients:
        (grad, factor_grad), (y, factor) = back.grads, back.outputs
        parts = []
        if grad is not None:
            rest = grad - y * mean(grad * y, -1, keepdims=True)
            parts.append((rest - mean(grad, -1, keepdims=True) if self.centered else rest) * factor)
        if factor_grad is not None:
            parts.append(y * (-factor_grad * factor * factor / y.shape[-1]))
        return [add_n(parts)]

    def overwrites(self, output: int, index: int) -> bool:
        return output == 0

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("normalize", inputs, outputs, real(self.eps), self.centered, work=5)


@dataclass(frozen=True)
class Softmax(Primitive):
    """The softmax along the last axis."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        return list(inputs)

    def gradient(self, back: Backward) -> Gradients:
        return [softmax_gradient(back.grad, back.outputs[0])]

    def overwrites(self, output: int, index: int) -> bool:
        return True

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("softmax", inputs, outputs, work=5)


@dataclass(frozen=True)
class SoftmaxStats(Primitive):
    """Each row's maximum, sum of exp(logit - maximum) and label's logit, from logits, labels and the class numbers.

    It can resume over pieces of the classes, and its gradient is pointwise, so the logits need never exist whole.
    The maximum counts as a constant, which is exact for `log(sum) + maximum`.
    """

    checks_data = True
    ignored: int

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(inputs[0].dtype, inputs[0].shape[:-1])] * 3

    def gradient(self, back: Backward) -> Gradients:
        (logits, labels, classes), (_, sum_grad, picked_grad) = back.inputs, back.grads
        parts = []
        if sum_grad is not None:
            parts.append(exp(logits - stop_gradient(back.outputs[0])[..., None]) * sum_grad[..., None])
        if picked_grad is not None:
            parts.append(where(equal(classes, labels.astype(INT32)[..., None]), picked_grad[..., None], 0))
        return [add_n(parts)] if parts else []

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        shape = inputs[0].shape
        rows = range(len(shape) - 1)
        axes = [[*rows, "class"], rows, ["class"], rows, rows, rows]
        attrs = [shape[-1], self.ignored]
        return KernelCall("softmax_stats", inputs, outputs, attrs, axes, _native.SUM_BLOCK, product(shape) * 4)


@dataclass(frozen=True)
class RequireFinite(Primitive):
    """Passes its input on, or stops the run before any weight changes."""

    checks_data = True

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        return list(inputs)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return KernelCall("require_finite", inputs, outputs)


def require_finite(x: Tensor) -> Tensor:
    return apply(RequireFinite(), x)


def normalize(x: Tensor, axes: int, eps: float, centered: bool) -> list[Tensor]:
    """Normalizes the last `axes` axes together, and gives the result and each group's factor."""
    leading = x.shape[: x.ndim - axes]
    y, factor = apply_all(Normalize(eps, centered), reshape(x, (*leading, product(x.shape[len(leading) :]))))
    return [reshape(y, x.shape), reshape(factor, leading + (1,) * axes)]


def _norm(x: TensorLike, normalized_shape: Dim | Sequence[Dim], eps: float, centered: bool) -> Tensor:
    x, shape = as_tensor(x), as_shape(normalized_shape)
    if not shape or not same_shape(x.shape[-len(shape) :], shape):
        raise InputError(f"{x.type} does not end in the normalized shape {show_shape(shape)}")
    return normalize(x, len(shape), checked_number("eps", eps), centered)[0]


@plain_settings
def layer_norm(
    x: TensorLike,
    normalized_shape: Dim | Sequence[Dim],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes the trailing `normalized_shape` to zero mean and unit variance, then scales and shifts."""
    y = _norm(x, normalized_shape, eps, centered=True)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@plain_settings
def rms_norm(
    x: TensorLike, normalized_shape: Dim | Sequence[Dim], weight: TensorLike | None = None, eps: float | None = RMS_EPS
) -> Tensor:
    """Normalizes the trailing `normalized_shape` to unit mean square, then scales."""
    y = _norm(x, normalized_shape, RMS_EPS if eps is None else eps, centered=False)
    return y if weight is None else y * weight


def batch_normalized(
    x: Tensor,
    axis: int,
    statistics: tuple[TensorLike, TensorLike] | None,
    weight: TensorLike | None,
    bias: TensorLike | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Batch normalization's result, and each channel's mean and biased variance: the given ones, or the batch's."""
    axis = checked_axis(axis, x.ndim)
    others = [each for each in range(x.ndim) if each != axis]

    def by_channel(numbers: TensorLike) -> Tensor:
        return reshape(numbers, (-1, *[1] * (x.ndim - 1 - axis)))

    average = as_tensor(statistics[0]) if statistics else mean(x, others)
    centered = x - by_channel(average)
    variance = as_tensor(statistics[1]) if statistics else mean(centered * centered, others)
    scaled = centered * by_channel((1 if weight is None else weight) / sqrt(variance + eps))
    return scaled if bias is None else scaled + by_channel(bias), average, variance


def running_statistics(
    x: Tensor, running: Sequence[Tensor], found: Sequence[Tensor], momentum: float, way_out: str
) -> list[Tensor]:
    """A batch norm's running mean and variance, moved towards the ones that `batch_normalized` has found in `x`."""
    count = product(x.shape[:1] + x.shape[2:])
    if count in (0, 1):
        raise InputError(f"a batch norm cannot train on fewer than 2 values a channel, as in {x.type}; {way_out}")
    unbiased = found[1] * count / (count - 1)
    return [old + (new - old) * momentum for old, new in zip(running, (found[0], unbiased), strict=True)]


@plain_settings
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    return moveaxis(apply(Softmax(), moveaxis(as_float(x), axis, -1)), -1, axis)


def softmax_gradient(grad: Tensor, y: Tensor) -> Tensor:
    return y * (grad - reductions.sum(grad * y, -1, keepdims=True))


def _shift(x: Tensor, axis: Axes) -> Tensor:
    """The maximum, which keeps exponentials in range and cancels in the result."""
    largest = stop_gradient(reductions.reduce("max", x, axis, keepdims=True))
    return where(isinf(largest), 0, largest)


@plain_settings
def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    x = as_float(x)
    shift = _shift(x, axis)
    result = log(reductions.sum(exp(x - shift), axis, keepdims=True)) + shift
    return result if keepdims else squeeze(result, range(x.ndim) if axis is None else axis)


@plain_settings
def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of softmax, without overflow."""
    x = as_float(x)
    shifted = x - _shift(x, axis)
    return shifted - log(reductions.sum(exp(shifted), axis, keepdims=True))


def label_statistics(logits: Tensor, labels: Tensor, ignored: int) -> list[Tensor]:
    """The results of `SoftmaxStats`. A label that is neither a class nor `ignored` stops the run."""
    if logits.dtype.kind != "f" or labels.dtype.kind not in "iub":
        raise InputError(f"cross_entropy needs float logits and integer labels, but got {logits.type}, {labels.type}")
    if not hasattr(ignored, "__index__") or not -(2**63) <= ignored < 2**63:
        raise InputError(f"ignore_index is an integer of 64 bits, but got {ignored!r}")
    if logits.ndim == 0 or not same_shape(logits.shape[:-1], labels.shape):
        raise InputError(
            f"cross_entropy: logits of {logits.type} need labels of shape {show_shape(logits.shape[:-1])}, "
            f"but got {show_shape(labels.shape)}"
        )
    return apply_all(SoftmaxStats(ignored), logits, labels.astype(INT64), apply(Iota(logits.shape[-1], INT32)))


def class_losses(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """The cross-entropy of each row, and 0 where the label is `ignored`."""
    largest, total, picked = label_statistics(logits, labels, ignored)
    return where(equal(labels.astype(INT64), ignored), 0, log(total) + (stop_gradient(largest) - picked))
