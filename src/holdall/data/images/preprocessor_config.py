"""Reads a model's preprocessor_config.json as Transformers does. Each setting is honoured, or refused by name."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, NamedTuple

from holdall.base.errors import ModelError
from holdall.data.images.preprocessor import Preprocessor, Size
from holdall.data.images.processor_classes import (
    BILINEAR,
    CLASSES,
    IMAGENET_COLOURS,
    PLAIN,
    Settings,
    implied_class,
    named_class,
)
from holdall.formats.metadata import Metadata
from holdall.formats.transformers.companions import CONFIG, PREPROCESSOR, PROCESSOR

USE_ARRAYS = "give the model a .npz file of pixels that you have prepared"

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
# These concern labels, text or the library's own workings. Pictures are always converted to the model's channels.
_NO_PIXELS = {
    *("processor_class", "_processor_class", "_valid_processor_keys", "transformers_version", "image_seq_length"),
    *("do_convert_rgb", "data_format", "input_data_format", "return_tensors", "device", "disable_grouping"),
    *("do_reduce_labels", "reduce_labels", "format", "do_convert_annotations", "return_segmentation_masks"),
    *_CLASS_KEYS,
}
_OLD_KEYS = {"do_flip_channels": "do_flip_channel_order", "pad_and_return_pixel_mask": "do_pad"}
_SWITCHES = {
    "image_mean": "do_normalize",
    "image_std": "do_normalize",
    "crop_size": "do_center_crop",
    "pad_size": "do_pad",
}
_IMAGENET_SIDE, _IMAGENET_RESIZED = 224, 256
_FILTERS = range(6)  # Pillow's numbers.
_CROPPED_BELOW = 384  # From this size on, ConvNext's preprocessor stretches the picture instead.
_MOST_PIXELS_ACROSS = 1 << 14


class _Refusal(Exception):
    """The end of a sentence about a file of settings, which names the key."""


class Declared(NamedTuple):
    """A model's preprocessor, and what to tell the user about it."""

    preprocessor: Preprocessor
    source: str
    size_keys: str  # The settings that decide the size of the result, as the file has them.


def declares_preprocessor(files: Metadata) -> bool:
    return _declared_settings(files) is not None


def usual_settings(channels: int, fixed: Size | None) -> Settings:
    """ImageNet's crop and colours, or grey from 0 to 1, as the contents of a preprocessor's file."""
    width, height = fixed or (_IMAGENET_SIDE, _IMAGENET_SIDE)
    size = {"height": height, "width": width}
    if channels == 1:
        return {"image_processor_type": "ViTImageProcessor", "size": size, "do_normalize": False}
    shorter = round(_IMAGENET_RESIZED * (max(width, height) / _IMAGENET_SIDE))
    steps = {"size": {"shortest_edge": shorter}, "crop_size": size, **IMAGENET_COLOURS}
    return {"image_processor_type": "MobileNetV2ImageProcessor", **steps}


def read_preprocessor(files: Metadata, channels: int, fixed: Size | None) -> Declared:
    """The preprocessor that a model's files declare. `fixed` is the size of its input."""
    if not (found := _declared_settings(files)):
        usual = "ImageNet's crop and colours" if channels == 3 else "grey from 0 to 1"
        raise ModelError(
            f"the model has no {PREPROCESSOR} to tell the size and colours of its pictures; put that of the model that "
            f"it was made from beside it, or {USE_ARRAYS}. If it was trained on {usual}, the file is: "
            f"{json.dumps(usual_settings(channels, fixed))}"
        )
    where, declared = found
    try:
        name, settings = _completed(declared, files)
        _require_known(name, declared, settings)
        preprocessor, size_keys = _built(name, settings, channels), _size_keys(settings)
        if not any(declared.get(key) for key in ("size", "crop_size", "pad_size")):
            preprocessor = _fitted(preprocessor, fixed)
        if fixed and preprocessor.size not in (None, fixed):
            raise _Refusal(f"with {size_keys}, they are not the {fixed[0]}x{fixed[1]} that it takes; correct the file")
    except _Refusal as refusal:
        raise ModelError(
            f"{where} does not describe this model's pictures in a way that can be used: {refusal}"
        ) from None
    return Declared(preprocessor, f"preprocessor: {where}", f"{size_keys} in {where}")


