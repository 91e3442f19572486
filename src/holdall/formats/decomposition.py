"""Spells out, in simpler ops, the primitives that a file format has no operator for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from holdall import ops
from holdall.control.loops import looped
from holdall.control.primitives import Control
from holdall.control.recurrence import RecurGrad
from holdall.ir.graph import Graph
from holdall.ir.layout import replaced
from holdall.ir.primitive import Primitive
from holdall.ir.sizes import Shape, product, typical
from holdall.ir.types import BOOL, FLOAT32, INT32, INT64
from holdall.ops.attention import Attention, AttentionGrad
from holdall.ops.builder import GraphBuilder
from holdall.ops.compressed import CodedMatmul, CodedMatmulGrad, IntegerMatmul, wide_integer_product
from holdall.ops.experts import ExpertMatmul
from holdall.ops.interpreter import apply
from holdall.ops.normalization import Normalize, SoftmaxStats
from holdall.ops.pointwise import AddN, Function
from holdall.ops.products import Matmul
from holdall.ops.recurrent import DeltaRule, ShortConv
from holdall.ops.reductions import Reduce
from holdall.ops.rotary import Rotate
from holdall.ops.slicing import Embed, Slice, pad_constant, slice_axis
from holdall.ops.tensor import Tensor
from holdall.ops.views import transposed
from holdall.ops.widening import Widen
from holdall.ops.windows import Conv, ConvInputGrad, ConvWeightGrad, Pool, PoolGrad, Window
from holdall.rewrite.fusion import taken_apart


def lowered(graph: Graph, kept: Callable[[Primitive, int], bool] = lambda *_: False) -> Graph:
    """Rewrites a graph in the primitives that ONNX has, and in those that are `kept` with so many inputs."""
    builder = _Lowering(kept)
    with builder.active():
        outputs = builder.include(graph, lambda node, copy: builder.apply(node.primitive, [*map(copy, node.inputs)]))
    return builder.finish(outputs)


class _Lowering(GraphBuilder):
    """Lowers each primitive as it is applied, and so also those that another is spelt in."""

    def __init__(self, kept: Callable[[Primitive, int], bool]) -> None:
        super().__init__()
        self._kept = kept

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(primitive, Control):
            graphs = tuple(lowered(graph, self._kept) for graph in primitive.graphs)
            return super().apply(replace(primitive, graphs=graphs), inputs)
        if self._kept(primitive, len(inputs)):
            return super().apply(primitive, inputs)
        return taken_apart(self, primitive, inputs) or _spelt_out(primitive, inputs) or super().apply(primitive, inputs)


def _spelt_out(primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    match primitive, inputs:
        case AddN(), _:
            return [functools.reduce(ops.add, inputs)]
        case Matmul(batch, rows, terms), [a, b]:
            return _matmul(a, b, batch, rows, terms)
        case IntegerMatmul(), _:
            return [wide_integer_product(*inputs)]
        case CodedMatmul(), [a, *factor]:
            return [a @ primitive.decoded(a.shape[-1], *factor)]
        case CodedMatmulGrad(forward, terms), [grad, *factor]:
            return [grad @ forward.decoded(terms, *factor).T]
        case Widen(coding), [bits]:
            return [_widened(bits, *{"float16": (10, 15), "bfloat16": (7, 127)}[coding])]
        case Conv(window), [x, weight] if not _has_plain_padding(window):
            return [apply(replace(primitive, window=_unpadded(window)), _padded(x, window, 0), weight)]
        case Pool(kind, kernel, window), [x] if not _has_plain_padding(window, kernel):
            padded = _padded(x, window, -math.inf if kind == "max" else 0)
            return [apply(replace(primitive, window=_unpadded(window)), padded)]
        case ConvInputGrad(), [grad, weight]:
            return [_conv_input_gradient(primitive, grad, weight)]
        case ConvWeightGrad(), [x, grad]:
            return [_conv_weight_gradient(primitive, x, grad)]
        case PoolGrad(), [x, grad]:
            return [_pool_gradient(primitive, x, grad)]
        case Embed(), [x]:
            return [_embedded(primitive, x)]
        case Normalize(eps, centered), [x]:
            x = x - ops.mean(x, -1, keepdims=True) if centered else x
            deviation = ops.sqrt(ops.mean(x * x, -1, keepdims=True) + eps)
            return [x / deviation, 1 / deviation]
        case SoftmaxStats(), [logits, labels, classes]:
            largest, chosen = ops.max(logits, -1), ops.equal(classes, labels.astype(INT32)[..., None])
            total = ops.sum(ops.exp(logits - largest[..., None]), -1)
            return [largest, total, ops.sum(ops.where(chosen, logits, 0), -1)]
        case Attention(), [query, *_]:
            # Only AttentionGrad reads the statistics, and its lowering does without them.
            return [primitive.spelt_out(*inputs), ops.zeros((*query.shape[:3], 2), query.dtype)]
        case AttentionGrad(), _:
            return primitive.spelt_out(*inputs)
        case Rotate() | ShortConv() | ExpertMatmul(), _:
            return [primitive.spelt_out(*inputs)]
        case DeltaRule(), _:
            return _delta_loop(inputs[:-1], inputs[-1])
        case RecurGrad(), _:
            return primitive.unrolled(*inputs)
        case Function("where"), [condition, a, b] if a.dtype == BOOL:
            return [(condition & a) | (~condition & b)]
        case Function("maximum" | "minimum" as op), [a, b] if a.dtype == BOOL:
            return [a | b if op == "maximum" else a & b]
        case Function("relu"), [x] if x.dtype.kind != "f":
            return [ops.maximum(x, 0)]
        case Reduce(), [x] if x.dtype == BOOL:
            return [apply(primitive, x.astype(INT32)).astype(BOOL)]
    return None


def _delta_loop(sequences: Sequence[Tensor], first_state: Tensor) -> list[Tensor]:
    """The delta rule as a loop over the positions."""
    length, by_position = sequences[0].shape[1], [ops.swapaxes(x, 0, 1) for x in sequences]

    def body(inner: object, carried: list[Tensor]) -> list[Tensor]:
        position, state = carried
        query, key, value, decay, rate = (ops.take(x, position, 0) for x in by_position)
        results = DeltaRule.step(query, key, value, decay, rate, state)
        return [position + 1 < ops.scalar(length, INT64), position + 1, *results]

    start = ops.scalar(0, INT64)
    _, state, *stacked = looped(start < ops.scalar(length, INT64), body, [start, first_state], None, lambda: length)
    return [state, *(ops.swapaxes(x, 0, 1) for x in stacked)]


def _widened(bits: Tensor, fraction_bits: int, bias: int) -> Tensor:
    whole, one = bits.astype(FLOAT32), 2**fraction_bits
    negative = whole >= 2**15
    size = ops.where(negative, whole - 2**15, whole) / one
    exponent = ops.floor(size)
    finite = (size - exponent + ops.minimum(exponent, 1)) * ops.power(2.0, ops.maximum(exponent, 1) - bias)
    size = ops.where(exponent > 2 * bias, ops.where(size > exponent, math.nan, math.inf), finite)
    return ops.where(negative, -size, size)


def _matmul(a: Tensor, b: Tensor, batch: int, rows: int, terms: int) -> list[Tensor] | None:
    """Rewrites a general product as NumPy's, or gives None if it is one already."""
    kept, shared = batch + rows, batch + terms
    if terms == 1 and b.ndim == shared + 1 and (batch == 0 or rows == 1):
        return None
    left = a.reshape((*a.shape[:batch], product(a.shape[batch:kept]), product(a.shape[kept:])))
    right = b.reshape((*b.shape[:batch], left.shape[-1], product(b.shape[shared:])))
    return [ops.reshape(left @ right, a.shape[:kept] + b.shape[shared:])]


