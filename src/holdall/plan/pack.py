"""Offsets in one arena for buffers whose lifetimes are known."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from holdall import _native

QUICK_EFFORT = 300_000_000
"""A few tenths of a second: enough for the plans that the compiler makes."""

FULL_EFFORT = 18_000_000_000
"""Up to about twenty seconds: for instances built to be hard."""

_INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Packing:
    """Where each buffer starts. No packing has an arena smaller than `max_live_bytes`."""

    offsets: NDArray[np.int64]
    arena_bytes: int
    max_live_bytes: int


def pack(
    lower: ArrayLike, upper: ArrayLike, sizes: ArrayLike, *, capacity: int | None = None, effort: int = 0
) -> Packing:
    """Places buffers that live over `[lower, upper)` so that no two share a byte at the same time.

    Every offset is a sum of sizes, so an alignment that all the sizes have is kept.

    Args:
        capacity: The arena size at which the search may stop; by default, the most bytes live at once.
            The result is the smallest arena solution, and may be larger.
        effort: The steps to spend searching when greedy placement misses that goal. Steps are counted, not
            timed, so the same arguments always give the same offsets.

    Raises:
        ValueError: A size is negative, a buffer ends before it starts, or the sizes' sum overflows 64 bits.
    """
    lower, upper, sizes = _column("lower", lower), _column("upper", upper), _column("sizes", sizes)
    offsets = np.empty_like(sizes)
    goal = None if capacity is None else _clamp(capacity)
    arena_bytes, max_live_bytes = _native.pack(lower, upper, sizes, offsets, goal, _clamp(effort))
    return Packing(offsets, arena_bytes, max_live_bytes)


def pack_in_pools(
    lower: NDArray[np.int64], upper: NDArray[np.int64], sizes: NDArray[np.int64], keys: Sequence[Hashable]
) -> tuple[NDArray[np.int64], int]:
    """Offsets, and the arena's size, where only buffers with equal keys ever share a byte."""
    numbers: dict[Hashable, int] = {}
    pools = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    delays = pools * upper.max(initial=0)  # One pool after another in time, so that each is packed from offset 0.
    offsets, heights = pack(lower + delays, upper + delays, sizes).offsets, np.zeros(len(numbers), np.int64)
    np.maximum.at(heights, pools, offsets + sizes)
    return offsets + (heights.cumsum() - heights)[pools], int(heights.sum())


def _column(name: str, values: ArrayLike) -> NDArray[np.int64]:
    array = np.asarray(values)
    fits = array.size == 0 or array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max() <= _INT64_MAX)
    if array.ndim != 1 or not fits:
        raise ValueError(f"{name} must be a flat sequence of integers that fit in 64 signed bits")
    return np.ascontiguousarray(array, dtype=np.int64)


def _clamp(count: int) -> int:
    return max(0, min(int(count), _INT64_MAX))
