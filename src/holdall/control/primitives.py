"""The base of the primitives that end a stage, and the two that hold no graph. `walk.py` runs them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from holdall.base.errors import InputError
from holdall.ir.graph import Graph
from holdall.ir.primitive import Backward, Gradients, Primitive
from holdall.ir.sizes import Shape
from holdall.ir.types import ValueType


@dataclass(frozen=True, eq=False)
class Control(Primitive):
    """A primitive that ends a stage. Its graphs have no parameters, and may use the outer graph's named sizes."""

    ends_stage = True
    results: tuple[ValueType, ...] = field(repr=False)
    measures: Shape = ()
    graphs: tuple[Graph, ...] = field(default=(), repr=False)
    no_gradient: str = field(default="", repr=False)  # Why not, if it has none.

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(self.results)

    def gradient(self, back: Backward) -> Gradients:
        self.require_gradient()
        return []

    def require_gradient(self) -> None:
        if self.no_gradient:
            raise InputError(self.no_gradient)


class Measure(Control):
    """Gives a name to each entry of its input, which it passes on. A float is named by the bits of its float64."""


@dataclass(frozen=True, eq=False)
class Unbuilt(Control):
    """Stands for the rest of a graph, which can be built only with numbers for what has been measured.

    It reads the weights that the rest may need.
    """

    reason: str = field(default="", repr=False)
