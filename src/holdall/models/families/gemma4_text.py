"""Gemma 4: Gemma 3's layers with an embedding for each, two sizes of head, and last layers that reuse earlier keys."""

from functools import cache, cached_property
from typing import Any

from holdall import ops
from holdall.models import decoder
from holdall.models.attention import FULL, SLIDING, attention, heads_of
from holdall.models.config import Config
from holdall.models.experts import experts, routed
from holdall.models.families.gemma3_text import Gemma3, capped_logits
from holdall.models.family import Family
from holdall.models.names import FEATURES, GENERATION
from holdall.models.net import Net
from holdall.models.rope import Rotation, rope_settings_of
from holdall.ops.tensor import Tensor

_OWN_SIZES = ("head_dim", "num_key_value_heads")


class Gemma4(Gemma3):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.get("use_bidirectional_attention") not in (None, "vision"):  # That of pictures leaves text causal.
            config.lack("use_bidirectional_attention")
        self.first_sharing = self.depth - config.count_or_zero("num_kv_shared_layers", self.depth - 1)
        self.input_width = config.count_or_zero("hidden_size_per_layer_input")
        self._entries: dict[int | None, tuple[int, Tensor, Tensor]] = {}  # For each window: a layer, keys and values.

    def norm(self, net: Net, name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, self.config.number("rms_norm_eps"))

    def _unscaled_norm(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, x.shape[-1], None, self.config.number("rms_norm_eps"))

    def windows(self) -> list[int | None]:
        return [*self.typed_windows([(index + 1) % 6 != 0 for index in range(self.depth)])[:-1], None]

    @cached_property
    def head_sizes(self) -> list[tuple[int, int]]:
        """For each layer, the features of a head and the number of key heads."""
        config, listed = self.config, self.config.section("per_layer_config")
        if "per_layer_config" in config.given:
            if not all(key.isdecimal() and len(key) < 9 and int(key) < self.depth for key in listed):
                config.refuse("per_layer_config", f"settings by the number of a layer, of which there are {self.depth}")
            by_layer = {int(key): Config(listed, {}, config.where).section(key) for key in listed}
        else:
            heads = config.optional_count("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
            full = dict(zip(_OWN_SIZES, (config.count("global_head_dim"), heads), strict=True))
            by_layer = {index: full for index, window in enumerate(self.windows()) if not window}
        layers = [Config(by_layer.get(index, {}), {}, config.where) for index in range(self.depth)]
        sizes = [(x.count("head_dim", self.features, 1 << 16), x.count(_OWN_SIZES[1], self.key_heads)) for x in layers]
        if any(x.given.keys() - {*_OWN_SIZES} for x in layers) or any(self.heads % heads for _, heads in sizes):
            config.lack("per_layer_config" if listed else "num_global_key_value_heads")
        if len({*zip(self.windows(), sizes, strict=True)}) != len({*self.windows()}):
            config.lack("per_layer_config")
        return sizes

    def rotations(self) -> list[Rotation | None]:
        @cache
        def rotation(kind: str, features: int) -> Rotation:
            return Rotation(rope_settings_of(self.config, kind, "rope_theta", False), features, self.text.positions)

        layers = zip(self.windows(), self.head_sizes, strict=True)
        return [rotation(SLIDING if x else FULL, size) for x, (size, _) in layers]

    def embedded(self) -> Tensor:
        x, config, width = super().embedded(), self.config, self.input_width
        if width:
            rows, shape = config.count("vocab_size_per_layer_input"), (*x.shape[:2], self.depth, width)
            table = "embed_tokens_per_layer", self.text.tokens, rows, self.depth * width, config.token("pad_token_id")
            mixed = self.net.linear("per_layer_model_projection", x, self.depth * width, False) * self.width**-0.5
            mixed = self.norm(self.net, "per_layer_projection_norm", mixed.reshape(shape))
            self._inputs = (mixed + self.net.embedding(*table).reshape(shape) * width**0.5) * 0.5**0.5
        return x

    def attended(self, net: Net, x: Tensor, index: int, rotation: Rotation | None, window: int | None) -> Tensor:
        (features, key_heads), bias = self.head_sizes[index], self.config.flag("attention_bias")
        assert rotation

        def heads(name: str, count: int) -> Tensor:
            return heads_of(net.linear(name, x, count * features, bias), features)

        query = self.norm(net, "q_norm", heads("q_proj", self.heads))
        if index < self.first_sharing:
            key = heads("k_proj", key_heads)
            value = key if self.config.flag("attention_k_eq_v") and not window else heads("v_proj", key_heads)
            self._entries[window] = index, rotation(self.norm(net, "k_norm", key)), self._unscaled_norm(value)
        elif window not in self._entries:
            self.config.refuse("num_kv_shared_layers", "so few that each type of layer has one with keys of its own")
        else:  # The published files have these too, and nothing reads them.
            shapes = dict.fromkeys(("k_proj", "v_proj"), (key_heads * features, self.width)) | {"k_norm": (features,)}
            for name in (x for x in shapes if net.has(f"{x}.weight")):
                net.weight(f"{name}.weight", *shapes[name], trains=False)
        source, key, value = self._entries[window]
        joined = attention(net, self.text, rotation(query), key, value, causal_layer=source, window=window, scale=1)
        return net.linear("o_proj", joined, self.width, bias)

    def inner_width(self, index: int) -> int:
        is_double = index >= self.first_sharing and self.config.flag("use_double_wide_mlp")
        return self.config.count("intermediate_size") * (1 + is_double)

    def _experts(self, net: Net, x: Tensor) -> Tensor:
        router = net.at("router")
        scaled = self._unscaled_norm(x) * router.weight("scale", self.width) * self.width**-0.5
        routing = routed(router, "proj", scaled, "top_k_experts", is_normalized=True)
        shares = routing.shares * routing.picked(router.weight("per_expert_scale", routing.total))
        normed = self.norm(net, "pre_feedforward_layernorm_2", x)
        added = experts(net.at("experts"), normed, routing._replace(shares=shares), "hidden_activation")
        return self.norm(net, "post_feedforward_layernorm_2", added)

    def layer(self, net: Net, x: Tensor, index: int, rotation: Rotation | None, window: int | None) -> Tensor:
        attended = self.attended(net.at("self_attn"), self.norm(net, "input_layernorm", x), index, rotation, window)
        x = x + self.norm(net, "post_attention_layernorm", attended)
        normed = self.norm(net, "pre_feedforward_layernorm", x)
        added = self.mlp(net.at("mlp"), normed, "hidden_activation", self.inner_width(index))
        if self.config.flag("enable_moe_block"):
            added = self.norm(net, "post_feedforward_layernorm_1", added) + self._experts(net, x)
        x = x + self.norm(net, "post_feedforward_layernorm", added)
        if self.input_width:
            gate = net.activation("hidden_activation", net.linear("per_layer_input_gate", x, self.input_width, False))
            added = net.linear("per_layer_projection", gate * self._inputs[:, :, index], self.width, False)
            x = x + self.norm(net, "post_per_layer_input_norm", added)
        return x * net.weight("layer_scalar", 1, trains=False)


_OWN: dict[str, Any] = {
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size": 2304,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rope_theta": None,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "sliding_window": 512,
    **dict.fromkeys(("layer_types", "per_layer_config", "num_global_key_value_heads", "num_kv_shared_layers")),
    **dict.fromkeys(("final_logit_softcapping", "use_bidirectional_attention")),
    **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    **dict.fromkeys(("attention_bias", "attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block"), False),
}
FAMILY = Family(
    "gemma4_text",
    "Gemma4Text",
    Gemma4.body,
    {GENERATION: capped_logits, FEATURES: decoder.HEADS[FEATURES]},
    decoder.DEFAULTS | _OWN,
    classes={GENERATION: "Gemma4ForCausalLM"},
    unadapted=("per_layer_model_projection.weight",),  # llama.cpp would pass over its adapter.
)
