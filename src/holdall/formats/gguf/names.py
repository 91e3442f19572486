"""What GGUF calls the tensors and the settings of each architecture, beside what Transformers calls them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from holdall.models.config import INTERLEAVED, TILED, TRANSPOSED

ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT = (f"rope_{x}.weight" for x in ("freqs", "factors_long", "factors_short"))

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


class Spelling(NamedTuple):
    """One architecture of GGUF.

    Attributes:
        family: The `model_type` that it is read as.
        keys: For each setting, after the architecture's name and a dot, the key of config.json.
        outer: The modules outside the layers.
        layer: The modules of a layer, after `blk.N.`.
        layers: The module that holds the layers.
        layout: How its weights differ from Transformers'.
        norm_offset: What has been added to the weights of its norms, but for that of linear attention.
        unpaired: The tensors of a layer that are no module's weight or bias, by their whole names.
    """

    family: str
    keys: Mapping[str, str] = _KEYS
    outer: Mapping[str, str] = _OUTER
    layer: Mapping[str, str] = _LAYER
    layers: str = "model.layers"
    layout: frozenset[str] = frozenset()
    norm_offset: float = 0
    unpaired: Mapping[str, str] = {}

    def offset_of(self, weight: str) -> float:
        """What has been added to a weight."""
        return self.norm_offset * (weight.endswith("norm.weight") and ".linear_attn." not in weight)

    def weight_name(self, tensor: str) -> str | None:
        """Transformers' name for a tensor, if it has one."""
        if not (match := re.fullmatch(r"(?a)blk\.(0|[1-9]\d{0,5})\.(.+)", tensor)):
            return _translated(tensor, self.outer)
        inner = self.unpaired.get(match[2]) or _translated(match[2], self.layer)
        return inner and f"{self.layers}.{match[1]}.{inner}"

    def tensor_name(self, weight: str) -> str | None:
        """GGUF's name for a weight, if it has one."""
        if not (match := re.fullmatch(rf"{re.escape(self.layers)}\.(\d+)\.(.+)", weight)):
            return _translated(weight, _reversed(self.outer))
        inner = _reversed(self.unpaired).get(match[2]) or _translated(match[2], _reversed(self.layer))
        return inner and f"blk.{match[1]}.{inner}"


def _translated(name: str, modules: Mapping[str, str]) -> str | None:
    module, _, part = name.rpartition(".")
    return f"{modules[module]}.{part}" if module in modules and part in ("weight", "bias") else None


def _reversed(names: Mapping[str, str]) -> dict[str, str]:
    return {theirs: own for own, theirs in names.items()}


def _without(names: Mapping[str, str], *keys: str) -> dict[str, str]:
    return {key: each for key, each in names.items() if key not in keys}


_WINDOW = {"attention.sliding_window": "sliding_window"}
_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_ROUTER = {"ffn_gate_inp": "mlp.gate"}
_STACKS = {f"ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in ("gate_up", "down")}
_QWEN35 = Spelling(
    "qwen3_5_text",
    {
        **_KEYS,
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    layer={
        **_without(_LAYER, "ffn_norm"),
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    layout=frozenset({TILED}),
    norm_offset=1,
    unpaired={"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
)
_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_GEMMA_LAYER = {
    **_LAYER,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = Spelling(
    "gemma4_text",
    _without(_KEYS, "feed_forward_length", "attention.head_count_kv", "attention.key_length") | _WINDOW | _CAP,
    {
        **_OUTER,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    {
        **_GEMMA_LAYER,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{x}": f"post_feedforward_layernorm_{x}" for x in (1, 2)},
    },
    unpaired={
        **{own: theirs.removeprefix("mlp.") for own, theirs in _STACKS.items()},
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
)
ARCHITECTURES = {
    "llama": Spelling("llama", layout=frozenset({INTERLEAVED})),  # Mistral's files have this one too.
    "smollm3": Spelling("smollm3", layout=frozenset({INTERLEAVED})),
    "qwen2": Spelling("qwen2"),
    "qwen3": Spelling("qwen3"),
    "qwen3moe": Spelling("qwen3_moe", _KEYS | _EXPERT_KEYS, layer=_LAYER | _ROUTER, unpaired=_STACKS),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(
        family="qwen3_5_moe_text",
        keys={
            **_without(_QWEN35.keys, "feed_forward_length"),
            **_EXPERT_KEYS,
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
        layer={
            **_QWEN35.layer,
            **_ROUTER,
            **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        },
        unpaired={**_QWEN35.unpaired, **_STACKS},
    ),
    "lfm2": Spelling(
        "lfm2",
        {
            **_without(_KEYS, "attention.head_count_kv"),  # That is a list, with a 0 for each convolution.
            "attention.layer_norm_rms_epsilon": "norm_eps",
            "shortconv.l_cache": "conv_L_cache",
        },
        _without(_OUTER, "output_norm") | {"token_embd_norm": "model.embedding_norm"},
        {
            "attn_norm": "operator_norm",
            **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
            **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
            "attn_output": "self_attn.out_proj",
            **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
            "ffn_norm": "ffn_norm",
            **{f"ffn_{x}": f"feed_forward.w{number}" for number, x in enumerate(("gate", "down", "up"), 1)},
        },
    ),
    "phi3": Spelling("phi3", _KEYS | _WINDOW, layer=_LAYER | {"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Spelling("gemma3_text", _KEYS | _WINDOW | _CAP, layer=_GEMMA_LAYER, norm_offset=1),
    "gemma4": _GEMMA4,
    "gpt2": Spelling(
        "gpt2",
        {
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": "n_embd",
            "feed_forward_length": "n_inner",
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": "layer_norm_epsilon",
        },
        {
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        "transformer.h",
        frozenset({TRANSPOSED}),
    ),
}
