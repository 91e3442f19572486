"""The angles of rotary position embedding, with the scalings that stretch a model's context."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from holdall import ops
from holdall.ir.types import FLOAT32, Array
from holdall.models.config import INTERLEAVED, Config, is_positive
from holdall.ops.rotary import rotated
from holdall.ops.tensor import Tensor

ORIGINAL_LENGTH, LENGTH = "original_max_position_embeddings", "max_position_embeddings"
KEYS = dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factor", ORIGINAL_LENGTH))


class Frequencies(NamedTuple):
    """Radians for each position, for each pair of features."""

    usual: Array
    gain: float = 1  # Of the cosines and sines.
    long: Array | None = None  # For a text of more than the original length.


def share_giving(part: int, whole: int) -> float:
    """A `partial_rotary_factor` that gives the part again when its product with the whole is rounded down."""
    return part / whole if int(part / whole * whole) == part else (part + 0.5) / whole


def _plain(rope: Config, periods: Array) -> Frequencies:
    return Frequencies(1 / periods)


def _linear(rope: Config, periods: Array) -> Frequencies:
    return Frequencies(1 / periods / rope.number("factor"))


def _proportional(rope: Config, periods: Array) -> Frequencies:
    turns = np.arange(len(periods)) < int(rope.number("partial_rotary_factor", 1) * len(periods))
    return Frequencies(turns / periods / rope.number("factor", 1))


def _llama3(rope: Config, periods: Array) -> Frequencies:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", f"above low_freq_factor, which is {low}")
    plain = 1 / periods
    turns = rope.count(ORIGINAL_LENGTH) / (2 * math.pi / plain)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Frequencies((1 - kept) * plain / rope.number("factor") + kept * plain)


def _yarn(rope: Config, periods: Array) -> Frequencies:
    original, factor, pairs = rope.count(ORIGINAL_LENGTH), _stretch(rope), len(periods)
    if rope.number("rope_theta") <= 1:
        rope.refuse("rope_theta", "above 1")
    first, last = (
        pairs * math.log(original / (2 * math.pi * rope.number(key, turns))) / math.log(rope.number("rope_theta"))
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate") is None or rope.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs, dtype=FLOAT32) - first) / (last - first or 0.001), 0, 1)
    gain = 1 + 0.1 * math.log(max(factor, 1))
    return Frequencies(
        stretched / (factor * periods) + (1 - stretched) / periods, rope.number("attention_factor", gain)
    )


def _longrope(rope: Config, periods: Array) -> Frequencies:
    def divided(key: str) -> Array:
        divisors = rope.get(key)
        if not (isinstance(divisors, list) and len(divisors) == len(periods) and all(map(is_positive, divisors))):
            rope.refuse(key, f"a list of {len(periods)} numbers above 0")
        return np.asarray(1 / (np.array(divisors, FLOAT32) * periods))

    gain = math.sqrt(1 + math.log(max(_stretch(rope), 1)) / math.log(max(rope.count(ORIGINAL_LENGTH), 2)))
    return Frequencies(divided("short_factor"), rope.number("attention_factor", gain), divided("long_factor"))


def _stretch(rope: Config) -> float:
    return rope.number("factor", rope.count(LENGTH) / rope.count(ORIGINAL_LENGTH))


_SCALINGS: dict[str, tuple[Callable[[Config, Array], Frequencies], tuple[str, ...]]] = {
    "default": (_plain, ()),
    "linear": (_linear, ()),
    "proportional": (_proportional, ()),
    "llama3": (_llama3, ("low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned")),
    "longrope": (_longrope, ("attention_factor", "short_factor", "long_factor")),
}
_KEYS_OF_ALL = ("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", ORIGINAL_LENGTH)
# They share the features out among a picture's three coordinates, which for a text are all its position.
_FOR_PICTURES = ("mrope_section", "mrope_interleaved")


def rope_settings(config: Config, given: Mapping[str, Any] | None = None, theta: str = "rope_theta") -> Config:
    """The rotary settings, which older files spread over several keys. `theta` is their key for the base."""
    own = dict((config.section("rope_scaling") or config.section("rope_parameters")) if given is None else given)
    if config.get(ORIGINAL_LENGTH) is not None:
        own[ORIGINAL_LENGTH] = config.get(ORIGINAL_LENGTH)
    defaults = {
        "rope_type": own.get("type", "default"),
        "rope_theta": config.get(theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        **dict.fromkeys((LENGTH, ORIGINAL_LENGTH), config.get(LENGTH)),
    }
    return Config(own, defaults, config.where, config.layout)


def rope_settings_of(config: Config, layer_type: str, theta: str, is_scaled: bool) -> Config:
    """The rotary settings of one type of layer, in a model that has them for each."""
    types = Config(config.section("rope_parameters"), {}, config.where)
    for key in types.given.keys() - {"full_attention", "sliding_attention"}:
        types.lack(key)
    scaling = config.section("rope_scaling") if is_scaled else {}
    return rope_settings(config, {**types.section(layer_type), **scaling}, theta)


def frequencies(rope: Config, width: int) -> Frequencies:
    """The frequencies for so many rotated features."""
    scaling, keys = _SCALINGS[rope.choice("rope_type", _SCALINGS)]
    for key in sorted(rope.given.keys() - {*keys, *_KEYS_OF_ALL, *_FOR_PICTURES}):
        if rope.get(key) is not None:
            rope.lack(key)
    # In float32, as Transformers has them: at a late position, the last bit of a frequency shows in the logits.
    exponents = np.arange(0, width, 2, dtype=FLOAT32) / width
    with np.errstate(all="ignore"):
        return scaling(rope, (rope.number("rope_theta") ** exponents.astype(float)).astype(FLOAT32))


class Rotation:
    """Rotates heads [batch, heads, length, features] by their positions. The two halves form the pairs."""

    def __init__(self, rope: Config, features: int, positions: Tensor, may_be_partial: bool = False) -> None:
        # That type spreads its share over both halves of a head, so it has frequencies for the whole.
        share = 1 if rope.get("rope_type") == "proportional" else rope.number("partial_rotary_factor", 1)
        self._width, self._is_interleaved = int(features * share), INTERLEAVED in rope.layout
        if not 0 < self._width <= features or self._width % 2 or (share != 1 and not may_be_partial):
            rope.lack("partial_rotary_factor")
        found = frequencies(rope, self._width)
        with ops.name_scope("rope"):
            rates = ops.constant(found.usual, FLOAT32)
            if found.long is not None:
                is_long = ops.sum(positions >= rope.count(ORIGINAL_LENGTH)) > 0
                rates = ops.where(is_long, ops.constant(found.long, FLOAT32), rates)
            angles = positions.astype(FLOAT32)[..., None] * rates
            self._cos, self._sin = (
                x * found.gain if found.gain != 1 else x for x in (ops.cos(angles), ops.sin(angles))
            )

    def __call__(self, heads: Tensor) -> Tensor:
        return rotated(heads, self._cos, self._sin, self._width, self._is_interleaved)