def declared_size(files: Metadata) -> Size | None:
    """The size of a model's pictures, as far as its files tell, even if they ask for steps that Holdall lacks."""
    try:
        if not (found := _declared_settings(files)):
            return None
        declared = found[1]
        if not any(declared.get(key) for key in ("size", "crop_size", "pad_size", *_CLASS_KEYS)):
            return None
        name, settings = _completed(declared, files, is_strict=False)
        resized, cropped = _sizes(name, settings)[:2]
        padded = _pair(settings, "pad_size") if settings.get("do_pad") and settings.get("pad_size") else None
    except (_Refusal, ModelError):
        return None
    return padded or cropped or ((resized, resized) if isinstance(resized, int) else resized)


def _declared_settings(files: Metadata) -> tuple[str, Settings] | None:
    """Where the settings are, and what they are. Those in a processor's file win, as in Transformers."""
    if isinstance(nested := files.settings(PROCESSOR).get("image_processor"), dict):
        return files.where(PROCESSOR), nested
    if PREPROCESSOR in files:
        return files.where(PREPROCESSOR), files.settings(PREPROCESSOR)
    remedy = f"put the model's {PREPROCESSOR} beside it, or {USE_ARRAYS}"
    if PROCESSOR in files:
        raise ModelError(f'{files.where(PROCESSOR)} has no "image_processor" to describe the pictures; {remedy}')
    if files.settings(CONFIG).get("pretrained_cfg"):
        raise ModelError(
            f'{files.where(CONFIG)} describes its pictures in "pretrained_cfg", which is not read; {remedy}'
        )
    return None


def _completed(declared: Settings, files: Metadata, is_strict: bool = True) -> tuple[str | None, Settings]:
    """The class, if one is known, and the settings that it reads, with its defaults for those that the file omits."""
    key, name = _class_of(declared, files.settings(CONFIG))
    if name in CLASSES:
        defaults = CLASSES[name]
    elif name and is_strict:
        raise _Refusal(f'its "{key}" asks for the steps of {name}ImageProcessor, which Holdall lacks; {USE_ARRAYS}')
    elif declared.get("crop_pct"):
        name = "PoolFormer" if declared.get("crop_size") else "ConvNext"
        defaults = CLASSES[name] | {"size": 224, "resample": BILINEAR, "image_mean": 0.5, "image_std": 0.5}
    else:
        name, defaults = None, PLAIN | {"do_center_crop": bool(declared.get("crop_size"))}
    renamed = {new: declared[old] for old, new in _OLD_KEYS.items() if old in declared}
    settings = {key: declared.get(key, renamed.get(key, usual)) for key, usual in defaults.items()}
    settings |= {key: _whole(value) for key, value in settings.items() if key.endswith("size")}
    if "max_size" in settings and settings["size"] is None:
        settings["size"] = defaults["size"]
    is_cropped = settings.get("do_center_crop") and settings["do_resize"]
    if (
        is_strict
        and not name
        and is_cropped
        and isinstance(settings["size"], int)
        and "default_to_square" not in declared
    ):
        side = settings["size"]
        raise _Refusal(
            f'with no "image_processor_type", "size": {side} may mean {{"shortest_edge": {side}}} or '
            f'{{"height": {side}, "width": {side}}}; write one of those'
        )
    return name, settings


def _whole(size: object) -> object:
    """A size with 224 for 224.0, which JSON does not tell apart."""

    def whole(side: object) -> object:
        return int(side) if isinstance(side, float) and side.is_integer() else side

    if isinstance(size, dict):
        return {key: whole(side) for key, side in size.items()}
    return [*map(whole, size)] if isinstance(size, list) else whole(size)


