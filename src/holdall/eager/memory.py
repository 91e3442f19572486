"""The count of eager tensors and of their bytes."""

from typing import NamedTuple

from holdall import _native


class MemoryStats(NamedTuple):
    live_tensors: int
    live_bytes: int
    peak_bytes: int


def memory_stats() -> MemoryStats:
    """The tensors alive in this process, their bytes, and the most bytes so far. A tensor and its views count once."""
    return MemoryStats(*_native.memory_counts())
