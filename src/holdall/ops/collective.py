"""The primitive through which the replicas of a graph meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall import _native
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, KernelCall, Labels, Primitive
from holdall.ir.types import ValueType
from holdall.system import ranks

_native.set_exchange(ranks.average_bytes)


@dataclass(frozen=True)
class AllReduce(Primitive):
    """The mean of the first input over all replicas.

    Each replica has a plan of its own, but all must exchange the same numbers in the same order. So a loop can cut
    only the outermost axis, and a second input, which is not read, makes the node wait for the one before.
    """

    repeatable = False
    replicas: int
    position: int

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs[:1])
        return [inputs[0]]

    def accepts(self, index: int, layout: Layout) -> bool:
        return index > 0 or layout._replace(offset=0) == Layout.dense(layout.type)

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        flat: Labels = ["elements"] * inputs[0].rank
        axes = [flat, *([WHOLE] * each.rank for each in inputs[1:]), flat]
        return KernelCall("all_reduce", inputs, outputs, [self.position, self.replicas], axes)