def _class_of(declared: Settings, config: Settings) -> tuple[str, str | None]:
    """The key that decides the class, and the class."""
    for key, place in [*((each, declared) for each in _CLASS_KEYS), (_CLASS_KEYS[0], config)]:
        if place.get(key):
            return key, named_class(place[key])
    return "model_type", implied_class(config.get("model_type"))


def _require_known(name: str | None, declared: Settings, settings: Settings) -> None:
    for key, value in declared.items():
        is_off = value is None or value is False or (key in _SWITCHES and not declared.get(_SWITCHES[key]))
        if _OLD_KEYS.get(key, key) not in settings and key not in _NO_PIXELS and not is_off:
            owner = f"{name}ImageProcessor" if name else 'a file with no "image_processor_type"'
            raise _Refusal(f"{_shown(declared, key)} is no setting of {owner}; remove it, or {USE_ARRAYS}")
        if key.startswith("do_") and not isinstance(value, bool | None):
            raise _invalid(declared, key, "true or false")


def _built(name: str | None, settings: Settings, channels: int) -> Preprocessor:
    resized, cropped, longest_side, is_bound = _sizes(name, settings)
    resample = BILINEAR if settings["resample"] is None else settings["resample"]
    if resample not in _FILTERS:
        raise _invalid(settings, "resample", "the number of one of Pillow's filters, from 0 to 5")
    padded = _pair(settings, "pad_size") if settings.get("do_pad") and settings["pad_size"] else None
    if padded and cropped and (cropped[0] > padded[0] or cropped[1] > padded[1]):
        raise _invalid(settings, "pad_size", f"at least the {cropped[0]}x{cropped[1]} that is to be padded")
    scale, shift = _colours(settings, channels)
    is_bgr = bool(settings.get("do_flip_channel_order"))
    steps = resized, cropped, int(resample), scale, shift
    return Preprocessor(*steps, longest_side, is_bound, padded, is_bgr, resizes_floats=name == "DINOv3ViT")


