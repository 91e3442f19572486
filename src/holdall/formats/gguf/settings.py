"""A GGUF file's settings, as the config.json of the same model would have them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from holdall.formats.gguf import gemma4, recurrent
from holdall.formats.gguf.container import Container, Kind, Listed
from holdall.formats.gguf.names import ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT, Spelling
from holdall.ir.sizes import typical
from holdall.models.attention import FULL, SLIDING
from holdall.models.config import MOST_LAYERS, Config
from holdall.models.rope import ORIGINAL_LENGTH, frequencies, share_giving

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


class _File(NamedTuple):
    """A file, with its architecture's keys and the settings that the table of keys gives."""

    container: Container
    given: Config
    settings: Mapping[str, Any]


def settings_of(container: Container, architecture: str, spelling: Spelling) -> dict[str, Any]:
    """Reads the keys that start with the architecture's name. One that is not known is refused."""
    start, tensors = f"{architecture}.", container.tensors
    own = {key.removeprefix(start): _plain(x) for key, x in container.values.items() if key.startswith(start)}
    given, (read_rest, further_keys) = Config(own, {}, repr(container.files[0].path)), _READERS[architecture]
    known = {*spelling.keys, *_READ_KEYS, *further_keys}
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
    return settings | read_rest(_File(container, given, settings))


def _heads(file: _File) -> dict[str, Any]:
    """The size and the rotation of a head, where all layers have the same."""
    container, given, settings = file
    features = given.count("attention.key_length", settings["hidden_size"] // settings["num_attention_heads"])
    if given.get("attention.value_length") not in (None, features):
        given.lack("attention.value_length")
    return {"head_dim": features, "rope_parameters": _rope(container, given, features)}


def _usual(file: _File) -> dict[str, Any]:
    key_heads = file.given.count("attention.head_count_kv", file.settings["num_attention_heads"])
    return {"num_key_value_heads": key_heads, **_heads(file)}


def _qwen3(file: _File) -> dict[str, Any]:
    return _usual(file) | {"attention_bias": "blk.0.attn_q.bias" in file.container.tensors}


def _llama(file: _File) -> dict[str, Any]:
    return _qwen3(file) | {"mlp_bias": "blk.0.ffn_up.bias" in file.container.tensors}


def _qwen35(file: _File) -> dict[str, Any]:
    settings = _usual(file) | recurrent.qwen_settings(file.given)
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # The family's default is a quarter.
    return settings


def _phi3(file: _File) -> dict[str, Any]:
    original = file.given.count("rope.scaling.original_context_length", file.given.count("context_length"))
    return _usual(file) | {ORIGINAL_LENGTH: original}


def _gemma3(file: _File) -> dict[str, Any]:
    given, settings = file.given, {**file.settings, **_usual(file)}
    key, depth = "attention.sliding_window_pattern", given.count("block_count", most=MOST_LAYERS)
    if not settings["sliding_window"]:
        slides = [False] * depth
    elif isinstance(given.get(key), list):
        slides = given.each_layer(key, (False, True), [False] * depth)
    else:
        slides = [(index + 1) % given.count(key, GEMMA_PERIOD) != 0 for index in range(depth)]
    near = {"rope_type": "default", "rope_theta": given.number("rope.freq_base_swa", 10000)}
    width = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {
        "layer_types": [SLIDING if each else FULL for each in slides],
        "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: near},
        "query_pre_attn_scalar": gemma_score_divisor(depth, width, settings["head_dim"]),
    }


def _gemma4(file: _File) -> dict[str, Any]:
    container, given, settings = file
    divisors = _divisors(container, given, ROPE_DIVISORS)
    return gemma4.read_settings(given, container.tensors, divisors, settings["vocab_size"])


# For each architecture: what reads the settings that the table of keys does not give, and the keys that only it reads.
_READERS: dict[str, tuple[Callable[[_File], dict[str, Any]], tuple[str, ...]]] = {
    "llama": (_llama, ()),
    "smollm3": (_llama, ()),
    "qwen2": (_usual, ()),
    "qwen3": (_qwen3, ()),
    "qwen3moe": (lambda file: _qwen3(file) | {"norm_topk_prob": True}, ()),
    **dict.fromkeys(recurrent.QWENS, (_qwen35, recurrent.QWEN_KEYS)),
    "lfm2": (lambda file: recurrent.lfm_settings(file.given) | _heads(file), (recurrent.KEY_HEADS,)),
    "phi3": (_phi3, ()),
    "gemma3": (_gemma3, ()),
    "gemma4": (_gemma4, gemma4.READ_KEYS),
    "gpt2": (lambda file: {}, ()),
}


def _plain(value: Any) -> Any:
    """A value as JSON has it. A float32 gets the shortest digits that stand for it, as its config.json had them."""
    if isinstance(value, Listed) and value.kind != Kind.STRING and value.length <= MOST_LAYERS:
        return value.numbers().tolist()
    with np.errstate(over="ignore"):
        return float(str(np.float32(value))) if isinstance(value, float) else value


def _rope(container: Container, given: Config, features: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": given.number("rope.freq_base", 10000)}
    width, length = given.count("rope.dimension_count", features), given.count("context_length")
    if width != features:
        rope["partial_rotary_factor"] = share_giving(width, features)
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


def gemma_score_divisor(depth: int, width_per_head: int, features: int) -> int:
    """No key has `query_pre_attn_scalar`. llama.cpp tells the one size that differs by its number of layers."""
    return width_per_head if depth == _LARGEST_GEMMA_LAYERS else features
