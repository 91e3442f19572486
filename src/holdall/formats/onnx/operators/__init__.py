"""ONNX operators as short compositions of ops, in families."""

from holdall.formats.onnx.operators import (  # noqa: F401
    arithmetic,
    attention,
    bits,
    control,
    convolution,
    einsum,
    indexing,
    layers,
    microsoft,
    ngrams,
    pooling,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selecting,
    sequences,
    shapes,
    signals,
    transcendental,
)
from holdall.formats.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
