"""Seeded arrays, and the same values laid out in awkward ways."""

import numpy as np

from holdall import _native

DTYPES = _native.DTYPES


def random_array(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(*((0, 2) if np.dtype(dtype) == bool else (-100, 100)), shape).astype(dtype)


def dense(array):
    return array.copy(order="C")


def transposed(array):
    return array.copy(order="F")


def spaced(array):
    """With a gap after each element."""
    return np.stack([array, array], axis=-1)[..., 0]


def backwards(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


OUTPUT_LAYOUTS = [dense, transposed, spaced]
LAYOUTS = [*OUTPUT_LAYOUTS, backwards]


def assert_same_bits(actual, expected):
    """Zeros must agree in sign. Any NaN equals any other."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = expected == expected
    assert actual[numbers].tobytes() == expected[numbers].tobytes()
