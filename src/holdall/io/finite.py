"""Finding the numbers that training has made NaN or infinite, a chunk at a time, so that none is ever saved."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from holdall.base.errors import DivergedError
from holdall.io.payloads import elements
from holdall.ir.types import Array
from holdall.ir.weights import HeldWeight, Weight, Weights, ZeroWeight


def is_finite(weight: Weight, before: Weight | None = None) -> bool:
    """Whether a weight's numbers are all finite, but for infinities that it had `before` training, as a mask has."""
    if weight.type.dtype.kind != "f" or isinstance(weight, ZeroWeight):
        return True
    start, before = 0, before if before and before.type == weight.type else None
    for chunk in weight.chunks():
        numbers = np.frombuffer(chunk, weight.type.dtype)
        finite = np.isfinite(numbers)
        if not finite.all() and not (before and (finite | (numbers == elements(before, start, len(numbers)))).all()):
            return False
        start += len(numbers)
    return True


def first_not_finite(weights: Weights, before: Weights) -> str | None:
    """The name of the first weight that is not finite, if there is one."""
    return next((name for name, weight in weights.items() if not is_finite(weight, before.get(name))), None)


def require_finite_weights(weights: Weights, before: Weights) -> None:
    """Raises DivergedError if training has made a weight NaN or infinite."""
    if name := first_not_finite(weights, before):
        raise DivergedError(
            f"training has made {name!r} NaN or infinite, so it is not saved; "
            "lower the learning rate, clip the gradients or check the data"
        )


def require_no_nan(arrays: Mapping[str, Array]) -> None:
    """Raises DivergedError for a NaN, in variables whose first values are not known and may be infinite."""
    weights = {name: HeldWeight(array) for name, array in arrays.items()}
    require_finite_weights(weights, weights)
