"""Qwen3.5's mixtures of experts: in the place of each MLP are experts, and one more that all tokens share."""

from dataclasses import replace

from holdall import ops
from holdall.models.decoder import HEADS
from holdall.models.experts import experts, routed
from holdall.models.families import qwen3_5_text
from holdall.models.names import FEATURES, GENERATION
from holdall.models.net import Net
from holdall.ops.tensor import Tensor


class Qwen35Moe(qwen3_5_text.Qwen35):
    def after_attention(self, layer: Net, x: Tensor, attended: Tensor) -> Tensor:
        x, mlp = x + attended, layer.at("mlp")
        normed = self.norm(layer, "post_attention_layernorm", x)
        routing = routed(mlp, "gate", normed, "num_experts_per_tok", is_normalized=True)
        shared = self.mlp(mlp.at("shared_expert"), normed, inner=self.config.count("shared_expert_intermediate_size"))
        share = ops.sigmoid(mlp.linear("shared_expert_gate", normed, 1, bias=False))
        return x + (experts(mlp.at("experts"), normed, routing) + share * shared)


_OWN = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_DENSE = qwen3_5_text.FAMILY
FAMILY = replace(
    _DENSE,
    name="qwen3_5_moe_text",
    class_prefix="Qwen3_5MoeText",
    body=Qwen35Moe.body,
    heads={task: HEADS[task] for task in (GENERATION, FEATURES)},
    defaults={**_DENSE.defaults, **_OWN},
    fixed={**_DENSE.fixed, "norm_topk_prob": True, "decoder_sparse_step": 1},
    ignored=(*_DENSE.ignored, "router_aux_loss_coef"),
    classes={GENERATION: "Qwen3_5MoeForCausalLM"},
)
