"""Floats that are kept as 16 bits: widening and rounding them, and the kernel calls that read them as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall import _native
from holdall.ir.encodings import ENCODINGS, HALF_BITS
from holdall.ir.layout import Layout
from holdall.ir.primitive import Backward, Gradients, KernelCall, Primitive
from holdall.ir.sizes import Dim, typical
from holdall.ir.types import FLOAT32, INT32, DType, ValueType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import BITWISE_AND, Bitcast, Cast, Mapped
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor

_INSTRUCTION_WORDS = 5
DROPPED = 1 << 16  # How many float32 numbers share the upper bits that bfloat16 keeps.


@dataclass(frozen=True)
class Widen(Mapped):
    """The float32 numbers that uint16 bits encode. A compiled run leaves that to each of their readers."""

    encoding: str

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(inputs[0].dtype == HALF_BITS and self.encoding in ENCODINGS, "needs the bits of halves", inputs)
        return [ValueType(FLOAT32, inputs[0].shape)]

    def gradient(self, back: Backward) -> Gradients:
        return []

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        return [2, *_instructions(self.encoding, 0, 1), 2]


def widened(bits: Tensor, encoding: str) -> Tensor:
    return apply(Widen(encoding), bits)


def rounded_at_random(x: Tensor, noise: Tensor) -> Tensor:
    """The bits of one of the two bfloat16 numbers around `x`, which is right on average.

    The low 16 bits of the int32 `noise` must be uniform. A number that bfloat16 holds stays as it is.
    """
    upper = BITWISE_AND(apply(Bitcast(INT32), x) + BITWISE_AND(noise, DROPPED - 1), -DROPPED)
    shifted = upper.astype(FLOAT32) * (1 / DROPPED)  # This is exact, and much faster than dividing integers.
    return shifted.astype(INT32).astype(HALF_BITS)


def _instructions(encoding: str, bits: int, first_result: int) -> list[Dim]:
    """The two instructions of the map kernel that widen the value `bits`."""
    widen = _native.MAP_OPS.index(f"from_{encoding}"), _native.DTYPES.index(FLOAT32.name), first_result, 0, 0
    return [*Cast(INT32).instruction(INT32, [bits]), *widen]


@dataclass(frozen=True)
class WideningMap(Mapped):
    """An elementwise primitive whose inputs have these `encodings`, or None. Lowering makes it."""

    inner: Mapped
    encodings: tuple[str | None, ...]

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        words: list[Dim] = []
        numbers, made = [*range(inputs)], inputs
        for index, encoding in enumerate(self.encodings):
            if encoding:
                words += _instructions(encoding, index, made)
                numbers[index], made = made + 1, made + 2
        first, *rest = self.inner.program(inputs, outputs)
        count, constant = typical(first), _native.MAP_OPS.index("constant")
        numbers += range(made, made + count)
        for start in range(0, count * _INSTRUCTION_WORDS, _INSTRUCTION_WORDS):
            op, dtype, *operands = rest[start : start + _INSTRUCTION_WORDS]
            words += op, dtype, *(operands if op == constant else [numbers[typical(each)] for each in operands])
        return [count + made - inputs, *words, *(numbers[typical(x)] for x in rest[count * _INSTRUCTION_WORDS :])]


@dataclass(frozen=True)
class WideningMatmul(Matmul):
    """A product whose right factor has this `encoding`. Lowering makes it."""

    encoding: str

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        call = super().call(inputs, outputs)
        return call._replace(attrs=[*call.attrs, ENCODINGS.index(self.encoding)])


def widening(
    primitive: Primitive, encodings: tuple[str | None, ...], outputs: Sequence[DType]
) -> tuple[Primitive, Sequence[int]]:
    """The primitive in the form that reads as many encoded inputs as it can, and which inputs those are."""
    if isinstance(primitive, Matmul) and (encoding := encodings[1]):
        return WideningMatmul(primitive.batch, primitive.rows, primitive.terms, encoding, relu=primitive.relu), [1]
    if isinstance(primitive, Mapped):
        longer = WideningMap(primitive, encodings)
        if typical(longer.program(len(encodings), outputs)[0]) <= _native.MAX_MAP_INSTRUCTIONS:
            return longer, range(len(encodings))
    return primitive, []
