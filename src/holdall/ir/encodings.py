"""Weights that are float32 to a graph, and fewer bits where they are kept."""

from __future__ import annotations

import numpy as np

from holdall import _native
from holdall.ir.blocks import BLOCK_BYTES, BLOCKS, Block, decoded_blocks
from holdall.ir.sizes import typical
from holdall.ir.types import FLOAT32, Array, DType, ValueType
from holdall.ir.weights import CHUNK_BYTES, Weight

ENCODINGS = FLOAT16, BFLOAT16 = "float16", "bfloat16"  # In the order of native/kernels/halves.h.
HALF_BITS: DType = np.dtype("uint16")


class EncodedWeight(Weight):
    """A float32 weight whose `stored` form is in an `encoding` of fewer bits.

    For "float16" and "bfloat16" that is uint16 bits. For one of `BLOCKS` it is uint8 [..., rows, bytes in a row].
    A compiled run reads the stored form where it lies. All else reads float32, like that of any other weight.
    """

    def __init__(self, stored: Weight, encoding: str) -> None:
        self.type, self.stored, self.encoding = decoded_type(stored.type, encoding), stored, encoding

    def array(self) -> Array:
        raw = _native.allocate(self.nbytes)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        block = BLOCKS.get(self.encoding, Block(1, HALF_BITS.itemsize))
        decoded_bytes = block.weights * FLOAT32.itemsize
        for done in range(0, len(target), CHUNK_BYTES):
            part, (first, skipped) = target[done : done + CHUNK_BYTES], divmod(start + done, decoded_bytes)
            raw = np.empty(-(-(skipped + len(part)) // decoded_bytes) * block.nbytes, np.uint8)
            self.stored.read_into(raw, first * block.nbytes)
            part[:] = decoded(raw.view(self.stored.type.dtype), self.encoding).view(np.uint8)[skipped:][: len(part)]


class _RoundedBits(Weight):
    """The bits of the nearest halves to a float32 weight, worked out as they are read."""

    def __init__(self, source: Weight, encoding: str) -> None:
        self.type, self._source, self._encoding = source.type._replace(dtype=HALF_BITS), source, encoding

    def array(self) -> Array:
        raw = _native.allocate(self.nbytes)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        step = CHUNK_BYTES // 8  # Rounding takes a few float32 copies.
        for done in range(0, len(target), step):
            part, (first, skipped) = target[done : done + step], divmod(start + done, HALF_BITS.itemsize)
            numbers = np.empty(-(-(skipped + len(part)) // HALF_BITS.itemsize), FLOAT32)
            self._source.read_into(numbers.view(np.uint8), first * FLOAT32.itemsize)
            part[:] = nearest_bits(numbers, self._encoding).view(np.uint8)[skipped:][: len(part)]


def encoded(weight: Weight, encoding: str) -> EncodedWeight:
    """A float32 weight in an encoding. Unless it has that already, each number is rounded to the nearest."""
    if isinstance(weight, EncodedWeight) and weight.encoding == encoding:
        return weight
    return EncodedWeight(_RoundedBits(weight, encoding), encoding)


def nearest_bits(numbers: Array, encoding: str) -> Array:
    """The bits of the halves that are nearest to float32 numbers. A tie goes to the even one."""
    if encoding == FLOAT16:
        with np.errstate(over="ignore"):
            return numbers.astype(np.float16).view(HALF_BITS)
    bits = numbers.view(np.uint32)
    rounded = np.where(np.isnan(numbers), bits | 0x400000, bits + (0x7FFF + (bits >> 16 & 1)))
    return (rounded >> 16).astype(HALF_BITS)


def decoded(bits: Array, encoding: str) -> Array:
    """The float32 numbers that these bits or blocks encode."""
    if encoding in BLOCKS:
        return decoded_blocks(bits, encoding)
    if encoding == FLOAT16:
        return bits.view(np.float16).astype(FLOAT32)
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(FLOAT32)


def decoded_type(stored: ValueType, encoding: str) -> ValueType:
    if encoding not in BLOCKS:
        return stored._replace(dtype=FLOAT32)
    (*leading, row_bytes), block = stored.shape, BLOCKS[encoding]
    assert stored.dtype == BLOCK_BYTES and typical(row_bytes) % block.nbytes == 0
    return ValueType(FLOAT32, (*leading, row_bytes // block.nbytes * block.weights))


def stored_type(numbers: ValueType, encoding: str) -> ValueType:
    if encoding not in BLOCKS:
        return numbers._replace(dtype=HALF_BITS)
    (*leading, columns), block = numbers.shape, BLOCKS[encoding]
    return ValueType(BLOCK_BYTES, (*leading, columns // block.weights * block.nbytes))


def stored_form(weight: Weight) -> Weight:
    """The bytes that a run reads for a weight which it does not change."""
    return weight.stored if isinstance(weight, EncodedWeight) else weight


def moved_to(weight: Weight, stored: Weight) -> Weight:
    """The weight, with its stored form in another place."""
    return EncodedWeight(stored, weight.encoding) if isinstance(weight, EncodedWeight) else stored
