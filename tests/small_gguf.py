"""GGUF files of the small families, written by the `gguf` package in the way of llama.cpp's converter."""

import gguf
import numpy as np
import peft
import torch

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "qwen3_5_text": "qwen35", "qwen3_moe": "qwen3moe"}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.1, 4.0, 9.0]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
ORIGINAL = "original_max_position_embeddings"
GEMMA = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
MODELS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {ORIGINAL: 8192}, "max_position_embeddings": 1 << 17}),
    "other divisors": ("llama", {"rope_parameters": LLAMA3 | {ORIGINAL: 16}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "qwen3moe": ("qwen3_moe", {"num_hidden_layers": 2, "mlp_only_layers": []}),
    "qwen35": ("qwen3_5_text", {}),
    "lfm2": ("lfm2", {}),
    "phi3": ("phi3", {"rope_parameters": LONG | {"partial_rotary_factor": 0.75}, ORIGINAL: 16}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "gpt2": ("gpt2", {}),
}
# Holdall writes these too, though llama.cpp's converter would not get them right.
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}
FURTHER_MODELS = {
    "gemma3 with its own scale and windows": ("gemma3_text", {"final_logit_softcapping": 2.0}),
    "gemma3 that sees": ("gemma3", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4 that sees": ("gemma4", {}),
    "qwen35moe that sees": ("qwen3_5_moe", {}),
    "qwen35 that sees": ("qwen3_5", {}),
    "qwen35 in no period": (
        "qwen3_5_text",
        {"layer_types": ["full_attention", "linear_attention"], "linear_num_value_heads": 2},
    ),
    "llama with finer yarn": ("llama", {"rope_parameters": YARN | {"beta_slow": 0.01, "attention_factor": 1.3}}),
    "llama with longrope": (
        "llama",
        {"rope_parameters": {**LONG, "short_factor": [1, 2, 3, 4], "long_factor": [2, 5, 7, 9], ORIGINAL: 16}},
    ),
}


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    if config.model_type == "lfm2":
        writer.add_feed_forward_length(config.intermediate_size * 2 // 3)
        writer.add_head_count_kv([config.num_key_value_heads * (each != "conv") for each in config.layer_types])
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_shortconv_l_cache(config.conv_L_cache)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "qwen3_5_text":
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([1, 1, 0, 0])
    features = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_key_length(features)
    writer.add_value_length(features)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(features * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type in ("phi3", "gemma3_text"):
        writer.add_sliding_window(config.sliding_window or 0)


def _linear_attention(config, key, array):
    """A weight of Gated DeltaNet with its value heads in turns. Only `out_proj` has them in its columns."""
    if "norm" in key:
        return array
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim * ("qkv" in key or "conv1d" in key)
    rows = array.T if "out_proj" in key else array
    heads = rows[keys:].reshape(
        config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads, -1
    )
    rows = np.concatenate([rows[:keys], heads.swapaxes(0, 1).reshape(rows[keys:].shape)])
    return rows.T if "out_proj" in key else -np.exp(rows) if "A_log" in key else rows


def _tensors(model, writer):
    config, architecture = model.config, ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        array, module = parameter.detach().numpy(), key.split(".")[-2]
        if architecture in ("llama", "smollm3") and module in ("q_proj", "k_proj"):
            heads = config.num_attention_heads if module == "q_proj" else config.num_key_value_heads
            array = array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if module == "experts":
            layers = [key.replace("gate_up", each) for each in ("gate", "up")] if "gate_up" in key else [key]
            for layer, stack in zip(layers, np.split(array, len(layers), 1), strict=True):
                yield names.get_name(f"{layer}.weight", (".weight",)), np.ascontiguousarray(stack)
            continue
        if "linear_attn" in key:
            key, array = key.replace("dt_bias", "dt_proj.bias"), _linear_attention(config, key, array)
        elif architecture in ("gemma3", "qwen35") and "norm" in module:
            array = array + 1
        array = array.T if module.startswith("c_") else array.squeeze(1) if "conv" in module else array
        yield names.get_name(key, (".weight", ".bias")), np.ascontiguousarray(array)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = rope["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False)
        yield "rope_freqs.weight", np.round(plain / scaled, 5).astype(np.float32)
    if rope.get("rope_type") == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for kind in ("short", "long"):
            yield f"rope_factors_{kind}.weight", np.array(rope[f"{kind}_factor"], np.float32)


def written(path, model, kind="F32", change=lambda writer: None, **splitting):
    """Writes a model of Transformers, and returns the first file. `change` may add keys and tensors."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES.get(model.config.model_type, model.config.model_type), **splitting)
    _describe(writer, model.config)
    for name, array in _tensors(model, writer):
        is_wide = array.ndim == 1 or array.shape[-1] % 32 or "ffn_gate_inp" in name
        stored = gguf.GGMLQuantizationType["F32" if is_wide else kind]
        writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def values(path):
    """A file's values by key, as the `gguf` package reads them."""
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if not key.startswith("GGUF.")}


def stored(path):
    """The type and the numbers of each tensor of a file."""
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: (each.tensor_type.name, gguf.dequantize(each.data, each.tensor_type)) for each in tensors}


def with_adapter(model, folder, **settings):
    """Gives a model of Transformers a random adapter, which PEFT saves."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    module = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * 0.1 * weight.requires_grad
    module.save_pretrained(folder, save_embedding_layers=False)
    return module.eval()
