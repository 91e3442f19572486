"""Blocks that mix positions through a state of a fixed size: a short causal convolution, and Gated DeltaNet."""

from __future__ import annotations

import math

from holdall import ops
from holdall.models.config import TILED
from holdall.models.names import CONV_STATE, RECURRENT_STATE
from holdall.models.net import Net, Text
from holdall.ops.functional import softplus
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.recurrent import MOST_FEATURES, MOST_TAPS, DeltaRule, ShortConv
from holdall.ops.slicing import Slice
from holdall.ops.tensor import Tensor

_LENGTH_EPS = 1e-6  # Is added to the squared length of a query or a key.


def short_conv(net: Net, text: Text, layer: int, x: Tensor, taps: int, bias: bool = False) -> Tensor:
    """The causal convolution of each channel of [batch, length, channels], whose state is its last inputs."""
    (_, length, channels), name = x.shape, f"{CONV_STATE}.{layer}"
    weight = net.weight("weight", channels, 1, taps)[:, 0]
    with ops.name_scope(net.scope()):
        if taps == 1 or (past := text.state(name, channels, taps - 1)) is None:
            y = apply(ShortConv(), x, weight)
        else:
            joined = ops.concatenate([ops.swapaxes(past, 1, 2), x], 1)
            text.leave_state(name, ops.swapaxes(apply(Slice(1, length, taps - 1, 1), joined), 1, 2))
            y = apply(Slice(1, taps - 1, length, 1), apply(ShortConv(), joined, weight))
        return y + net.weight("bias", channels) if bias else y


def gated_delta_net(net: Net, text: Text, layer: int, x: Tensor) -> Tensor:
    """What a layer of Qwen's linear attention adds."""
    config, (batch, length, model_width), name = net.config, x.shape, f"{RECURRENT_STATE}.{layer}"
    heads, depth, width = (
        config.count(f"linear_{key}", most=MOST_FEATURES) for key in ("num_key_heads", "key_head_dim", "value_head_dim")
    )
    sharers, is_tiled = config.share_of("linear_num_value_heads", "linear_num_key_heads"), TILED in config.layout
    keys, values = heads * depth, heads * sharers * width

    def by_heads(x: Tensor, *features: int) -> Tensor:
        if is_tiled:
            return ops.swapaxes(x.reshape(batch, length, sharers, heads, *features), 2, 3)
        return x.reshape(batch, length, heads, sharers, *features)

    def with_length(x: Tensor, wanted: float) -> Tensor:
        normed = ops.rms_norm(x.reshape(batch, length, heads, depth), depth, None, _LENGTH_EPS / depth)
        return normed * (wanted / math.sqrt(depth))

    x, taps = text.without_padding(x), config.count("linear_conv_kernel_dim", most=MOST_TAPS)
    mixed = short_conv(net.at("conv1d"), text, layer, net.linear("in_proj_qkv", x, 2 * keys + values, False), taps)
    mixed = net.activation("hidden_act", mixed)
    rate, step = (net.linear(f"in_proj_{each}", x, heads * sharers, False) for each in "ba")
    with ops.name_scope(net.scope()):
        query, key, value = ops.split(mixed, [keys, 2 * keys], 2)
        query, key = with_length(query, depth**-0.5), with_length(key, 1)
        speed, bias = (net.weight(each, heads * sharers) for each in ("A_log", "dt_bias"))
        decay = -ops.exp(speed) * softplus(step + bias)
        past, shape = text.state(name, heads * sharers, depth, width), (batch, heads, sharers, depth, width)
        operands = query, key, by_heads(value, width), by_heads(decay), by_heads(ops.sigmoid(rate))
        last, read, _ = apply_all(DeltaRule(), *operands, ops.zeros(shape) if past is None else past.reshape(shape))
        if past is not None:
            text.leave_state(name, last.reshape(past.shape))
        read = (ops.swapaxes(read, 2, 3) if is_tiled else read).reshape(batch, length, heads * sharers, width)
    read = net.rms_norm("norm", read, config.number("rms_norm_eps"))
    gate = net.linear("in_proj_z", x, values, False)
    with ops.name_scope(net.scope()):
        gated = read.reshape(gate.shape) * ops.silu(gate)
    return net.linear("out_proj", gated, model_width, False)
