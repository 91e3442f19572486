"""Attention and rotary positions, as the standard names them. Heads are [batch, heads, positions, features]."""

from __future__ import annotations

import math
from typing import NamedTuple

from holdall import ops
from holdall.formats.onnx.operators.table import numbers, operator, require_among
from holdall.ir.primitive import broadcast_shapes
from holdall.ir.sizes import Dim
from holdall.ops.attention import Attention, Limits, Spans, attend_heads, for_each_head, spans_around
from holdall.ops.rotary import rotated
from holdall.ops.slicing import pad_constant
from holdall.ops.tensor import Tensor, promoted


def heads_apart(x: Tensor, heads: Dim) -> Tensor:
    return x if x.ndim == 4 else ops.swapaxes(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 1, 2)


def heads_joined(y: Tensor) -> Tensor:
    batch, heads, positions, features = y.shape
    return ops.swapaxes(y, 1, 2).reshape(batch, positions, heads * features)


class Sight(NamedTuple):
    """What each query sees: spans of keys, and an additive mask inside them."""

    spans: Spans | None
    limits: Limits

    def whole_mask(self, k: Tensor) -> Tensor | None:
        if self.spans is None:
            return self.limits.mask
        mask = ops.scalar(0, k.dtype) if self.limits.mask is None else self.limits.mask
        return self.limits.inside(mask, k.shape[2], -math.inf)


def sight_of(
    q: Tensor, k: Tensor, mask: Tensor | None, offset: Tensor | Dim, before: int, after: int, ends: Tensor | None = None
) -> Sight:
    """Lets each query see so many keys before and after itself, where -1 is no limit, but none from `ends` on.

    `offset` is the first query's position. It may differ between examples, as `ends` does.
    """
    if before < 0 and after < 0 and ends is None:
        return Sight(None, Limits(mask=mask))
    positions = ops.arange(q.shape[2]) + (ops.reshape(offset, (-1, 1, 1)) if isinstance(offset, Tensor) else offset)
    # Farther than this is as good as no limit, and cannot overflow.
    spans, limits = spans_around(
        positions, k.shape[2], *(each if 0 <= each < 2**48 else None for each in (before, after))
    )
    if ends is not None and limits.ends is not None:
        limits = limits._replace(ends=ops.minimum(limits.ends, ops.reshape(ends, (-1, 1, 1))))
    return Sight(spans, limits._replace(mask=mask))


def attended(q: Tensor, k: Tensor, v: Tensor, sight: Sight, scale: float | None, softcap: float = 0) -> Tensor:
    if softcap:
        return score_stages(q, k, sight.whole_mask(k), scale, softcap)[-1] @ for_each_head(v, q)
    scale = (numbers(q.shape[3:])[0] or 1) ** -0.5 if scale is None else scale
    batch = broadcast_shapes("attention", [x.shape[:1] for x in (q, k, v)])
    q, k, v = (ops.broadcast_to(x, batch + x.shape[1:]) for x in promoted(q, k, v))
    mask = None if sight.limits.mask is None else sight.limits.mask.astype(q.dtype)
    return attend_heads(Attention(scale, True, sight.spans), q, k, v, sight.limits._replace(mask=mask))


def score_stages(q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None, softcap: float) -> list[Tensor]:
    """The scores, whole: as they come, capped, masked, and as weights."""
    raw = q @ ops.swapaxes(for_each_head(k, q), 2, 3) * (numbers(q.shape[3:])[0] ** -0.5 if scale is None else scale)
    capped = ops.tanh(raw / softcap) * softcap if softcap else raw
    if mask is None:
        return [raw, capped, capped, ops.softmax(capped)]
    empty = ops.equal(ops.max(mask, -1, keepdims=True), -math.inf)
    return [raw, capped, capped + mask, ops.where(empty, 0, ops.softmax(capped + ops.where(empty, 0, mask)))]


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    outputs: int,
) -> list[Tensor]:
    """Computes the standard's Attention, with a softmax in float32 at least, whatever `softmax_precision` allows."""
    require_among(qk_matmul_output_mode, range(4), "Attention with qk_matmul_output_mode")
    q, k, v = heads_apart(query, q_num_heads), heads_apart(key, kv_num_heads), heads_apart(value, kv_num_heads)
    offset: Tensor | Dim = 0 if lengths is None else lengths - q.shape[2]
    if past_key is not None and past_value is not None:
        k, v, offset = ops.concatenate([past_key, k], 2), ops.concatenate([past_value, v], 2), past_key.shape[2]
    keys = k.shape[2]
    if mask is not None:
        mask = ops.where(mask, ops.scalar(0, q.dtype), -math.inf) if mask.dtype.kind == "b" else mask.astype(q.dtype)
    if mask is not None and isinstance(missing := keys - mask.shape[-1], int) and mask.shape[-1] != 1:
        mask = pad_constant(mask, mask.ndim - 1, 0, missing, ops.scalar(-math.inf, q.dtype))
    sight = sight_of(q, k, mask, offset, left_window_size, 0 if is_causal else right_window_size, lengths)
    y = attended(q, k, v, sight, scale, softcap)
    scores = [score_stages(q, k, sight.whole_mask(k), scale, softcap)[qk_matmul_output_mode]] if outputs > 3 else []
    return [y if query.ndim == 4 else heads_joined(y), k, v, *scores]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = heads_apart(x, num_heads)
    cos, sin = (cos, sin) if positions is None else (cos[positions], sin[positions])
    y = rotated(heads, cos, sin, rotary_embedding_dim or heads.shape[-1], interleaved)
    return y if x.ndim == 4 else heads_joined(y)
