"""When values are in use, and an estimate of the memory that they take. The plan has the true figures."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from holdall.ir.graph import Graph, Value
from holdall.ir.primitive import View
from holdall.ir.sizes import evaluate
from holdall.ir.types import Array
from holdall.ops.creation import Constant
from holdall.rewrite.matching import update_chains


class Liveness:
    """For each value with a storage of its own, its size and its `uses`: where it is made and where it is read.

    A weight's update runs as soon as it can, wherever it stands, so its nodes are left out.
    """

    def __init__(self, graph: Graph, bindings: Mapping[str, int]) -> None:
        self.uses: dict[Value, list[int]] = {}
        self.owners: dict[Value, Value] = {}  # The value whose storage each one shows.
        updates = update_chains(graph)
        for position, node in enumerate(graph.nodes):
            if isinstance(node.primitive, View):
                if owner := self.owners.get(node.inputs[0]):
                    self.owners.update(dict.fromkeys(node.outputs, owner))
            elif node not in updates and not isinstance(node.primitive, Constant):
                for owner in {self.owners[x] for x in node.inputs if x in self.owners}:
                    self.uses[owner].append(position)
                for value in node.outputs:
                    self.owners[value], self.uses[value] = value, [position]
        self.results = {self.owners[value] for value in graph.results if value in self.owners}
        self.sizes = {value: evaluate(value.type.nbytes, bindings) for value in self.uses}
        self._length = len(graph.nodes)

    def live_bytes(self) -> Array:
        """The bytes that are live at each node, and after the last."""
        changes = np.zeros(self._length + 1)
        for value, uses in self.uses.items():
            changes[uses[0]] += self.sizes[value]
            if value not in self.results:
                changes[uses[-1] + 1] -= self.sizes[value]
        return changes.cumsum()
