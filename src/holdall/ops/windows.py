"""Convolution and pooling. Shapes are [batch, channels, height, width]; results are stored channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, TypeAlias

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout
from holdall.ir.primitive import CHANNELS_LAST, WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, real
from holdall.ir.sizes import Dim, Shape, at_least, larger, must_equal, product
from holdall.ir.types import ValueType
from holdall.ops.creation import full, zeros, zeros_like
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import equal, where
from holdall.ops.products import Bilinear
from holdall.ops.slicing import Slice, embed
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, promoted
from holdall.ops.views import reshape

Pair: TypeAlias = int | Sequence[int]
MAX_EXTENT = 2**24  # For strides, dilations and padding, so that no position overflows.


@dataclass(frozen=True)
class Window:
    """How a kernel slides. Each field has an entry for height and for width."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    def __post_init__(self) -> None:
        steps, pads = self.strides + self.dilations, self.before + self.after
        if (
            {len(self.strides), len(self.dilations), len(self.before), len(self.after)} != {2}
            or not all(1 <= step < MAX_EXTENT for step in steps)
            or not all(at_least(pad, 0) and at_least(MAX_EXTENT, pad) for pad in pads)
        ):
            raise InputError(f"strides and dilations must be positive pairs, and padding not negative, but got {self}")

    def positions(self, image: Shape, kernel: Shape) -> Shape:
        sides = zip(image, kernel, self.strides, self.dilations, self.before, self.after, strict=True)
        counts = tuple((size + lo + hi - (taps - 1) * rate - 1) // step + 1 for size, taps, step, rate, lo, hi in sides)
        if not all(at_least(count, 1) for count in counts + kernel):
            raise InputError(f"a window of {kernel} does not fit an image of {image}")
        return counts

    def padded_to_same(self, image: Shape, kernel: Shape) -> Window:
        """The window padded to give a position for each stride of the image. An odd pixel goes after it."""
        totals = [
            larger((size - 1) // step * step + (taps - 1) * rate + 1 - size, 0) if step > 1 else (taps - 1) * rate
            for size, taps, step, rate in zip(image, kernel, self.strides, self.dilations, strict=True)
        ]
        return replace(self, before=tuple(n // 2 for n in totals), after=tuple(n - n // 2 for n in totals))

    def rounded_up(self, image: Shape, kernel: Shape) -> Window:
        """The window padded so that a last, partial position counts, unless it would start beyond the image."""
        afters = []
        sides = image, kernel, self.strides, self.dilations, self.before, self.after
        for size, taps, step, rate, before, after in zip(*sides, strict=True):
            span = (taps - 1) * rate + 1
            last_start = (size + before + after - span + step - 1) // step * step
            if at_least(last_start, size + before):
                last_start -= step
            afters.append(larger(last_start + span - size - before, after))
        return replace(self, after=tuple(afters))

    @property
    def attrs(self) -> Shape:
        return (*self.strides, *self.before, *self.dilations)


def _image(channels: str | None) -> Labels:
    return ["batch", channels, WHOLE, WHOLE]


@dataclass(frozen=True)
class _Convolution(Bilinear):
    window: Window
    groups: int

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], CHANNELS_LAST)]

    def _call(
        self, inputs: Sequence[Layout], outputs: Sequence[Layout], axes: Sequence[Labels], y: Layout, weight: Layout
    ) -> KernelCall:
        attrs = [*self.window.attrs, self.groups, int(self.relu)]
        flops = 2 * product(y.shape) * product(weight.shape[1:])
        return KernelCall(self.name, inputs, outputs, attrs, axes, flops=flops)

    @property
    def _channels(self) -> str | None:
        """The label of the channels that the kernel produces. With groups, a cut would change the input too."""
        return "channels" if self.groups == 1 else WHOLE

    def _forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return apply(Conv(self.window, self.groups), x, weight)

    def _to_input(self, grad: Tensor, weight: Tensor, x_shape: Shape) -> Tensor:
        return apply(ConvInputGrad(self.window, self.groups, x_shape), grad, weight)

    def _to_weight(self, x: Tensor, grad: Tensor, weight_shape: Shape) -> Tensor:
        return apply(ConvWeightGrad(self.window, self.groups, weight_shape), x, grad)


@dataclass(frozen=True)
class Conv(_Convolution):
    """A convolution. With a `ceiling`, its `relu` stands for `clip(x, 0, ceiling)`."""

    ceiling: float | None = field(default=None, kw_only=True, repr=False)

    @property
    def unclipped(self) -> Conv:
        return replace(self, relu=False, ceiling=None)

    def gradient(self, back: Backward) -> Gradients:
        if self.ceiling is None:
            return super().gradient(back)
        total = apply(self.unclipped, *back.inputs)  # A result on a bound does not tell whether it was clipped.
        grad = where((total < 0) | (total > self.ceiling), 0, back.grad)
        return self.unclipped.gradient(replace(back, grads=[grad]))

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        x, weight = inputs[0].shape, inputs[1].shape
        self.require(len(x) == len(weight) == 4, "needs an image and a weight of 4 dimensions", inputs)
        fits = self.groups > 0 and must_equal(x[1], weight[1] * self.groups)
        fits = fits and must_equal(weight[0] // self.groups * self.groups, weight[0])
        self.require(fits, f"the channels must agree, in {self.groups} group(s)", inputs)
        return [ValueType(inputs[0].dtype, (x[0], weight[0], *self.window.positions(x[2:], weight[2:])))]

    def factor_gradient(self, index: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._to_input(grad, b, a.shape) if index == 0 else self._to_weight(a, grad, b.shape)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        axes = [_image(WHOLE), [self._channels, WHOLE, WHOLE, WHOLE], *[_image(self._channels)] * (len(inputs) - 1)]
        call = self._call(inputs, outputs, axes, outputs[0], inputs[1])
        return call if self.ceiling is None else call._replace(attrs=[*call.attrs, real(self.ceiling)])


@dataclass(frozen=True)
class ConvInputGrad(_Convolution):
    shape: Shape

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(inputs[0].dtype, self.shape)]

    def factor_gradient(self, index: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._forward(grad, b) if index == 0 else self._to_weight(grad, a, b.shape)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        axes = [_image(WHOLE), [WHOLE, self._channels, WHOLE, WHOLE], *[_image(self._channels)] * (len(inputs) - 1)]
        return self._call(inputs, outputs, axes, inputs[0], inputs[1])


@dataclass(frozen=True)
class ConvWeightGrad(_Convolution):
    max_addends: ClassVar[int] = 0
    shape: Shape

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(inputs[0].dtype, self.shape)]

    def factor_gradient(self, index: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._to_input(b, grad, a.shape) if index == 0 else self._forward(a, grad)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        axes = [_image(WHOLE), _image(self._channels), [self._channels, WHOLE, WHOLE, WHOLE]]
        return self._call(inputs, outputs, axes, inputs[1], outputs[0])


@dataclass(frozen=True)
class _Pooling(Primitive):
    """The attributes of pooling and its gradient. Taps outside the image are left out."""

    kind: Literal["max", "sum"]
    kernel: tuple[int, ...]
    window: Window

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], CHANNELS_LAST)]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        attrs = [("max", "sum").index(self.kind), *self.kernel, *self.window.attrs]
        flops = product(inputs[0].shape[:2] + self.window.positions(inputs[0].shape[2:], self.kernel) + self.kernel)
        return KernelCall(self.name, inputs, outputs, attrs, [_image("channels")] * (len(inputs) + 1), flops=flops)


