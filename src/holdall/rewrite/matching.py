"""What the passes share: questions about where a value comes from, and the copy of a graph under a rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from holdall.ir.graph import RECOMPUTED, Graph, Node, Origin, Value
from holdall.ir.primitive import Primitive, View
from holdall.ops.builder import GraphBuilder, Rule
from holdall.ops.creation import Scalar
from holdall.ops.pointwise import DIVIDE, MULTIPLY, Copy, Mapped
from holdall.ops.tensor import Tensor

Copier: TypeAlias = Callable[[Value], Tensor]


def rewritten(
    graph: Graph, rule: Rule, builder: GraphBuilder | None = None, after: Callable[[], None] = lambda: None
) -> Graph:
    """Copies a graph under a rule, keeping every parameter and update, even an idle one. `after` may add to it."""
    builder = builder or GraphBuilder()
    with builder.active():
        outputs = builder.include(graph, rule)
        after()
        for name, tensor in builder.updates.items():
            if tensor.value is builder.parameters[name].value:
                [builder.updates[name]] = GraphBuilder.apply(builder, Copy(), [tensor])  # Past a subclass's rules.
    return replace(builder.finish(outputs), parameters=builder.parameters)


def origin(value: Value) -> tuple[Primitive | None, tuple[Value, ...]]:
    """The primitive that made a value, and its inputs."""
    return (value.node.primitive, value.node.inputs) if value.node else (None, ())


def origins(node: Node) -> tuple[Origin, ...]:
    """The name and hints of each op that a node does."""
    return node.primitive.origins or (Origin(node.name, node.hints),)


def is_recomputed(node: Node) -> bool:
    return node.name.startswith(RECOMPUTED)


def operands(value: Value, primitive: Primitive) -> tuple[Value, ...]:
    """The inputs from which `primitive` made the value; none if something else made it."""
    return value.node.inputs if value.node and value.node.primitive == primitive else ()


def either_order(pair: tuple[Value, ...]) -> list[tuple[Value, Value]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def viewed(value: Value) -> Value:
    """The value whose storage this one shows."""
    while value.node and isinstance(value.node.primitive, View):
        value = value.node.inputs[0]
    return value


def missing_ancestors(node: Node, is_missing: Callable[[Value], bool]) -> Iterator[Node]:
    """The makers of a node's missing inputs, and of theirs, in an order that can run. The caller makes each in turn."""
    stack = list(reversed(node.inputs))
    while stack:
        maker = stack[-1].node
        if maker is None or not is_missing(stack[-1]):
            stack.pop()
        elif missing := [x for x in reversed(maker.inputs) if is_missing(x)]:
            stack += missing
        else:
            yield maker


def update_chains(graph: Graph) -> set[Node]:
    """The pointwise nodes that lead straight to a parameter's new value."""
    leading, chains = set(graph.updates.values()), set()
    for node in reversed(graph.nodes):
        if isinstance(node.primitive, Mapped) and not leading.isdisjoint(node.outputs):
            chains.add(node)
            leading.update(node.inputs)
    return chains


def number(value: Value) -> float | None:
    """The number that fills a value, where that is known."""
    primitive, _ = origin(viewed(value))
    return primitive.number if isinstance(primitive, Scalar) and isinstance(primitive.number, int | float) else None


def scaled(value: Value) -> tuple[Value, float] | None:
    """The `x` and `c` of a value that is `x` times a known number `c` other than zero."""
    for x, factor in either_order(operands(value, MULTIPLY)):
        if (known := number(factor)) and x.type == value.type:
            return x, known
    match operands(value, DIVIDE):
        case (x, divisor) if (known := number(divisor)) and x.type == value.type:
            return x, 1 / known
    return None
