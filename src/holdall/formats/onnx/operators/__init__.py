"""ONNX operators as short compositions of ops, in families."""

from holdall.formats.onnx.operators import (  # noqa: F401
    arithmetic,
    attention,
    einsum,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    windows,
)
from holdall.formats.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
