"""Which primitive is stored as which operator of the vocabulary, and with what attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from holdall.base.errors import InputError
from holdall.control.recurrence import Recur
from holdall.formats.hold.sizes import encoded_size
from holdall.formats.hold.vocabulary import BUILDERS
from holdall.ir.graph import Node, Value
from holdall.ir.primitive import Primitive
from holdall.ir.sizes import Shape, Size
from holdall.ops.attention import Attention
from holdall.ops.compressed import CodedMatmul, IntegerMatmul
from holdall.ops.creation import Iota, Scalar
from holdall.ops.experts import ExpertMatmul
from holdall.ops.indexing import ScatterAdd, Take
from holdall.ops.normalization import Normalize, RequireFinite, Softmax, SoftmaxStats
from holdall.ops.pointwise import Bitcast, Cast, Copy, Function
from holdall.ops.products import Bilinear, Matmul
from holdall.ops.recurrent import DeltaRule, DeltaRuleGrad, ShortConv
from holdall.ops.reductions import ArgExtreme, Cumsum, Reduce
from holdall.ops.rotary import Rotate
from holdall.ops.selection import Scatter, TopK
from holdall.ops.slicing import Concatenate, Embed, Slice, Split
from holdall.ops.views import Broadcast, Reshape, StopGradient, Transpose
from holdall.ops.widening import Widen
from holdall.ops.windows import Conv, ConvInputGrad, Pool, Window


class Stored(NamedTuple):
    """A node as a file has it. Some operands and results of a primitive are its own affair, and are left out."""

    op: str
    attributes: dict[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def stored(node: Node) -> Stored:
    described = described_as(node.primitive, len(node.inputs))
    if isinstance(node.primitive, Attention) and node.inputs[0].type.shape[1] != node.inputs[1].type.shape[1]:
        described = _positional_attention(node.primitive)
    if described is None:
        raise InputError(f"node {node.name!r} ({node.op}) has no form in a .hold file")
    inputs = node.inputs[:-1] if isinstance(node.primitive, Take | ScatterAdd | Scatter | SoftmaxStats) else node.inputs
    outputs = (node.outputs[0], *node.outputs[2:]) if isinstance(node.primitive, Attention | Recur) else node.outputs
    return Stored(*described, inputs, outputs)


def _real(number: float) -> float | str:
    return number if math.isfinite(number) else str(float(number))


def _sizes(sizes: Shape) -> list[Any]:
    return [*map(encoded_size, sizes)]


def _window(window: Window) -> dict[str, Any]:
    return {key: _sizes(getattr(window, key)) for key in ("strides", "dilations", "before", "after")}


def _positional_attention(attention: Attention) -> tuple[str, dict[str, Any]]:
    attributes = {"scale": _real(attention.scale), "zero_empty_rows": bool(attention.zero_empty_rows)}
    attributes |= {"dropout": attention.dropout, "spans": attention.spans is not None}
    if spans := attention.spans:
        attributes |= {"outside": _real(spans.outside), "causal": bool(spans.causal), "width": spans.width or 0}
    return "positional_attention", attributes


def described_as(primitive: Primitive, input_count: int) -> tuple[str, dict[str, Any]] | None:
    """A primitive's operator and attributes, or None for one that has to be spelt out in others."""
    match primitive:
        case Bilinear(relu=relu) if relu or input_count > 2:
            return None
        case Function(op) if op in BUILDERS:
            return op, {}
        case Scalar(Size() as size):
            return "size", {"value": encoded_size(size)}
        case Scalar(int() | float() as number, dtype):
            return "scalar", {"dtype": dtype.name, "value": _real(number)}
        case Iota(count, dtype):
            return "range", {"count": encoded_size(count), "dtype": dtype.name}
        case Copy():
            return "identity", {}
        case Cast(dtype):
            return "cast", {"dtype": dtype.name}
        case StopGradient():
            return "stop_gradient", {}
        case RequireFinite():
            return "require_finite", {}
        case Reshape(shape):
            return "reshape", {"shape": _sizes(shape)}
        case Broadcast(shape):
            return "broadcast", {"shape": _sizes(shape)}
        case Transpose(axes):
            return "transpose", {"axes": axes}
        case Slice(axis, start, count, step):
            return "slice", {"axis": axis, "start": encoded_size(start), "count": encoded_size(count), "step": step}
        case Embed(axis, start, step, size):
            return "spread", {"axis": axis, "start": encoded_size(start), "step": step, "size": encoded_size(size)}
        case Split(axis, counts):
            return "split", {"axis": axis, "counts": _sizes(counts)}
        case Concatenate(axis):
            return "concatenate", {"axis": axis}
        case Take():
            return "take", {}
        case ScatterAdd():
            return "scatter_add", {}
        case Scatter(update):
            return "scatter", {"update": update}
        case TopK(count, smallest):
            return "top_k", {"count": encoded_size(count), "smallest": bool(smallest)}
        case Bitcast(dtype):
            return "bitcast", {"dtype": dtype.name}
        case Recur(cell):
            return cell, {}
        case Reduce(kind, axes):
            return kind, {"axes": axes}
        case ArgExtreme(smallest, last):
            return "argmin" if smallest else "argmax", {"last": bool(last)}
        case Cumsum():
            return "cumsum", {}
        case Softmax():
            return "softmax", {}
        case SoftmaxStats(ignored):
            return "softmax_statistics", {"ignored": ignored}
        case Normalize(eps, centered):
            return "normalize", {"eps": _real(eps), "centered": bool(centered)}
        case Matmul(batch, _, terms):
            return "matmul", {"batch": batch, "terms": terms}
        case Widen(encoding):
            return "widen_halves", {"coding": encoding}
        case IntegerMatmul():
            return "integer_matmul", {}
        case CodedMatmul(coding, block, rounds):
            return "rounding_matmul" if rounds else "coded_matmul", {"coding": coding, "block": block}
        case Attention(spans=spans, dropout=dropout) if spans or dropout:
            return _positional_attention(primitive)
        case DeltaRule() | DeltaRuleGrad():
            return primitive.name, {}
        case ShortConv(backwards):
            return "short_conv", {"backwards": backwards}
        case ExpertMatmul(backwards):
            return "expert_matmul", {"backwards": backwards}
        case Rotate(interleaved, backwards):
            return "rotate", {"interleaved": interleaved, "backwards": backwards}
        case Attention(scale, zero_empty_rows):
            return "attention", {"scale": _real(scale), "zero_empty_rows": bool(zero_empty_rows)}
        case Conv(window, groups):
            return "conv", {**_window(window), "groups": groups}
        case ConvInputGrad(window, groups, shape):
            return "conv_transpose", {**_window(window), "groups": groups, "shape": _sizes(shape)}
        case Pool(kind, kernel, window):
            return f"{kind}_pool", {**_window(window), "kernel": kernel}
    return None
