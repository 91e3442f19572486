"""How GGUF has the settings of Gemma 4, whose sliding layers and full ones have heads of different sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from holdall.formats.gguf.names import ROPE_DIVISORS
from holdall.ir.types import FLOAT32, INT32, Array
from holdall.models.attention import FULL, SLIDING
from holdall.models.config import MOST_LAYERS, Config
from holdall.models.rope import frequencies, rope_settings_of, share_giving

if TYPE_CHECKING:
    from holdall.models.families.gemma4_text import Gemma4

_SLIDES, _KEY_HEADS, _INNER = "attention.sliding_window_pattern", "attention.head_count_kv", "feed_forward_length"
_SHARING, _INPUTS = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_FEATURES = ("attention.key_length", "attention.value_length", "rope.dimension_count")  # All three are the same.
_ENDINGS = {FULL: "", SLIDING: "_swa"}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
READ_KEYS = (_KEY_HEADS, _INNER, _SHARING, _INPUTS, *_EXPERTS, *(x + y for x in _FEATURES for y in _ENDINGS.values()))
_STILL = 1e30  # The divisor of a frequency that does not turn.


def read_settings(given: Config, tensors: Collection[str], divisors: list[float], vocabulary: int) -> dict[str, Any]:
    """Gemma 4's settings that no single GGUF key gives. `divisors` are those of the full layers' frequencies."""
    depth = given.count("block_count", most=MOST_LAYERS)
    kinds = [SLIDING if x else FULL for x in given.each_layer(_SLIDES, (False, True), [False] * depth)]
    first_sharing = depth - given.count_or_zero(_SHARING, depth - 1)
    features = {kind: given.count(_FEATURES[0] + ending) for kind, ending in _ENDINGS.items()}
    for kind, key in ((kind, each + ending) for kind, ending in _ENDINGS.items() for each in _FEATURES):
        if given.get(key) not in (None, features[kind]):
            given.lack(key)
    for key in (each for each in given.given if each.startswith("rope.scal")):
        given.lack(key)
    heads = _by_group(given, _KEY_HEADS, kinds)
    widths = _by_group(given, _INNER, [index >= first_sharing for index in range(depth)])
    if widths.get(True, widths[False]) not in (widths[False], 2 * widths[False]):
        given.lack(_INNER)
    turning = divisors.count(1)
    if kinds[-1] != FULL or 2 * len(divisors) != features[FULL] or min(divisors[turning:], default=_STILL) < 1e20:
        Config({ROPE_DIVISORS: divisors, _SLIDES: kinds}, {}, given.where).lack(
            ROPE_DIVISORS if kinds[-1] == FULL else _SLIDES
        )
    full = {"head_dim": features[FULL], "num_key_value_heads": heads[FULL]}
    far = {"rope_type": "proportional", "partial_rotary_factor": share_giving(turning, len(divisors))}
    has_experts = bool(given.get("expert_count"))
    return {
        "layer_types": kinds,
        "head_dim": features[SLIDING],
        "num_key_value_heads": heads.get(SLIDING, heads[FULL]),
        "per_layer_config": {str(index): full for index, kind in enumerate(kinds) if kind == FULL},
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": depth - first_sharing,
        "intermediate_size": widths[False],
        "use_double_wide_mlp": len({*widths.values()}) > 1,
        "hidden_size_per_layer_input": given.count_or_zero(_INPUTS),
        "vocab_size_per_layer_input": vocabulary,
        "rope_parameters": {
            FULL: far | {"rope_theta": given.number("rope.freq_base", 10000)},
            SLIDING: {"rope_type": "default", "rope_theta": given.number("rope.freq_base_swa", 10000)},
        },
        "enable_moe_block": has_experts,
        **{name: given.count(key) for key, name in _EXPERTS.items() if has_experts},
    }


def _by_group(given: Config, key: str, groups: list[Any]) -> dict[Any, int]:
    """The count that the layers of each group have, from one for all layers or a list."""
    listed = given.get(key) if isinstance(given.get(key), list) else [given.get(key)] * len(groups)
    if len(listed) != len(groups) or len({*zip(groups, listed, strict=True)}) != len({*groups}):
        given.lack(key)
    return {group: Config({key: x}, {}, given.where).count(key) for group, x in zip(groups, listed, strict=True)}


def written_settings(decoder: Gemma4, require: Callable[[bool, str], None]) -> tuple[dict[str, Any], Array]:
    """The further GGUF keys to write for a Gemma 4, and the divisors of its full layers' frequencies."""
    config, first = decoder.config, decoder.first_sharing
    slides = [each is not None for each in decoder.windows()]
    # llama.cpp takes the shared keys from the two layers before the first that has none.
    require(first >= 2 and (first == decoder.depth or slides[first - 2 : first] == [True, False]), "layer_types")
    key = "vocab_size_per_layer_input"
    require(not decoder.input_width or config.count(key) == config.count("vocab_size"), key)
    far, near = (rope_settings_of(config, kind, "rope_theta", is_scaled=False) for kind in _ENDINGS)
    is_usual = far.get("rope_type") in ("default", "proportional") and far.number("factor", 1) == 1
    require(is_usual and near.get("rope_type") == "default", "rope_parameters")
    sizes = {slid: features for slid, (features, _) in zip(slides, decoder.head_sizes, strict=True)}
    features = {FULL: sizes[False], SLIDING: sizes.get(True, decoder.features)}
    values = {
        _SLIDES: np.array(slides),
        _KEY_HEADS: np.array([heads for _, heads in decoder.head_sizes], INT32),
        _INNER: np.array([*map(decoder.inner_width, range(decoder.depth))], INT32),
        _SHARING: decoder.depth - first,
        _INPUTS: decoder.input_width,
        "rope.freq_base": far.number("rope_theta"),
        "rope.freq_base_swa": near.number("rope_theta"),
        **{each + ending: features[kind] for kind, ending in _ENDINGS.items() for each in _FEATURES},
        **{key: config.count(name) for key, name in _EXPERTS.items() if config.flag("enable_moe_block")},
    }
    return values, np.where(frequencies(far, features[FULL]).usual > 0, 1, _STILL).astype(FLOAT32)
