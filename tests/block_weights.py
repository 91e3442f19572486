"""Weights in block encodings with every code and scale at random, and what the `gguf` package makes of them."""

import gguf
import numpy as np

from holdall.ir.blocks import BLOCKS

_HALVES_AT = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,)}


def decoded(raw, encoding):
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[encoding.upper()])


def random_blocks(encoding, rows, columns, seed=0, largest=0.25):
    """The stored rows of a matrix whose numbers are at most about `largest`."""
    rng, (weights, nbytes) = np.random.default_rng(seed), BLOCKS[encoding]
    raw = rng.integers(0, 256, (rows, columns // weights, nbytes), np.uint8)
    step = largest / 2 ** int(encoding[1]) / (64 if weights == 256 else 1)
    for start in _HALVES_AT.get(encoding, (0,)):
        raw[..., start : start + 2] = rng.uniform(-step, step, (*raw.shape[:2], 1)).astype("f2").view("u1")
    return raw.reshape(rows, raw.shape[1] * nbytes)


def rounded(x):
    """Activations as a product by blocks takes them: in int8, with a scale for each 32."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(groups * (1 / np.where(scales > 0, scales, 1))) * scales.astype(float)).reshape(x.shape)
