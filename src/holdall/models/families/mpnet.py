"""MPNet: RoBERTa without types of tokens, and with a learned bias on the scores for each distance."""

from dataclasses import replace

import numpy as np

from holdall import ops
from holdall.models.attention import heads_of
from holdall.models.config import MOST_LAYERS
from holdall.models.families import bert, roberta
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor

_PADDING, _BUCKETS, _FARTHEST = 1, 32, 128  # Transformers has these, whatever the configuration says.


def _bias(net: Net, text: Text, heads: int) -> Tensor:
    """[batch or 1, heads, length, length]. Each side has a bucket for each of 8 distances, and 8 ever wider ones."""
    offsets, exact = np.arange(-_FARTHEST, _FARTHEST + 1), _BUCKETS // 4
    wide = exact + np.searchsorted(np.geomspace(exact, _FARTHEST, exact + 1).round(6)[1:-1], abs(offsets), "right")
    buckets = np.minimum(abs(offsets), wide) + (offsets > 0) * (_BUCKETS // 2)
    rows, places = net.config.count("relative_attention_num_buckets"), ops.arange(text.tokens.shape[1])
    by_offset = net.embedding("encoder.relative_attention_bias", ops.constant(buckets), rows, heads).T
    bias = ops.take(by_offset, ops.clip(places - places[:, None], -_FARTHEST, _FARTHEST) + _FARTHEST, 1)[None]
    return bias if text.is_real is None else bias + ops.where(text.is_real[:, None, None], 0.0, np.finfo("f").min)


def _body(net: Net, text: Text) -> Tensor:
    config, tables = net.config, net.at("embeddings")
    width, eps = config.count("hidden_size"), config.number("layer_norm_eps")
    features, rows = config.share_of("hidden_size", "num_attention_heads"), config.count("max_position_embeddings")
    x = net.embedding(bert.WORDS, text.tokens, config.count("vocab_size"), width, _PADDING)
    x = x + tables.embedding("position_embeddings", roberta.positions_after(text, _PADDING), rows, width, _PADDING)
    x, bias = net.dropout(tables.layer_norm("LayerNorm", x, eps), bert.DROPOUT), _bias(net, text, width // features)
    for index in range(config.count("num_hidden_layers", most=MOST_LAYERS)):
        layer = net.at(f"encoder.layer.{index}")
        own = layer.at("attention.attn")
        query, key, value = (heads_of(own.linear(name, x, width), features) for name in "qkv")
        with ops.name_scope(own.scope()):
            shares = ops.softmax(query @ ops.swapaxes(key, 2, 3) * features**-0.5 + bias, -1)
            joined = ops.swapaxes(net.dropout(shares, "attention_probs_dropout_prob") @ value, 1, 2).reshape(x.shape)
        x = layer.layer_norm("attention.LayerNorm", net.dropout(own.linear("o", joined, width), bert.DROPOUT) + x, eps)
        inner = layer.activation("hidden_act", layer.linear("intermediate.dense", x, config.count("intermediate_size")))
        added = net.dropout(layer.linear("output.dense", inner, width), bert.DROPOUT)
        x = layer.layer_norm("output.LayerNorm", added + x, eps)
    return x


_SHARED = {key: each for key, each in roberta.FAMILY.defaults.items() if key != "type_vocab_size"}
FAMILY = replace(
    roberta.FAMILY,
    name="mpnet",
    class_prefix="MPNet",
    body=_body,
    defaults=_SHARED | {"vocab_size": 30527, "relative_attention_num_buckets": _BUCKETS},
    ignored=(),
    base="mpnet",
)
