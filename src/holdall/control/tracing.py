"""Traces a branch or a loop's body into a graph of its own, whose inputs are what it reads from outside."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeAlias

from holdall import ops
from holdall.autodiff import has_overrides, pulled_back
from holdall.base.errors import InputError
from holdall.control.primitives import Control
from holdall.ir.graph import Graph, Value
from holdall.ir.primitive import Gradients
from holdall.ir.sizes import Dim, Shape, assume, is_measured, names_in, product, symbol
from holdall.ir.types import BOOL, ValueType
from holdall.ops.builder import GraphBuilder, capturing
from holdall.ops.interpreter import apply, apply_all, current, using
from holdall.ops.substitution import bound, new_name, replayed
from holdall.ops.tensor import Tensor, Variable
from holdall.ops.views import Reshape

# Is called with the builder, which is active, and the carried values.
Tracer: TypeAlias = Callable[["Inner", list[Tensor]], Sequence[Tensor]]
Outer: TypeAlias = Value | Tensor | Variable  # A tensor that a tape tracks is more than its value.


class Site:
    """Where a node stands in its source, which names the sizes that it measures.

    If the source can be built again, `numbers` are the sizes that this build was given.
    """

    def __init__(self, name: str, numbers: Mapping[str, int] | None = None) -> None:
        self.name, self.numbers = name, numbers
        self._named: set[Dim] = set()

    def size(self, role: str) -> Dim:
        name = f"{self.name}:{role}"
        self._named.add(symbol(name))
        return (self.numbers or {}).get(name, symbol(name))

    def sizes_in(self, types: Sequence[ValueType]) -> Shape:
        """The sizes in these types that this site has named."""
        return tuple(dict.fromkeys(size for each in types for size in each.shape if size in self._named))


class Closure:
    """What the graphs of one node use of the graph around them. A variable's operand is its value on the way in."""

    def __init__(self, site: Site | None) -> None:
        self.site, self.is_python = site or Site(new_name()), site is None
        self.interpreter, self.builder = current(), capturing()
        self.operands: dict[Outer, Tensor] = {}
        self.assigned: dict[Variable, None] = {}

    def operand(self, source: Outer) -> Tensor:
        if source not in self.operands and isinstance(source, Variable):
            with using(self.interpreter):
                self.operands[source] = self.interpreter.read(source)
        elif not isinstance(source, Variable):
            self.operands.setdefault(source, Tensor(source) if isinstance(source, Value) else source)
        return self.operands[source]

    @property
    def sources(self) -> list[Outer]:
        return [*dict.fromkeys([*self.assigned, *self.operands])]

    def applied(self, primitive: Control, leading: Sequence[Tensor], first_assigned: int) -> list[Tensor]:
        """The results of the node, but for the variables' new values, which are assigned."""
        results = apply_all(primitive, *leading, *map(self.operand, self.sources)) if primitive.results else []
        for variable in self.assigned:
            self.interpreter.assign(variable, results.pop(first_assigned).untracked())
        return results


