"""Choosing the next token from a language model's logits."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import numpy as np

from holdall.base.errors import DivergedError
from holdall.ir.types import FLOAT32, Array

SAMPLING_BYTES = 8  # For each token of the vocabulary.
_BLOCK = 256


def sampler(temperature: float, seed: int) -> Callable[[Array], int]:
    """A function that samples from the softmax of the logits over the temperature. At 0 it takes the highest."""
    generator, limits = random.Random(seed), np.finfo(FLOAT32)
    coldness = np.float32(min(max(1 / temperature, float(limits.tiny)), float(limits.max)) if temperature else 0)

    def draw(weights: Array) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(generator.random() * totals[-1], "right"))

    def choose(logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise DivergedError(f"the model gives a logit of {logits[best]}; its weights may be damaged")
        if temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.subtract(logits, logits[best], dtype=FLOAT32)
            np.exp(np.multiply(weights, coldness, out=weights), out=weights)
        # A running total of the whole vocabulary would take longer than all the rest, so a block is drawn first.
        start = _BLOCK * draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + draw(weights[start : start + _BLOCK])

    return choose
