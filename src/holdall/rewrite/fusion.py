"""Joins pointwise nodes into chains that read and write memory once, and takes fused nodes apart again.

Nodes are visited last to first, and each joins the group of its first reader. A group runs where its last node
stood, which is before every other reader of its members, so no cycle can arise.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from holdall import _native
from holdall.ir.graph import ACCUMULATE, NO_HINTS, Graph, Node, Origin, Value
from holdall.ir.primitive import Primitive, View
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Scalar
from holdall.ops.fused import Fused, Step
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import ADD, RELU, Mapped, Pointwise, clip
from holdall.ops.products import Bilinear
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Conv
from holdall.rewrite.epilogues import fuse_epilogues
from holdall.rewrite.matching import is_recomputed, origins, rewritten


@dataclass(eq=False)
class _Group:
    position: int
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # Scalars too, until they become instructions.
    outputs: list[Value] = field(default_factory=list)

    def joined(self, node: Node, exposed: list[Value]) -> _Group:
        """The group with an earlier node in front, of whose results `exposed` are needed outside."""
        inputs = dict.fromkeys([*node.inputs, *(x for x in self.inputs if x.node is not node)])
        return _Group(self.position, [node, *self.nodes], list(inputs), self.outputs + exposed)

    def fits(self) -> bool:
        scalars = sum(map(_is_scalar, self.inputs))
        instructions = scalars + sum(len(_chain(node).steps) for node in self.nodes)
        operands = len(self.inputs) - scalars + len(self.outputs)
        return instructions <= _native.MAX_MAP_INSTRUCTIONS and operands <= _native.MAX_MAP_OPERANDS


def fuse(graph: Graph) -> Graph:
    """Fuses epilogues into products, and then pointwise chains. No bit changes."""
    return fuse_pointwise(fuse_epilogues(graph))


def fuse_pointwise(graph: Graph) -> Graph:
    copies: dict[Value, Value] = {}
    nodes = []
    for group in _Grouping(graph).groups():
        last = group.nodes[-1]
        primitive, inputs, outputs = _as_one(group)
        types, hints = [y.type for y in outputs], last.hints if primitive is last.primitive else NO_HINTS
        nodes.append(Node(last.name, primitive, [copies.get(x, x) for x in inputs], types, hints))
        copies.update(zip(outputs, nodes[-1].outputs, strict=True))
    results = {name: copies.get(value, value) for name, value in graph.outputs.items()}
    updates = {name: copies.get(value, value) for name, value in graph.updates.items()}
    fused = replace(graph, nodes=tuple(nodes), outputs=results, updates=updates)
    return replace(fused.pruned(), parameters=graph.parameters)


class _Grouping:
    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._results = set(graph.results)
        self._updates = set(graph.updates.values())
        self._new_weights = {value for name, value in graph.updates.items() if graph.parameters[name].trainable}
        self._products_so_far = list(accumulate(isinstance(node.primitive, Bilinear) for node in graph.nodes))
        self._others_so_far = list(accumulate(not isinstance(node.primitive, Mapped | View) for node in graph.nodes))
        self._sources = _sole_sources(graph)
        self._depths = _depths(graph)
        self._readers: defaultdict[Value, set[int]] = defaultdict(set)  # The positions of groups.
        self._groups: dict[int, _Group] = {}

    def groups(self) -> list[_Group]:
        """The groups, in an order that can run."""
        for position, node in reversed(list(enumerate(self._nodes))):
            needed = [y for y in node.outputs if y in self._results or self._readers[y]]
            for group in self._with_both_readers(node) or [
                self._with_first_reader(node, position) or _Group(position).joined(node, needed)
            ]:
                self._groups[group.position] = group
                for x in node.inputs:
                    self._readers[x].add(group.position)
        return [group for group in reversed(self._groups.values()) if group.outputs]

    def _with_both_readers(self, node: Node) -> list[_Group]:
        """The node's two readers with a copy of it each, if they read its inputs anyway. That saves a whole value."""
        result, *others = node.outputs
        if others or len(self._readers[result]) != 2 or result in self._results or not _is_fusable(node):
            return []
        joined = []
        for group in (self._groups[position] for position in sorted(self._readers[result])):
            last, is_read = group.nodes[-1], all(x in group.inputs for x in node.inputs if not _is_scalar(x))
            if not (is_read and _is_fusable(last) and last.outputs[0].type.shape == result.type.shape):
                return []
            joined.append(group.joined(node, []))
        return joined if all(group.fits() for group in joined) else []

    def _with_first_reader(self, node: Node, position: int) -> _Group | None:
        readers = set().union(*(self._readers[y] for y in node.outputs))
        if not _is_fusable(node) or not readers:
            return None
        group = self._groups[min(readers)]
        last = group.nodes[-1]
        # Only equal shapes: a small operand's own arithmetic must not be repeated for each element of a large one.
        if not _is_fusable(last) or last.outputs[0].type.shape != node.outputs[0].type.shape:
            return None
        if len(readers) > 1 and not self._updates.isdisjoint(group.outputs):
            return None  # The other readers would have to wait for this weight's update.
        if len(readers) > 1 and max(self._depths[x] for x in group.inputs) > self._depths[node.outputs[0]]:
            return None  # They would have to wait for a deeper value, such as a sum that a loop has not finished.
        if self._frees_memory(node) and self._products_so_far[group.position] > self._products_so_far[position]:
            return None  # The products in between can use that memory.
        accumulates = ACCUMULATE in origins(node)[-1].hints
        if accumulates and self._others_so_far[group.position] > self._others_so_far[position]:
            return None  # Its term would have to outlive the kernels in between.
        exposed = [y for y in node.outputs if y in self._results or self._readers[y] - {group.position}]
        joined = group.joined(node, exposed)
        return joined if joined.fits() and len(self._new_weights.intersection(joined.outputs)) <= 1 else None

    def _frees_memory(self, node: Node) -> bool:
        """Whether more dies at the node than it makes, as when it adds to a running total."""
        return len({self._sources.get(x, x) for x in _large_inputs(node) if not self._readers[x]}) > len(node.outputs)