def _colours(settings: Settings, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The factor and the addend that take each channel's levels through all of rescaling and normalizing."""
    factor = _numbers(settings, "rescale_factor", 1)[0] if settings["do_rescale"] else 1.0
    offset = float(bool(settings["do_rescale"] and settings.get("rescale_offset")))
    mean, deviation = [0.0] * channels, [1.0] * channels
    if settings.get("do_normalize"):
        mean, deviation = _numbers(settings, "image_mean", channels), _numbers(settings, "image_std", channels)
    if settings.get("include_top"):  # EfficientNet's classifier divides once more.
        deviation = [a * b for a, b in zip(deviation, _numbers(settings, "image_std", channels), strict=True)]
    if 0 in deviation:
        raise _invalid(settings, "image_std", "other than 0")
    shift = tuple(-(a + offset) / b for a, b in zip(mean, deviation, strict=True))
    return tuple(factor / each for each in deviation), shift


def _sizes(name: str | None, settings: Settings) -> tuple[Size | int | None, Size | None, int | None, bool]:
    """A preprocessor's `resized`, `cropped`, `longest_side` and `is_bound`."""
    crop = _pair(settings, "crop_size") if settings.get("do_center_crop") else None
    if not settings["do_resize"]:
        return None, crop, None, False
    size = settings["size"]
    if isinstance(size, int) and "max_size" in settings:
        if settings["max_size"] is not None:
            _require_sides(settings, "max_size", settings["max_size"])
        size = {"shortest_edge": size, "longest_edge": settings["max_size"]}
    elif isinstance(size, int) and not settings["default_to_square"]:
        size = {"shortest_edge": size}
    sides = {key: side for key, side in size.items() if side is not None} if isinstance(size, dict) else {}
    _require_sides(settings, "size", *sides.values())
    shorter, longer = sides.get("shortest_edge"), sides.get("longest_edge")
    if name in ("ConvNext", "Levit", "PoolFormer") and set(sides) == {"shortest_edge"}:
        return *_with_margin(name, settings, sides["shortest_edge"], crop), None, False
    if name == "ConvNext" or (name in ("Levit", "PoolFormer") and sides and set(sides) != {"height", "width"}):
        raise _invalid(settings, "size", 'a number, or {"shortest_edge": ...}')
    if set(sides) - {"longest_edge"} == {"shortest_edge"}:
        return shorter, crop, longer, False
    if set(sides) == {"max_height", "max_width"}:
        return (sides["max_width"], sides["max_height"]), crop, None, True
    width, height = _pair(settings, "size")
    if name == "PoolFormer" and settings["crop_pct"] is not None:
        if width == height:
            return _enlarged(settings, width), crop, None, False
        width, height = _enlarged(settings, width), _enlarged(settings, height)
    return (width, height), crop or (width, height), None, False


def _with_margin(name: str | None, settings: Settings, side: int, crop: Size | None) -> tuple[Size | int, Size | None]:
    """The size for classes that resize beyond `size`, to leave a margin for the crop."""
    if name == "Levit":
        return int(256 / 224 * side), crop
    if name == "PoolFormer":
        return side if settings["crop_pct"] is None else _enlarged(settings, side), crop
    if crop not in (None, (side, side)):
        raise _Refusal(f'{_shown(settings, "crop_size")} would crop again what "crop_pct" has cropped; {USE_ARRAYS}')
    return _enlarged(settings, side) if side < _CROPPED_BELOW else (side, side), (side, side)


def _enlarged(settings: Settings, side: int) -> int:
    (share,) = _numbers(settings, "crop_pct", 1)
    if share <= 0 or not 1 <= side / share <= _MOST_PIXELS_ACROSS:
        raise _invalid(settings, "crop_pct", "the share of the shorter side that is kept, such as 0.875")
    return int(side / share)


def _fitted(preprocessor: Preprocessor, fixed: Size | None) -> Preprocessor:
    """The preprocessor with its default sizes scaled to the size that the model's input is fixed to."""
    resized, cropped = preprocessor.resized, preprocessor.cropped
    if not fixed or not resized or not cropped or fixed == cropped:
        return preprocessor
    across, down = (new / old for new, old in zip(fixed, cropped, strict=True))
    if isinstance(resized, int):
        return replace(preprocessor, resized=round(resized * max(across, down)), cropped=fixed)
    return replace(preprocessor, resized=(round(resized[0] * across), round(resized[1] * down)), cropped=fixed)


def _pair(settings: Settings, key: str) -> Size:
    size: Any = settings[key]
    if isinstance(size, dict):
        is_exact = {each for each in size if size[each] is not None} == {"height", "width"}
        size = [size["height"], size["width"]] if is_exact else None
    height, width = size if isinstance(size, list) and len(size) == 2 else (size, size)
    _require_sides(settings, key, height, width)
    return width, height


def _require_sides(settings: Settings, key: str, *sides: object) -> None:
    if not all(type(side) is int and 0 < side <= _MOST_PIXELS_ACROSS for side in sides):
        example = ', as in {"height": 224, "width": 224}' * (key != "max_size")
        raise _invalid(settings, key, f"a size of 1 to {_MOST_PIXELS_ACROSS:,} pixels{example}")


def _numbers(settings: Settings, key: str, count: int) -> list[float]:
    numbers = settings[key] if isinstance(settings[key], list) else [settings[key]]
    is_finite = all(type(each) in (int, float) and abs(each) < 1e30 for each in numbers)
    if len(numbers) not in (1, count) or not is_finite:
        raise _invalid(settings, key, "a number" + f", or one for each of the model's {count} channels" * (count > 1))
    return [float(each) for each in numbers] * (count // len(numbers))


def _size_keys(settings: Settings) -> str:
    keys = ["size" if settings["do_resize"] else "do_resize"]
    keys += [key for key in ("crop_size", "pad_size") if settings.get(key) and settings[_SWITCHES[key]]]
    return " and ".join(_shown(settings, key) for key in keys)


def _shown(settings: Settings, key: str) -> str:
    return f'"{key[:60]}": {json.dumps(settings[key])[:100]}'


def _invalid(settings: Settings, key: str, wanted: str) -> _Refusal:
    return _Refusal(f"{_shown(settings, key)} should be {wanted}; correct it")
