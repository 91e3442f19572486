"""Reverse-mode gradients, written in ops, so that they serve any interpreter."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from holdall import ops
from holdall.ir.graph import Node, Value
from holdall.ir.primitive import Backward, Gradients
from holdall.ops.builder import GraphBuilder
from holdall.ops.tensor import Tensor

GradientRule = Callable[[Gradients, tuple[bool, ...]], Gradients]  # From the outputs' gradients and the wanted inputs.


class Record(Protocol):
    """One applied op, as backpropagation sees it. Equal keys mean one value; an input that cannot vary has None."""

    @property
    def input_keys(self) -> Sequence[Hashable]: ...

    @property
    def output_keys(self) -> Sequence[Hashable]: ...

    @property
    def scope(self) -> str: ...

    @property
    def gradient(self) -> GradientRule: ...


def backpropagate(
    records: list[Record], seeds: Sequence[tuple[Hashable, Tensor]], sources: Iterable[Hashable]
) -> Mapping[Hashable, Tensor]:
    """The gradient of each source that the seeded values depend on. A value's parts are added as they arrive.

    It empties `records`: at once of those that are not needed, and of each other one as soon as it has been used.
    """
    sources = set(sources)
    varying = _keep_needed(records, sources, {key for key, _ in seeds})
    grads: dict[Hashable, Tensor] = {}
    for key, seed in seeds:
        if key in varying:
            grads[key] = grads[key] + seed if key in grads else seed
    while records:
        if records[-1].scope:
            with ops.name_scope(records[-1].scope):
                _pull(records.pop(), grads, sources, varying)
        else:
            _pull(records.pop(), grads, sources, varying)
    return grads


def _pull(record: Record, grads: dict[Hashable, Tensor], sources: set[Hashable], varying: set[Hashable]) -> None:
    if grads.keys().isdisjoint(record.output_keys):
        return
    incoming, keys = [], record.input_keys
    for key in record.output_keys:
        incoming.append(grads.get(key) if key in sources else grads.pop(key, None))
    wanted = tuple(map(varying.__contains__, keys))
    for index, part in enumerate(record.gradient(incoming, wanted)):
        if part is not None and wanted[index]:
            key = keys[index]
            grads[key] = grads[key] + part if key in grads else part


def _keep_needed(records: list[Record], sources: set[Hashable], targets: set[Hashable]) -> set[Hashable]:
    """Leaves the records on a path from a source to a target, and returns the keys that depend on a source."""
    varying, needed = set(sources), []
    for record in records:
        if not varying.isdisjoint(record.input_keys):
            varying.update(record.output_keys)
    for record in reversed(records):
        if not (targets.isdisjoint(record.output_keys) or varying.isdisjoint(record.input_keys)):
            targets.update(record.input_keys)
            needed.append(record)
    records[:] = reversed(needed)
    return varying


class _GraphRecord(NamedTuple):
    input_keys: tuple[Value | None, ...]
    output_keys: tuple[Value, ...]
    scope: str
    gradient: GradientRule


def _float_keys(values: Iterable[Value]) -> tuple[Value | None, ...]:
    return tuple(value if value.type.dtype.kind == "f" else None for value in values)


def _node_record(node: Node) -> _GraphRecord:
    def gradient(grads: Gradients, wanted: tuple[bool, ...]) -> Gradients:
        inputs, outputs = [*map(Tensor, node.inputs)], [*map(Tensor, node.outputs)]
        return node.primitive.gradient(Backward(grads, inputs, outputs, wanted))

    return _GraphRecord(_float_keys(node.inputs), node.outputs, node.name, gradient)


_overrides: weakref.WeakKeyDictionary[GraphBuilder, dict[Value, _GraphRecord]] = weakref.WeakKeyDictionary()


def override(builder: GraphBuilder, inputs: Sequence[Value], outputs: Sequence[Value], rule: GradientRule) -> None:
    """Makes `gradients` go from `outputs`, which are the last nodes' results, straight to `inputs` by `rule`."""
    record = _GraphRecord(_float_keys(inputs), tuple(outputs), "", rule)
    _overrides.setdefault(builder, {}).update(dict.fromkeys(outputs, record))


def has_overrides(builder: GraphBuilder) -> bool:
    return builder in _overrides


def pulled_back(nodes: Sequence[Node], seeds: Sequence[tuple[Tensor, Tensor]], sources: Sequence[Tensor]) -> Gradients:
    """Adds to the active builder each source's gradient through `nodes`, from the given gradients of their results."""
    seeded = [(result.value, grad) for result, grad in seeds]
    grads = backpropagate([*map(_node_record, nodes)], seeded, [source.value for source in sources])
    return [grads.get(source.value) for source in sources]


def gradients(builder: GraphBuilder, target: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """Adds to the active builder the gradient of `sum(target)` for each source, or None where it has no effect."""
    overrides = _overrides.get(builder, {})
    records = dict.fromkeys(overrides.get(node.outputs[0]) or _node_record(node) for node in builder.nodes)
    with ops.name_scope("gradients"):
        grads = backpropagate([*records], [(target.value, ops.ones_like(target))], [x.value for x in sources])
    return [grads.get(source.value) for source in sources]
