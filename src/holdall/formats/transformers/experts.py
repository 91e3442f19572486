"""Files that have a tensor for each expert, where Transformers' model has one stack for all."""

from __future__ import annotations

import re
from collections import defaultdict

from holdall.base.errors import ModelError
from holdall.ir.sizes import typical
from holdall.ir.stacks import joined, split
from holdall.ir.weights import Weight, Weights

BANDS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # The layers that make each stack.
EXPERT = r"(?a)(.+\.experts)\.(0|[1-9]\d{0,3})\.(gate_proj|up_proj|down_proj)"


def stack_of(module: str, layer: str) -> str:
    """The name of the stack that a layer of each expert of a module is part of."""
    return f"{module}.{next(stack for stack, layers in BANDS.items() if layer in layers)}"


def _part_names(stack: str, count: int) -> list[str]:
    module, _, own = stack.rpartition(".")
    return [f"{module}.{expert}.{layer}.weight" for expert in range(count) for layer in BANDS[own]]


def stacked(tensors: Weights, place: str) -> dict[str, Weight]:
    """The tensors, with a stack in the place of those of single experts. No number is read."""
    counts, left = defaultdict[str, int](int), dict(tensors)
    for match in filter(None, (re.fullmatch(rf"{EXPERT}\.weight", name) for name in tensors)):
        stack = stack_of(match[1], match[3])
        counts[stack] = max(counts[stack], int(match[2]) + 1)
    for stack, count in counts.items():
        names = _part_names(stack, count)
        if absent := next((name for name in names if name not in left), None):
            raise ModelError(f"the weights of {place} lack {absent[:200]!r}; fetch or copy the folder again")
        parts = [left.pop(name) for name in names]
        if stack in left or len({each.type for each in parts}) > 1 or parts[0].type.rank != 2 or not parts[0].nbytes:
            raise ModelError(f"the experts of {stack[:200]!r} in {place} do not agree; fetch or copy the folder again")
        left[stack] = joined(parts, (count, len(parts) // count * parts[0].type.shape[0]))
    return left


def unstacked(name: str, stack: Weight) -> dict[str, Weight]:
    """The tensors that `stacked` makes a stack of."""
    names = _part_names(name, typical(stack.type.shape[0]))
    return dict(zip(names, split(stack, len(names)), strict=True))
