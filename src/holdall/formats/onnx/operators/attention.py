"""Attention and rotary positions, as the standard names them. Heads are [batch, heads, positions, features]."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from holdall import ops
from holdall.formats.onnx.operators.repeats import repeated, stacked
from holdall.formats.onnx.operators.table import numbers, operator, require_among
from holdall.ir.sizes import Dim
from holdall.ops.rotary import rotated
from holdall.ops.slicing import pad_constant
from holdall.ops.tensor import Tensor


def heads_apart(x: Tensor, heads: Dim) -> Tensor:
    return x if x.ndim == 4 else ops.swapaxes(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 1, 2)


def heads_joined(y: Tensor) -> Tensor:
    batch, heads, positions, features = y.shape
    return ops.swapaxes(y, 1, 2).reshape(batch, positions, heads * features)


def _repeated(x: Tensor, like: Tensor) -> Tensor:
    """Keys or values with one head for each of the query's."""
    batch, heads, *rest = x.shape
    copies = ops.broadcast_to(x[:, :, None], (batch, heads, like.shape[1] // heads, *rest))
    return x if heads == like.shape[1] else copies.reshape(batch, like.shape[1], *rest)


def visible_keys(queries: Dim, keys: Dim, offset: Tensor | Dim, before: int, after: int) -> list[Tensor]:
    """The conditions that a key lies at most so far before and after a query; -1 is no limit.

    `offset` is the first query's position, perhaps for each example.
    """
    start = ops.reshape(offset, (-1, 1, 1, 1)) if isinstance(offset, Tensor) else offset
    at, key = ops.arange(queries)[:, None] + start, ops.arange(keys)
    return [*([key >= at - before] if before >= 0 else []), *([key <= at + after] if after >= 0 else [])]


def masked(bias: Tensor | None, conditions: Sequence[Tensor], like: Tensor, hidden: float = -math.inf) -> Tensor | None:
    """Makes the additive mask: `bias` where all the conditions hold, and `hidden` elsewhere."""
    if not conditions:
        return bias
    seen = functools.reduce(ops.logical_and, conditions)
    return ops.where(seen, ops.scalar(0, like.dtype) if bias is None else bias, hidden)


def attended(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, softcap: float = 0) -> Tensor:
    """Computes attention. Heads that share their keys run one after another, so a long cache is never copied."""
    if softcap:
        return score_stages(q, k, mask, scale, softcap)[-1] @ _repeated(v, q)
    sharers = q.shape[1] // k.shape[1]
    if not isinstance(sharers, int) or sharers == 1 or k.shape[1] == 1:
        return ops.scaled_dot_product_attention(q, _repeated(k, q), _repeated(v, q), mask, scale=scale)

    def one_of_each_group(first: int) -> Tensor:
        own = mask if mask is None or mask.ndim < 3 or mask.shape[-3] == 1 else mask[..., first::sharers, :, :]
        return ops.swapaxes(ops.scaled_dot_product_attention(q[:, first::sharers], k, v, own, scale=scale), 1, 2)

    joined = stacked(repeated(one_of_each_group, range(sharers)), 3)
    return ops.swapaxes(joined.reshape(*joined.shape[:2], q.shape[1], v.shape[3]), 1, 2)


def score_stages(q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None, softcap: float) -> list[Tensor]:
    """The scores, whole: as they come, capped, masked, and as weights."""
    raw = q @ ops.swapaxes(_repeated(k, q), 2, 3) * (numbers(q.shape[3:])[0] ** -0.5 if scale is None else scale)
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
        mask = masked(None, [mask], q) if mask.dtype.kind == "b" else mask.astype(q.dtype)
    if mask is not None and isinstance(missing := keys - mask.shape[-1], int) and mask.shape[-1] != 1:
        mask = pad_constant(mask, mask.ndim - 1, 0, missing, ops.scalar(-math.inf, q.dtype))
    conditions = visible_keys(q.shape[2], keys, offset, left_window_size, 0 if is_causal else right_window_size)
    if lengths is not None:
        conditions.append(ops.arange(keys) < ops.reshape(lengths, (-1, 1, 1, 1)))
    mask = masked(mask, conditions, q)
    y = attended(q, k, v, mask, scale, softcap)
    scores = [score_stages(q, k, mask, scale, softcap)[qk_matmul_output_mode]] if outputs > 3 else []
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