def _large_inputs(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.node and x.type.shape == node.outputs[0].type.shape]


def _sole_sources(graph: Graph) -> dict[Value, Value]:
    """For each pointwise function of just one large value, that value."""
    sources: dict[Value, Value] = {}
    for node in filter(_is_fusable, graph.nodes):
        if len(found := {sources.get(x, x) for x in _large_inputs(node)}) == 1:
            sources.update(dict.fromkeys(node.outputs, *found))
    return sources


def _depths(graph: Graph) -> defaultdict[Value, int]:
    """For each value, the most kernels other than maps on any path to it."""
    depths: defaultdict[Value, int] = defaultdict(int)
    for node in graph.nodes:
        depth = max((depths[x] for x in node.inputs), default=0) + (not isinstance(node.primitive, Mapped | View))
        depths.update(dict.fromkeys(node.outputs, depth))
    return depths


def _is_scalar(value: Value) -> bool:
    return value.node is not None and isinstance(value.node.primitive, Scalar)


def _is_fusable(node: Node) -> bool:
    primitive = node.primitive
    return isinstance(primitive, Pointwise | Fused) and not isinstance(primitive, Scalar) and not is_recomputed(node)


def _chain(node: Node) -> Fused:
    if isinstance(node.primitive, Fused):
        return node.primitive
    assert isinstance(node.primitive, Pointwise)
    count = len(node.inputs)
    return Fused((Step(node.primitive, node.outputs[0].type.dtype, tuple(range(count))),), (count,))


def _as_one(group: _Group) -> tuple[Primitive, list[Value], list[Value]]:
    """The primitive that does a group's work, with its inputs and outputs."""
    last = group.nodes[-1]
    scalars = [x.node for x in group.inputs if x.node and _is_scalar(x)]
    if len(group.nodes) == 1 and not (_is_fusable(last) and scalars and group.fits()):
        return last.primitive, list(last.inputs), list(last.outputs)
    inputs = [x for x in group.inputs if not _is_scalar(x)]
    numbers = {x: index for index, x in enumerate(inputs)}
    steps: list[Step] = []
    for node in scalars + group.nodes:
        chain, renumbered = _chain(node), [numbers[x] for x in node.inputs]
        for step in chain.steps:
            renumbered.append(len(inputs) + len(steps))
            steps.append(step._replace(arguments=tuple(renumbered[argument] for argument in step.arguments)))
        numbers.update(zip(node.outputs, (renumbered[result] for result in chain.results), strict=True))
    members = tuple(origin for node in scalars + group.nodes for origin in origins(node))
    return Fused(tuple(steps), tuple(numbers[y] for y in group.outputs), members), inputs, group.outputs


def unfused(graph: Graph) -> Graph:
    """The graph with every fused node taken apart, or the graph itself if it has none."""
    if not any(node.primitive.origins for node in graph.nodes):
        return graph
    builder = GraphBuilder()
    return rewritten(graph, lambda node, copy: taken_apart(builder, node.primitive, [*map(copy, node.inputs)]), builder)


def taken_apart(builder: GraphBuilder, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Applies the ops of a fused primitive one by one, in the active builder. None for any other primitive."""
    origins = iter(primitive.origins)

    def step(part: Primitive, *operands: Tensor) -> Tensor:
        with builder.named(*next(origins, Origin(part.name, frozenset()))):
            return apply(part, *operands)

    match primitive, inputs:
        case Conv(ceiling=float(ceiling)) as conv, _:
            plain = replace(conv.unclipped, origins=conv.origins[:-1])
            [total] = taken_apart(builder, plain, inputs) or [step(replace(plain, origins=()), *inputs)]
            with builder.named(*conv.origins[-1]):
                return [clip(total, 0, ceiling)]
        case Bilinear(relu=relu), [a, b, *addends] if relu or addends:
            total = step(replace(primitive, relu=False, origins=()), a, b)
            for addend in addends:
                total = step(ADD, total, addend)
            return [step(RELU, total) if relu else total]
        case Fused(steps, results), _:
            values = list(inputs)
            for each in steps:
                values.append(step(each.primitive, *(values[number] for number in each.arguments)))
            return [values[number] for number in results]
    return None
