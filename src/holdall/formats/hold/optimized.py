"""The optional copy of a file's graph as the default passes leave it, which spares each process that work.

It is no part of the vocabulary's promise: one that this Holdall would not have written is passed over.
"""

from __future__ import annotations

import binascii
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from holdall import _native
from holdall.formats.hold.graphs import DAMAGE, GraphReader
from holdall.formats.hold.vocabulary import BUILDERS, Attributes, Builder, require
from holdall.ir.graph import Graph, Value
from holdall.ir.primitive import Primitive, same_shape
from holdall.ir.types import ValueType
from holdall.ops.fused import Fused, Step
from holdall.ops.interpreter import Layer, apply, apply_all, current, result_types, using
from holdall.ops.pointwise import Pointwise
from holdall.ops.products import Bilinear
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Conv
from holdall.rewrite.pipeline import REVISION

CHAIN, EPILOGUE = "chain", "epilogue"


def stamp(graph_text: str) -> list[int]:
    """Says which passes ran, and on what."""
    return [REVISION, binascii.crc32(graph_text.encode())]


def interface(graph: Graph) -> list[list[Any]]:
    """What no pass changes."""
    typed = ([(name, x.type) for name, x in part.items()] for part in (graph.inputs, graph.outputs, graph.updates))
    return [*typed, [(name, each.value.type, each.trainable) for name, each in graph.parameters.items()]]


def read_optimized(note: Any, graph_text: str, reader: GraphReader) -> tuple[Any, Graph] | None:
    """The description and its graph, unless the note is absent, stale or damaged."""
    try:
        described = json.loads(note)
        if described["stamp"] != stamp(graph_text):
            return None
        graph = reader.extended({CHAIN: _Chains(), EPILOGUE: _epilogue}).symbolic(described)
    except DAMAGE:
        return None
    return None if graph.is_staged else (described, graph)


class _Part(Layer):
    """The one primitive that an operator stands for, with the checks of its builder and without a node."""

    def __init__(self, described: Any, given: Attributes, operands: Sequence[Tensor]) -> None:
        super().__init__(current())
        self._applied: list[tuple[Primitive, int]] = []
        own = given.of_part(described)
        build: Builder = BUILDERS[own.take("op", str)]
        with using(self):
            result = build(own, *operands)
        fits = [count for _, count in self._applied] == [len(operands)] and not own.left
        require(fits and isinstance(result, Tensor), "one of its parts cannot be fused")
        assert isinstance(result, Tensor)
        self.primitive, self.result = self._applied[0][0], result

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._applied.append((primitive, len(inputs)))
        return [*map(_stand_in, result_types(primitive, [x.type for x in inputs]))]


def _stand_in(value_type: ValueType) -> Tensor:
    return Tensor(Value("", value_type))


class _Chains:
    """The layers of a model repeat a few chains, and each is checked once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Fused] = {}

    def __call__(self, given: Attributes, *inputs: Tensor) -> list[Tensor]:
        steps, results = given.take("steps", list), given.integers("results")
        key = repr(steps), results, *(x.dtype for x in inputs)
        if key not in self._known:
            self._known[key] = _chain(given, steps, results, inputs)
        return apply_all(self._known[key], *inputs)


def _chain(given: Attributes, described: list[Any], results: tuple[int, ...], inputs: Sequence[Tensor]) -> Fused:
    """The map kernel trusts its program, so this admits only what fusion makes."""
    fits = len(described) <= _native.MAX_MAP_INSTRUCTIONS and len(inputs) + len(results) <= _native.MAX_MAP_OPERANDS
    require(fits, "it is too long")
    values, steps = [_stand_in(ValueType(x.dtype, ())) for x in inputs], []
    for each, numbers in described:
        arguments = given.of_part({"inputs": numbers}).integers("inputs")
        require(all(0 <= number < len(values) for number in arguments), "a step reads what no earlier one makes")
        part = _Part(each, given, [values[number] for number in arguments])
        require(isinstance(part.primitive, Pointwise), "a step does not work element by element")
        assert isinstance(part.primitive, Pointwise)
        steps.append(Step(part.primitive, part.result.dtype, arguments))
        values.append(part.result)
    computed = {number for number, step in enumerate(steps, len(inputs)) if step.arguments}
    require(0 < len(results) == len(computed.intersection(results)), "its results are not distinct steps")
    used = {*results}.union(*(step.arguments for step in steps))
    require(len(used) == len(values), "it has a value that nothing reads")
    return Fused(tuple(steps), results)


def _epilogue(given: Attributes, a: Tensor, b: Tensor, *addends: Tensor) -> Tensor:
    part = _Part(given.take("product", dict), given, [a, b])
    product, result = part.primitive, part.result
    require(isinstance(product, Bilinear) and len(addends) <= product.max_addends, "it is no product that adds those")
    assert isinstance(product, Bilinear)
    fit = all(x.dtype == result.dtype and same_shape(x.shape, result.shape) for x in addends)
    require(fit, "its addends must be {}", result.type)
    product = replace(product, relu=given.flag("relu"))
    if isinstance(product, Conv) and product.relu and "ceiling" in given.left:
        product = replace(product, ceiling=given.real("ceiling"))
    return apply(product, a, b, *addends)
