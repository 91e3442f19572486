"""Weights that are float32 to a graph, and fewer bits in their file."""

from __future__ import annotations

import numpy as np

from holdall.ir.types import FLOAT32, Array
from holdall.ir.weights import CHUNK_BYTES, Weight


class EncodedWeight(Weight):
    """A float32 weight whose `stored` form is the uint16 bits of the `encoding` "float16" or "bfloat16"."""

    def __init__(self, stored: Weight, encoding: str) -> None:
        self.type, self.stored, self.encoding = stored.type._replace(dtype=FLOAT32), stored, encoding

    def array(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        for done in range(0, len(target), CHUNK_BYTES):
            part, (first, skipped) = target[done : done + CHUNK_BYTES], divmod(start + done, 4)
            bits = np.empty(-(-(skipped + len(part)) // 4), np.uint16)
            self.stored.read_into(bits.view(np.uint8), 2 * first)
            wide = bits.view(np.float16).astype(FLOAT32) if self.encoding == "float16" else bits.astype(np.uint32) << 16
            part[:] = wide.view(np.uint8)[skipped:][: len(part)]
