"""What GGUF calls the tensors and the settings of each architecture, beside what Transformers calls them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from holdall.models.config import INTERLEAVED, TRANSPOSED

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
        norm_offset: What has been added to the weights of its norms.
    """

    family: str
    keys: Mapping[str, str] = _KEYS
    outer: Mapping[str, str] = _OUTER
    layer: Mapping[str, str] = _LAYER
    layers: str = "model.layers"
    layout: frozenset[str] = frozenset()
    norm_offset: float = 0

    def weight_name(self, tensor: str) -> str | None:
        """Transformers' name for a tensor, if it has one."""
        match = re.fullmatch(r"(?a)(?:blk\.(0|[1-9]\d{0,5})\.)?(\w+)\.(weight|bias)", tensor)
        if not match or not (module := (self.layer if match[1] else self.outer).get(match[2])):
            return None
        return f"{self.layers}.{match[1]}.{module}.{match[3]}" if match[1] else f"{module}.{match[3]}"

    def tensor_name(self, weight: str) -> str | None:
        """GGUF's name for a weight, if it has one."""
        match = re.fullmatch(rf"(?:{re.escape(self.layers)}\.(\d+)\.)?(.+)\.(weight|bias)", weight)
        modules = (self.layer if match[1] else self.outer).items() if match else ()
        if not match or not (module := next((own for own, theirs in modules if theirs == match[2]), None)):
            return None
        return f"blk.{match[1]}.{module}.{match[3]}" if match[1] else f"{module}.{match[3]}"


_WINDOW = {"attention.sliding_window": "sliding_window"}
ARCHITECTURES = {
    "llama": Spelling("llama", layout=frozenset({INTERLEAVED})),  # Mistral's files have this one too.
    "smollm3": Spelling("smollm3", layout=frozenset({INTERLEAVED})),
    "qwen2": Spelling("qwen2"),
    "qwen3": Spelling("qwen3"),
    "phi3": Spelling("phi3", _KEYS | _WINDOW, layer=_LAYER | {"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Spelling(
        "gemma3_text",
        _KEYS | _WINDOW | {"final_logit_softcapping": "final_logit_softcapping"},
        layer={
            **_LAYER,
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        norm_offset=1,
    ),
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