def _embedded(embed: Embed, x: Tensor) -> Tensor:
    axis, start, step, count = embed.axis, embed.start, embed.step, x.shape[embed.axis]
    zero = ops.scalar(0, x.dtype)
    if step < 0:
        x, start, step = slice_axis(x, axis, None, None, -1), start + (count - 1) * step, -step
    spaced = pad_constant(ops.expand_dims(x, axis + 1), axis + 1, 0, step - 1, zero)
    spaced = ops.reshape(spaced, replaced(x.shape, axis, count * step)) if step > 1 else x
    # The zeros after the last entry may pass the end, so pad with room to spare and then cut.
    roomy = pad_constant(spaced, axis, start, embed.size - start - count * step + step - 1, zero)
    return apply(Slice(axis, 0, embed.size, 1), roomy) if step > 1 else roomy


def _has_plain_padding(window: Window, kernel: Sequence[float] = (math.inf, math.inf)) -> bool:
    """Whether ONNX Runtime takes this padding as attributes: numbers, and for a pool narrower than its kernel."""
    pads = zip(window.before + window.after, [*kernel] * 2, strict=True)
    return all(isinstance(pad, int) and pad < taps for pad, taps in pads)


def _unpadded(window: Window) -> Window:
    return replace(window, before=(0, 0), after=(0, 0))


