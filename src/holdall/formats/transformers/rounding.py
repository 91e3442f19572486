"""How much of what a training learned would be lost by rounding its weights to 16 bits."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from holdall.io.payloads import elements
from holdall.ir.encodings import decoded, nearest_bits
from holdall.ir.types import FLOAT32
from holdall.ir.weights import CHUNK_BYTES, Weight

MOST_LOST = 0.1  # The norm of the rounding errors, as a share of the norm of what training changed.
_PIECE = CHUNK_BYTES // 16  # Elements at a time, so that all the temporaries together take about a chunk.


def lost_share(changes: Iterable[tuple[Weight, Weight, str]]) -> float:
    """Compares what rounding would change with what training did, over weights given as (before, after, encoding).

    The result is the ratio of the two norms: 1 if all the weights round back to what they were, and infinite if one
    overflows.
    """
    learned = lost = 0.0
    for before, after, encoding in changes:
        for start in range(0, after.nbytes // FLOAT32.itemsize, _PIECE):
            new = elements(after, start, _PIECE)
            with np.errstate(over="ignore", invalid="ignore"):
                learned += float(np.square(new - elements(before, start, _PIECE)).sum(dtype=np.float64))
                lost += float(np.square(new - decoded(nearest_bits(new, encoding), encoding)).sum(dtype=np.float64))
    if not math.isfinite(lost):
        return math.inf
    return math.sqrt(lost / learned) if learned else 0.0
