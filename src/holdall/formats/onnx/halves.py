"""Float16 and bfloat16 values in a graph that computes in float32: which values they are, and rounding to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from holdall import ops
from holdall.formats.onnx.schema import HALVES, dtype_of, pb
from holdall.ir.types import FLOAT32, FLOAT64
from holdall.ops.tensor import Tensor

# The bits after the point, and the largest exponent.
_FORMATS: dict[int, tuple[int, int]] = {pb.TensorProto.FLOAT16: (10, 15), pb.TensorProto.BFLOAT16: (7, 127)}
_MICROSOFT = "com.microsoft"
_TYPE_ATTRIBUTES = frozenset(("dtype", "output_dtype", "output_datatype"))
_ARITHMETIC = frozenset(
    ("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Sqrt", "Exp", "Log", "Where", "ReduceSum", "ReduceMean")
) | {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "Softmax", "LogSoftmax", "Gelu"}


class Half(Tensor):
    """A float32 tensor that has a half type in the file, which `CastLike` needs to know.

    Attributes:
        code: ONNX's number for that type.
        unrounded: What it was before a cast rounded it, if one did.
    """

    __slots__ = ("code", "unrounded")

    def __init__(self, x: Tensor, code: int, unrounded: Tensor | None = None) -> None:
        super().__init__(x.source)
        self.type, self.code, self.unrounded = x.type, code, unrounded


def declared_as(x: Tensor, code: int | None) -> Tensor:
    """The same numbers, as a value whose element type in the file is `code`."""
    if code in HALVES and x.dtype == FLOAT32:
        return x if isinstance(x, Half) and x.code == code else Half(x, code)
    if not isinstance(x, Half):
        return x
    plain = Tensor(x.source)
    plain.type = x.type
    return plain


def half_code(x: object) -> int | None:
    return x.code if isinstance(x, Half) else None


def typed_results(node: pb.NodeProto, inputs: Sequence[Tensor | None], results: Sequence[Any]) -> Sequence[Any]:
    """Marks a node's half results. Operators give floats the type of their first float input, unless they name one."""
    if node.op_type in ("Cast", "CastLike"):
        return results
    codes = [half_code(next((x for x in inputs if isinstance(x, Tensor) and x.dtype.kind == "f"), None))] * len(results)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            declared = [each.type.tensor_type.elem_type for each in attribute.g.output]
            codes = [*declared[node.op_type == "Loop" :], *[None] * len(results)]  # A loop's condition comes first.
        elif attribute.HasField("t") or (attribute.name in _TYPE_ATTRIBUTES and attribute.i):
            codes = [attribute.t.data_type or attribute.i] * len(results)
    if node.op_type == "LayerNormalization":  # Its statistics are float32.
        codes[1:] = [None] * (len(results) - 1)
    return [declared_as(y, code) if isinstance(y, Tensor) else y for y, code in zip(results, codes, strict=False)]


def cast(x: Tensor, code: int) -> Tensor:
    """`x` as the element type with ONNX's number `code`."""
    if code not in HALVES or half_code(x) == code or x.dtype.itemsize == 1:  # Both half types hold any byte.
        return declared_as(x.astype(dtype_of(code)), code)
    return Half(_rounded(x, *_FORMATS[code]), code, Half(x.astype(FLOAT32), code))


def read_by(node: pb.NodeProto, inputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """A node's inputs. Arithmetic is done in float32 and reads what a cast was given, as in ONNX Runtime on a CPU.

    Rounding first would turn a mask's lowest number into an infinity, and keep attention from being fused.
    """
    if node.op_type not in _ARITHMETIC and not node.op_type.endswith("Normalization") and node.domain != _MICROSOFT:
        return inputs
    return [x.unrounded if isinstance(x, Half) and x.unrounded is not None else x for x in inputs]


def _rounded(x: Tensor, fraction_bits: int, top_exponent: int) -> Tensor:
    """Rounds to the nearest half, ties to even, by sums and constant factors, so the gradient passes as it is."""
    # The split below overflows in a type that has no more range than the half.
    x = x.astype(FLOAT64 if x.dtype == FLOAT64 or top_exponent > 100 else FLOAT32)
    spare_bits, least_normal = np.finfo(x.dtype).nmant - fraction_bits, 2.0 ** (1 - top_exponent)
    sign = ops.where((x < 0) | (1 / x < 0), ops.scalar(-1, x.dtype), 1)  # That of -0.0 too.
    size = x * sign
    scaled, offset = size * (2.0**spare_bits + 1), least_normal * 2.0**spare_bits
    # Veltkamp's split keeps the leading bits. Subnormals are evenly spaced, as are the floats just above `offset`.
    near = ops.where(size < least_normal, size + offset - offset, scaled - (scaled - size))
    overflows = size >= (2 - 2.0 ** -(fraction_bits + 1)) * 2.0**top_exponent
    return (ops.where(overflows, math.inf, near) * sign).astype(FLOAT32)
