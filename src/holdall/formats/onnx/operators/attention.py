"""Attention and rotary positions, as opset 23 names them."""

from __future__ import annotations

import math

from holdall import ops
from holdall.formats.onnx.operators.shapes import pad_axis
from holdall.formats.onnx.operators.table import operator, require
from holdall.ops.tensor import Tensor


def _heads_apart(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else ops.swapaxes(x.reshape(*x.shape[:2], heads, -1), 1, 2)


def _heads_like(y: Tensor, x: Tensor) -> Tensor:
    return y if x.ndim == 4 else ops.swapaxes(y, 1, 2).reshape(*x.shape[:2], -1)


def _repeated(x: Tensor, like: Tensor) -> Tensor:
    """Keys or values with one head for each of the query's."""
    batch, heads, *rest = x.shape
    copies = ops.broadcast_to(x[:, :, None], (batch, heads, like.shape[1] // heads, *rest))
    return x if heads == like.shape[1] else copies.reshape(batch, like.shape[1], *rest)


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
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    require(not softcap, "Attention with softcap")
    require(lengths is None, "Attention with nonpad_kv_seqlen")
    q, k, v = _heads_apart(query, q_num_heads), _heads_apart(key, kv_num_heads), _heads_apart(value, kv_num_heads)
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        k, v = ops.concatenate([past_key, k], 2), ops.concatenate([past_value, v], 2)
    zero, hidden = ops.scalar(0, q.dtype), ops.scalar(-math.inf, q.dtype)
    if mask is not None:
        mask = ops.where(mask, zero, hidden) if mask.dtype.kind == "b" else mask
        if isinstance(missing := k.shape[2] - mask.shape[-1], int) and mask.shape[-1] != 1:
            mask = pad_axis(mask, mask.ndim - 1, 0, missing, "constant", hidden)
    if is_causal:
        seen = ops.arange(k.shape[2]) <= ops.arange(past, past + q.shape[2])[:, None]
        mask = ops.where(seen, zero if mask is None else mask, hidden)
    y = ops.scaled_dot_product_attention(q, _repeated(k, q), _repeated(v, q), mask, scale=scale)
    return [_heads_like(y, query), k, v]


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
    heads = _heads_apart(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((each if positions is None else each[positions])[:, None, :, : width // 2] for each in (cos, sin))
    turned = heads[..., :width]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else ops.split(turned, 2, -1)
    pairs = ops.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(turned.shape)
    return _heads_like(pairs if turned is heads else ops.concatenate([pairs, heads[..., width:]], -1), x)
