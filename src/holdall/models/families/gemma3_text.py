"""Gemma 3 and EmbeddingGemma: four norms in a layer, and a short window with its own rotation in most layers."""

import math
from typing import Any

from holdall import ops
from holdall.models import decoder
from holdall.models.attention import FULL, SLIDING
from holdall.models.family import Family
from holdall.models.names import FEATURES, GENERATION, SEQUENCES
from holdall.models.net import Net, Text
from holdall.models.rope import Rotation, rope_settings_of
from holdall.ops.tensor import Tensor


class Gemma3(decoder.Decoder):
    def embedded(self) -> Tensor:
        return super().embedded() * math.sqrt(self.width)

    def norm(self, net: Net, name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, self.config.number("rms_norm_eps"), offset=1)

    def windows(self) -> list[int | None]:
        period = self.config.count("sliding_window_pattern")
        windows = self.typed_windows([(index + 1) % period != 0 for index in range(self.depth)])
        if self.config.flag("use_bidirectional_attention"):  # The window then spans both sides.
            return [each and each // 2 + 1 for each in windows]
        return windows

    def rotations(self) -> list[Rotation | None]:
        far, near = (
            Rotation(rope_settings_of(self.config, kind, theta, kind == FULL), self.features, self.text.positions)
            for kind, theta in ((FULL, "rope_theta"), (SLIDING, "rope_local_base_freq"))
        )
        return [near if window else far for window in self.windows()]

    def projected(self, net: Net, x: Tensor, bias: bool | None = None) -> list[Tensor]:
        query, key, value = super().projected(net, x)
        return [self.norm(net, "q_norm", query), self.norm(net, "k_norm", key), value]

    def attention_settings(self, index: int) -> dict[str, Any]:
        return {
            "causal_layer": None if self.config.flag("use_bidirectional_attention") else index,
            "scale": self.config.number("query_pre_attn_scalar") ** -0.5,
        }

    def after_attention(self, layer: Net, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.norm(layer, "post_attention_layernorm", attended)
        added = self.mlp(layer.at("mlp"), self.norm(layer, "pre_feedforward_layernorm", x), "hidden_activation")
        return x + self.norm(layer, "post_feedforward_layernorm", added)


def capped_logits(net: Net, x: Tensor, text: Text) -> Tensor:
    """The head for generation, whose logits may be squeezed into a range."""
    logits = net.unembedding("lm_head", x, "embed_tokens")
    if net.config.get("final_logit_softcapping") is None:
        return logits
    cap = net.config.number("final_logit_softcapping")
    return ops.tanh(logits / cap) * cap


_OWN = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    **dict.fromkeys(("layer_types", "final_logit_softcapping")),
    **dict.fromkeys(("attention_bias", "use_bidirectional_attention"), False),
}
FAMILY = Family(
    "gemma3_text",
    "Gemma3Text",
    Gemma3.body,
    {GENERATION: capped_logits, **{task: decoder.HEADS[task] for task in (SEQUENCES, FEATURES)}},
    decoder.DEFAULTS | _OWN,
    classes={GENERATION: "Gemma3ForCausalLM"},
)
