"""Attention with its projections, padding masks or key-value cache built in."""

from __future__ import annotations

from typing import Any

from holdall import ops
from holdall.formats.onnx.operators.attention import Sight, attended, heads_apart, heads_joined, sight_of
from holdall.formats.onnx.operators.indexing import grid, scattered
from holdall.formats.onnx.operators.table import Ints, dims, operator, require
from holdall.ir.sizes import Dim, larger
from holdall.ir.types import INT64
from holdall.ops.attention import Limits
from holdall.ops.rotary import rotated
from holdall.ops.slicing import pad_constant, split_sizes
from holdall.ops.tensor import Tensor


def _unpadded(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """The keys that count, from a 0 or 1 for each, or from where each sequence ends and perhaps where it starts."""
    require(mask.ndim <= 3, "attention with a padding mask of 4 dimensions")
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    has_starts, positions = mask.shape[0] == 2 * batch, ops.arange(keys)
    bounds = mask.reshape(2 if has_starts else 1, batch, 1, 1, 1)
    return (positions < bounds[0]) & (positions >= bounds[1]) if has_starts else positions < bounds[0]


def _attended(
    heads: list[Tensor],
    past: list[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    hidden: float,
    scale: float,
    causal: int,
) -> list[Tensor]:
    """The result, and the keys and values so far. Padding only lowers a score by `hidden`."""
    (q, k, v), offset = heads, past[0].shape[2] if past else 0
    if past:
        k, v = ops.concatenate([past[0], k], 2), ops.concatenate([past[1], v], 2)
    if mask is not None:
        padding = ops.where(_unpadded(mask, q.shape[0], k.shape[2]), ops.scalar(0, q.dtype), hidden)
        bias = padding if bias is None else bias + padding
    sight = sight_of(q, k, bias, offset, -1, 0 if causal else -1)
    return [heads_joined(attended(q, k, v, sight, scale or None)), k, v]


def self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -1e4,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    require(not do_rotary and not past_present_share_buffer, "Attention with do_rotary or past_present_share_buffer")
    parts = split_sizes(projected, qkv_hidden_sizes or [projected.shape[2] // 3] * 3, 2)
    heads = [heads_apart(part, num_heads) for part in parts]
    y, k, v = _attended(heads, [] if past is None else list(past), mask, bias, mask_filter_value, scale, unidirectional)
    return [y, ops.stack([k, v])] if k.shape == v.shape else [y]


@operator("com.microsoft.Attention", passing_to=self_attention)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **settings: Any,
) -> list[Tensor]:
    return self_attention(ops.linear(x, weight.T, bias), mask, past, score_bias, **settings)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *shared_buffer: Tensor | None,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    parts = _present(query, key, value)
    require(len(parts) == 3, "MultiHeadAttention with packed inputs")
    require(not _present(*shared_buffer), "MultiHeadAttention with past_sequence_length or cache_indirection")
    if bias is not None:  # Keys and values that come as heads have had theirs.
        biases = ops.split(bias, [query.shape[2], 2 * query.shape[2]])
        parts = [part + each if part.ndim == 3 else part for part, each in zip(parts, biases, strict=True)]
    heads, past = [heads_apart(part, num_heads) for part in parts], _present(past_key, past_value)
    return _attended(heads, past, mask, score_bias, mask_filter_value, scale, unidirectional)


def _present(*inputs: Tensor | None) -> list[Tensor]:
    return [each for each in inputs if each is not None]


def _cached(past: Tensor | None, new: Tensor, positions: Tensor, total: Dim) -> Tensor:
    """Writes new keys or values into the past, which may be just long enough, or a buffer with room for more."""
    past = new[:, :, :0] if past is None else past
    room = pad_constant(past, 2, 0, larger(total, past.shape[2]) - past.shape[2], ops.scalar(0, new.dtype))
    return scattered(room, [grid(new.shape[0], 0, 3), grid(new.shape[1], 1, 3), positions[:, None]], new)


def _with_sink(k: Tensor, v: Tensor, mask: Tensor, scores: Tensor) -> list[Tensor]:
    """Adds one more key, which has a fixed score for each head and adds nothing to the result."""
    shape = (mask.shape[0], larger(mask.shape[1], scores.shape[0]), mask.shape[2])
    columns = [ops.broadcast_to(each, (*shape, each.shape[-1])) for each in (mask, scores[:, None, None])]
    return [*(pad_constant(x, 2, 0, 1, ops.scalar(0, x.dtype)) for x in (k, v)), ops.concatenate(columns, -1)]


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
) -> list[Tensor]:
    """Attends to a cache that each sequence fills from the start, as far as `last_positions` says."""
    unusual = _present(*others) or sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}
    require(not unusual, "GroupQueryAttention with norms, query_seqlens, or a quantised or sliding cache")
    if key is None or value is None:
        counts = (num_heads, kv_num_heads, kv_num_heads)
        q, k, v = split_sizes(heads_apart(query, sum(counts)), counts, 1)
    else:
        q, k, v = heads_apart(query, num_heads), heads_apart(key, kv_num_heads), heads_apart(value, kv_num_heads)
    steps, (total,), lasts = q.shape[2], dims(total_length), last_positions.astype(INT64).reshape(q.shape[0], 1)
    starts = ops.relu(lasts + 1 - steps)
    positions = starts + ops.arange(steps)
    if do_rotary and cos is not None and sin is not None:
        rows = positions if position_ids is None else position_ids
        q, k = (rotated(x, cos[rows], sin[rows], 2 * cos.shape[1], rotary_interleaved) for x in (q, k))
    present = [_cached(past_key, k, positions, total), _cached(past_value, v, positions, total)]
    k, v = (each[:, :, :total] for each in present)
    sight = sight_of(q, k, bias, starts, max(local_window_size - 1, -1), 0 if causal else -1, lasts + 1)
    if (sinks is not None or smooth_softmax == 1) and (mask := sight.whole_mask(k)) is not None:
        k, v, mask = _with_sink(k, v, mask, ops.zeros(1, q.dtype) if sinks is None else sinks)
        sight = Sight(None, Limits(mask=mask))
    return [heads_joined(attended(q, k, v, sight, scale or None, softcap)), *present]


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require(not is_packed_batching and scale == 1, "RotaryEmbedding with is_packed_batching or scale")
    width = rotary_embedding_dim or 2 * cos.shape[1]
    heads = heads_apart(x, num_heads or x.shape[-1] // width)
    if positions.ndim < 2:  # Only the first position is given.
        positions = positions.reshape(1, 1) + ops.arange(heads.shape[2])
    y = rotated(heads, cos[positions], sin[positions], width, interleaved)
    return y if x.ndim == 4 else heads_joined(y)
