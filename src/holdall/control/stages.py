"""Cuts a graph into stages: straight pieces, each of which works out what one branch, loop or measure needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from holdall.base.errors import InputError
from holdall.base.recent import Recent
from holdall.ir.graph import Graph, Node, Value, ancestors
from holdall.ir.primitive import View
from holdall.ir.sizes import Assumption, names_in
from holdall.ops.views import Reshape

CACHED_REBUILDS = 16
MAX_REMADE_NODES = 100_000  # A long chain of views that many stages read would else be a square number of nodes.


@dataclass(eq=False)
class Stage:
    """A straight graph, and then the `control` node that reads its results.

    The graph is only for replaying, since its inputs are results of nodes that it lacks.

    Attributes:
        updates: The output that each parameter takes on. Only a graph's last stage has any.
        assumptions: Those that can first be checked before this stage.
        spent: The values that die with its graph, and those that die with its control.
    """

    graph: Graph
    control: Node | None
    operands: list[Value]
    inner: list[Course]
    updates: dict[str, str] = field(default_factory=dict)
    assumptions: list[Assumption] = field(default_factory=list)
    spent: tuple[Collection[Value], Collection[Value]] = ((), ())


class Course:
    """A graph cut into stages. Each node runs as late as it can, so little is carried and all updates come last."""

    def __init__(self, graph: Graph, first: Graph | None = None, numbers: Mapping[str, int] | None = None) -> None:
        """Cuts `graph`, which may be the `first` graph built again with `numbers` for some sizes."""
        self.graph, self.stages = graph, list[Stage]()
        self._first, self._numbers = first or graph, numbers or {}
        self._rebuilt: Recent[tuple[tuple[str, int], ...], Course] = Recent(CACHED_REBUILDS)
        self._cut()
        self._share_out_assumptions()

    def _cut(self) -> None:
        graph, order = self.graph, {node: index for index, node in enumerate(self.graph.nodes)}
        at_hand = {*graph.inputs.values(), *(each.value for each in graph.parameters.values())}
        pieces, spare_nodes = [], len(graph.nodes) + MAX_REMADE_NODES
        for control in [*(node for node in graph.nodes if node.primitive.ends_stage), None]:
            targets = [value for value in (_operands(control) if control else graph.results) if value not in at_hand]
            nodes = sorted(ancestors(targets, at_hand), key=order.__getitem__)
            pieces.append((control, nodes, targets))
            if (spare_nodes := spare_nodes - len(nodes)) < 0:
                raise InputError(f"the stages of this graph repeat more than {MAX_REMADE_NODES:,} of its nodes")
            # What costs nothing is made again by each stage that reads it.
            lasting = (node for node in nodes if node.inputs and not isinstance(node.primitive, View))
            at_hand.update(value for node in (*lasting, *filter(None, [control])) for value in node.outputs)
        needed = set(graph.outputs.values()) & at_hand
        for control, nodes, targets in reversed(pieces):
            if control:
                spent = {*_operands(control), *control.outputs} - needed
                needed = needed.difference(control.outputs).union(_operands(control))
                wanted = (y for node in nodes for y in node.outputs if y in needed and (y in at_hand or y in targets))
                stage = Stage(
                    _piece(nodes, _keyed(wanted)), control, _operands(control), [*map(Course, control.primitive.graphs)]
                )
            else:
                spent, stage = set(), self._last_stage(nodes)
                needed.difference_update(value for node in nodes for value in node.outputs)
            stage.spent = set(stage.graph.inputs.values()) - needed, spent
            needed = needed.difference(stage.graph.outputs.values()).union(stage.graph.inputs.values())
            self.stages.insert(0, stage)

    def _last_stage(self, nodes: list[Node]) -> Stage:
        """The final stage. If weights change, it writes every output, so that nothing can fail afterwards."""
        graph, made = self.graph, {value for node in nodes for value in node.outputs}
        outputs = {name: value for name, value in graph.outputs.items() if graph.updates or value in made}
        updates = {name: f"{name}@next" for name in graph.updates}
        outputs |= {updates[name]: value for name, value in graph.updates.items()}
        return Stage(_piece(nodes, outputs, (graph.parameters[name].value for name in updates)), None, [], [], updates)

    def _share_out_assumptions(self) -> None:
        controls = enumerate((stage.control for stage in self.stages), 1)
        known_from = {name: index for index, x in controls if x for name in names_in(*x.primitive.measures)}
        for each in self.graph.assumptions:
            first = max((known_from.get(name, 0) for name in names_in(each.difference)), default=0)
            self.stages[first].assumptions.append(each)

    def rebuilt(self, names: Collection[str], sizes: Mapping[str, int], reason: str) -> Course:
        """The course with numbers for these sizes, or for all if that is not enough. Fewer serve more runs."""
        chosen = {name: sizes[name] for name in sorted(names or sizes) if name not in self._numbers}
        if self._first.rebuild is None or not chosen:
            raise InputError(reason)
        key = tuple(chosen.items())
        if key not in self._rebuilt:
            try:
                graph = self._first.rebuilt({**self._numbers, **chosen})
            except InputError:
                if not names:
                    raise
                return self.rebuilt((), sizes, reason)
            self._rebuilt[key] = Course(graph, self._first, {**self._numbers, **chosen})
        return self._rebuilt.use(key)


def _operands(control: Node) -> list[Value]:
    """A node's inputs, seen through reshapes that change nothing, so that a weight is not copied for one."""
    operands = []
    for value in control.inputs:
        while value.node and isinstance(value.node.primitive, Reshape) and value.node.inputs[0].type == value.type:
            value = value.node.inputs[0]
        operands.append(value)
    return operands


def _keyed(values: Iterable[Value]) -> dict[str, Value]:
    return {f"{value.name}@{index}": value for index, value in enumerate(dict.fromkeys(values))}


def _piece(nodes: list[Node], outputs: dict[str, Value], others: Iterable[Value] = ()) -> Graph:
    own = set(nodes)
    read = (*(value for node in nodes for value in node.inputs), *outputs.values(), *others)
    return Graph(_keyed(value for value in read if value.node not in own), {}, tuple(nodes), outputs)
