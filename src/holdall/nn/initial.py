"""The starting values of weights. They are the same in every run, until another seed is given."""

from __future__ import annotations

import numpy as np

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.types import FLOAT32
from holdall.ops.functional import RANDOM_KEY, key_of_seed
from holdall.ops.tensor import Variable

_generator: np.random.Generator | None = None  # Made late, because importing numpy.random takes memory.


@plain_settings
def manual_seed(seed: int) -> None:
    """Restarts the random numbers of new layers' weights and of dropout. A process begins with seed 0."""
    global _generator
    RANDOM_KEY.assign(key_of_seed(seed))
    _generator = np.random.default_rng(seed)


def shared_generator() -> np.random.Generator:
    global _generator
    _generator = _generator or np.random.default_rng(0)
    return _generator


def checked_sizes(layer: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise InputError(f"{layer}: {name} must be a positive integer, but got {size!r}")


def uniform(shape: tuple[int, ...], bound: float) -> Variable:
    numbers = shared_generator().random(shape, np.float32)
    numbers *= 2 * bound
    numbers -= bound
    return Variable(numbers)


def normal(shape: tuple[int, ...]) -> Variable:
    return Variable(shared_generator().standard_normal(shape, np.float32))


def filled(shape: tuple[int, ...], number: float, trainable: bool = True) -> Variable:
    return Variable(np.broadcast_to(np.array(number, FLOAT32), shape), trainable=trainable)
