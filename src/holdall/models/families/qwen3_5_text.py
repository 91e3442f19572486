"""Qwen3.5 and its successors: Gated DeltaNet in three layers of four, and attention with a gate in the fourth."""

from typing import Any

from holdall import ops
from holdall.models import decoder, rope
from holdall.models.attention import FULL, LINEAR, attention, heads_of
from holdall.models.config import Config
from holdall.models.family import Family
from holdall.models.names import FEATURES, GENERATION, SEQUENCES
from holdall.models.net import Net
from holdall.models.recurrent import gated_delta_net
from holdall.ops.tensor import Tensor


class Qwen35(decoder.Decoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        period = config.count("full_attention_interval")
        usual = [LINEAR if (index + 1) % period else FULL for index in range(self.depth)]
        self.layer_types = config.each_layer("layer_types", (LINEAR, FULL), usual)

    def norm(self, net: Net, name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, self.config.number("rms_norm_eps"), offset=1)

    def rotations(self) -> list[rope.Rotation | None]:
        return [rope.Rotation(self.rotary_settings(), self.features, self.text.positions, True)] * self.depth

    def attended(self, net: Net, x: Tensor, index: int, rotation: rope.Rotation | None, window: int | None) -> Tensor:
        bias, size = self.config.flag("attention_bias"), self.features
        query, gate = ops.split(heads_of(net.linear("q_proj", x, 2 * self.heads * size, bias), 2 * size), 2, 3)
        key, value = (heads_of(net.linear(name, x, self.key_heads * size, bias), size) for name in ("k_proj", "v_proj"))
        query, key = self.norm(net, "q_norm", query), self.norm(net, "k_norm", key)
        joined = attention(net, self.text, query, key, value, causal_layer=index, rotation=rotation)
        with ops.name_scope(net.scope()):
            gate = ops.swapaxes(gate, 1, 2)
            gated = (joined.reshape(gate.shape) * ops.sigmoid(gate)).reshape(joined.shape)
        return net.linear("o_proj", gated, self.width, bias)

    def layer(self, net: Net, x: Tensor, index: int, rotation: rope.Rotation | None, window: int | None) -> Tensor:
        if self.layer_types[index] == FULL:
            return super().layer(net, x, index, rotation, window)
        normed = self.norm(net, "input_layernorm", x)
        return self.after_attention(net, x, gated_delta_net(net.at("linear_attn"), self.text, index, normed))


_OWN: dict[str, Any] = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "attention_bias": False,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5Text",
    Qwen35.body,
    {task: decoder.HEADS[task] for task in (GENERATION, SEQUENCES, FEATURES)},
    decoder.DEFAULTS | _OWN,
    fixed={"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []},
    ignored=("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    classes={GENERATION: "Qwen3_5ForCausalLM"},
    renamed={"model.language_model.": "model."},
)
