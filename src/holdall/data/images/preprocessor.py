"""The steps from a picture to a model's input: its size, its crop, and the scale and order of its colours."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TypeAlias

import numpy as np

from holdall.ir.types import FLOAT32, Array

Size: TypeAlias = tuple[int, int]  # Width and height, as Pillow has them.


@dataclass(frozen=True)
class Preprocessor:
    """Resizes a picture, takes its middle, scales each channel, and pads the result."""

    resized: Size | int | None  # A number is the shorter side, and keeps the proportions.
    cropped: Size | None
    resample: int
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    # Checkpoints hold a digest of the `repr`, so the rarer steps stay out of it, and are in `rare_steps`.
    longest_side: int | None = field(default=None, repr=False)  # Limits a shorter side that is a number.
    is_bound: bool = field(default=False, repr=False)  # `resized` is a box to fit into, and keeps the proportions.
    padded: Size | None = field(default=None, repr=False)
    is_bgr: bool = field(default=False, repr=False)
    resizes_floats: bool = field(default=False, repr=False)  # Resized levels are not rounded to bytes.

    @property
    def rare_steps(self) -> list[tuple[str, object]]:
        """The settings, by name, that few preprocessors have and this one uses."""
        return [(each.name, value) for each in fields(self) if not each.repr and (value := getattr(self, each.name))]

    @property
    def size(self) -> Size | None:
        """The size of every result, or None if it depends on the picture."""
        return self.padded or self.cropped

    def resized_size(self, size: Size) -> Size:
        """The size that a picture is resized to, rounded as Transformers does."""
        if isinstance(self.resized, tuple) and self.is_bound:
            factor = min(self.resized[0] / size[0], self.resized[1] / size[1])
            return int(size[0] * factor), int(size[1] * factor)
        if not isinstance(self.resized, int):
            return self.resized or size
        short, long = sorted(size)
        side: float = self.resized
        if self.longest_side and long / short * side > self.longest_side:
            side = self.longest_side * short / long
        if round(side) == short:
            return size
        sides = round(side), int(side * long / short)
        return sides if size[0] < size[1] else sides[::-1]

    def crop_box(self, size: Size) -> tuple[int, int, int, int]:
        """The middle of a resized picture. Where it reaches past the picture, it is black."""
        width, height = self.cropped or size
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        return left, top, left + width, top + height

    def finished(self, levels: Array) -> Array:
        """The model's numbers for a cropped picture's levels, both as [height, width, channels]."""
        scaled: Array = levels * np.array(self.scale, FLOAT32)
        scaled += np.array(self.shift, FLOAT32)
        if self.padded:
            scaled = np.pad(scaled, [(0, self.padded[1] - len(levels)), (0, self.padded[0] - levels.shape[1]), (0, 0)])
        return scaled[..., ::-1] if self.is_bgr else scaled
