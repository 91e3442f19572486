"""Finds softmax(query @ key.T * scale + masks) @ value, however it is spelt, so that the scores never exist whole."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from holdall import ops
from holdall.ir.graph import Node, Value
from holdall.ir.layout import Layout
from holdall.ir.primitive import View
from holdall.ir.types import INT64
from holdall.ops.attention import Attention, Limits, attend, attend_heads
from holdall.ops.creation import Iota
from holdall.ops.normalization import Softmax
from holdall.ops.pointwise import ADD, ISNAN, LESS_EQUAL, UNIFORM, WHERE
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Broadcast, Reshape, Transpose, transposed
from holdall.rewrite.matching import Copier, either_order, number, operands, origin, scaled
from holdall.rewrite.spans import band_of

HIDING_FILL = -1e9  # A score at or below this has no weight beside any ordinary one.
MOST_MASKS = 3


class _Fill(NamedTuple):
    """A mask that replaces the scores by `number` wherever `condition` is not `keeps`."""

    condition: Value
    keeps: bool
    number: float


@dataclass
class _Scores:
    query: Value
    transposed_key: Value
    scale: float
    masks: list[Value | _Fill] = field(default_factory=list)  # Innermost first. A plain value is added.


def fuse_attention(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    if not _is_batched_product(node.outputs[0]) or uses[node.inputs[0]] > 1:
        return None
    dropped, value = node.inputs
    weights, dropout, seeds = _behind_dropout(dropped, uses) or (dropped, 0, None)
    guarded = _behind_nan_guard(weights, uses)
    logits = operands(guarded or weights, Softmax())
    scores = _match_scores(logits[0], uses, MOST_MASKS) if logits else None
    if scores is None or not math.isfinite(scores.scale):
        return None
    if len(scores.masks) > 1 and any(map(_is_finite_fill, scores.masks)):
        return None  # Another mask could bring the visible scores down to the fill, which is then no sum.
    query, mask = _query_and_mask(scores, copy)
    spans, limits = (mask is not None and band_of(mask, weights.type.shape)) or (None, Limits(mask=mask))
    limits = limits._replace(seeds=None if seeds is None else ops.squeeze(copy(seeds), -1))
    attention = Attention(scores.scale, guarded is not None, spans, dropout)
    if shared := _shared_heads(scores.transposed_key, value):
        keys, values = (copy(each)[:, :, 0] for each in shared)
        return [attend_heads(attention, query, keys, values, limits)]
    return [attend(attention, query, transposed(copy(scores.transposed_key)), copy(value), limits)]


def find_spans(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    """Gives spans to an attention that was built with a mask, where the mask comes to that."""
    attention = node.primitive
    if not isinstance(attention, Attention) or attention.spans or uses[node.outputs[1]]:
        return None
    query, key, value, *rest = map(copy, node.inputs)
    given = attention.limits(rest)
    if given.mask is None or not (band := band_of(given.mask, given.mask.shape)):
        return None
    spans, limits = band
    # Nothing reads the statistics, so the result stands in for them.
    return [attend_heads(replace(attention, spans=spans), query, key, value, limits._replace(seeds=given.seeds))] * 2


def _behind_dropout(value: Value, uses: Counter[Value]) -> tuple[Value, float, Value] | None:
    """The `x`, `p` and `seeds` of where(p <= uniform(0 1 2 ..., seeds), x / (1 - p), 0), if nothing else reads `x`."""
    match operands(value, WHERE):
        case (kept, raised, zero) if number(zero) == 0 and (pair := operands(kept, LESS_EQUAL)) and uses[raised] == 1:
            p, (x, factor), draw = number(pair[0]), scaled(raised) or (raised, 0), operands(pair[1], UNIFORM)
            if p and 0 < p < 1 and draw and math.isclose(factor * (1 - p), 1, rel_tol=1e-6) and uses[x] == 1:
                (counters, seeds), shape = draw, x.type.shape
                counts_keys = origin(counters)[0] == Iota(shape[-1], INT64)
                fits = x.type == value.type and seeds.type.shape == (*shape[:-1], 1)
                return (x, p, seeds) if counts_keys and fits else None
    return None


def _shared_heads(transposed_key: Value, value: Value) -> tuple[Value, Value] | None:
    keys, values = _copies_behind(transposed_key, (0, 1, 3, 2)), _copies_behind(value, (0, 1, 2, 3))
    return (keys, values) if keys and values and keys.type.shape[:3] == values.type.shape[:3] else None


def _copies_behind(value: Value, axes: tuple[int, ...]) -> Value | None:
    """The [batch, groups, copies, positions, features] that `value` shows as heads, with its axes in this order."""
    views: list[View] = []
    while value.node and isinstance(value.node.primitive, Reshape | Transpose):
        views.append(value.node.primitive)
        value = value.node.inputs[0]
    match origin(value), value.type.shape:
        case (Broadcast(), (original,)), (batch, groups, copies, *rest) if len(rest) == 2:
            layout = Layout.dense(value.type)
            for view in reversed(views):
                if not view.accepts(0, layout):
                    return None
                [layout] = view.view(layout)
            [heads] = Transpose(axes).view(Layout.dense(value.type._replace(shape=(batch, groups * copies, *rest))))
            return value if layout == heads and original.type.shape[-3:-2] == (1,) else None
    return None


def _is_batched_product(value: Value) -> bool:
    match origin(value):
        case Matmul(batch=batch, rows=1, terms=1, relu=False), (_, _):
            return batch > 0 and value.type.rank == batch + 2
    return False


def _behind_nan_guard(value: Value, uses: Counter[Value]) -> Value | None:
    """The `x` of where(isnan(x), 0, x), if nothing else reads it."""
    match operands(value, WHERE):
        case (condition, zero, x) if number(zero) == 0 and operands(condition, ISNAN) == (x,):
            return x if uses[x] == 2 and uses[condition] == 1 and x.type == value.type else None
    return None


def _match_scores(value: Value, uses: Counter[Value], masks_left: int) -> _Scores | None:
    if uses[value] > 1:
        return None
    for inner, mask in _as_masked(value) if masks_left else []:
        if inner.type == value.type and (scores := _match_scores(inner, uses, masks_left - 1)):
            scores.masks.append(mask)
            return scores
    scale = 1.0
    while (step := scaled(value)) and uses[step[0]] == 1:
        value, scale = step[0], scale * step[1]
    if not _is_batched_product(value):
        return None
    (query, query_scale), (key, key_scale) = (scaled(x) or (x, 1.0) for x in origin(value)[1])
    return _Scores(query, key, scale * query_scale * key_scale)


def _as_masked(value: Value) -> list[tuple[Value, Value | _Fill]]:
    """Each way to read the value as scores under a mask."""
    readings: list[tuple[Value, Value | _Fill]] = [*either_order(operands(value, ADD))]
    if choice := operands(value, WHERE):
        for (inner, other), keeps in zip(either_order(choice[1:]), (True, False), strict=True):
            if (fill := number(other)) is not None and fill <= HIDING_FILL:
                readings.append((inner, _Fill(choice[0], keeps, fill)))
    return readings


def _is_finite_fill(mask: Value | _Fill) -> bool:
    return isinstance(mask, _Fill) and math.isfinite(mask.number)


def _query_and_mask(scores: _Scores, copy: Copier) -> tuple[Tensor, Tensor | None]:
    """The query, and the masks joined into one that is added."""
    query = copy(scores.query)
    total: Tensor | None = None
    for mask in scores.masks:
        if isinstance(mask, Value):
            total = copy(mask) if total is None else total + copy(mask)
            continue
        visible = copy(mask.condition) if mask.keeps else ~copy(mask.condition)
        total = ops.where(visible, 0 if total is None else total, ops.scalar(mask.number, query.dtype))
        if _is_finite_fill(mask):
            # A row that sees nothing weighs all keys alike and has no gradient. With a query of zeros, so does ours.
            sees = ops.max(total, -1, keepdims=True) if total.ndim else total
            query = ops.where(ops.equal(sees, 0), query, 0)
    return query, total
