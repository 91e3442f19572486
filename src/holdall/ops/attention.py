"""Attention that never holds its scores whole. Shapes are [batch, heads, positions, features]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from holdall import _native
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout
from holdall.ir.primitive import (
    WHOLE,
    Backward,
    Gradients,
    KernelCall,
    Labels,
    Primitive,
    broadcast_shapes,
    real,
    same_shape,
)
from holdall.ir.sizes import Dim, must_equal, product
from holdall.ir.types import INT64, DType, ValueType
from holdall.ops import functional, reductions
from holdall.ops.creation import arange, grads_or_zeros, scalar
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.normalization import softmax, softmax_gradient
from holdall.ops.pointwise import UNIFORM, isnan, where
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_number, promoted
from holdall.ops.views import broadcast_to, reshape, transposed

HEADS_INSIDE = (0, 2, 1, 3)  # So that joining the heads afterwards moves no data.
HIDDEN = -1e30  # A key whose score is lowered by this much weighs nothing beside an ordinary one.


@dataclass(frozen=True)
class Spans:
    """Says that each query comes with a first key and an end. Outside those, `outside` stands in for the mask.

    `causal` and `width` only tell the planner how much work is left: no query looks ahead, or at more keys than that.
    """

    causal: bool = False
    width: int | None = None
    outside: float = -math.inf  # At most HIDDEN. If it is finite, a query that sees nothing weighs all keys alike.

    def pairs(self, queries: Dim, keys: Dim) -> Dim:
        """About how many scores one head computes."""
        shorter = _least(queries, keys) if self.causal else 0
        pairs = queries * keys - shorter * (shorter - 1) // 2
        return pairs if self.width is None else _least(pairs, queries * self.width)


def _least(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes, as a formula that assumes nothing of them."""
    return a if a == b else a + (b - a) * (2 * a // (a + b + 1))


class Limits(NamedTuple):
    """Attention's optional operands, in their order."""

    firsts: Tensor | None = None  # These three are int64 [batch, heads, queries].
    ends: Tensor | None = None
    seeds: Tensor | None = None  # Of dropout, for `UNIFORM`.
    mask: Tensor | None = None  # [batch, heads, queries, keys], which is added to the scores.

    def inside(self, x: Tensor, keys: Dim, other: float = 0) -> Tensor:
        """`x` for the keys inside the spans, and `other` for the rest."""
        if self.firsts is None or self.ends is None:
            return x
        key = arange(keys)
        return where((key >= self.firsts[..., None]) & (key < self.ends[..., None]), x, other)


@dataclass(frozen=True)
class _AttentionBase(Primitive):
    """Attention's attributes. With `zero_empty_rows`, a query whose mask is all -inf gives zeros, not NaN."""

    scale: float
    zero_empty_rows: bool
    spans: Spans | None = None
    dropout: float = 0

    def limits(self, operands: Sequence[Tensor]) -> Limits:
        """Names the operands that follow the obligatory ones."""
        rest = iter(operands)
        return Limits(*(next(rest, None) if given else None for given in (self.spans, self.spans, self.dropout, True)))

    def whole_mask(self, limits: Limits, keys: Dim, dtype: DType) -> Tensor | None:
        """The spans and the mask as one, in plain ops."""
        if self.spans is None:
            return limits.mask
        return limits.inside(scalar(0, dtype) if limits.mask is None else limits.mask, keys, self.spans.outside)

    def weights(self, query: Tensor, key: Tensor, limits: Limits) -> Tensor:
        """The attention weights before dropout, whole, in plain ops."""
        scores = query @ transposed(for_each_head(key, query)) * self.scale
        mask = self.whole_mask(limits, key.shape[2], query.dtype)
        weights = softmax(scores if mask is None else scores + mask)
        return where(isnan(weights), 0, weights) if self.zero_empty_rows else weights

    def dropped(self, weights: Tensor, limits: Limits) -> Tensor:
        """The weights, or a gradient of theirs, after the dropout that the kernels draw."""
        if limits.seeds is None:
            return weights
        counters = broadcast_to(arange(weights.shape[3]), weights.shape)
        return functional.dropped(weights, self.dropout, UNIFORM(counters, limits.seeds[..., None]))

    def _call(self, inputs: Sequence[Layout], outputs: Sequence[Layout], kinds: str, flops: Dim) -> KernelCall:
        """`kinds` has a letter for each operand up to the limits, a space, and one for each output."""
        (batch, heads, queries, _), (_, shared, keys, _) = inputs[0].shape, inputs[1].shape
        given, written = kinds.split()
        given = (given + "r" * (2 * bool(self.spans) + bool(self.dropout))).ljust(len(inputs), "m")
        layouts = [
            by_sharers(layout, shared) if kind in "qrm" else layout
            for layout, kind in zip((*inputs, *outputs), given + written, strict=True)
        ]
        spans = self.spans or Spans()
        attrs = [real(self.scale), int(self.zero_empty_rows), int(bool(self.spans))]
        attrs += real(spans.outside), real(self.dropout)
        axes = [_LABELS[kind] for kind in given + written]
        if written == "qq":  # The softmax runs along the keys.
            axes = [[WHOLE if label == "keys" else label for label in labels] for labels in axes]
        flops = flops * batch * heads * spans.pairs(queries, keys)
        count = len(inputs)
        return KernelCall(self.name, layouts[:count], layouts[count:], attrs, axes, _native.SUM_BLOCK, flops)


_LABELS: dict[str, Labels] = {
    "q": ("batch", "heads", WHOLE, "queries", WHOLE),  # A row for each query.
    "r": ("batch", "heads", WHOLE, "queries"),  # A number for each.
    "m": ("batch", "heads", WHOLE, "queries", "keys"),
    "k": ("batch", "heads", "keys", WHOLE),
    "i": ("queries",),
    "j": ("keys",),
}


def by_sharers(layout: Layout, shared: Dim) -> Layout:
    """The layout with its heads as two axes: those of the keys, and the heads of queries that share each."""
    batch, heads, *sizes = layout.shape
    outer, stride, *strides = layout.strides
    sharers = 1 if shared in (heads, 0) else heads // shared
    steps = (0 if shared == 1 else stride * sharers, 0 if sharers == 1 else stride)
    return layout._replace(shape=(batch, shared, sharers, *sizes), strides=(outer, *steps, *strides))


def for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with one head for each of the query's."""
    (batch, shared, *rest), heads = x.shape, query.shape[1]
    if shared == heads:
        return x
    return reshape(broadcast_to(x[:, :, None], (batch, shared, heads // shared, *rest)), (batch, heads, *rest))


def _for_shared_heads(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of `for_each_head(x)`."""
    (batch, shared, *rest), heads = x.shape, grad.shape[1]
    return grad if shared == heads else reductions.sum(reshape(grad, (batch, shared, heads // shared, *rest)), 2)


class Attention(_AttentionBase):
    """Attends with a query, key, value and `Limits`. It also gives each row's softmax statistics.

    The key and value may have fewer heads than the query, and neighbouring heads of the query then share one.
    """

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        query, key, value = (x.shape for x in inputs[:3])
        masks = inputs[3 + 2 * bool(self.spans) + bool(self.dropout) :]
        self.require_floats([*inputs[:3], *masks])
        fits = same_shape(query[3:], key[3:]) and same_shape(key[:3], value[:3])
        self.require(fits, "query and key need equal features, and key and value equal positions", inputs)
        divides = query[1] == key[1] or (key[1] != 0 and must_equal(query[1] // key[1] * key[1], query[1]))
        fits = divides and same_shape(query[:1], key[:1])
        self.require(fits, "query and key need one batch, and the key's heads must divide the query's", inputs)
        return [ValueType(inputs[0].dtype, (*query[:3], last)) for last in (value[3], 2)]

    def gradient(self, back: Backward) -> Gradients:
        if back.grads[0] is None:
            return []
        query, key, value, *rest = back.inputs
        fused = AttentionGrad(self.scale, self.zero_empty_rows, self.spans, self.dropout)
        numbers = arange(query.shape[2]), arange(key.shape[2])
        grads: list[Tensor | None] = [*apply_all(fused, query, key, value, *back.outputs, back.grad, *numbers, *rest)]
        if (limits := self.limits(rest)).mask is not None and back.wanted[-1]:
            weights_grad = self.dropped(back.grad @ transposed(for_each_head(value, query)), limits)
            scores_grad = softmax_gradient(weights_grad, self.weights(query, key, limits))
            grads += [*[None] * (len(rest) - 1), limits.inside(scores_grad, key.shape[2])]
        return grads

    def without_dropout(self, query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> list[Tensor]:
        kept = [each for each in self.limits(rest)._replace(seeds=None) if each is not None]
        return apply_all(replace(self, dropout=0), query, key, value, *kept)

    def spelt_out(self, query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> Tensor:
        """The result in plain ops."""
        limits = self.limits(rest)
        return self.dropped(self.weights(query, key, limits), limits) @ for_each_head(value, query)

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], HEADS_INSIDE), Layout.dense(outputs[1])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self._call(inputs, outputs, "qkk qq", 2 * (inputs[0].shape[3] + inputs[2].shape[3]))


class AttentionGrad(_AttentionBase):
    """The gradients of query, key and value.

    It takes those three, the result, its statistics and its gradient, ranges that number the queries and the keys, and
    the `Limits`. A cut of the queries slices the first gradient and sums the others, and a cut of the keys does the
    reverse. The ranges are cut along, and so tell a piece where it is.
    """

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(inputs[:3])

    def spelt_out(self, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> list[Tensor]:
        """The results in plain ops, which do without the statistics."""
        grad, limits = others[2], self.limits(others[5:])
        weights = self.weights(query, key, limits)
        weights_grad = self.dropped(grad @ transposed(for_each_head(value, query)), limits)
        scores_grad = softmax_gradient(weights_grad, weights) * self.scale
        return [
            scores_grad @ for_each_head(key, query),
            _for_shared_heads(transposed(scores_grad) @ query, key),
            _for_shared_heads(transposed(self.dropped(weights, limits)) @ grad, value),
        ]

    def gradient(self, back: Backward) -> Gradients:
        """Computes the weights anew and whole, so nothing is owed to the result or the statistics."""
        query, shared_key, shared_value, _, _, grad, _, _, *rest = back.inputs
        limits, (to_query, *to_shared) = self.limits(rest), grads_or_zeros(back)
        key, value, to_key, to_value = (for_each_head(x, query) for x in (shared_key, shared_value, *to_shared))
        weights, weights_grad = self.weights(query, key, limits), self.dropped(grad @ transposed(value), limits)
        scores_grad = softmax_gradient(weights_grad, weights)
        to_scores_grad = (to_query @ transposed(key) + query @ transposed(to_key)) * self.scale
        to_weights_grad = self.dropped(softmax_gradient(to_scores_grad, weights), limits)
        first, second = (reductions.sum(x * weights, -1, keepdims=True) for x in (weights_grad, to_scores_grad))
        to_weights = self.dropped(grad @ transposed(to_value), limits)
        to_weights = to_weights + to_scores_grad * (weights_grad - first) - weights_grad * second
        to_scores = softmax_gradient(to_weights, weights)
        return back.each(
            lambda: (scores_grad @ to_key + to_scores @ key) * self.scale,
            lambda: _for_shared_heads(
                (transposed(scores_grad) @ to_query + transposed(to_scores) @ query) * self.scale, shared_key
            ),
            lambda: _for_shared_heads(transposed(to_weights_grad) @ grad, shared_value),
            None,
            None,
            lambda: to_weights_grad @ value + self.dropped(weights, limits) @ to_value,
            *[None] * (len(rest) + 1),
            None if limits.mask is None else lambda: limits.inside(to_scores, key.shape[2]),
        )

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(output, HEADS_INSIDE) for output in outputs]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self._call(inputs, outputs, "qkkqqqij qkk", 6 * inputs[0].shape[3] + 4 * inputs[2].shape[3])


def attend_heads(primitive: Attention, query: Tensor, key: Tensor, value: Tensor, limits: Limits) -> Tensor:
    """Attention over four axes, to which the limits broadcast."""
    shapes = [query.shape[:3]] * 3 + [(*query.shape[:3], key.shape[2])]
    given = [broadcast_to(x, shape) for x, shape in zip(limits, shapes, strict=True) if x is not None]
    return apply(primitive, query, key, value, *given)


def attend(primitive: Attention, query: Tensor, key: Tensor, value: Tensor, limits: Limits) -> Tensor:
    """Attention over any leading axes, which broadcast."""
    queries, keys = query.shape[-2], key.shape[-2]
    lasts = [query.shape[-2:], key.shape[-2:], value.shape[-2:], *[(queries,)] * 3, (queries, keys)]
    operands = [(x, last) for x, last in zip((query, key, value, *limits), lasts, strict=True) if x is not None]
    leading = broadcast_shapes("attention", [x.shape[: -len(last)] for x, last in operands])
    batch = (product(leading[:-1]), product(leading[-1:])) if len(leading) != 1 else (leading[0], 1)
    stacked = [reshape(broadcast_to(x, leading + last), batch + last) for x, last in operands]
    return reshape(apply(primitive, *stacked), (*leading, queries, value.shape[-1]))


def spans_around(positions: Tensor, keys: Dim, before: int | None, after: int | None) -> tuple[Spans, Limits]:
    """The spans of queries that see so many keys before and after their positions. None is no limit."""
    width = None if before is None or after is None else before + after + 1
    firsts = scalar(0, INT64) if before is None else positions - before
    ends = scalar(keys, INT64) if after is None else positions + (after + 1)
    return Spans(after == 0, width), Limits(firsts, ends)


@plain_settings
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale + mask) @ value. A boolean mask is true where a query may look."""
    query, key, value = promoted(query, key, value)
    features = query.shape[-1] if min(query.ndim, key.ndim, value.ndim) >= 2 else None
    if not isinstance(features, int):
        raise InputError(f"attention needs [..., positions, features], but got {query.type}, {key.type}, {value.type}")
    zero, hidden = scalar(0, query.dtype), scalar(-math.inf, query.dtype)
    mask = None if attn_mask is None else as_tensor(attn_mask)
    if mask is not None:
        mask = where(mask, zero, hidden) if mask.dtype.kind == "b" else mask.astype(query.dtype)
    spans, limits = spans_around(arange(query.shape[-2]), key.shape[-2], None, 0) if is_causal else (None, Limits())
    scale = 1 / math.sqrt(features or 1) if scale is None else checked_number("scale", scale)
    return attend(Attention(scale, True, spans), query, key, value, limits._replace(mask=mask))


def attend_positions(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool,
    window: int | None = None,
    real_keys: Tensor | None = None,
    dropout: float = 0,
) -> Tensor:
    """Attention of queries that are the last positions of the keys. Neighbouring query heads may share a key head.

    A query sees the keys that are less than `window` positions from it, and that are true in `real_keys`
    [batch, keys]. One that sees none gives zeros.
    """
    queries, keys = query.shape[2], key.shape[2]
    spans, limits = None, Limits()
    if causal or window is not None:
        reach = None if window is None else window - 1
        spans, limits = spans_around(arange(keys - queries, keys), keys, reach, 0 if causal else reach)
    mask = None if real_keys is None else where(real_keys[:, None, None], scalar(0, query.dtype), -math.inf)
    seeds = functional.random_row_seeds(query.shape[:3]) if functional.checked_probability(dropout) else None
    limits = limits._replace(seeds=seeds, mask=mask)
    return attend_heads(Attention(scale, True, spans, dropout), query, key, value, limits)
