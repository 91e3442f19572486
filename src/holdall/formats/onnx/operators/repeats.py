"""Every Python loop that makes nodes, and whose length a number in the file decides, goes through one of these.

In a survey (`tally.py`) such a loop takes one turn, so the shape of what it makes must not depend on the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from holdall import ops
from holdall.formats.onnx.folding import folder
from holdall.formats.onnx.operators.table import require
from holdall.ir.layout import replaced
from holdall.ops.tensor import Tensor

Item = TypeVar("Item")
Made = TypeVar("Made")

_MOST_SPELT_OUT = 2**16


def spelt_out(count: int, what: str) -> range:
    require(count <= _MOST_SPELT_OUT, f"{what}: {count:,}, where the limit is {_MOST_SPELT_OUT:,}")
    return range(count)


def turns(items: Sequence[Item]) -> Iterator[Item]:
    return folder().tally.turns(items)


def filled(made: list[Made], count: int) -> list[Made]:
    """What so many turns made. In a survey, the first stands for all."""
    return made if len(made) == count else made * count


def repeated(make: Callable[[Item], Made], items: Sequence[Item]) -> list[Made]:
    return filled([*map(make, turns(items))], len(items))


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    whole = ops.stack([*turns(parts)], axis)
    return ops.broadcast_to(whole, replaced(whole.shape, axis % whole.ndim, len(parts)))
