"""Weights with a low-rank adapter, which read as the sum of the two."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from holdall import ops
from holdall.io.payloads import elements
from holdall.ir.sizes import typical
from holdall.ir.stacks import Joined, split
from holdall.ir.types import Array
from holdall.ir.weights import CHUNK_BYTES, Weight, Weights
from holdall.ops.interpreter import at_once
from holdall.rewrite.adapters import Factors, Rows


class Merged(Weight):
    """The weight `base + scale * left @ right`, worked out a few rows at a time as it is read."""

    def __init__(self, base: Weight, left: Weight, right: Weight, scale: float, rows: Rows) -> None:
        self.type, self.base, self.left, self.right, self.scale, self.rows = base.type, base, left, right, scale, rows

    @property
    def rank(self) -> int:
        return typical(self.right.type.shape[-2])

    @property
    def alpha(self) -> float:
        """PEFT's `lora_alpha`, without the error that dividing it by the rank has left."""
        return float(f"{self.scale * self.rank:.14g}")

    def array(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        self.read_into(raw)
        return self.shaped(raw)

    @cached_property
    def _by_expert(self) -> Weight:
        stacks = (split(each, typical(self.type.shape[0])) for each in (self.base, self.left, self.right))
        matrices = [Merged(x, left, right, self.scale, Rows.OUTPUTS) for x, left, right in zip(*stacks, strict=True)]
        return Joined(matrices, self.type.shape[:2])

    def read_into(self, target: Array, start: int = 0) -> None:
        if self.rows == Rows.EXPERTS:
            return self._by_expert.read_into(target, start)
        right, end, rank = self.right.array(), start + len(target), self.rank
        row_bytes = right[0].nbytes
        step, last = max(CHUNK_BYTES // 4 // row_bytes, 1), -(-end // row_bytes)
        for top in range(start // row_bytes, last, step):
            factor = elements(self.left, top * rank, min(step, last - top) * rank).reshape(-1, rank) * self.scale
            raw, offset = np.empty(len(factor) * row_bytes, np.uint8), top * row_bytes
            self.base.read_into(raw, offset)
            with at_once():  # Our own product gives a row the same bits, whichever rows come with it.
                raw.view(self.type.dtype)[:] += ops.matmul(factor, right).numpy().reshape(-1)
            part = raw[max(start - offset, 0) : end - offset]
            target[max(offset - start, 0) :][: len(part)] = part


class Adapted(Merged):
    """A weight whose adapter stays apart when the model runs or trains, so that the base is streamed from its file."""


class Adapter(NamedTuple):
    """What a model knows of its adapter, beside its `Adapted` weights.

    Attributes:
        whole: The weights that the adapter replaces, and that train with it: PEFT's `modules_to_save`.
        dropout: The rate at which it was trained.
        is_saved_alone: Whether saving to a folder writes the adapter, and not the merged model.
    """

    whole: tuple[str, ...] = ()
    dropout: float = 0
    is_saved_alone: bool = False


def adapted_among(store: Weights) -> dict[str, Adapted]:
    return {name: weight for name, weight in store.items() if isinstance(weight, Adapted)}


def taken_apart(weights: dict[str, Adapted]) -> tuple[dict[str, Factors], dict[str, Weight]]:
    """Names the factors of each weight, and gives the numbers under those names, A before B."""
    adapters = {name: Factors.of(name, each.rows, each.scale) for name, each in weights.items()}
    factors: dict[str, Weight] = {}
    for name, each in weights.items():
        pair = {adapters[name].left: each.left, adapters[name].right: each.right}
        factors |= {factor: pair[factor] for factor in sorted(pair)}
    return adapters, factors
