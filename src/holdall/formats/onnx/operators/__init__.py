"""ONNX operators as short compositions of ops, in families."""

from holdall.formats.onnx.operators import arithmetic, indexing, layers, reductions, shapes, windows  # noqa: F401
from holdall.formats.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