class Inner(GraphBuilder):
    """Builds a branch or a body. What it reads from outside becomes an input."""

    def __init__(self, closure: Closure, trace: Tracer, carried: Sequence[ValueType], numbers: Mapping[str, int]):
        super().__init__()
        self.numbers = numbers
        self._closure, self._trace, self._carried = closure, trace, carried
        self._taken: dict[Outer, Tensor] = {}
        self._assigned: dict[Variable, Tensor] = {}
        if closure.builder:
            self.paths, self.switches = closure.builder.paths, closure.builder.switches
        with self.active():
            self._leading = [self.input(self.unique("carried"), bound(each, numbers)) for each in carried]
            self.results = [Tensor(self.value_of(result)) for result in trace(self, [*self._leading])]

    def taken(self, source: Outer) -> Tensor:
        """The input that stands for something outside."""
        is_plain = isinstance(source, Tensor) and isinstance(source.source, Value) and not source.mark
        return self._input_for(source.value if is_plain else source)  # type: ignore[union-attr]

    def _input_for(self, source: Outer) -> Tensor:
        if source not in self._taken:
            value_type = bound(self._closure.operand(source).type, self.numbers)
            self._taken[source] = self.input(self.unique("operand"), value_type)
        return self._taken[source]

    def value_of(self, tensor: Tensor) -> Value:
        """The value for a tensor. Plain numbers become a constant, unless a tape outside has to see them used."""
        is_outside = tensor.source not in self._own if isinstance(tensor.source, Value) else bool(tensor.mark)
        return super().value_of(self.taken(tensor) if is_outside else tensor)

    def read(self, variable: Variable) -> Tensor:
        return self._assigned[variable] if variable in self._assigned else self.taken(variable)

    def assign(self, variable: Variable, value: Tensor) -> None:
        self._closure.operand(variable)
        self._closure.assigned[variable] = None
        self._assigned[variable] = value

    @property
    def own_sizes(self) -> set[str]:
        """The names of the sizes that are measured inside, and so mean nothing outside."""
        return names_in(*(size for node in self.nodes for size in node.primitive.measures))

    def graph(self, first_assigned: int) -> Graph:
        """The finished graph. Call it once all of the node's graphs are traced, since they take the same inputs."""
        closure, results = self._closure, [*self.results]
        inputs = [*self._leading, *map(self._input_for, closure.sources)]
        results[first_assigned:first_assigned] = map(self.read, closure.assigned)
        graph = self.finish({f"result_{index}": each for index, each in enumerate(results)})
        graph = replace(graph, inputs={x.value.name: x.value for x in inputs})
        if closure.is_python:  # Other sizes then need another trace of the graph around it.
            assume(x for x in graph.assumptions if not is_measured(x.difference))
        if closure.site.numbers is None:
            return graph
        trace, carried, numbers = self._trace, self._carried, self.numbers
        return replace(
            graph, rebuild=lambda more: Inner(closure, trace, carried, {**numbers, **more}).graph(first_assigned)
        )


def as_condition(tensor: Tensor) -> Tensor:
    if product(tensor.shape) != 1:
        raise InputError(f"a condition is one number, but got {tensor.type}; reduce it, or choose with where")
    return ops.reshape(tensor.astype(BOOL), ())


def common_type(types: Sequence[ValueType], site: Site, role: str, own_sizes: set[str]) -> ValueType:
    """A type for all of these, with a new name for each size that differs or is known only inside."""
    if len({(each.dtype, each.rank) for each in types}) > 1:
        raise InputError(
            f"{role} must keep its element type and number of dimensions, but is {' or '.join(map(str, types))}"
        )
    shape = (
        sizes[0] if len(set(sizes)) == 1 and own_sizes.isdisjoint(names_in(*sizes)) else site.size(f"{role}.{axis}")
        for axis, sizes in enumerate(zip(*(each.shape for each in types), strict=True))
    )
    return ValueType(types[0].dtype, tuple(shape))


def custom_gradient_refusal(*builders: Inner) -> str:
    is_custom = any(map(has_overrides, builders))
    return "a captured branch or loop cannot have a custom gradient inside; move it out" * is_custom


def spread(parts: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    """The parts at the wanted positions, with None at the others."""
    remaining = iter(parts)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def operand_gradients(
    inner: Inner, graph: Graph, operands: Sequence[Tensor], grads: Gradients, wanted: Sequence[bool]
) -> list[Tensor]:
    """Runs the graph, and gives the gradient of each wanted operand from those of its outputs."""
    sources = [apply(Reshape(x.shape), x) for x in operands]  # An operand that comes twice gets each part once.
    first = len(inner.nodes)
    results = zip(replayed(graph, sources, {}).values(), grads, strict=True)
    nodes = inner.nodes[first:]
    seeds = [(y, ops.reshape(grad, y.shape)) for y, grad in results if grad is not None]
    sources = [*compress(sources, wanted)]
    with ops.name_scope("gradients"):
        parts = zip(sources, pulled_back(nodes, seeds, sources), strict=True)
    return [ops.zeros_like(x) if part is None else ops.reshape(part, x.shape) for x, part in parts]
