"""The random crop and flip that a picture gets each time that it is trained on."""

from __future__ import annotations

import math
import random
from typing import NamedTuple, TypeAlias

Box: TypeAlias = tuple[float, ...]  # Left, top, right and bottom.

LEAST_AREA = 0.5  # Of what the model would otherwise see. A smaller crop may miss what a picture's class is about.


class Augmentation(NamedTuple):
    """A crop's size and place, as shares, and whether it is flipped from left to right."""

    side: float
    across: float
    down: float
    is_flipped: bool

    @classmethod
    def drawn(cls, seed: str) -> Augmentation:
        draw = random.Random(seed).random  # The one method whose numbers Python promises never to change.
        return cls(math.sqrt(LEAST_AREA + (1 - LEAST_AREA) * draw()), draw(), draw(), draw() < 0.5)

    def window(self, size: tuple[int, int], seen: tuple[float, float]) -> Box:
        """The crop's place in a picture, of whose width and height the model would otherwise see the shares `seen`."""
        width, height = size[0] * seen[0] * self.side, size[1] * seen[1] * self.side
        left, top = (size[0] - width) * self.across, (size[1] - height) * self.down
        return left, top, min(left + width, size[0]), min(top + height, size[1])
