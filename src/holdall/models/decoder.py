"""The decoder that Llama and its relatives share. A family subclasses it, and overrides what it does otherwise."""

from __future__ import annotations

from typing import Any

from holdall import ops
from holdall.models import rope
from holdall.models.attention import FULL, SLIDING, attention, heads_of
from holdall.models.config import MOST_LAYERS, Config
from holdall.models.family import Family, Head
from holdall.models.heads import features, last_token
from holdall.models.names import FEATURES, GENERATION, SEQUENCES, TAGS
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor

DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "attention_dropout": 0,
    "pad_token_id": None,
    **rope.KEYS,
    "classifier_dropout": None,
    "hidden_dropout": 0.1,
    "token_classification_bias": True,
}


class Decoder:
    """Token embeddings, layers of attention and a gated MLP with a norm before each, and a last norm."""

    net: Net
    text: Text
    last_norm = "norm"

    def __init__(self, config: Config) -> None:
        self.config = config
        self.width, self.heads = self.config.count("hidden_size"), self.config.count("num_attention_heads")
        self.key_heads = self.config.count("num_key_value_heads", self.heads)
        if self.heads % self.key_heads:
            self.config.refuse("num_attention_heads", f"a multiple of num_key_value_heads, which is {self.key_heads}")
        self.features = self.config.count("head_dim", self.width // self.heads, most=1 << 16)
        self.depth = self.config.count("num_hidden_layers", most=MOST_LAYERS)

    @classmethod
    def body(cls, net: Net, text: Text) -> Tensor:
        """The family's body."""
        self = cls(net.config)
        self.net, self.text = net, text
        x = self.embedded()
        for index, (rotation, window) in enumerate(zip(self.rotations(), self.windows(), strict=True)):
            x = self.layer(net.at(f"layers.{index}"), x, index, rotation, window)
        return self.norm(net, self.last_norm, x)

    def layer(self, net: Net, x: Tensor, index: int, rotation: rope.Rotation | None, window: int | None) -> Tensor:
        """A layer's output."""
        normed = self.norm(net, "input_layernorm", x)
        return self.after_attention(net, x, self.attended(net.at("self_attn"), normed, index, rotation, window))

    def embedded(self) -> Tensor:
        """The first layer's input."""
        rows, padding = self.config.count("vocab_size"), self.config.token("pad_token_id")
        return self.net.embedding("embed_tokens", self.text.tokens, rows, self.width, padding)

    def rotary_settings(self) -> Config:
        """The rotary settings, which all the layers that rotate share."""
        return rope.rope_settings(self.config)

    def rotations(self) -> list[rope.Rotation | None]:
        """For each layer, how its queries and keys are rotated."""
        return [rope.Rotation(self.rotary_settings(), self.features, self.text.positions)] * self.depth

    def windows(self) -> list[int | None]:
        """For each layer, how many keys a query sees at most, its own included."""
        return [None] * self.depth

    def typed_windows(self, usually_slides: list[bool]) -> list[int | None]:
        """The windows of a family with `layer_types`."""
        types = self.config.each_layer("layer_types", (FULL, SLIDING), [SLIDING if x else FULL for x in usually_slides])
        return [self.config.count("sliding_window") if each == SLIDING else None for each in types]

    def norm(self, net: Net, name: str, x: Tensor) -> Tensor:
        """The family's norm."""
        return net.rms_norm(name, x, self.config.number("rms_norm_eps"))

    def projected(self, net: Net, x: Tensor, bias: bool | None = None) -> list[Tensor]:
        """The heads of the queries, keys and values."""
        bias = self.config.flag("attention_bias") if bias is None else bias
        return [
            heads_of(net.linear(name, x, heads * self.features, bias), self.features)
            for name, heads in (("q_proj", self.heads), ("k_proj", self.key_heads), ("v_proj", self.key_heads))
        ]

    def attention_settings(self, index: int) -> dict[str, Any]:
        """A layer's further arguments for `attention`."""
        return {"causal_layer": index}

    def attended(self, net: Net, x: Tensor, index: int, rotation: rope.Rotation | None, window: int | None) -> Tensor:
        """What a layer's attention adds."""
        heads, settings = self.projected(net, x), self.attention_settings(index)
        joined = attention(net, self.text, *heads, rotation=rotation, window=window, **settings)
        return net.linear("o_proj", joined, self.width, self.config.flag("attention_bias"))

    def after_attention(self, layer: Net, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of a layer, from its input and what its attention adds."""
        x = x + attended
        return x + self.mlp(layer.at("mlp"), self.norm(layer, "post_attention_layernorm", x))

    def mlp(self, net: Net, x: Tensor, activation: str = "hidden_act", inner: int | None = None) -> Tensor:
        """What a layer's MLP adds."""
        inner, bias = inner or self.config.count("intermediate_size"), self.config.flag("mlp_bias")
        gate = net.activation(activation, net.linear("gate_proj", x, inner, bias))
        up = net.linear("up_proj", x, inner, bias)
        with ops.name_scope(net.scope()):
            gated = gate * up
        return net.linear("down_proj", gated, self.width, bias)


def decoder_of(family: Family, config: Config) -> Decoder | None:
    """A family's decoder, if its body is one, to be asked about its sizes and its layers."""
    kind = getattr(family.body, "__self__", None)
    return kind(config) if kind else None


def _tags(net: Net, x: Tensor, text: Text) -> Tensor:
    x = net.dropout(x, "classifier_dropout", "hidden_dropout")
    return net.classifier("score", x, net.config.flag("token_classification_bias"))


HEADS: dict[str, Head] = {
    GENERATION: lambda net, x, text: net.unembedding("lm_head", x, "embed_tokens"),
    SEQUENCES: lambda net, x, text: net.classifier("score", last_token(net, x, text), bias=False),
    TAGS: _tags,
    FEATURES: features,
}
