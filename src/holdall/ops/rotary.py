"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdall.base.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Primitive, broadcast_shapes, same_shape
from holdall.ir.sizes import Dim, at_least, must_equal, product
from holdall.ir.types import ValueType
from holdall.ops import reductions
from holdall.ops.interpreter import apply
from holdall.ops.slicing import concatenate, split, stack
from holdall.ops.tensor import Tensor, promoted
from holdall.ops.views import broadcast_to, unbroadcast


@dataclass(frozen=True)
class Rotate(Primitive):
    """Turns pairs of features of [batch, heads, positions, features] by a cosine and sine of [batch, positions, pairs].

    The angles' first two axes broadcast. Pair i is (2i, 2i + 1) if `interleaved`, and otherwise (i, i + pairs).
    """

    interleaved: bool
    backwards: bool = False

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        x, cos, sin = (each.shape for each in inputs)
        self.require(len(x) == 4 and len(cos) == 3 and same_shape(cos, sin), "needs 4 axes and equal angles", inputs)
        fits = same_shape(broadcast_shapes(self.name, [x[::2], cos[:2]]), x[::2]) and at_least(x[3], 2 * cos[2])
        self.require(fits, "needs angles for its batch and positions, and two features for each", inputs)
        return [inputs[0]]

    def _pairs(self, x: Tensor, pairs: Dim) -> Sequence[Tensor]:
        leading = x[..., : 2 * pairs]
        return (leading[..., ::2], leading[..., 1::2]) if self.interleaved else split(leading, 2, -1)

    def spelt_out(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The result in plain ops."""
        width, (a, b) = 2 * cos.shape[2], self._pairs(x, cos.shape[2])
        cos, sin = cos[:, None], (-sin if self.backwards else sin)[:, None]
        pairs = stack([a * cos - b * sin, a * sin + b * cos], -1 if self.interleaved else -2)
        turned = pairs.reshape(*x.shape[:3], width)
        return turned if width == x.shape[3] else concatenate([turned, x[..., width:]], -1)

    def gradient(self, back: Backward) -> Gradients:
        x, cos, sin = back.inputs

        def of_angles(for_sine: bool) -> Tensor:
            (a, b), (to_a, to_b) = (self._pairs(each, cos.shape[2]) for each in (x, back.grad))
            total = reductions.sum(to_b * a - to_a * b if for_sine else to_a * a + to_b * b, 1)
            return unbroadcast(-total if for_sine and self.backwards else total, cos.shape)

        return back.each(
            lambda: apply(replace(self, backwards=not self.backwards), back.grad, cos, sin),
            lambda: of_angles(for_sine=False),
            lambda: of_angles(for_sine=True),
        )

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], _features_last(inputs[0]))]

    def overwrites(self, output: int, index: int) -> bool:
        return index == 0

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        x, *angles = inputs
        order, shape = _features_last(outputs[0]), (*x.shape[:3], angles[0].shape[2])
        angles = [each._replace(shape=shape, strides=(each.strides[0], 0, *each.strides[1:])) for each in angles]
        *given, y = (each.transpose(order) for each in (x, *angles, *outputs))
        attrs, axes = [int(self.interleaved), int(self.backwards)], [[0, 1, 2, WHOLE]] * 4
        return KernelCall(self.name, given, [y], attrs, axes, flops=3 * product(x.shape))


def _features_last(layout: Layout) -> list[int]:
    return [*(axis for axis in layout.order() if axis != 3), 3]


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, width: Dim, interleaved: int = False) -> Tensor:
    """Rotates the first `width` features of each head in pairs, by angles of [batch, positions, pairs]."""
    if not (at_least(heads.shape[-1], width) and must_equal(width // 2 * 2, width)):
        raise InputError(f"cannot rotate {width} features of {heads.type} in pairs")
    angles = [broadcast_to(each[:, :, : width // 2], (*each.shape[:2], width // 2)) for each in (cos, sin)]
    return apply(Rotate(bool(interleaved)), *promoted(heads, *angles))
