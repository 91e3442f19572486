"""Weights in a block encoding: decoding them, and the kernel calls that read them as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall import _native
from holdall.ir.blocks import BLOCK_BYTES, BLOCKS
from holdall.ir.encodings import decoded_type
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Primitive
from holdall.ir.sizes import product
from holdall.ir.types import ValueType

GROUP_TERMS, ROUNDED_GROUP_BYTES = 32, 48  # As in native/kernels/quantized_sums.h.
NIBBLES = "uint4"  # The codes of MatMulNBits, whose scales and zero points are tensors of their own.


def stored_view(layout: Layout, encoding: str) -> Layout | None:
    """The bytes under a view of a weight, or None unless its last axis runs through whole blocks."""
    weights, nbytes = BLOCKS[encoding]
    if layout.strides[-1:] != (1,):
        return None
    counts = [layout.offset, layout.shape[-1], *layout.strides[:-1]]
    if not all(isinstance(each, int) and each % weights == 0 for each in counts):
        return None
    offset, row_bytes, *strides = (each // weights * nbytes for each in counts)
    return Layout(BLOCK_BYTES, (*layout.shape[:-1], row_bytes), (*strides, 1), offset)


def _in_runs(layout: Layout, run: int) -> Layout | None:
    """The layout as [rows, runs in a row, run]."""
    return layout.reshape((product(layout.shape[:-1]), layout.shape[-1] // run, run))


def _runs(layout: Layout, run: int) -> Layout:
    runs = _in_runs(layout, run)
    assert runs
    return runs


@dataclass(frozen=True)
class _OnBlocks(Primitive):
    encoding: str

    @property
    def number(self) -> int:
        return [*BLOCKS, NIBBLES].index(self.encoding)


class DecodeBlocks(_OnBlocks):
    """The float32 numbers in rows of blocks. A compiled run leaves that to each of their readers, where it can."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [decoded_type(inputs[0], self.encoding)]

    def gradient(self, back: Backward) -> Gradients:
        return []

    def accepts(self, index: int, layout: Layout) -> bool:
        return layout.strides[-1] == 1 and _in_runs(layout, BLOCKS[self.encoding].nbytes) is not None

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        weights, nbytes = BLOCKS[self.encoding]
        axes = [("row", "block", WHOLE)] * 2
        return KernelCall(
            "decode_blocks", [_runs(inputs[0], nbytes)], [_runs(outputs[0], weights)], [self.number], axes
        )


class RoundGroups(_OnBlocks):
    """Activations as int8, with a scale for each group of a row, in the form that a `QuantizedMatmul` reads."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        *rows, terms = inputs[0].shape
        return [ValueType(BLOCK_BYTES, (*rows, terms // GROUP_TERMS * ROUNDED_GROUP_BYTES))]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        terms, rounded = _runs(inputs[0], GROUP_TERMS), _runs(outputs[0], ROUNDED_GROUP_BYTES)
        return KernelCall("round_groups", [terms], [rounded], [self.number], [("m", "k", WHOLE)] * 2)


@dataclass(frozen=True)
class QuantizedMatmul(_OnBlocks):
    """Rounded activations times the transpose of a stored weight, and then addends. Lowering makes it."""

    relu: bool

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        (weights, nbytes), (rounded, stored, *addends) = BLOCKS[self.encoding], inputs
        factors = _runs(rounded, weights // GROUP_TERMS * ROUNDED_GROUP_BYTES), _runs(stored, nbytes)
        axes = [("m", "k", WHOLE), ("n", "k", WHOLE), *["mn"] * (len(addends) + 1)]
        flops = 2 * product(outputs[0].shape) * factors[1].shape[1] * weights
        return KernelCall(
            "quantized_matmul", [*factors, *addends], outputs, [self.number, int(self.relu)], axes, 1, flops
        )


@dataclass(frozen=True)
class NibblesMatmul(_OnBlocks):
    """The same for a row of codes, scales and zero points for each column of the result. Lowering makes it."""

    block: int

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        rounded, codes, *steps = inputs
        factors = _runs(rounded, ROUNDED_GROUP_BYTES), _runs(codes, GROUP_TERMS // 2)
        axes = [("m", WHOLE, WHOLE), ("n", WHOLE, WHOLE), ("n", WHOLE), ("n", WHOLE), "mn"]
        attrs = self.number, 0, (self.block // GROUP_TERMS).bit_length() - 1
        flops = 2 * product(outputs[0].shape) * factors[1].shape[1] * GROUP_TERMS
        return KernelCall("quantized_matmul", [*factors, *steps], outputs, attrs, axes, flops=flops)


@dataclass(frozen=True)
class DecodingMatmul(_OnBlocks):
    """Float32 activations times a stored weight, as in a gradient, and then addends. Lowering makes it."""

    relu: bool

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        (weights, nbytes), (left, stored, *addends) = BLOCKS[self.encoding], inputs
        *added, result = (_runs(each, weights) for each in (*addends, *outputs))
        axes = ["mk", ("k", "n", WHOLE), *[("m", "n", WHOLE)] * (len(addends) + 1)]
        operands, attrs = [left, _runs(stored, nbytes), *added], [self.number, int(self.relu)]
        flops = 2 * product(outputs[0].shape) * left.shape[1]
        return KernelCall("decoding_matmul", operands, [result], attrs, axes, _native.SUM_BLOCK, flops)