def _padded(x: Tensor, window: Window, fill: float, sign: int = 1) -> Tensor:
    for axis, before, after in zip((2, 3), window.before, window.after, strict=True):
        x = pad_constant(x, axis, sign * before, sign * after, ops.scalar(fill, x.dtype))
    return x


def _tap_offsets(window: Window, kernel: Shape) -> Iterator[tuple[int, ...]]:
    spans = (range(0, typical(taps) * step, step) for taps, step in zip(kernel, window.dilations, strict=True))
    return itertools.product(*spans)


def _taps(padded: Tensor, window: Window, kernel: Shape, positions: Shape) -> Iterator[Tensor]:
    """For each entry of the kernel, what it meets at each position."""
    for offsets in _tap_offsets(window, kernel):
        slices = map(Slice, (2, 3), offsets, positions, window.strides)
        yield functools.reduce(lambda x, each: apply(each, x), slices, padded)


def _gathered(parts: Sequence[Tensor], window: Window, kernel: Shape, image: Shape) -> Tensor:
    """The transpose of `_taps`: the sum of the parts, each put back where it was taken from."""
    spread = []
    for part, offsets in zip(parts, _tap_offsets(window, kernel), strict=True):
        for side, size in enumerate(image):
            padded_size = size + window.before[side] + window.after[side]
            part = ops.embed(part, 2 + side, offsets[side], window.strides[side], padded_size)
        spread.append(part)
    return _padded(ops.add_n(spread), window, 0, sign=-1)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:]))


def _conv_input_gradient(conv: ConvInputGrad, grad: Tensor, weight: Tensor) -> Tensor:
    filters = weight.reshape(conv.groups, weight.shape[0] // conv.groups, weight.shape[1], -1)
    parts = [
        ops.reshape(transposed(tap) @ _grouped(grad, conv.groups), conv.shape[:2] + grad.shape[2:])
        for tap in ops.moveaxis(filters, -1, 0)
    ]
    return _gathered(parts, conv.window, weight.shape[2:], conv.shape[2:])


def _conv_weight_gradient(conv: ConvWeightGrad, x: Tensor, grad: Tensor) -> Tensor:
    taps = _taps(_padded(x, conv.window, 0), conv.window, conv.shape[2:], grad.shape[2:])
    parts = [ops.sum(_grouped(grad, conv.groups) @ transposed(_grouped(tap, conv.groups)), 0) for tap in taps]
    return ops.reshape(ops.stack(parts, -1), conv.shape)


def _pool_gradient(pool: PoolGrad, x: Tensor, grad: Tensor) -> Tensor:
    parts = [grad] * math.prod(pool.kernel)
    if pool.kind == "max":
        taps = _taps(_padded(x, pool.window, -math.inf), pool.window, pool.kernel, grad.shape[2:])
        first = ops.argmax(ops.stack(list(taps), -1), -1)
        parts = [ops.where(ops.equal(first, index), grad, 0) for index in range(len(parts))]
    return _gathered(parts, pool.window, pool.kernel, x.shape[2:])
