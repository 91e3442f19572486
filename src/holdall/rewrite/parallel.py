"""`auto_parallel`: makes a training step one of several replicas, which keep the same weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from holdall import ops
from holdall.ir.graph import Graph, Node, Value, ancestors
from holdall.ir.sizes import product, typical
from holdall.ops.builder import GraphBuilder
from holdall.ops.collective import AllReduce
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.normalization import RequireFinite
from holdall.ops.tensor import Tensor
from holdall.rewrite.config import DEFAULT_TARGET_SCOPE
from holdall.rewrite.matching import Copier, rewritten
from holdall.system.ranks import may_have_peers, world

SMALL_BYTES = 128 << 10  # Smaller gradients share a message,
GROUP_BYTES = 1 << 20  # of about this size.
RANK_KEY_STRIDE = 0x2F1B_9E37_79B9  # Between the ranks' random keys, of which each draw takes the next.
_KEY = str(RANDOM_KEY.name)


def replicated(graph: Graph, replicas: int) -> Graph:
    """Averages each gradient as soon as it is made; also the loss that is checked, and running statistics.

    A gradient is what passes from the nodes under `gradients/` to those that update the weights.
    """
    backward = {node for node in graph.nodes if f"/{DEFAULT_TARGET_SCOPE}" in f"/{node.name}"}
    made = [y for node in backward for y in node.outputs]
    updating = (ancestors(graph.updates.values()) & _descendants(graph, made)) - ancestors(made)
    if not updating or any(isinstance(node.primitive, AllReduce) for node in graph.nodes):
        return graph
    gradients = {x for node in updating for x in node.inputs if x.node in backward and x.type.dtype.kind == "f"}
    fed = _descendants(graph, graph.inputs.values()) - updating
    statistics = {name: y for name, y in graph.updates.items() if y.node in fed and y.type.dtype.kind == "f"}
    builder = GraphBuilder()
    means = _Means(builder, replicas)

    def rule(node: Node, copy: Copier) -> Sequence[Tensor] | None:
        if node in updating:
            return apply_all(node.primitive, *[means.of(x) if x in gradients else copy(x) for x in node.inputs])
        if isinstance(node.primitive, RequireFinite) and not node.inputs[0].type.shape:
            return [apply(node.primitive, means.exchanged(copy(node.inputs[0])))]
        if gradients.isdisjoint(node.outputs):
            return None
        results = apply_all(node.primitive, *map(copy, node.inputs))
        for value, tensor in zip(node.outputs, results, strict=True):
            if value in gradients:
                means.offer(value, tensor)
        return results

    def average_statistics() -> None:
        builder.updates.update({name: means.exchanged(builder.updates[name]) for name in statistics})

    averaged = rewritten(graph, rule, builder, average_statistics)
    return _with_own_draws(averaged, world().rank) if _may_draw_apart(graph, backward, updating) else averaged


def _may_draw_apart(graph: Graph, backward: set[Node], updating: set[Node]) -> bool:
    """Whether this is a rank whose step has random draws, and none that reaches a weight without being averaged."""
    if _KEY not in graph.updates or not may_have_peers():
        return False
    noise = _descendants(graph, [graph.parameters[_KEY].value]) - backward - updating
    return not any(x.node in noise for node in updating for x in node.inputs)


def _with_own_draws(graph: Graph, rank: int) -> Graph:
    """Gives a rank its own dropout masks. The stored key stays the same on all ranks, so one checkpoint serves them."""
    builder, key, offset = GraphBuilder(), graph.parameters[_KEY].value, rank * RANK_KEY_STRIDE

    def rule(node: Node, copy: Copier) -> Sequence[Tensor] | None:
        if key not in node.inputs:
            return None
        return apply_all(node.primitive, *[copy(x) + offset if x is key else copy(x) for x in node.inputs])

    def shift_back() -> None:
        builder.updates[_KEY] = builder.updates[_KEY] - offset

    return rewritten(graph, rule, builder, shift_back)


class _Means:
    def __init__(self, builder: GraphBuilder, replicas: int) -> None:
        self._builder, self._replicas, self._count = builder, replicas, 0
        self._done: dict[Value, Tensor] = {}
        self._waiting: dict[Value, Tensor] = {}
        self._previous: list[Tensor] = []

    def exchanged(self, tensor: Tensor) -> Tensor:
        name = f"{DEFAULT_TARGET_SCOPE}all_reduce_{self._count}"
        with self._builder.named(name):
            mean = apply(AllReduce(self._replicas, self._count), tensor, *self._previous)
        if product(mean.shape) != 0:
            with self._builder.named(f"{name}/done"):
                self._previous = [ops.max(mean)]  # One number, which exists only once all of the mean does.
        self._count += 1
        return mean

    def offer(self, value: Value, tensor: Tensor) -> None:
        if typical(value.type.nbytes) >= SMALL_BYTES:
            self._done[value] = self.exchanged(tensor)
            return
        if any(each.type.dtype != value.type.dtype for each in self._waiting):
            self._flush()
        self._waiting[value] = tensor
        if sum(typical(each.type.nbytes) for each in self._waiting) >= GROUP_BYTES:
            self._flush()

    def of(self, value: Value) -> Tensor:
        if value in self._waiting:
            self._flush()
        return self._done[value]

    def _flush(self) -> None:
        with self._builder.named(f"{DEFAULT_TARGET_SCOPE}bucket"):
            mean = self.exchanged(ops.concatenate([ops.reshape(each, -1) for each in self._waiting.values()]))
            counts = [product(each.type.shape) for each in self._waiting]
            for value, count, end in zip(self._waiting, counts, accumulate(counts), strict=True):
                self._done[value] = ops.reshape(mean[end - count : end], value.type.shape)
        self._waiting.clear()


def _descendants(graph: Graph, values: Iterable[Value]) -> set[Node]:
    reached, found = set(values), set()
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            found.add(node)
            reached.update(node.outputs)
    return found
