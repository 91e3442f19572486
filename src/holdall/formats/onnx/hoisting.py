"""Moves the weights of branches and loop bodies to the main graph, where they are found, trained and saved."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from holdall.formats.onnx.folding import SMALL
from holdall.formats.onnx.schema import pb, subgraphs


def _within(graph: pb.GraphProto) -> Iterator[pb.GraphProto]:
    for inner in subgraphs(attribute for node in graph.node for attribute in node.attribute):
        yield inner
        yield from _within(inner)


def _defined(graph: pb.GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (name for node in graph.node for name in node.output)


def _is_large(tensor: pb.TensorProto) -> bool:
    return math.prod(tensor.dims[:32]) > SMALL


def _large_constant(node: pb.NodeProto) -> pb.TensorProto | None:
    is_constant = (node.op_type, node.domain, len(node.output), len(node.attribute)) == ("Constant", "", 1, 1)
    return node.attribute[0].t if is_constant and _is_large(node.attribute[0].t) else None


def hoist_weights(main: pb.GraphProto) -> None:
    """Moves large tensors to the main graph. Each keeps its name, unless another graph has that name too."""
    if not (graphs := [*_within(main)]):
        return
    uses = Counter(name for graph in (main, *graphs) for name in _defined(graph))
    for graph in graphs:
        inputs = {each.name for each in graph.input}
        stored = [i for i, tensor in enumerate(graph.initializer) if _is_large(tensor) and tensor.name not in inputs]
        made = {i: tensor for i, node in enumerate(graph.node) if (tensor := _large_constant(node))}
        moving = [(graph.initializer[i].name, graph.initializer[i]) for i in stored]
        aliases = []
        for name, tensor in [*moving, *((graph.node[i].output[0], tensor) for i, tensor in made.items())]:
            main.initializer.append(tensor)
            main.initializer[-1].name = name
            if uses[name] > 1:
                free = next(other for count in itertools.count(1) if not uses[other := f"{name}_{count}"])
                main.initializer[-1].name, uses[free] = free, 1
                aliases.append(pb.NodeProto(op_type="Identity", input=[free], output=[name]))
        for index in reversed(stored):
            del graph.initializer[index]
        for index in reversed(made):
            del graph.node[index]
        # A graph's output has to be made inside it.
        own = {*_defined(graph)}
        for output in (each for each in graph.output if each.name not in own and uses[each.name] == 1):
            free = next(other for count in itertools.count(1) if not uses[other := f"{output.name}_{count}"])
            aliases.append(pb.NodeProto(op_type="Identity", input=[output.name], output=[free]))
            output.name, uses[free] = free, 1
        for alias in aliases:
            graph.node.insert(0, alias)
