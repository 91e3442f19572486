"""LFM2 and LFM2.5: a gated short convolution in most layers, and attention in the others."""

from typing import Any

from holdall import ops
from holdall.models import decoder
from holdall.models.attention import CONV, FULL, attention
from holdall.models.config import Config
from holdall.models.family import Family
from holdall.models.names import FEATURES, GENERATION
from holdall.models.net import Net
from holdall.models.recurrent import short_conv
from holdall.models.rope import Rotation
from holdall.ops.recurrent import MOST_TAPS
from holdall.ops.tensor import Tensor


class Lfm2(decoder.Decoder):
    last_norm = "embedding_norm"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        attending = [*range(self.depth)] if config.get("full_attn_idxs") is None else config.get("full_attn_idxs")
        if not isinstance(attending, list):
            config.refuse("full_attn_idxs", "a list of the layers with attention")
        usual = [FULL if index in attending else CONV for index in range(self.depth)]
        self.layer_types = config.each_layer("layer_types", (CONV, FULL), usual)
        self.inner = config.count("intermediate_size")
        if config.flag("block_auto_adjust_ff_dim"):
            self.inner = 2 * self.inner // 3
            if config.get("block_ffn_dim_multiplier") is not None:
                multiple = config.count("block_multiple_of")
                self.inner = -(-int(config.number("block_ffn_dim_multiplier") * self.inner) // multiple) * multiple

    def norm(self, net: Net, name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, self.config.number("norm_eps"))

    def attended(self, net: Net, x: Tensor, index: int, rotation: Rotation | None, window: int | None) -> Tensor:
        query, key, value = self.projected(net, x, bias=False)
        query, key = self.norm(net, "q_layernorm", query), self.norm(net, "k_layernorm", key)
        joined = attention(net, self.text, query, key, value, causal_layer=index, rotation=rotation)
        return net.linear("out_proj", joined, self.width, False)

    def convolved(self, net: Net, x: Tensor, index: int) -> Tensor:
        """What a layer's convolution adds."""
        bias, taps = self.config.flag("conv_bias"), self.config.count("conv_L_cache", most=MOST_TAPS)
        before, after, x = ops.split(net.linear("in_proj", x, 3 * self.width, bias), 3, 2)
        with ops.name_scope(net.scope()):
            x = self.text.without_padding(before * x)
        x = short_conv(net.at("conv"), self.text, index, x, taps, bias)
        with ops.name_scope(net.scope()):
            x = after * x
        return net.linear("out_proj", x, self.width, bias)

    def layer(self, net: Net, x: Tensor, index: int, rotation: Rotation | None, window: int | None) -> Tensor:
        normed, mlp = self.norm(net, "operator_norm", x), net.at("feed_forward")
        if self.layer_types[index] == CONV:
            x = x + self.convolved(net.at("conv"), normed, index)
        else:
            x = x + self.attended(net.at("self_attn"), normed, index, rotation, window)
        normed = self.norm(net, "ffn_norm", x)
        gate, up = (mlp.linear(name, normed, self.inner, False) for name in ("w1", "w3"))
        with ops.name_scope(mlp.scope()):
            gated = ops.silu(gate) * up
        return x + mlp.linear("w2", gated, self.width, False)


_UNUSED = ("hidden_act", "rms_norm_eps", "attention_dropout")
_OWN: dict[str, Any] = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "conv_L_cache": 3,
    "conv_bias": False,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
    **dict.fromkeys(("layer_types", "full_attn_idxs")),
}
_OF_TRAINING = """
    block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_xavier_init conv_dim conv_dim_out
    conv_use_xavier_init num_heads
"""
FAMILY = Family(
    "lfm2",
    "Lfm2",
    Lfm2.body,
    {task: decoder.HEADS[task] for task in (GENERATION, FEATURES)},
    {key: each for key, each in decoder.DEFAULTS.items() if key not in _UNUSED} | _OWN,
    fixed={"block_use_swiglu": True, "use_pos_enc": True},
    ignored=_OF_TRAINING.split(),
    synonyms={"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
)
