"""Choosing the next token from a language model's logits."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import numpy as np

from holdall.base.errors import DivergedError
from holdall.ir.types import Array

SAMPLING_BYTES = 24  # For each token of the vocabulary.


def sampler(temperature: float, seed: int) -> Callable[[Array], int]:
    """A function that samples from the softmax of the logits over the temperature. At 0 it takes the highest."""
    generator = random.Random(seed)

    def choose(logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise DivergedError(f"the model gives a logit of {logits[best]}; its weights may be damaged")
        if temperature == 0:
            return best
        with np.errstate(over="ignore"):
            totals = np.exp((logits - logits[best]).astype(np.float64) / temperature).cumsum()
        return int(totals.searchsorted(generator.random() * totals[-1], "right"))

    return choose
