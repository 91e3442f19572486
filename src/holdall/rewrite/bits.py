"""Makes a graph take the stored bits of some float32 weights, and widen them itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import stored_type
from holdall.ir.graph import Graph, Node, Parameter, Value
from holdall.ops.blocks import DecodeBlocks
from holdall.ops.widening import Widen


def taking_bits(graph: Graph, encodings: Mapping[str, str]) -> Graph:
    """The graph with the stored forms of the parameters in `encodings`, each widened just before its first use."""
    if not encodings:
        return graph
    parameters, widenings = dict(graph.parameters), {}
    for name, encoding in encodings.items():
        value, trainable = parameters[name].value, parameters[name].trainable
        parameters[name] = Parameter(Value(name, stored_type(value.type, encoding)), trainable)
        widen = (DecodeBlocks if encoding in BLOCKS else Widen)(encoding)
        widenings[value] = Node(f"{name}/widened", widen, [parameters[name].value], [value.type])
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> Value:
        if value in widenings:
            nodes.append(widenings.pop(value))
            [copies[value]] = nodes[-1].outputs
        return copies.get(value, value)

    for node in graph.nodes:
        inputs = [*map(copy, node.inputs)]
        nodes.append(Node(node.name, node.primitive, inputs, [y.type for y in node.outputs], node.hints))
        copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    outputs, updates = ({name: copy(y) for name, y in each.items()} for each in (graph.outputs, graph.updates))
    return replace(graph, parameters=parameters, nodes=tuple(nodes), outputs=outputs, updates=updates, rebuild=None)
