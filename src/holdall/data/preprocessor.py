"""How a model wants its pictures: their size, their crop and their scale, as its preprocessor_config.json says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from holdall.errors import ModelError
from holdall.formats.companions import PREPROCESSOR
from holdall.ir.types import FLOAT32, Array
from holdall.model import Model

Size = tuple[int, int]  # Width and height, as Pillow has them.

_BILINEAR, _FILTERS = 2, range(6)  # Pillow's numbers.
_IMAGENET = {
    "size": 224,
    "crop_pct": 0.875,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}
_CROPPED_BELOW = 384  # From this size on, a preprocessor with a `crop_pct` stretches the picture instead.
_MOST_PIXELS_ACROSS = 1 << 14


@dataclass(frozen=True)
class Preprocessor:
    """Resizes, takes the middle, and scales each channel."""

    resized: Size | int  # A number is the shorter side, and keeps the proportions.
    cropped: Size
    resample: int
    scale: tuple[float, ...]
    shift: tuple[float, ...]

    def resized_size(self, size: Size) -> Size:
        if not isinstance(self.resized, int):
            return self.resized
        return size[0] * self.resized // min(size), size[1] * self.resized // min(size)

    def crop_box(self, size: Size) -> tuple[int, int, int, int]:
        left, top = ((whole - part) // 2 for whole, part in zip(size, self.cropped, strict=True))
        return left, top, left + self.cropped[0], top + self.cropped[1]

    def scaled(self, pixels: Array) -> Array:
        """Of [height, width, channels]."""
        scaled: Array = pixels * np.array(self.scale, FLOAT32)
        scaled += np.array(self.shift, FLOAT32)
        return scaled


def preprocessor_of(model: Model, channels: int, fixed: Size | None) -> tuple[Preprocessor, str]:
    """Also says where it came from. A size that the model's input is fixed to wins over the file's."""
    files = model._metadata
    if PREPROCESSOR not in files:
        colour = _IMAGENET if channels == 3 else {"size": 224, "do_normalize": False}
        usual = "ImageNet's crop and colours are" if channels == 3 else "grey from 0 to 1 is"
        return _described(colour, channels, fixed), f"the model has no {PREPROCESSOR}, so {usual} assumed"
    try:
        return _described(files.settings(PREPROCESSOR), channels, fixed), f"preprocessor: {files.where(PREPROCESSOR)}"
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ModelError(f"{files.where(PREPROCESSOR)} does not describe this model's pictures ({error})") from None


def _described(settings: dict[str, Any], channels: int, fixed: Size | None) -> Preprocessor:
    resized, cropped = picture_sizes(settings)
    if fixed and fixed != cropped:
        across, down = (new / old for new, old in zip(fixed, cropped, strict=True))
        if isinstance(resized, int):
            resized = round(resized * max(across, down))
        else:
            resized = round(resized[0] * across), round(resized[1] * down)
        cropped = fixed
    resample = settings.get("resample", _BILINEAR)
    sides = (*cropped, *(resized if isinstance(resized, tuple) else [resized]))
    if resample not in _FILTERS or not all(0 < side <= _MOST_PIXELS_ACROSS for side in sides):
        raise ValueError(f"the filter {resample!r}, or a size of {sides}")
    factor = float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1.0
    is_normalized = settings.get("do_normalize", True)
    mean, deviation = (
        np.broadcast_to(np.array(settings.get(key, 0.5) if is_normalized else plain, float), channels).tolist()
        for key, plain in (("image_mean", 0), ("image_std", 1))
    )
    scale, shift = [factor / each for each in deviation], [-a / b for a, b in zip(mean, deviation, strict=True)]
    return Preprocessor(resized, cropped, int(resample), tuple(scale), tuple(shift))


def picture_sizes(settings: dict[str, Any]) -> tuple[Size | int, Size]:
    """After resizing, and after cropping."""
    size, crop = settings.get("size", 224), settings.get("do_center_crop", True) and settings.get("crop_size")
    if isinstance(size, dict) and "shortest_edge" in size:
        side = int(size["shortest_edge"])
    elif isinstance(size, int) and (crop or settings.get("crop_pct")):
        side = size
    else:
        return _pair(size), _pair(crop or size)
    if share := settings.get("crop_pct"):
        return (int(side / share) if side < _CROPPED_BELOW else (side, side)), (side, side)
    return side, _pair(crop or side)


def _pair(size: Any) -> Size:
    if isinstance(size, dict):
        return int(size["width"]), int(size["height"])
    height, width = size if isinstance(size, list) else (size, size)
    return int(width), int(height)
