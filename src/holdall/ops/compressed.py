"""Numbers stored as integer codes, and the products that read them as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from holdall import _native
from holdall.base.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, same_shape
from holdall.ir.sizes import Dim, must_equal, product, typical
from holdall.ir.types import FLOAT32, INT32, INT64, ValueType
from holdall.ops.blocks import GROUP_TERMS, NIBBLES
from holdall.ops.creation import arange, scalar
from holdall.ops.indexing import take
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import DIVIDE, floor
from holdall.ops.slicing import stack
from holdall.ops.tensor import Tensor
from holdall.ops.views import reshape

CODINGS = ("int8", "uint8", "uint4")  # In the order of native/kernels/coded_matmul.cpp.
BYTES = (np.dtype("int8"), np.dtype("uint8"))
_CODE_TYPES = dict(zip(CODINGS, map(np.dtype, ("int8", "uint8", "uint8")), strict=True))


def dequantized(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (codes.astype(FLOAT32) - zeros.astype(FLOAT32)) * scales


def nibbles(packed: Tensor) -> Tensor:
    """The halves of each byte, the low one first, as floats along a last axis that is twice as long."""
    whole = packed.astype(FLOAT32)
    high = floor(whole * (1 / 16))
    return reshape(stack([whole - high * 16, high], -1), (*packed.shape[:-1], 2 * packed.shape[-1]))


class _RowsByMatrix(Primitive):
    """A product of [rows..., terms] and a matrix."""

    def result_shape(self, inputs: Sequence[ValueType], terms_per_row: int = 1) -> tuple[Dim, ...]:
        a, b = inputs[0].shape, inputs[1].shape
        fits = len(a) > 0 and len(b) == 2 and must_equal((a[-1] + terms_per_row - 1) // terms_per_row, b[0])
        self.require(fits, "the inner sizes must agree", inputs)
        return (*a[:-1], b[1])

    def accepts(self, index: int, layout: Layout) -> bool:
        return index > 0 or layout.merge(layout.rank - 1, 1) is not None

    def product_call(
        self, kernel: str, inputs: Sequence[Layout], output: Layout, attrs: Sequence[Dim], others: Sequence[Labels]
    ) -> KernelCall:
        a, result = (layout.merge(layout.rank - 1, 1) for layout in (inputs[0], output))
        assert a and result
        axes = [("m", WHOLE), (WHOLE, "n"), *others, "mn"]
        return KernelCall(kernel, [a, *inputs[1:]], [result], attrs, axes, flops=2 * product(result.shape) * a.shape[1])


@dataclass(frozen=True)
class IntegerMatmul(_RowsByMatrix):
    """The exact product of 8-bit factors, with one zero point for the first and one for each column of the second."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        shape = self.result_shape(inputs)
        a, b, a_zero, b_zeros = inputs
        self.require(a.dtype in BYTES and b.dtype in BYTES, "needs 8-bit factors", inputs)
        self.require((a_zero, b_zeros) == ((INT32, ()), (INT32, shape[-1:])), "needs int32 zero points", inputs)
        return [ValueType(INT32, shape)]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self.product_call("integer_matmul", inputs, outputs[0], (), [(), "n"])


def wide_integer_product(a: Tensor, b: Tensor, a_zeros: Tensor, b_zeros: Tensor) -> Tensor:
    """The result of `IntegerMatmul` for any shapes that broadcast, slowly: float64 holds every sum exactly."""
    left, right = (x.astype("float64") - zeros.astype("float64") for x, zeros in ((a, a_zeros), (b, b_zeros)))
    return (left @ right).astype(INT32)


@dataclass(frozen=True)
class CodedMatmul(_RowsByMatrix):
    """A float32 product with the matrix that `decoded` gives, to the bit, though that is never made.

    The codes come with float32 scales and zero points, in a row for each `block` terms. If it `rounds`, a compiled run
    may instead round the activations to int8, as for a weight in a block encoding.
    """

    coding: str
    block: int
    rounds: bool = False

    def can_round(self, terms: Dim) -> bool:
        whole_groups = isinstance(terms, int) and terms > 0 and terms % GROUP_TERMS == 0
        return self.coding == NIBBLES and whole_groups and self.block >= GROUP_TERMS and self.block.bit_count() == 1

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        shape = self.result_shape(inputs, 2 if self.coding == "uint4" else 1)
        a, codes, *steps = inputs
        known = self.coding in CODINGS and codes.dtype == _CODE_TYPES[self.coding]
        self.require(known and a.dtype == FLOAT32, f"multiplies float32 by codes of {self.coding!r}", inputs)
        wanted = (a.shape[-1] + self.block - 1) // max(self.block, 1), shape[-1]
        fits = [each.dtype == FLOAT32 and same_shape(each.shape, wanted) for each in steps] == [True, True]
        self.require(self.block > 0 and fits, f"needs a scale and a zero for each {self.block} terms", inputs)
        self.require(not self.rounds or self.can_round(a.shape[-1]), "rounds only whole groups of terms", inputs)
        return [ValueType(FLOAT32, shape)]

    def decoded(self, terms: Dim, codes: Tensor, *steps: Tensor) -> Tensor:
        blocks = apply(DIVIDE, arange(terms), scalar(self.block, INT64))
        whole = nibbles(codes.T).T[: typical(terms)] if self.coding == "uint4" else codes
        return dequantized(whole, *(take(each, blocks, 0) for each in steps))

    def gradient(self, back: Backward) -> Gradients:
        return _first_gradient(CodedMatmulGrad(self, back.inputs[0].shape[-1]), back)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        attrs = CODINGS.index(self.coding), self.block, 0
        return self.product_call("coded_matmul", inputs, outputs[0], attrs, [(WHOLE, "n")] * 2)


@dataclass(frozen=True)
class CodedMatmulGrad(_RowsByMatrix):
    """The product with the transpose of the matrix that `forward` reads, which has so many `terms`."""

    forward: CodedMatmul
    terms: Dim

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(FLOAT32, (*inputs[0].shape[:-1], self.terms))]

    def gradient(self, back: Backward) -> Gradients:
        return _first_gradient(self.forward, back)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        attrs = CODINGS.index(self.forward.coding), self.forward.block, 1
        call = self.product_call("coded_matmul", inputs, outputs[0], attrs, ())
        return call._replace(axes=["mn", *[(WHOLE, "n")] * 3, ("m", WHOLE)], period=_native.SUM_BLOCK)


def _first_gradient(transposed: Primitive, back: Backward) -> Gradients:
    factor = back.inputs[1:]
    if any(back.wanted[1:]):
        raise InputError(f"a product by codes has no gradient for its {', '.join(str(x.type) for x in factor)}")
    return [apply(transposed, back.grad, *factor)]
