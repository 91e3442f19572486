"""Phi-3 and Phi-4: Llama, with joined projections, and perhaps only a part of each head rotated."""

from holdall import ops
from holdall.models.attention import heads_of
from holdall.models.config import Config
from holdall.models.decoder import DEFAULTS, HEADS, Decoder
from holdall.models.family import Family
from holdall.models.net import Net
from holdall.models.rope import Rotation, rope_settings
from holdall.ops.tensor import Tensor


class Phi3(Decoder):
    def rotary_settings(self) -> Config:
        rope = rope_settings(self.config)
        is_old = rope.get("rope_type") in ("su", "yarn")  # The first files called longrope so.
        return rope_settings(self.config, {**rope.given, "rope_type": "longrope"}) if is_old else rope

    def rotations(self) -> list[Rotation | None]:
        return [Rotation(self.rotary_settings(), self.features, self.text.positions, may_be_partial=True)] * self.depth

    def windows(self) -> list[int | None]:
        return [self.config.optional_count("sliding_window")] * self.depth

    def projected(self, net: Net, x: Tensor, bias: bool | None = None) -> list[Tensor]:
        queries, keys = self.heads * self.features, self.key_heads * self.features
        joined = net.linear("qkv_proj", x, queries + 2 * keys, bias=False)
        return [heads_of(each, self.features) for each in ops.split(joined, [queries, queries + keys], -1)]

    def after_attention(self, layer: Net, x: Tensor, attended: Tensor) -> Tensor:
        return super().after_attention(layer, x, layer.dropout(attended, "resid_pdrop"))

    def mlp(self, net: Net, x: Tensor, activation: str = "hidden_act", inner: int | None = None) -> Tensor:
        inner = inner or self.config.count("intermediate_size")
        gate, up = ops.split(net.linear("gate_up_proj", x, 2 * inner, False), 2, -1)
        return net.dropout(
            net.linear("down_proj", up * net.activation(activation, gate), self.width, False), "resid_pdrop"
        )


_OWN = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 32000,
    "sliding_window": None,
    "resid_pdrop": 0,
}
FAMILY = Family(
    "phi3",
    "Phi3",
    Phi3.body,
    HEADS,
    DEFAULTS | _OWN,
    fixed={"attention_bias": False, "mlp_bias": False, "lm_head_bias": False, "full_attn_mod": 1},
    ignored=("embd_pdrop", "interpolate_factor"),
)
