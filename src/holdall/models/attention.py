"""Attention between the projections of a layer: heads, rotation, the cache, and what each position sees."""

from __future__ import annotations

from holdall import ops
from holdall.models.net import Net, Text
from holdall.models.rope import Rotation
from holdall.ops.attention import attend_positions
from holdall.ops.tensor import Tensor

FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR, CONV = "linear_attention", "conv"  # The types of layer that have a state in place of keys and values.


def heads_of(x: Tensor, features: int) -> Tensor:
    """[batch, length, width] as [batch, heads, length, features]."""
    return ops.swapaxes(x.reshape(*x.shape[:2], x.shape[2] // features, features), 1, 2)


def attention(
    net: Net,
    text: Text,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal_layer: int | None = None,
    rotation: Rotation | None = None,
    window: int | None = None,
    scale: float | None = None,
    dropout: str = "attention_dropout",
) -> Tensor:
    """Attends with heads, and joins them again. A causal layer gives its number, under which its keys are cached."""
    batch, heads, length, features = query.shape
    assert isinstance(features, int)
    with ops.name_scope(net.scope()):
        if rotation:
            query, key = rotation(query), rotation(key)
        if causal_layer is not None:
            key, value = text.with_past(causal_layer, key, value)
        result = attend_positions(
            query,
            key,
            value,
            scale=scale or features**-0.5,
            causal=causal_layer is not None,
            window=window,
            real_keys=text.is_real,
            dropout=net.config.rate(dropout) * net.is_training,
        )
        return ops.swapaxes(result, 1, 2).reshape(batch, length, heads * features)
