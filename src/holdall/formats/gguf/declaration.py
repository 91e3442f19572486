"""What a GGUF file has to declare for llama.cpp to compute a family's model. What it could not compute is refused."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from holdall.base.errors import InputError
from holdall.formats.gguf import gemma4, recurrent
from holdall.formats.gguf.names import ARCHITECTURES, ROPE_DIVISORS, ROPE_LONG, ROPE_SHORT
from holdall.formats.gguf.settings import GEMMA_PERIOD, gemma_score_divisor
from holdall.formats.transformers.architecture import Architecture
from holdall.ir.types import FLOAT32, Array
from holdall.ir.weights import HeldWeight, Weight
from holdall.models.attention import FULL, SLIDING
from holdall.models.config import Config
from holdall.models.decoder import Decoder, decoder_of
from holdall.models.families.gemma3_text import Gemma3
from holdall.models.families.gemma4_text import Gemma4
from holdall.models.families.lfm2 import Lfm2
from holdall.models.families.qwen3_5_text import Qwen35
from holdall.models.families.qwen3_moe import Qwen3Moe
from holdall.models.families.smollm3 import SmolLM3
from holdall.models.names import GENERATION
from holdall.models.net import ACTIVATIONS
from holdall.models.rope import LENGTH, ORIGINAL_LENGTH, frequencies, rope_settings_of

_OF_FAMILY = {each.family: name for name, each in ARCHITECTURES.items()}
_OF_FAMILY |= {
    "mistral": "llama",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
_GELU_KEYS = {"gemma3": "hidden_activation", "gemma4": "hidden_activation", "gpt2": "activation_function"}
_UNROTATED_PERIOD = 4
WAY_OUT = "name a folder, or end the name in .hold or .onnx"


def architecture_name(architecture: Architecture) -> str:
    """GGUF's name for a model's architecture."""
    family, task, _ = architecture
    if family.name not in _OF_FAMILY:
        raise InputError(f"Holdall writes GGUF for {', '.join(sorted(_OF_FAMILY))}, and not {family.name}; {WAY_OUT}")
    if task != GENERATION:
        raise InputError(f"Holdall writes GGUF for models that generate text, and this one is for {task}; {WAY_OUT}")
    return _OF_FAMILY[family.name]


class Declaration:
    """A model's settings in GGUF's terms.

    Attributes:
        values: By their keys after the architecture's name and a dot.
        tensors: Those that hold the rotary frequencies.
        query_gain: What the weights of the queries' norms are multiplied by, for the scale that llama.cpp gives scores.
        notes: What the user should hear.
    """

    def __init__(self, architecture: Architecture) -> None:
        self._name, self._config = name, config = architecture_name(architecture), architecture.config
        self.values: dict[str, Any] = {"vocab_size": config.count("vocab_size")}
        self.tensors, self.query_gain, self.notes = dict[str, Weight](), 1.0, list[str]()
        key, usual = (_GELU_KEYS[name], "gelu_new") if name in _GELU_KEYS else ("hidden_act", "silu")
        self._require(ACTIVATIONS.get(config.get(key) or usual) is ACTIVATIONS[usual], key)
        if not (decoder := decoder_of(architecture.family, config)):
            self._gpt2()
            return
        self._take_keys({"num_key_value_heads": decoder.key_heads, "head_dim": decoder.features})
        self.values["attention.value_length"] = decoder.features
        for key in ("attention_bias", "mlp_bias"):
            self._require(name in ("llama", "qwen2") or not config.get(key), key)
        if name in ("qwen2", "phi3"):
            self._require(decoder.heads * decoder.features == decoder.width, "head_dim")
        self._own_settings(decoder)

    def _own_settings(self, decoder: Decoder) -> None:
        """Declares the rotation, the windows and whatever else only this kind of decoder has."""
        match decoder:
            case Gemma4():
                values, divisors = gemma4.written_settings(decoder, self._require)
                self.values |= values
                self.tensors[ROPE_DIVISORS] = HeldWeight(divisors)
            case Gemma3():
                self._gemma3(decoder)
            case Qwen35():
                self._usual(decoder)
                self.values |= recurrent.qwen_values(decoder, self.values["rope.dimension_count"], self._require)
            case Lfm2():
                self._usual(decoder)
                self.values |= recurrent.lfm_values(decoder, self._require)
            case Qwen3Moe():
                self._qwen3_moe(decoder)
            case SmolLM3():
                self._smollm3(decoder)
            case _:
                self._usual(decoder)

    def _require(self, is_right: bool, key: str) -> None:
        if not is_right:
            self._refuse(f"{key} is {self._config.get(key)!r:.60}")

    def _refuse(self, setting: str) -> NoReturn:
        raise InputError(f"llama.cpp cannot run a {self._name} whose {setting}, so GGUF would be wrong; {WAY_OUT}")

    def _take_keys(self, defaults: dict[str, int]) -> None:
        for own, key in ARCHITECTURES[self._name].keys.items():
            if self._config.get(key) is not None or key in defaults:
                is_real = "eps" in key or "cap" in key
                self.values[own] = self._config.number(key) if is_real else self._config.count(key, defaults.get(key))

    def _gpt2(self) -> None:
        self._take_keys({"n_inner": 4 * self._config.count("n_embd")})
        for key, usual in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
            self._require(self._config.flag(key) == usual, key)

    def _usual(self, decoder: Decoder) -> None:
        self._rope(decoder.rotary_settings(), decoder.features)
        self._without_windows(decoder)

    def _qwen3_moe(self, decoder: Qwen3Moe) -> None:
        self._require(self._config.flag("norm_topk_prob"), "norm_topk_prob")
        key = "mlp_only_layers" if self._config.get("mlp_only_layers") else "decoder_sparse_step"
        self._require(all(map(decoder.has_experts, range(decoder.depth))), key)
        self._usual(decoder)

    def _smollm3(self, decoder: SmolLM3) -> None:
        usual_layers = [(index + 1) % _UNROTATED_PERIOD != 0 for index in range(decoder.depth)]
        key = "no_rope_layers" if self._config.get("no_rope_layers") else "no_rope_layer_interval"
        self._require(decoder.rotates() == usual_layers, key)
        self._usual(decoder)

    def _without_windows(self, decoder: Decoder) -> None:
        """Keeps llama.cpp, which has no window for these families, to the lengths at which that makes no difference."""
        length = self.values["context_length"]
        window = min(each or length for each in decoder.windows())
        if self._name == "phi3":  # Its key is required, so the file is true to the model, and only llama.cpp is not.
            self.values.setdefault("attention.sliding_window", 0)
            if window < length:
                self.notes.append(f"llama.cpp ignores this model's window, so it differs past {window:,} tokens")
        elif window < length:
            self.values["context_length"] = window
            self.notes.append(f"its context is cut to {window:,} tokens, since llama.cpp lacks this model's window")

    def _gemma3(self, decoder: Decoder) -> None:
        config, slides = self._config, [each is not None for each in decoder.windows()]
        self._require(not config.flag("use_bidirectional_attention"), "use_bidirectional_attention")
        near = rope_settings_of(config, SLIDING, "rope_local_base_freq", is_scaled=False)
        if near.get("rope_type") != "default":
            self._refuse(f"sliding layers have the rope_type {near.get('rope_type')!r}")
        self._rope(rope_settings_of(config, FULL, "rope_theta", is_scaled=True), decoder.features)
        self.values["rope.freq_base_swa"] = near.number("rope_theta")
        if not any(slides):
            self.values.pop("attention.sliding_window", None)
        elif slides != [(index + 1) % GEMMA_PERIOD != 0 for index in range(decoder.depth)]:
            self.values["attention.sliding_window_pattern"] = np.array(slides)
        assumed = gemma_score_divisor(decoder.depth, decoder.width // decoder.heads, decoder.features)
        self.query_gain = math.sqrt(assumed / config.number("query_pre_attn_scalar"))

    def _rope(self, rope: Config, features: int) -> None:
        kind, theta = rope.get("rope_type"), rope.number("rope_theta")
        width, original = int(features * rope.number("partial_rotary_factor", 1)), rope.count(ORIGINAL_LENGTH)
        self.values |= {"rope.dimension_count": width, "rope.freq_base": theta}
        if kind in ("yarn", "longrope") or self._name == "phi3":
            self.values["rope.scaling.original_context_length"] = original
        if kind == "default":
            return
        found, factor = frequencies(rope, width), rope.number("factor", rope.count(LENGTH) / original)
        if kind in ("linear", "yarn"):
            # llama.cpp reads none of yarn's finer settings for these architectures.
            settings = {"rope_type": kind, "rope_theta": theta, "factor": factor, ORIGINAL_LENGTH: original}
            keyed = frequencies(Config(settings, {LENGTH: rope.count(LENGTH)}, rope.where), width)
            if np.array_equal(keyed.usual, found.usual) and math.isclose(keyed.gain, found.gain, rel_tol=1e-6):
                self.values |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
                return
        if self._name not in ("llama", "phi3"):
            self._refuse(f"rotary scaling is {kind}{' with other settings than a factor' * (kind == 'yarn')}")
        plain = frequencies(Config({"rope_type": "default", "rope_theta": theta}, {}, rope.where), width).usual
        if found.gain != 1:
            self.values["rope.scaling.attn_factor"] = found.gain
        if self._name == "llama" and found.long is None:
            self.tensors[ROPE_DIVISORS] = _divisors(plain, found.usual)
            return
        long = found.usual if found.long is None else found.long
        self.tensors |= {ROPE_LONG: _divisors(plain, long), ROPE_SHORT: _divisors(plain, found.usual)}
        if self._name == "llama":
            self.values["rope.scaling.type"] = "longrope"


def _divisors(plain: Array, scaled: Array) -> Weight:
    """The ratios of frequencies, without the errors of their last bits, so that a factor of 8 reads back as 8."""
    return HeldWeight(np.array([float(f"{each:.6g}") for each in plain / scaled], FLOAT32))
