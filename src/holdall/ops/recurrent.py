"""Layers that keep a state of a fixed size in place of keys and values: the gated delta rule and short convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, same_shape
from holdall.ir.sizes import Dim, product
from holdall.ir.types import FLOAT32, ValueType
from holdall.ops import reductions
from holdall.ops.creation import grads_or_zeros, scalar
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.pointwise import add_n, exp
from holdall.ops.slicing import Slice, pad_constant, stack
from holdall.ops.tensor import Tensor

MOST_FEATURES, MOST_TAPS = 1 << 16, 256

# The operands of the delta rule, by kind: like the keys, like the values, a number for each head, and a state.
_LABELS: dict[str, Labels] = {
    "k": ("batch", "positions", "heads", WHOLE),
    "v": ("batch", "positions", "heads", WHOLE, WHOLE),
    "n": ("batch", "positions", "heads", WHOLE),
    "s": ("batch", "heads", WHOLE, WHOLE, WHOLE),
}


def _is_count(size: Dim, most: int) -> bool:
    return isinstance(size, int) and 0 < size <= most


@dataclass(frozen=True)
class _DeltaPrimitive(Primitive):
    """`kinds` has a key of `_LABELS` for each input, a space, and one for each output."""

    kinds = ""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        given, written = self.kinds.split()
        fits = len(inputs) == len(given) and all(x.dtype == FLOAT32 for x in inputs)
        self.require(fits and [x.rank for x in inputs[1:3]] == [4, 5], "needs float32 keys and values", inputs)
        keys, values = inputs[1].shape, (*inputs[1].shape[:3], *inputs[2].shape[3:])
        state = (keys[0], keys[2], values[3], keys[3], values[4])
        shapes = {"k": keys, "v": values, "n": values[:4], "s": state}
        fits = all(same_shape(x.shape, shapes[kind]) for x, kind in zip(inputs, given, strict=True))
        self.require(fits and all(_is_count(x, MOST_FEATURES) for x in state[1:]), "the sizes must agree", inputs)
        return [ValueType(FLOAT32, shapes[kind]) for kind in written]

    def accepts(self, index: int, layout: Layout) -> bool:
        return self.kinds[index] in "ns" or layout.has_dense_rows

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        """Heads lie as those of the values do, so that joining them again moves no data."""
        heads = [axis for axis in inputs[2].order() if axis in (2, 3)]
        orders = {"v": [0, 1, *heads, 4], "n": [0, 1, *heads]}
        return [Layout.dense(y, orders.get(kind)) for y, kind in zip(outputs, self.kinds.split()[1], strict=True)]

    def _call(self, inputs: Sequence[Layout], outputs: Sequence[Layout], work: int, whole: str = "") -> KernelCall:
        axes = [[WHOLE if x == whole else x for x in _LABELS[kind]] for kind in self.kinds.replace(" ", "")]
        flops = work * product(inputs[2].shape) * inputs[1].shape[3]
        return KernelCall(self.name, inputs, outputs, (), axes, flops=flops)


class DeltaRule(_DeltaPrimitive):
    """Gated DeltaNet's linear attention, which `step` defines. No bit of it shows where a text was cut.

    It takes queries and keys [batch, positions, heads, depth], values [batch, positions, heads, sharers, width], the
    logarithm of a decay and a rate of writing for each of their rows, and the first state
    [batch, heads, sharers, depth, width]. It gives the last state, what the queries read, and for the gradient each
    value's error. The planner can cut the positions into chunks, each of which goes on from the state before it.
    """

    kinds = "kkvnns svv"

    @staticmethod
    def step(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, state: Tensor) -> list[Tensor]:
        """The results for one position, in plain ops."""
        query, key, state = query[:, :, None, None], key[:, :, None, None], state * exp(decay)[..., None, None]
        error = value - (key @ state)[..., 0, :]
        state = state + key[..., 0, :, None] * (error * rate[..., None])[..., None, :]
        return [state, (query @ state)[..., 0, :], error]

    def gradient(self, back: Backward) -> Gradients:
        if back.grads[2] is not None:
            return super().gradient(back)
        (query, key, _, *others), (to_last, to_read, _) = back.inputs, grads_or_zeros(back)
        return apply_all(DeltaRuleGrad(), query, key, back.outputs[2], *others, to_read, to_last)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self._call(inputs, outputs, work=8)


class DeltaRuleGrad(_DeltaPrimitive):
    """The gradients of all the inputs of `DeltaRule`. It goes through the positions both ways, so only heads are cut.

    It takes those inputs with the errors for the values, and the gradients of what was read and of the last state.
    """

    kinds = "kkvnnsvs kkvnns"

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self._call(inputs, outputs, work=24, whole="positions")


@dataclass(frozen=True)
class ShortConv(Primitive):
    """Convolves each channel of [batch, positions, channels] with its row of [channels, taps], after zeros.

    The last tap is for a position's own number, and the others for those before it, or `backwards` for those after it.
    """

    backwards: bool = False

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        x, weight = inputs
        fits = x.dtype == weight.dtype == FLOAT32 and (x.rank, weight.rank) == (3, 2)
        fits = fits and same_shape(x.shape[2:], weight.shape[:1]) and _is_count(weight.shape[1], MOST_TAPS)
        self.require(fits, f"needs float32 channels, with up to {MOST_TAPS} taps for each", inputs)
        return [x]

    def _shifted(self, x: Tensor, weight: Tensor) -> list[Tensor]:
        """For each tap, what it meets at each position."""
        reach = len(weight.T) - 1
        padded = pad_constant(x, 1, *((0, reach) if self.backwards else (reach, 0)), scalar(0, x.dtype))
        starts = range(reach + 1)[:: -1 if self.backwards else 1]
        return [apply(Slice(1, start, x.shape[1], 1), padded) for start in starts]

    def spelt_out(self, x: Tensor, weight: Tensor) -> Tensor:
        """The result in plain ops."""
        return add_n([part * weight[:, tap] for tap, part in enumerate(self._shifted(x, weight))])

    def gradient(self, back: Backward) -> Gradients:
        x, weight = back.inputs
        return back.each(
            lambda: apply(replace(self, backwards=not self.backwards), back.grad, weight),
            lambda: stack([reductions.sum(back.grad * part, (0, 1)) for part in self._shifted(x, weight)], 1),
        )

    def accepts(self, index: int, layout: Layout) -> bool:
        return index == 1 or layout.has_dense_rows

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        rows, flops = ("batch", WHOLE, "channels"), 2 * product(inputs[0].shape) * inputs[1].shape[1]
        axes = [rows, ("channels", WHOLE), rows]
        return KernelCall(self.name, inputs, outputs, [int(self.backwards)], axes, flops=flops)
