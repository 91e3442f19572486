"""From any of Pillow's modes to opaque levels of 8 bits, in grey or RGB."""

from __future__ import annotations

from typing import Any

import numpy as np

from holdall.ir.types import Array

STRIP_PIXELS = 1 << 16  # Converting takes several copies, so it is done a strip at a time.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # Of TIFF.


def is_flat(picture: Any, mode: str) -> bool:
    """Whether `flattened` has nothing to do."""
    return picture.mode == mode and picture.info.get("transparency") is None


def has_no_declared_white(picture: Any) -> bool:
    """Whether only its values can tell a picture's range: floats, and integers that are signed or have 32 bits."""
    return bool(picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"))


def white_level(picture: Any) -> int:
    """The value that stands for full brightness in a grey picture of more than 8 bits."""
    if not has_no_declared_white(picture):
        return int(2 ** (picture.tag_v2[_BITS_PER_SAMPLE][0] if picture.format == "TIFF" else 16) - 1)
    low, high, is_whole = np.inf, -np.inf, True
    for box in _strips(picture):
        values = np.asarray(picture.crop(box))
        low, high = np.minimum(low, values.min()), np.maximum(high, values.max())
        is_whole = is_whole and bool((values == values.round()).all())
    if picture.mode == "F" and low >= 0 and high <= 1:
        return 1
    if is_whole and low >= 0 and high <= 255:
        return 255
    raise ValueError(
        f"its values run from {low:g} to {high:g}, and it does not say which is white, as 8 or 16 bits would"
    )


def flattened(picture: Any, mode: str) -> Any:
    """A loaded picture in the mode "L" or "RGB". What is transparent lies on white, as in Transformers."""
    from PIL import Image

    if is_flat(picture, mode):
        return picture
    white = white_level(picture) if picture.mode[0] in "IF" else None
    flat = Image.new(mode, picture.size)
    for box in _strips(picture):
        strip = picture.crop(box)
        if white:
            strip = Image.fromarray(_as_bytes(np.asarray(strip), white, picture))
        elif strip.mode in ("RGBA", "LA", "PA") or strip.info.get("transparency") is not None:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        flat.paste(strip.convert("RGB").convert(mode), box)
    return flat


def _as_bytes(values: Array, white: int, picture: Any) -> Array:
    """Scales a deep picture to 8 bits. Pillow's own conversion would clip, and turn most of it white."""
    levels: Array = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if picture.format == "TIFF" and picture.tag_v2.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = 255 - levels
    if (transparent := picture.info.get("transparency")) is not None:
        levels[values == transparent] = 255
    return levels


def _strips(picture: Any) -> list[tuple[int, int, int, int]]:
    width, height = picture.size
    rows = max(STRIP_PIXELS // width, 1)
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]
