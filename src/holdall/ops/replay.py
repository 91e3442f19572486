"""A graph's nodes handed to the current interpreter, one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from holdall import _native
from holdall.ir import sizes
from holdall.ir.graph import Graph, Value
from holdall.ir.primitive import Primitive
from holdall.ops.interpreter import Interpreter, current
from holdall.ops.tensor import Tensor


class _Step(NamedTuple):
    primitive: Primitive
    inputs: tuple[int, ...]
    first_output: int
    spent: tuple[int, ...]


class Replay:
    """Runs a graph's nodes on numbered values, the `sources` first, and lets each go after its last reader.

    Each primitive and assumption goes through `bind`, which may replace its symbolic sizes.
    """

    def __init__(self, graph: Graph, sources: Sequence[Value], bind: Callable[[Any], Any] = lambda same: same) -> None:
        values = [*sources, *(value for node in graph.nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        self.results = [numbers[value] for value in graph.outputs.values()]
        self._assumptions = [each for each in map(bind, graph.assumptions) if not isinstance(each.difference, int)]
        self._steps: list[_Step] = []
        needed = set(self.results)
        for node in reversed(graph.nodes):
            inputs, outputs = (tuple(numbers[value] for value in each) for each in (node.inputs, node.outputs))
            self._steps.append(_Step(bind(node.primitive), inputs, outputs[0], tuple({*inputs, *outputs} - needed)))
            needed.update(inputs)
        self._steps.reverse()
        self.reads = [number for number in range(len(sources)) if number in needed]

    def run(self, held: dict[int, Tensor], interpreter: Interpreter | None = None) -> None:
        """Runs the nodes. `held` starts with the sources in `reads`, and ends with the outputs under `results`."""
        if self._assumptions:
            sizes.assume(self._assumptions)
        _native.replay(self._steps, held, (interpreter or current()).apply)
