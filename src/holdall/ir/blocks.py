"""The block encodings of GGUF files: small integer codes that share a scale, along each row of a matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from holdall.ir.types import FLOAT32, Array, DType


class Block(NamedTuple):
    """How many weights one block of an encoding holds, and in how many bytes."""

    weights: int
    nbytes: int


# In the order of native/kernels/quantized_blocks.h.
BLOCKS = {
    "q8_0": Block(32, 34),
    "q4_0": Block(32, 18),
    "q4_1": Block(32, 20),
    "q5_0": Block(32, 22),
    "q5_1": Block(32, 24),
    "q4_k": Block(256, 144),
    "q5_k": Block(256, 176),
    "q6_k": Block(256, 210),
}
BLOCK_BYTES: DType = np.dtype("uint8")


def decoded_blocks(raw: Array, encoding: str) -> Array:
    """The float32 numbers in whole blocks, which run along the last axis of a uint8 array."""
    weights, nbytes = BLOCKS[encoding]
    blocks = raw.reshape(-1, nbytes)
    with np.errstate(invalid="ignore"):  # A scale may be infinite.
        numbers = (
            _plain(blocks, encoding) if weights == 32 else _q6_k(blocks) if encoding == "q6_k" else _with_minima(blocks)
        )
    return numbers.reshape(*raw.shape[:-1], raw.shape[-1] // nbytes * weights)


def _half(blocks: Array, start: int) -> Array:
    return np.ascontiguousarray(blocks[:, start : start + 2]).view(np.float16).astype(FLOAT32)


def _fields(packed: Array, run: int, bits: int) -> Array:
    """Each run of bytes as its lowest fields of so many bits, then its next fields, and so on."""
    count, width = packed.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(count, width // run, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(count, width * 8 // bits)


def _plain(blocks: Array, encoding: str) -> Array:
    if encoding == "q8_0":
        return np.asarray(_half(blocks, 0) * blocks[:, 2:].view(np.int8))
    codes, zero = _fields(blocks[:, -16:], 16, 4), 8
    if encoding.startswith("q5"):
        codes, zero = codes | _fields(blocks[:, -20:-16], 1, 1) << 4, 16
    if encoding.endswith("_1"):
        return np.asarray(_half(blocks, 0) * codes + _half(blocks, 2))
    return np.asarray(_half(blocks, 0) * (codes.view(np.int8) - zero))


def _with_minima(blocks: Array) -> Array:
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = _half(blocks, 0) * np.hstack([first & 63, third & 15 | first >> 6 << 4])
    minima = _half(blocks, 2) * np.hstack([second & 63, third >> 4 | second >> 6 << 4])
    codes = _fields(blocks[:, -128:], 32, 4)
    if blocks.shape[1] == BLOCKS["q5_k"].nbytes:
        codes |= _fields(blocks[:, 16:48], 32, 1) << 4
    return np.asarray(scales[..., None] * codes.reshape(-1, 8, 32) - minima[..., None])


def _q6_k(blocks: Array) -> Array:
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return np.asarray(scales[..., None] * (codes.view(np.int8) - 32).reshape(-1, 16, 16))
