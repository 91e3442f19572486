"""Lets values wait in the spill file between two of their uses: those that are hinted, and those idle at the peak."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from holdall.ir.graph import SWAP, Graph, Node, Value
from holdall.ir.primitive import Primitive, View
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Scalar
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.pointwise import SwapIn, SwapOut
from holdall.ops.tensor import Tensor
from holdall.rewrite.liveness import Liveness
from holdall.rewrite.matching import Copier, missing_ancestors, origin, rewritten

PEAK_SHARE = 0.5  # The heuristic swaps until this much of the estimated peak is left.
SMALLEST_BYTES = 1024
MOST_ROUNDS = 25


class _Wait(NamedTuple):
    """The positions of two uses of a value, with none between."""

    after: int
    before: int


def swapped(graph: Graph, idle: bool) -> Graph:
    """Adds the swaps, at most one for each value. With none to add, it returns the graph itself."""
    liveness = Liveness(graph, {})
    swaps = [node for node in graph.nodes if isinstance(node.primitive, SwapOut | SwapIn)]
    taken = liveness.results | {liveness.owners.get(x) for node in swaps for x in node.inputs + node.outputs}
    candidates = {value: uses for value, uses in liveness.uses.items() if len(uses) > 1 and value not in taken}
    waits = _hinted_waits(graph, liveness, candidates)
    if idle:
        _add_idle_waits(waits, liveness, candidates)
    return _Swapper(graph, liveness, waits).result() if waits else graph


def _hinted_waits(graph: Graph, liveness: Liveness, candidates: dict[Value, list[int]]) -> dict[Value, _Wait]:
    """The longest wait of each hinted value, unless it only passes from one hinted node to the next."""
    hinted = (node for node in graph.nodes if SWAP in node.hints)
    works = [not isinstance(node.primitive, View | Scalar) for node in graph.nodes]
    clock = list(accumulate(works))
    waits = {}
    for value in (liveness.owners.get(y) for node in hinted for y in node.outputs):
        if value in candidates and value not in waits and not isinstance(origin(value)[0], Scalar):
            between_uses = map(_Wait._make, pairwise(candidates[value]))
            wait = max(between_uses, key=lambda x: (clock[x.before] - clock[x.after], x))
            if clock[wait.before] - clock[wait.after] > 1 or SWAP not in graph.nodes[wait.before].hints:
                waits[value] = wait
    return waits


def _add_idle_waits(waits: dict[Value, _Wait], liveness: Liveness, candidates: dict[Value, list[int]]) -> None:
    """At the peak, takes the values that wait longest and are oldest. Then looks where the peak has gone."""
    live, sizes = liveness.live_bytes(), liveness.sizes
    aim = PEAK_SHARE * live.max()
    for value, wait in waits.items():
        live[wait.after + 1 : wait.before] -= sizes[value]
    for _ in range(MOST_ROUNDS):
        peak, waiting = int(live.argmax()), []
        for value, uses in candidates.items():
            index = bisect_right(uses, peak)
            is_idle = 0 < index < len(uses) and uses[index - 1] < peak
            if is_idle and sizes[value] > SMALLEST_BYTES and value not in waits:
                fitness = ((uses[index] - peak) / (len(uses) - index)) ** 2 + (peak - uses[0]) ** 2
                waiting.append((fitness, value, _Wait(uses[index - 1], uses[index])))
        if live[peak] <= aim or not waiting:
            return
        excess, changes = live[peak] - aim, np.zeros_like(live)
        for _, value, wait in sorted(waiting, key=lambda each: -each[0]):
            if excess > 0:
                waits[value], excess = wait, excess - sizes[value]
                changes[[wait.after + 1, wait.before]] += -sizes[value], sizes[value]
        live += changes.cumsum()


class _Swapper:
    """Puts `swap_out` just after a wait's first use and `swap_in` just before its second, which later readers read."""

    def __init__(self, graph: Graph, liveness: Liveness, waits: dict[Value, _Wait]) -> None:
        self._graph, self._owners, self._builder = graph, liveness.owners, GraphBuilder()
        self._leaving: defaultdict[Node, list[Value]] = defaultdict(list)
        self._returning: defaultdict[Node, list[Value]] = defaultdict(list)
        for value, wait in waits.items():
            self._leaving[graph.nodes[wait.after]].append(value)
            self._returning[graph.nodes[wait.before]].append(value)
        self._stored: dict[Value, Tensor] = {}
        self._back: dict[Value, Tensor] = {}  # Values that have been swapped in, and views of them.

    def result(self) -> Graph:
        return rewritten(self._graph, self._rule, self._builder)

    def _rule(self, node: Node, copy: Copier) -> list[Tensor]:
        back = self._back
        for value in self._returning[node]:
            back[value] = self._swap(SwapIn(), value, self._stored[value])
        for view in missing_ancestors(node, lambda x: x not in back and self._owners.get(x) in back):
            with self._builder.named(f"swap_in_{view.name}"):
                back.update(zip(view.outputs, apply_all(view.primitive, back[view.inputs[0]]), strict=True))
        results = apply_all(node.primitive, *(back[x] if x in back else copy(x) for x in node.inputs))
        if isinstance(node.primitive, View) and node.inputs[0] in back:
            back.update(zip(node.outputs, results, strict=True))
        for value in self._leaving[node]:
            tensor = results[node.outputs.index(value)] if value.node is node else copy(value)
            self._stored[value] = self._swap(SwapOut(), value, tensor)
        return results

    def _swap(self, primitive: Primitive, value: Value, tensor: Tensor) -> Tensor:
        with self._builder.named(f"{primitive.name}_{value.name.replace(':', '_')}"):
            return apply(primitive, tensor)
