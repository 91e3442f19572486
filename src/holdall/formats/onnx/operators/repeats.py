"""Loops that count toward the limit on nodes.

Every Python loop that makes nodes, and whose length a number in the file decides, goes through one of these.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from holdall import ops
from holdall.formats.onnx.folding import folder
from holdall.formats.onnx.operators.table import require
from holdall.ops.tensor import Tensor

Item = TypeVar("Item")
Made = TypeVar("Made")

_MOST_SPELT_OUT = 2**16


def spelt_out(count: int, what: str) -> range:
    require(count <= _MOST_SPELT_OUT, f"{what}: {count:,}, where the limit is {_MOST_SPELT_OUT:,}")
    return range(count)


def iterations(items: Sequence[Item]) -> Iterator[Item]:
    """Yields the items of a loop that makes about as many nodes of each."""
    return folder().counter.each(items)


def repeated(make: Callable[[Item], Made], items: Sequence[Item]) -> list[Made]:
    return [*map(make, iterations(items))]


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return ops.stack([*iterations(parts)], axis)