class Pool(_Pooling):
    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        dtype, shape = inputs[0]
        self.require(len(shape) == 4 and len(self.kernel) == 2, "needs an image of 4 dimensions", inputs)
        return [ValueType(dtype, shape[:2] + self.window.positions(shape[2:], self.kernel))]

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        slides_along_planes = inputs[0].strides[3] == 1 == self.window.strides[1]
        return [Layout.dense(outputs[0])] if slides_along_planes else super().place(inputs, outputs)

    def gradient(self, back: Backward) -> Gradients:
        x = back.inputs[0]
        unread = zeros(x.shape, x.dtype)  # A sum's gradient needs only the shape, so the image need not be kept.
        return [apply(PoolGrad(self.kind, self.kernel, self.window), x if self.kind == "max" else unread, back.grad)]


class PoolGrad(_Pooling):
    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [inputs[0]]

    def gradient(self, back: Backward) -> Gradients:
        pool = Pool(self.kind, self.kernel, self.window)
        if self.kind == "sum":
            return back.each(None, lambda: apply(pool, back.grad))
        return back.each(None, lambda: self._at_largest(back.grad, back.inputs[0], apply(pool, back.inputs[0])))

    def _at_largest(self, image: Tensor, x: Tensor, largest: Tensor) -> Tensor:
        """For each window, the entry of `image` at the place where `x` is first largest."""
        taps = zip(*(self._taps(each, largest.shape) for each in (image, x, full(x.shape, True))), strict=True)
        chosen = zeros_like(largest)
        for entry, candidate, inside in reversed(list(taps)):
            chosen = where(inside & equal(candidate, largest), entry, chosen)
        return chosen

    def _taps(self, image: Tensor, pooled: Shape) -> list[Tensor]:
        """What each tap of the kernel sees, in row-major order. Padding reads as zero."""
        taps, window = [image], self.window
        for side, axis in enumerate((2, 3)):
            padded = window.before[side] + image.shape[axis] + window.after[side]
            starts = [tap * window.dilations[side] for tap in range(self.kernel[side])]
            taps = [
                apply(Slice(axis, start, pooled[axis], window.strides[side]), each)
                for each in [embed(tap, axis, window.before[side], 1, padded) for tap in taps]
                for start in starts
            ]
        return taps


def pair(value: Pair) -> tuple[int, ...]:
    sides = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2 or not all(hasattr(side, "__index__") for side in sides):
        raise InputError(f"a kernel size, stride, padding or dilation is an integer or a pair, but got {value!r}")
    return tuple(map(int, sides))


def _window(stride: Pair, padding: Pair, dilation: Pair) -> Window:
    return Window(pair(stride), pair(dilation), pair(padding), pair(padding))


def convolve(x: Tensor, weight: Tensor, bias: TensorLike | None, window: Window, groups: int) -> Tensor:
    result = apply(Conv(window, groups), x, weight)
    return result if bias is None else result + reshape(bias, (weight.shape[0], 1, 1))


@plain_settings
def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves [batch, channels, height, width] with a weight of [outputs, channels / groups, height, width]."""
    x, weight = promoted(x, weight)
    return convolve(x, weight, bias, _window(stride, padding, dilation), groups)


@plain_settings
def max_pool2d(
    x: TensorLike, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """The largest entry of each window."""
    return apply(Pool("max", pair(kernel_size), _window(stride or kernel_size, padding, dilation)), as_tensor(x))


@plain_settings
def avg_pool2d(x: TensorLike, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The mean of each window. Padding counts as zeros."""
    kernel = pair(kernel_size)
    taps: Dim = product(kernel)
    return apply(Pool("sum", kernel, _window(stride or kernel_size, padding, 1)), as_tensor(x)) / taps
