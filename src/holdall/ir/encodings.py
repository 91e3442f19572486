"""Weights that are float32 to a graph, and fewer bits where they are kept."""

from __future__ import annotations

import numpy as np

from holdall import _native
from holdall.ir.types import FLOAT32, Array, DType
from holdall.ir.weights import CHUNK_BYTES, Weight

ENCODINGS = FLOAT16, BFLOAT16 = "float16", "bfloat16"  # In the order of native/kernels/halves.h.
HALF_BITS: DType = np.dtype("uint16")


class EncodedWeight(Weight):
    """A float32 weight whose `stored` form is the uint16 bits of the `encoding` "float16" or "bfloat16".

    A compiled run reads the stored form where it lies. All else reads float32, like that of any other weight.
    """

    def __init__(self, stored: Weight, encoding: str) -> None:
        self.type, self.stored, self.encoding = stored.type._replace(dtype=FLOAT32), stored, encoding

    def array(self) -> Array:
        raw = _native.allocate(self.nbytes)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        for done in range(0, len(target), CHUNK_BYTES):
            part, (first, skipped) = target[done : done + CHUNK_BYTES], divmod(start + done, FLOAT32.itemsize)
            bits = np.empty(-(-(skipped + len(part)) // FLOAT32.itemsize), HALF_BITS)
            self.stored.read_into(bits.view(np.uint8), first * HALF_BITS.itemsize)
            part[:] = decoded(bits, self.encoding).view(np.uint8)[skipped:][: len(part)]


def decoded(bits: Array, encoding: str) -> Array:
    """The float32 numbers that these bits encode."""
    if encoding == FLOAT16:
        return bits.view(np.float16).astype(FLOAT32)
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(FLOAT32)


def stored_form(weight: Weight) -> Weight:
    """The bytes that a run reads for a weight which it does not change."""
    return weight.stored if isinstance(weight, EncodedWeight) else weight
