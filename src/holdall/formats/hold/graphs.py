"""Builds the graphs that a .hold file describes. Nothing in a description is trusted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from holdall import _native
from holdall.base.errors import InputError
from holdall.formats import hold
from holdall.formats.hold.sizes import decoded_size
from holdall.formats.hold.vocabulary import BUILDERS, CONSTANT, STAGE_OPERATORS, Attributes
from holdall.ir import sizes
from holdall.ir.graph import Graph
from holdall.ir.sizes import Assumption, Dim
from holdall.ir.types import MOST_ELEMENTS, Array, ValueType
from holdall.ir.weights import Weights
from holdall.ops.builder import GraphBuilder, capturing
from holdall.ops.creation import literal
from holdall.ops.tensor import Tensor

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)  # What a bad one raises.


class GraphReader:
    """Builds graphs from their JSON descriptions, over the tensors of one file."""

    def __init__(self, tensors: Weights) -> None:
        self._tensors = tensors
        self._constants: dict[str, Array] = {}  # One copy of a tensor, however many nodes name it.

    def symbolic(self, described: Any) -> Graph:
        names = (size for each in described["inputs"] for size in each["shape"] if size and isinstance(size, str))
        return self.built(described, {name: sizes.symbol(text(name)) for name in names})

    def built(self, described: Any, names: Mapping[str, Dim]) -> Graph:
        builder = GraphBuilder(each for each in conditions(described, names) if not isinstance(each.difference, int))
        values: list[Tensor] = []
        with builder.active():
            for each in described["inputs"]:
                given = Attributes(each, names)
                if not all(type(size) in (int, str) for size in each["shape"]):
                    raise ValueError("the dimensions of an input are numbers or names")
                values.append(
                    builder.input(text(each["name"]), checked(ValueType(given.dtype(), given.sizes("shape"))))
                )
            for each in described["weights"]:
                value_type = self._tensors[each["tensor"]].type
                trainable = Attributes(each, names).flag("trainable") and value_type.dtype.kind == "f"
                values.append(builder.parameter(text(each["name"]), value_type, trainable))
            if len(values) != len(builder.inputs) + len(builder.parameters):
                raise ValueError("two inputs or two weights have one name")
            self._add_nodes(described, values, {**names}, 0)
        for name, number in described["updates"].items():
            builder.updates[name] = _value(values, number)
            if builder.updates[name].type != builder.parameters[name].value.type:
                raise ValueError(f"the new value of {name!r} has another type")
        graph = builder.finish({text(name): _value(values, number) for name, number in described["outputs"].items()})
        return replace(graph, parameters=builder.parameters)  # Only training reads some, and nothing reads others.

    def _constant(self, key: str) -> Array:
        if (array := self._constants.get(key)) is None:
            array = self._constants[key] = np.array(self._tensors[key].array())
        return array

    def _add_nodes(self, described: Any, values: list[Tensor], names: MutableMapping[str, Dim], depth: int) -> None:
        builder = capturing()
        assert builder
        for each in described["nodes"]:
            with builder.named(text(each["name"])):
                values += self._results(Attributes(each, names), values, names, depth)
        _assume(described, names, hold.MEASURED_CONDITIONS)

    def _inner(
        self, depth: int, described: Any, inputs: Sequence[Tensor], names: MutableMapping[str, Dim]
    ) -> list[Tensor]:
        if depth > hold.MAX_NESTING:
            raise InputError(f"its branches and loops nest more than {hold.MAX_NESTING} deep")
        _assume(described, names, "conditions")
        self._add_nodes(described, values := [*inputs], names, depth)
        return [_value(values, number) for number in described["outputs"]]

    def _results(
        self, given: Attributes, values: Sequence[Tensor], names: MutableMapping[str, Dim], depth: int
    ) -> Sequence[Tensor]:
        name, op = given.take("name", str), given.take("op", str)
        try:
            inputs = [_value(values, number) for number in given.take("inputs", list)]
            if op == CONSTANT:
                results: Tensor | Sequence[Tensor] = literal(self._constant(given.take("tensor", str)))
            elif op in BUILDERS:
                results = BUILDERS[op](given, *inputs)
            elif op in STAGE_OPERATORS:
                from holdall.formats.hold import control

                results = control.built(op, given, inputs, names, partial(self._inner, depth + 1))
            else:
                raise InputError("there is no such operator")
            if given.left:
                raise InputError(f"it has no attribute {next(iter(given.left))!r}")
            results = [results] if isinstance(results, Tensor) else results
            for result in results:
                checked(result.type)
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"node {name!r}, {op}: {error}") from error
        return results


def conditions(described: Any, names: Mapping[str, Dim], key: str = "conditions") -> Iterator[Assumption]:
    for difference, relation in described[key]:
        if relation not in ("==", "!=", ">="):
            raise ValueError(f"{relation!r} is not a comparison")
        yield Assumption(decoded_size(difference, names), relation)


def _assume(described: Any, names: Mapping[str, Dim], key: str) -> None:
    """Records the conditions under `key`. One that is false already stays, to be refused if a run comes that way."""
    listed = conditions(described, names, key) if key in described else ()
    sizes.assume(each for each in listed if not (isinstance(each.difference, int) and each.holds({})))


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    value.encode()  # JSON can spell half a surrogate pair, which nothing else can print or store.
    return value


def _value(values: Sequence[Tensor], number: Any) -> Tensor:
    if type(number) is not int or not 0 <= number < len(values):
        raise ValueError(f"value {number!r} is read before anything makes it")
    return values[number]


def checked(value_type: ValueType) -> ValueType:
    numbers = [size for size in value_type.shape if isinstance(size, int) and size]
    if value_type.rank > _native.MAX_RANK or min(numbers, default=0) < 0 or math.prod(numbers) >= MOST_ELEMENTS:
        raise ValueError(f"no tensor can be {value_type}")
    return value_type
