"""Graphs in single-assignment form. A built graph never changes: a pass returns a new one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from holdall.base.errors import InputError
from holdall.ir.sizes import Assumption
from holdall.ir.types import ValueType

if TYPE_CHECKING:
    from holdall.ir.primitive import Primitive

Hints: TypeAlias = frozenset[str]
NO_HINTS: Hints = frozenset()
RECOMPUTE, SWAP = "recompute", "swap"  # What a user may ask for a node.
ACCUMULATE = "accumulate"  # The node adds a term to a running total, and stands where it does so that the term can die.
RECOMPUTED = "Recomputed/"  # Starts the name of a second copy of a node, which must run no earlier than it stands.


class Origin(NamedTuple):
    """What a fused node remembers of each node that went into it."""

    name: str
    hints: Hints


class Value:
    """A graph's input or parameter, or a result of `node`."""

    __slots__ = ("name", "node", "type")

    def __init__(self, name: str, value_type: ValueType, node: Node | None = None) -> None:
        self.name, self.type, self.node = name, value_type, node

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


class Node:
    """One primitive, applied to `inputs`. Its `outputs` are named after it."""

    __slots__ = ("hints", "inputs", "name", "outputs", "primitive")

    def __init__(
        self,
        name: str,
        primitive: Primitive,
        inputs: Sequence[Value],
        types: Sequence[ValueType],
        hints: Hints = NO_HINTS,
    ) -> None:
        self.name = name
        self.hints = hints
        self.primitive = primitive
        self.inputs = tuple(inputs)
        self.outputs: tuple[Value, ...] = (
            (Value(name, types[0], self),)  # Nearly every node has one result, and each pass copies every node.
            if len(types) == 1
            else tuple(Value(self._result_name(index), each, self) for index, each in enumerate(types))
        )

    def _result_name(self, index: int) -> str:
        return f"{self.name}:{index}" if index else self.name

    def _rename(self, name: str) -> None:
        """Renames the node and its outputs, which is allowed only while its graph is being built."""
        self.name = name
        for index, value in enumerate(self.outputs):
            value.name = self._result_name(index)

    @property
    def op(self) -> str:
        """The primitive's name, such as `matmul`."""
        return self.primitive.name

    def __repr__(self) -> str:
        words = [self.op + self.primitive.settings, *(value.name for value in self.inputs)]
        hints = sorted(self.hints.union(*(origin.hints for origin in self.primitive.origins)))
        return f"{', '.join(map(repr, self.outputs))} = {' '.join(words)}" + "".join(f" @{hint}" for hint in hints)


@dataclass(frozen=True)
class Parameter:
    """The description of a weight. Its numbers live in a `Weights` store, under the value's name."""

    value: Value
    trainable: bool


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A computation from named inputs and parameters to named outputs. `print` gives a line for each node.

    `nodes` are in an order that can run. `updates` gives the value that a parameter holds after a run.

    An imported graph can `rebuild` itself with numbers for some of its sizes' names.
    """

    inputs: Mapping[str, Value]
    parameters: Mapping[str, Parameter]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    updates: Mapping[str, Value] = field(default_factory=dict)
    assumptions: tuple[Assumption, ...] = ()
    rebuild: Callable[[Mapping[str, int]], Graph] | None = None

    @property
    def results(self) -> list[Value]:
        """The outputs, and then the parameters' new values."""
        return [*self.outputs.values(), *self.updates.values()]

    @property
    def is_staged(self) -> bool:
        """Whether it has a branch, a loop or a size that depends on data."""
        return any(node.primitive.ends_stage for node in self.nodes)

    def use_counts(self) -> Counter[Value]:
        """How often each value is read. Being a result counts as a read."""
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.results])

    def pruned(self) -> Graph:
        """A copy without what no result needs. A node that measures a size stays, since any other may use it."""
        needed = set(self.results)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or node.primitive.measures:
                kept.append(node)
                needed.update(node.inputs)
        parameters = {
            name: each for name, each in self.parameters.items() if each.value in needed or name in self.updates
        }
        return replace(self, nodes=tuple(reversed(kept)), parameters=parameters)

    def rebuilt(self, numbers: Mapping[str, int]) -> Graph:
        """The graph built again with these sizes, and the same outputs and weights. A misfit raises InputError."""
        assert self.rebuild
        graph = self.rebuild(numbers)
        if self.outputs.keys() <= graph.outputs.keys():
            graph = replace(graph, outputs={name: graph.outputs[name] for name in self.outputs}).pruned()
            if graph.parameters.keys() <= self.parameters.keys():
                return replace(graph, parameters={**self.parameters, **graph.parameters})
        raise InputError(f"with the sizes {dict(numbers)}, the model would have other outputs or weights")

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        lines = [f"input {value!r}" for value in self.inputs.values()]
        lines += [f"{'weight' if each.trainable else 'buffer'} {each.value!r}" for each in self.parameters.values()]
        for node in self.nodes:
            lines += [repr(node), *(f"  | {x}" for inner in node.primitive.graphs for x in str(inner).splitlines())]
        lines += [f"output {name} = {value.name}" for name, value in self.outputs.items()]
        lines += [f"update {name} = {value.name}" for name, value in self.updates.items()]
        return "\n".join(lines)


def ancestors(values: Iterable[Value], known: Collection[Value] = ()) -> set[Node]:
    """The nodes that it takes to make these values from the `known` ones."""
    pending, found = list(values), set()
    while pending:
        value = pending.pop()
        if value not in known and value.node and value.node not in found:
            found.add(value.node)
            pending += value.node.inputs
    return found
