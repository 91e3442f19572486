"""Branches, loops and measures in a .hold file. No type is stored: each is worked out again, as in a capture."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

from holdall.base.errors import InputError
from holdall.control.branches import Cond, branched
from holdall.control.loops import Loop, looped
from holdall.control.primitives import Measure, Unbuilt
from holdall.control.tracing import Inner, Site
from holdall.formats.hold.descriptions import Stored
from holdall.formats.hold.sizes import encoded_size
from holdall.formats.hold.vocabulary import Attributes
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.sizes import Dim, Shape, is_measured, names_in, product, symbol, symbol_name
from holdall.ops.interpreter import apply
from holdall.ops.substitution import new_name
from holdall.ops.tensor import Tensor

# Builds a stored graph from the values that it starts with, and gives its outputs.
Body: TypeAlias = Callable[[Any, Sequence[Tensor], MutableMapping[str, Dim]], list[Tensor]]


def stored(node: Node, described: Callable[[Graph], dict[str, Any]]) -> Stored:
    primitive = node.primitive
    if isinstance(primitive, Unbuilt):
        raise InputError(f"the model is built anew for each run ({primitive.reason}); name a .onnx file")
    if isinstance(primitive, Measure):
        return Stored("measure", {"names": [*map(str, primitive.measures)]}, node.inputs, node.outputs)
    attributes: dict[str, Any] = {
        "graphs": [*map(described, primitive.graphs)],
        "names": _places(node.outputs, primitive.measures),
    }
    if isinstance(primitive, Cond):
        return Stored("cond", attributes, node.inputs, node.outputs)
    assert isinstance(primitive, Loop)
    carried = [*primitive.graphs[0].inputs.values()][: primitive.carried]
    outer = names_in(*(size for value in node.inputs for size in value.type.shape))
    changing = tuple(size for x in carried for size in x.type.shape if is_measured(size) and names_in(size) - outer)
    counts = [y.type.shape[0] for y in node.outputs[primitive.carried :] if y.type.shape[0] not in primitive.measures]
    attributes |= {"carried": primitive.carried, "changing": _places(carried, changing)}
    return Stored("loop", attributes | {"turns": [*map(encoded_size, counts[:1])]}, node.inputs, node.outputs)


def _places(values: Sequence[Value], sizes: Shape) -> dict[str, list[int]]:
    """For each of these named sizes, a value and an axis that have it."""
    pairs = ((size, [index, axis]) for index, x in enumerate(values) for axis, size in enumerate(x.type.shape))
    return {str(symbol_name(size)): place for size, place in pairs if size in sizes}


def _named(places: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, Dim]:
    return {name: tensors[index].shape[axis] for name, (index, axis) in places.items()}


def built(
    op: str, given: Attributes, inputs: Sequence[Tensor], names: MutableMapping[str, Dim], body: Body
) -> list[Tensor]:
    """Builds a stored branch, loop or measure, and returns its results. `names` gains the sizes that it measures."""
    if op == "measure":
        (x,), new = inputs, {name: symbol(new_name()) for name in given.take("names", list)}
        if product(x.shape) != len(new) or x.dtype.kind == "f":
            raise InputError(f"{len(new)} names are not one for each integer of {x.type}")
        names.update(new)
        return [apply(Measure((x.type,), tuple(new.values())), x)]
    graphs, (condition, *operands), site = given.take("graphs", list), inputs, Site(new_name())
    count, changing = (given.integer("carried"), given.take("changing", dict)) if op == "loop" else (0, {})
    if len(graphs) != (1 if op == "loop" else 2) or not 0 <= count <= len(operands):
        raise InputError("it has the wrong number of graphs or of carried values")
    untraced = iter(graphs)

    def trace(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        if (graph := next(untraced, None)) is None:
            raise InputError("its values change in sizes that it does not name")
        return body(graph, [*carried, *map(inner.taken, operands[count:])], {**names, **_named(changing, carried)})

    if op == "cond":
        results = branched(condition, [trace, trace], site)
    else:
        counts, axes = given.sizes("turns"), {(index, axis) for index, axis in changing.values()}
        results = looped(condition, trace, operands[:count], site, lambda: next(iter(counts), None), axes)
    names.update(_named(given.take("names", dict), results))
    return results
