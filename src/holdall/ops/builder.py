"""The interpreter that records ops as a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from holdall.errors import InputError
from holdall.ir import sizes
from holdall.ir.graph import NO_HINTS, Graph, Hints, Node, Parameter, Value
from holdall.ir.types import Array, ValueType
from holdall.ops.creation import literal
from holdall.ops.interpreter import Layer, current, hints, result_types, scope, using
from holdall.ops.primitive import Primitive, View
from holdall.ops.tensor import Tensor, Variable

# Given a node of the graph being copied and the copy of any earlier value, returns its results, or None to keep it.
Rule = Callable[[Node, Callable[[Value], Tensor]], Sequence[Tensor] | None]


@dataclass(slots=True)
class _Label:
    name: str
    hints: Hints
    holder: Node | None = None


class GraphBuilder:
    def __init__(self, assumptions: Iterable[sizes.Assumption] = ()) -> None:
        self.inputs: dict[str, Value] = {}
        self.parameters: dict[str, Parameter] = {}
        self.nodes: list[Node] = []
        self.updates: dict[str, Tensor] = {}
        self.assumptions = dict.fromkeys(assumptions)
        self.label: _Label | None = None
        self.paths: dict[int, str] = {}  # By id, where a module or an unnamed variable sits in its model.
        self.variables: dict[Variable, str] = {}  # The parameter that each variable became.
        self.switches: dict[tuple[int, str], tuple[object, str, bool]] = {}
        self._own: set[Value] = set()
        self._names: Counter[str] = Counter()

    @property
    def initial_weights(self) -> dict[str, Array]:
        """The numbers of the variables that were met."""
        return {name: variable.held.untracked().array for variable, name in self.variables.items()}

    @contextmanager
    def active(self) -> Iterator[GraphBuilder]:
        with using(self), sizes.recording(self.assumptions):
            yield self

    @contextmanager
    def named(self, name: str, hints: Hints = NO_HINTS) -> Iterator[None]:
        """Of the nodes made inside, the last that does work is called `name`, and the others `name/op`."""
        outer, self.label = self.label, _Label(name, hints)
        try:
            yield
        finally:
            self.label = outer

    def input(self, name: str, value_type: ValueType) -> Tensor:
        self.inputs[name] = self._source(name, value_type)
        return Tensor(self.inputs[name])

    def parameter(self, name: str, value_type: ValueType, trainable: bool) -> Tensor:
        self.parameters[name] = Parameter(self._source(name, value_type), trainable)
        return Tensor(self.parameters[name].value)

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [self.value_of(tensor) for tensor in inputs]
        types = result_types(primitive, [value.type for value in values])
        return self._add(primitive, values, types)

    def read(self, variable: Variable) -> Tensor:
        name = self._parameter_name(variable)
        return self.updates[name] if name in self.updates else Tensor(self.parameters[name].value)

    def assign(self, variable: Variable, value: Tensor) -> None:
        self.updates[self._parameter_name(variable)] = value

    def depend_on(self, owner: object, attribute: str) -> None:
        """Notes, as it first was, a Python switch that the graph is only right for."""
        self.switches.setdefault((id(owner), attribute), (owner, attribute, getattr(owner, attribute)))

    def value_of(self, tensor: Tensor) -> Value:
        if not isinstance(tensor.source, Value):
            return literal(tensor.array).value
        if tensor.source not in self._own:
            raise InputError(f"{tensor.source!r} belongs to another capture; pass it in as an argument")
        return tensor.source

    def include(
        self, graph: Graph, rule: Rule | None = None, feed: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Copies a graph in, with its parameters and updates, and its inputs unless fed. Returns its outputs."""
        copies = {x: feed[name] if feed else self.input(name, x.type) for name, x in graph.inputs.items()}
        for name, each in graph.parameters.items():
            copies[each.value] = self.parameter(name, each.value.type, each.trainable)
        self.assumptions.update(dict.fromkeys(graph.assumptions))
        for node in graph.nodes:
            self.label = _Label(node.name, node.hints)
            results = rule(node, copies.__getitem__) if rule else None
            if results is None:
                inputs = [copies[value].value for value in node.inputs]
                results = self._add(node.primitive, inputs, [value.type for value in node.outputs])
            copies.update(zip(node.outputs, results, strict=True))
        self.label = None
        self.updates.update({name: copies[value] for name, value in graph.updates.items()})
        return {name: copies[value] for name, value in graph.outputs.items()}

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        with self.active():
            results = {name: self.value_of(tensor) for name, tensor in outputs.items()}
            updates = {name: self.value_of(tensor) for name, tensor in self.updates.items()}
        updates = {name: value for name, value in updates.items() if value is not self.parameters[name].value}
        return Graph(
            self.inputs, self.parameters, tuple(self.nodes), results, updates, tuple(self.assumptions)
        ).pruned()

    def unique(self, name: str) -> str:
        candidate = name
        while candidate in self._names:
            self._names[name] += 1
            candidate = f"{name}_{self._names[name]}"
        self._names[candidate] = 0
        return candidate

    def _source(self, name: str, value_type: ValueType) -> Value:
        self._names.setdefault(name, 0)
        value = Value(name, value_type)
        self._own.add(value)
        return value

    def _add(self, primitive: Primitive, inputs: list[Value], types: list[ValueType]) -> list[Tensor]:
        label = self.label
        if label is None:
            node = Node(self.unique(scope() + primitive.name), primitive, inputs, types, hints())
        elif label.holder and isinstance(primitive, View) and not isinstance(label.holder.primitive, View):
            node = Node(self.unique(f"{label.name}/{primitive.name}"), primitive, inputs, types, label.hints)
        else:
            if label.holder:
                label.holder._rename(self.unique(f"{label.name}/{label.holder.op}"))
            else:
                label.name = self.unique(label.name)
            node = label.holder = Node(label.name, primitive, inputs, types, label.hints)
        self.nodes.append(node)
        self._own.update(node.outputs)
        return [Tensor(value) for value in node.outputs]

    def _parameter_name(self, variable: Variable) -> str:
        if variable not in self.variables:
            name = self.unique(variable.name or self.paths.get(id(variable)) or scope() + "variable")
            self.variables[variable] = name
            self.parameter(name, variable.type, variable.trainable)
            self.depend_on(variable, "trainable")
        return self.variables[variable]


def capturing() -> GraphBuilder | None:
    """The builder that ops go to, if they do not run at once."""
    interpreter = current()
    while isinstance(interpreter, Layer):
        interpreter = interpreter.inner
    return interpreter if isinstance(interpreter, GraphBuilder) else None
