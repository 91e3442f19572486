"""A pool with the states of several texts, a row for each, from which a run takes some and into which it puts them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall.ir.layout import Layout
from holdall.ir.primitive import KernelCall, Primitive
from holdall.ir.types import FLOAT32, INT64, ValueType

NO_ROW = -1  # Like any row that the pool lacks, it gives zeros and takes nothing.


@dataclass(frozen=True)
class StateLoad(Primitive):
    """Takes a pool [rows, numbers] and int64 row numbers [batch], and gives those rows."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        pool, rows = inputs[:2]
        fits = (pool.dtype, pool.rank, rows.dtype, rows.rank) == (FLOAT32, 2, INT64, 1)
        self.require(fits, "needs a float32 pool and int64 rows", inputs)
        return [ValueType(FLOAT32, (rows.shape[0], pool.shape[1]))]

    def accepts(self, index: int, layout: Layout) -> bool:
        return index == 1 or layout._replace(offset=0) == Layout.dense(layout.type)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return KernelCall(self.name, inputs, outputs)


class StateStore(StateLoad):
    """Also takes new states for those rows, and gives the pool with them in it."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(super().infer(inputs) == [*inputs[2:]], "needs a state for each row", inputs)
        return [inputs[0]]

    def overwrites(self, output: int, index: int) -> bool:
        return index == 0
