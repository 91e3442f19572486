"""How GGUF has the settings and tensors of layers with a state: Qwen3.5's Gated DeltaNet and LFM2's convolutions."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from holdall.base.errors import ModelError
from holdall.formats.gguf.container import Container
from holdall.ir.encodings import EncodedWeight, stored_form
from holdall.ir.sizes import typical
from holdall.ir.stacks import reshaped
from holdall.ir.types import INT32
from holdall.ir.weights import CHUNK_BYTES, FileWeight, HeldWeight, Weight
from holdall.models.attention import CONV, FULL, LINEAR
from holdall.models.config import MOST_LAYERS, Config

if TYPE_CHECKING:
    from holdall.models.families.lfm2 import Lfm2
    from holdall.models.families.qwen3_5_text import Qwen35

KEY_HEADS, DRAFT_LAYERS = "attention.head_count_kv", "nextn_predict_layers"
_PERIOD, _RECURRENT, _VALUES = "full_attention_interval", "attention.recurrent_layers", "ssm.inner_size"
_SECTIONS = "rope.dimension_sections"
QWENS = ("qwen35", "qwen35moe")
QWEN_KEYS = (_PERIOD, _RECURRENT, _VALUES, _SECTIONS, DRAFT_LAYERS, "feed_forward_length")
_TAPS = (".conv1d.weight", ".conv.conv.weight")
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", _VALUES),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


def qwen_settings(given: Config) -> dict[str, Any]:
    """Qwen3.5's settings that no single GGUF key gives. Its last layers may only draft further tokens."""
    layers = given.count("block_count", most=MOST_LAYERS)
    depth, period = layers - given.count_or_zero(DRAFT_LAYERS, layers - 1), given.count(_PERIOD, 4)
    is_linear = given.each_layer(_RECURRENT, (False, True), [(index + 1) % period != 0 for index in range(layers)])
    return {
        "num_hidden_layers": depth,
        "layer_types": [LINEAR if each else FULL for each in is_linear[:depth]],
        "linear_value_head_dim": given.share_of(_VALUES, "ssm.time_step_rank"),
    }


def qwen_values(decoder: Qwen35, rotated: int, require: Callable[[bool, str], None]) -> dict[str, Any]:
    """The further GGUF keys to write for a Qwen3.5 that rotates so many features."""
    config, is_linear = decoder.config, [each == LINEAR for each in decoder.layer_types]
    width, period = config.count("linear_value_head_dim"), [*is_linear, False].index(False) + 1
    require(width == config.count("linear_key_head_dim"), "linear_value_head_dim")
    require(config.count("linear_conv_kernel_dim") > 1, "linear_conv_kernel_dim")
    # The pairs go to a picture's three coordinates in turn. llama.cpp would not rotate any that were left over.
    sections = np.array([*((rotated // 2 + extra) // 3 for extra in (2, 1, 0)), 0], INT32)
    values = {_VALUES: width * config.count("linear_num_value_heads"), _PERIOD: period, _SECTIONS: sections}
    is_periodic = is_linear == [(index + 1) % period != 0 for index in range(decoder.depth)]
    return values if is_periodic else values | {_RECURRENT: np.array(is_linear)}


def lfm_settings(given: Config) -> dict[str, Any]:
    """LFM2's settings that no single GGUF key gives. A layer with no key heads is a convolution."""
    depth, listed = given.count("block_count", most=MOST_LAYERS), given.get(KEY_HEADS)
    most = next(filter(None, listed), 1) if isinstance(listed, list) else given.count(KEY_HEADS)
    heads = given.each_layer(KEY_HEADS, (0, most), [most] * depth) if isinstance(listed, list) else [most] * depth
    return {
        "num_key_value_heads": most,
        "layer_types": [FULL if each else CONV for each in heads],
        "block_auto_adjust_ff_dim": False,
    }


def lfm_values(decoder: Lfm2, require: Callable[[bool, str], None]) -> dict[str, Any]:
    """The further GGUF keys to write for an LFM2."""
    require(not decoder.config.flag("conv_bias"), "conv_bias")
    require(decoder.config.count("conv_L_cache") > 1, "conv_L_cache")
    require(decoder.heads * decoder.features == decoder.width, "head_dim")
    heads = np.array([decoder.key_heads * (each == FULL) for each in decoder.layer_types], INT32)
    return {KEY_HEADS: heads, "feed_forward_length": decoder.inner}


def _qwen_value(container: Container, key: str) -> Any:
    architecture = container.values.get("general.architecture")
    return container.values.get(f"{architecture}.{key}") if architecture in QWENS else None


def with_projections_apart(container: Container) -> Container:
    """The file with two tensors for each in which llama.cpp's converter has joined projections of one input."""
    tensors: dict[str, Weight] = {}
    for name, weight in container.tensors.items():
        match, stored = re.fullmatch(rf"(blk\.\d+)\.({'|'.join(_JOINED)})\.weight", name), stored_form(weight)
        rows = match and _qwen_value(container, _JOINED[match[2]][2])  # Those of the second.
        height = typical(weight.type.shape[0])
        if not (match and isinstance(stored, FileWeight) and type(rows) is int and 0 < rows < height):
            tensors[name] = weight
            continue
        top = height - rows
        for part, start, count in zip(_JOINED[match[2]], (0, top), (top, rows), strict=False):
            kind = stored.type._replace(shape=(count, *stored.type.shape[1:]))
            band = FileWeight(stored.file, stored.offset + stored.nbytes // height * start, kind)
            own = EncodedWeight(band, weight.encoding) if isinstance(weight, EncodedWeight) else band
            tensors[f"{match[1]}.{part}.weight"] = own
    return container._replace(tensors=tensors)


def without_drafting(container: Container, settings: Mapping[str, Any]) -> dict[str, Weight]:
    """The tensors, but for those of the last layers that only draft further tokens."""
    count = _qwen_value(container, DRAFT_LAYERS)
    starts = tuple(f"blk.{settings['num_hidden_layers'] + index}." for index in range(int(count or 0)))
    return {name: each for name, each in container.tensors.items() if not name.startswith(starts)}


def as_read(name: str, weight: Weight, where: str) -> Weight:
    """A tensor as Transformers has the weight of this name."""
    if name.endswith(_TAPS) and weight.type.rank == 2:
        return reshaped(weight, (weight.type.shape[0], 1, weight.type.shape[1]))
    if name.endswith(".A_log") and weight.nbytes <= CHUNK_BYTES:
        if not ((rates := weight.array()) < 0).all():
            raise ModelError(f"{where} has a rate of decay for {name!r} that is not below 0; fetch or convert it again")
        return HeldWeight(np.log(-rates))
    return weight


def as_written(name: str, weight: Weight) -> Weight:
    """The reverse of `as_read`."""
    if name.endswith(_TAPS):
        return reshaped(weight, weight.type.shape[::2])
    return HeldWeight(-np.exp(weight.array())) if name.endswith(".A_log") else weight
