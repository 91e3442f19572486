"""The interpreter that records ops as a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from holdall.base.errors import InputError
from holdall.ir import sizes
from holdall.ir.graph import NO_HINTS, Graph, Hints, Node, Parameter, Value
from holdall.ir.primitive import Primitive, View
from holdall.ir.types import Array, ValueType
from holdall.ops.creation import literal
from holdall.ops.interpreter import Layer, current, hints, result_types, scope, using
from holdall.ops.tensor import Tensor, Variable

# Given a node of the graph being copied and the copy of any earlier value, returns its results, or None to keep it.
Rule = Callable[[Node, Callable[[Value], Tensor]], Sequence[Tensor] | None]


class _Label:
    """Names the nodes that a builder makes while it is entered."""

    __slots__ = ("_builder", "_outer", "hints", "holder", "name")

    def __init__(self, builder: GraphBuilder, name: str, hints: Hints) -> None:
        self._builder, self.name, self.hints = builder, name, hints
        self.holder: Node | None = None

    def __enter__(self) -> None:
        self._outer, self._builder.label = self._builder.label, self

    def __exit__(self, *error: object) -> None:
        self._builder.label = self._outer


class GraphBuilder:
    """Records the ops that run inside `with builder.active():`, and gives them as a graph from `finish`."""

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

    def named(self, name: str, hints: Hints = NO_HINTS) -> AbstractContextManager[None]:
        """Names the nodes made inside: the last that does work is `name`, and the others are `name/op`."""
        return _Label(self, name, hints)

    def input(self, name: str, value_type: ValueType) -> Tensor:
        self.inputs[name] = Value(name, value_type)
        return self._source(self.inputs[name])

    def parameter(self, name: str, value_type: ValueType, trainable: bool) -> Tensor:
        self.parameters[name] = Parameter(Value(name, value_type), trainable)
        return self._source(self.parameters[name].value)

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [*map(self.value_of, inputs)]
        return self._add(primitive, values, result_types(primitive, [value.type for value in values]))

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
        copies = {x: feed[name] if feed else self._same_input(name, x) for name, x in graph.inputs.items()}
        copies |= {each.value: self._source(each.value) for each in graph.parameters.values()}
        self.parameters.update(graph.parameters)
        self.assumptions.update(dict.fromkeys(graph.assumptions))
        copy = copies.__getitem__
        for node in graph.nodes:
            self.label = _Label(self, node.name, node.hints)
            results = rule(node, copy) if rule else None
            if results is None:
                results = self._copy(node, tuple([copy(value).value for value in node.inputs]))
            if len(results) == 1 == len(node.outputs):  # The common case, at a third of the cost.
                copies[node.outputs[0]] = results[0]
            else:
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

    def _source(self, value: Value) -> Tensor:
        self._names.setdefault(value.name, 0)
        self._own.add(value)
        return Tensor(value)

    def _same_input(self, name: str, value: Value) -> Tensor:
        """Shares an input, unless it is a result of an earlier stage, whose nodes must stay out of sight."""
        if value.node or value.name != name:
            return self.input(name, value.type)
        self.inputs[name] = value
        return self._source(value)

    def _copy(self, node: Node, inputs: tuple[Value, ...]) -> list[Tensor]:
        """Copies a node. Nodes never change, so two graphs share one that has the same inputs and name in both."""
        if inputs != node.inputs or node.name in self._names:
            return self._add(node.primitive, inputs, [value.type for value in node.outputs])
        self._names[node.name] = 0
        return self._append(node)

    def _add(self, primitive: Primitive, inputs: Sequence[Value], types: Sequence[ValueType]) -> list[Tensor]:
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
        return self._append(node)

    def _append(self, node: Node) -> list[Tensor]:
        self.nodes.append(node)
        self._own.update(node.outputs)
        return [*map(Tensor, node.outputs)]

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
