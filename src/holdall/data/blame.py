"""Naming the examples behind a step that was not finite."""

from __future__ import annotations

import numpy as np

from holdall.base.errors import abridged
from holdall.data.batches import Batches

_SHOWN_EXAMPLES = 8


def batch_name(batches: Batches, step: int) -> str:
    """The examples that all ranks have in a step, by their places in the data."""
    origins = [batches.examples.origin(row) for row in batches.all_rows(step)[: _SHOWN_EXAMPLES + 1]]
    places = abridged([str(each.place) for each in origins], _SHOWN_EXAMPLES)
    return f"{origins[0].kind}{'s' * (len(origins) > 1)} {places}"


def bad_number(batches: Batches, step: int) -> str | None:
    """Says where a step's batch holds a NaN or an infinity, if it does."""
    for rank in range(batches.ranks):  # One rank's share at a time, which is what the budget has room for.
        share = batches.share(rank, batches.ranks)
        rows = share.rows(step)
        for name, array in share.read(step).items() if rows else ():
            for row, numbers in zip(rows, array, strict=False) if array.dtype.kind == "f" else ():
                if not (finite := np.isfinite(numbers)).all():
                    origin = batches.examples.origin(row)
                    return f"{name!r} has {numbers.flat[finite.argmin()]} in {origin.kind} {origin.place}"
    return None
