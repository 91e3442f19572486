"""A small random model of each family, made and saved by Transformers."""

import json

import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY = 61
_SIZES = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_SIZES, **_LAYERS, "num_key_value_heads": 2, "max_position_embeddings": 64}
_ENCODER = {**_SIZES, **_LAYERS, "max_position_embeddings": 40}
_GEMMA = {**_DECODER, "head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 12}
_GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
_GEMMA4 = {**_DECODER, "head_dim": 8, "global_head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": _GEMMA["layer_types"] * 2, "vocab_size_per_layer_input": VOCABULARY}
_SHARING = {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_LIKE_THE_26B = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LIKE_THE_26B |= {"num_hidden_layers": 2, "layer_types": _GEMMA["layer_types"]}
_LIKE_THE_26B |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN35 = {**_DECODER, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
_QWEN35["linear_value_head_dim"] = 16
_EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_QWEN35_MOE = {**_QWEN35, **_EXPERTS, "shared_expert_intermediate_size": 24}
_QWEN_VL = {**_DECODER, "head_dim": 16, "rope_parameters": {"mrope_section": [4, 2, 2], "rope_theta": 50}}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}

DECODERS = {
    "llama": {**_DECODER, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "sliding_window": 5, "head_dim": 12},
    "qwen2": {**_DECODER, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {**_DECODER, "head_dim": 16},
    "qwen3_vl": {"text_config": _QWEN_VL, "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": []}},
    "qwen3_moe": {**_DECODER, **_EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA, "vision_config": {**_VISION, "image_size": 8, "patch_size": 4}},
    "gemma4_text": _GEMMA4 | _SHARING,
    "gemma4": {"text_config": _GEMMA4 | _LIKE_THE_26B},
    "qwen3_5_text": _QWEN35,
    "qwen3_5": {"text_config": _QWEN35, "vision_config": {**_QWEN_VISION, "patch_size": 2}},
    "qwen3_5_moe": {"text_config": _QWEN35_MOE, "vision_config": {**_QWEN_VISION, "patch_size": 2}},
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "phi3": {**_DECODER, "original_max_position_embeddings": 64, "sliding_window": 6},
    "smollm3": {**_DECODER, "no_rope_layer_interval": 2},
    "gpt2": {**_SIZES, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
}
ENCODERS = {
    "bert": _ENCODER,
    "distilbert": {**_SIZES, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 40},
    "roberta": {**_ENCODER, "pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": {**_ENCODER, "pad_token_id": 1, "type_vocab_size": 1},
    "mpnet": {**_ENCODER, "pad_token_id": 1},
    "modernbert": {**_ENCODER, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
FAMILIES = DECODERS | ENCODERS
_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[bot]' if add_generation_prompt }}"


def saved(folder, family, head=None, *, dtype=torch.float32, shard="1GB", dropout=False, **settings):
    """Saves a model, and returns it as Transformers then loads it in float32. `head` is as in `AutoModelFor...`."""
    head = ("ForCausalLM" if family in DECODERS else "") if head is None else head
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(FAMILIES[family] | settings)))
    for key, value in config.to_dict().items():
        if not dropout and key.endswith(("dropout", "pdrop", "dropout_prob")) and value:
            setattr(config, key, 0.0)
    if not dropout and head == "ForTokenClassification":
        config.classifier_dropout = 0.0
    if family in ("qwen3_5", "qwen3_vl") and head == "ForCausalLM":  # That class is at most the text part.
        head = "ForImageTextToText"
    auto = getattr(transformers, f"AutoModel{head}")
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # Norms and biases start as ones and zeros, which would hide mistakes.
            weight.add_(torch.randn_like(weight) * 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    transformers.utils.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return auto.from_pretrained(folder, dtype=torch.float32).eval()


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE)


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, size=shape)


def tensors(feed):
    return {name: torch.from_numpy(np.asarray(array)) for name, array in feed.items()}


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def change_config(folder, **settings):
    """Sets keys of a config.json, and removes those that are given as `...`."""
    path = folder / "config.json"
    merged = json.loads(path.read_text()) | settings
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))
