"""Qwen3's mixtures of experts: Qwen3, with experts in the place of the MLP in all layers or in some."""

from holdall.models import decoder
from holdall.models.experts import experts, routed
from holdall.models.families.qwen3 import Qwen3
from holdall.models.family import Family
from holdall.models.net import Net
from holdall.models.rope import Rotation
from holdall.ops.tensor import Tensor


class Qwen3Moe(Qwen3):
    def windows(self) -> list[int | None]:
        slides = self.config.flag("use_sliding_window")
        return [self.config.optional_count("sliding_window") if slides else None] * self.depth

    def has_experts(self, index: int) -> bool:
        dense = self.config.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            self.config.refuse("mlp_only_layers", "a list with the numbers of layers")
        is_in_step = (index + 1) % self.config.count("decoder_sparse_step") == 0
        return is_in_step and index not in dense and self.config.get("num_experts") != 0

    def layer(self, net: Net, x: Tensor, index: int, rotation: Rotation | None, window: int | None) -> Tensor:
        if not self.has_experts(index):
            return super().layer(net, x, index, rotation, window)
        x = x + self.attended(net.at("self_attn"), self.norm(net, "input_layernorm", x), index, rotation, window)
        mlp, normed = net.at("mlp"), self.norm(net, "post_attention_layernorm", x)
        routing = routed(mlp, "gate", normed, "num_experts_per_tok", is_normalized=self.config.flag("norm_topk_prob"))
        return x + experts(mlp.at("experts"), normed, routing)


_OWN = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    **dict.fromkeys(("attention_bias", "use_sliding_window", "norm_topk_prob"), False),
}
FAMILY = Family(
    "qwen3_moe",
    "Qwen3Moe",
    Qwen3Moe.body,
    decoder.HEADS,
    decoder.DEFAULTS | _OWN,
    fixed={"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
    ignored=("max_window_layers", "layer_types", "router_aux_loss_coef"),
    synonyms={"num_local_experts": "num_experts"},
)
