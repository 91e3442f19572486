"""Has products and lookups read a quantised weight as it is, so that it is never decoded whole. No bit changes."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from holdall import ops
from holdall.ir.graph import Node, Value
from holdall.ir.sizes import typical
from holdall.ir.types import FLOAT32
from holdall.ops.compressed import BYTES, CodedMatmul, dequantized
from holdall.ops.indexing import Take
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import MULTIPLY, SUBTRACT, Cast
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Transpose
from holdall.rewrite.matching import Copier, operands, origin, viewed


class _Coded(NamedTuple):
    """A quantised weight. `steps` are its scales and zero points, with the rank of the codes."""

    coding: str
    codes: Tensor
    steps: tuple[Tensor, ...]


def read_codes(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    match node.primitive, node.inputs:
        case Matmul(batch=0, terms=1, relu=False), (a, b) if b.type.rank == 2 and (coded := _coded(b, copy)):
            return [_product(copy(a), coded)]
        case Take(), (table, indices, _) if coded := _coded(table, copy):
            return [_rows(coded, copy(indices))]
    return None


def _coded(value: Value, copy: Copier) -> _Coded | None:
    match origin(value):
        case Transpose(axes), (x,) if coded := _coded(x, copy):
            codes, *steps = (ops.transpose(each, axes) for each in (coded.codes, *coded.steps))
            return _Coded(coded.coding, codes, tuple(steps))
    scaled, *scales = operands(value, MULTIPLY) or (value,)
    whole, *zeros = operands(scaled, SUBTRACT) or (scaled,)
    stored = _stored(operands(whole, Cast(FLOAT32)))
    if not (scales and stored and stored.type.dtype in BYTES and stored.type.shape == value.type.shape):
        return None
    steps = [copy(scales[0]), copy(zeros[0]) if zeros else ops.scalar(0, FLOAT32)]
    ranked = (ops.reshape(each, (1,) * (value.type.rank - each.ndim) + each.shape) for each in steps)
    return _Coded(stored.type.dtype.name, copy(stored), tuple(ranked))


def _stored(inputs: tuple[Value, ...]) -> Value | None:
    """The only input, unless a node computes it or it is empty."""
    fixed = inputs and all(isinstance(size, int) and size for size in inputs[0].type.shape)
    return inputs[0] if fixed and viewed(inputs[0]).node is None else None


def _product(a: Tensor, coded: _Coded) -> Tensor:
    terms, columns = map(typical, coded.codes.shape)
    blocks = max(typical(each.shape[0]) for each in coded.steps)
    steps = (ops.broadcast_to(each, (blocks, columns)) for each in coded.steps)
    return apply(CodedMatmul(coded.coding, terms // blocks), a, coded.codes, *steps)


def _rows(coded: _Coded, indices: Tensor) -> Tensor:
    codes = ops.take(coded.codes, indices, 0)
    return dequantized(codes, *(each[0] if each.shape[0] == 1 else ops.take(each, indices, 0) for each in coded.steps))
