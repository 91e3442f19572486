"""Kernel calls that read 16-bit floats as they are stored, and widen them in registers. No bit changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall import _native
from holdall.ir.encodings import ENCODINGS
from holdall.ir.layout import Layout
from holdall.ir.primitive import KernelCall, Primitive
from holdall.ir.sizes import Dim, typical
from holdall.ir.types import FLOAT32, INT32, DType
from holdall.ops.pointwise import Cast, Mapped
from holdall.ops.products import Matmul

_INSTRUCTION_WORDS = 5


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
