"""A GGUF file's settings, as the config.json of the same model would have them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from holdall.formats.gguf import gemma4, recurrent
from holdall.formats.gguf.container import Container, Kind, Listed
from holdall.formats.gguf.names import ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT, Spelling
from holdall.ir.sizes import typical
from holdall.models.attention import FULL, SLIDING
from holdall.models.config import MOST_LAYERS, Config
from holdall.models.rope import ORIGINAL_LENGTH, frequencies

_YARN_KEYS = {f"rope.scaling.yarn_{key}": key for key in ("beta_fast", "beta_slow", "truncate")}
_READ_KEYS = (
    *("vocab_size", "attention.value_length", "attention.sliding_window_pattern", "rope.dimension_count"),
    *("rope.freq_base", "rope.freq_base_swa", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.attn_factor", "rope.scaling.original_context_length", "rope.scaling.finetuned", *_YARN_KEYS),
)
_FIXED = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "pooling_type": 0}
_FIXED |= {"expert_shared_feed_forward_length": 0, "expert_gating_func": 1, "expert_weights_norm": True}
_OPTIONAL = ("num_key_value_heads", "head_dim", "sliding_window", "final_logit_softcapping")
_SCALINGS = ("none", "linear", "yarn", "longrope")
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_LENGTH: 8192}
GEMMA_PERIOD, _LARGEST_GEMMA_LAYERS = 6, 62
_MOST_DIVISORS = 1 << 15


def settings_of(container: Container, architecture: str, spelling: Spelling) -> dict[str, Any]:
    """Reads the keys that start with the architecture's name. One that is not known is refused."""
    start, tensors = f"{architecture}.", container.tensors
    own = {key.removeprefix(start): _plain(x) for key, x in container.values.items() if key.startswith(start)}
    given = Config(own, {}, repr(container.files[0].path))
    known = {*spelling.keys, *_READ_KEYS, *recurrent.READ_KEYS.get(architecture, ())}
    known |= {*gemma4.READ_KEYS} if architecture == "gemma4" else set()
    for key in own:
        if key not in known and own[key] != _FIXED.get(key):
            given.lack(key)
    settings: dict[str, Any] = {"model_type": spelling.family}
    for key, name in spelling.keys.items():
        is_left_out = name in _OPTIONAL and not given.get(key)
        settings[name] = (
            None if is_left_out else given.number(key) if "eps" in key or "cap" in key else given.count(key)
        )
    table = tensors.get("token_embd.weight")
    settings["vocab_size"] = typical(table.type.shape[0]) if table else 1
    settings["tie_word_embeddings"] = "output.weight" not in tensors
    if spelling.family == "gpt2":
        return settings
    if architecture == "gemma4":
        divisors = _divisors(container, given, ROPE_DIVISORS)
        return settings | gemma4.read_settings(given, tensors, divisors, settings["vocab_size"])
    if architecture == "lfm2":
        settings |= recurrent.lfm_settings(given)
    else:
        settings["num_key_value_heads"] = given.count("attention.head_count_kv", settings["num_attention_heads"])
    features = given.count("attention.key_length", settings["hidden_size"] // settings["num_attention_heads"])
    if given.get("attention.value_length") not in (None, features):
        given.lack("attention.value_length")
    settings |= {"head_dim": features, "rope_parameters": _rope(container, given, features)}
    if spelling.family in ("llama", "smollm3", "qwen3", "qwen3_moe"):
        settings["attention_bias"] = "blk.0.attn_q.bias" in tensors
    if spelling.family in ("llama", "smollm3"):
        settings["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    if architecture == "qwen3moe":
        settings["norm_topk_prob"] = True
    if architecture in recurrent.QWENS:
        settings |= recurrent.qwen_settings(given)
        settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # The family's default is a quarter.
    if spelling.family == "phi3":
        settings[ORIGINAL_LENGTH] = given.count("rope.scaling.original_context_length", given.count("context_length"))
    return settings | _gemma(given, settings) if spelling.family == "gemma3_text" else settings


def _plain(value: Any) -> Any:
    """A value as JSON has it. A float32 gets the shortest digits that stand for it, as its config.json had them."""
    if isinstance(value, Listed) and value.kind != Kind.STRING and value.length <= MOST_LAYERS:
        return value.numbers().tolist()
    with np.errstate(over="ignore"):
        return float(str(np.float32(value))) if isinstance(value, float) else value


def _rope(container: Container, given: Config, features: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": given.number("rope.freq_base", 10000)}
    width, length = given.count("rope.dimension_count", features), given.count("context_length")
    if width != features:  # Half a feature more, so that rounding down gives the width again.
        rope["partial_rotary_factor"] = (
            share if int(features * (share := width / features)) == width else share + 0.5 / features
        )
    kind = given.choice("rope.scaling.type", _SCALINGS) if given.get("rope.scaling.type") else "linear"
    key = "rope.scaling.factor" if "rope.scaling.factor" in given.given else "rope.scale_linear"
    factor, gain = given.number(key) if given.get(key) else 1, given.number("rope.scaling.attn_factor", 1)
    original = {ORIGINAL_LENGTH: given.count("rope.scaling.original_context_length", length)}
    lists = {name: _divisors(container, given, name) for name in (ROPE_DIVISORS, ROPE_SHORT, ROPE_LONG)}
    short, long = (lists[ROPE_DIVISORS] or lists[name] for name in (ROPE_SHORT, ROPE_LONG))
    if kind in ("linear", "yarn") and factor != 1:
        if short or long or gain != 1:
            given.lack(key)
        extra = {name: given.get(own) for own, name in _YARN_KEYS.items() if own in given.given} | original
        return rope | {"rope_type": kind, "factor": factor} | (extra if kind == "yarn" else {})
    if not (short or long):
        return rope if gain == 1 else given.lack("rope.scaling.attn_factor")
    if lists[ROPE_DIVISORS] and gain == 1 and (llama3 := _as_llama3(rope, lists[ROPE_DIVISORS], width)):
        return llama3
    stretch = {"factor": length / original[ORIGINAL_LENGTH], "attention_factor": gain}
    return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long} | stretch | original


def _divisors(container: Container, given: Config, name: str) -> list[float]:
    weight = container.tensors.get(name)
    if weight and (weight.type.rank != 1 or weight.nbytes > 4 * _MOST_DIVISORS):
        Config({name: str(weight.type)}, {}, given.where).refuse(name, "a number for each pair of a head's features")
    return weight.array().tolist() if weight else []


def _as_llama3(rope: Mapping[str, Any], divisors: list[float], width: int) -> dict[str, Any] | None:
    """The scaling of Llama 3, if it has these divisors. Any others are a longrope whose two lists are the same."""
    if len(divisors) * 2 != width or not 1 <= max(divisors) < 1e6:
        return None
    scaled = {**rope, **_LLAMA3, "factor": max(divisors)}
    plain, stretched = (frequencies(Config(each, {}, ""), width).usual for each in (rope, scaled))
    return scaled if np.allclose(plain, stretched * divisors, rtol=1e-5, atol=0) else None


def _gemma(given: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    key, depth = "attention.sliding_window_pattern", given.count("block_count", most=MOST_LAYERS)
    if not settings["sliding_window"]:
        slides = [False] * depth
    elif isinstance(given.get(key), list):
        slides = given.each_layer(key, (False, True), [False] * depth)
    else:
        slides = [(index + 1) % given.count(key, GEMMA_PERIOD) != 0 for index in range(depth)]
    near = {"rope_type": "default", "rope_theta": given.number("rope.freq_base_swa", 10000)}
    width = settings["hidden_size"] // settings["num_attention_heads"]
    return {
        "layer_types": [SLIDING if each else FULL for each in slides],
        "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: near},
        "query_pre_attn_scalar": gemma_score_divisor(depth, width, settings["head_dim"]),
    }


def gemma_score_divisor(depth: int, width_per_head: int, features: int) -> int:
    """No key has `query_pre_attn_scalar`. llama.cpp tells the one size that differs by its number of layers."""
    return width_per_head if depth == _LARGEST_GEMMA_LAYERS else features
