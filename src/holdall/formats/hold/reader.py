"""An open .hold file. Nothing in it is trusted, and its weights stay on disk."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from holdall import _native
from holdall.errors import InputError, ModelError
from holdall.formats import hold, safetensors
from holdall.formats.hold.sizes import decoded_size
from holdall.formats.hold.vocabulary import BUILDERS, CONSTANT, STAGE_OPERATORS, VOCABULARY_VERSION, Attributes
from holdall.ir import sizes
from holdall.ir.graph import Graph
from holdall.ir.panels import Panels, PanelWeight
from holdall.ir.sizes import Assumption, Dim, Shape
from holdall.ir.types import MOST_ELEMENTS, Array, ValueType
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile, Weight
from holdall.ops.builder import GraphBuilder, capturing
from holdall.ops.creation import literal
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.tensor import DTYPES, Tensor


class HoldSource:
    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self._constants: dict[str, Array] = {}
        with self._reading():
            notes, entries = safetensors.read_header(file)
            if hold.FORMAT_KEY not in notes:
                raise self._error("is a safetensors file with weights but no graph; export the model to ONNX")
            self._require_version("format", json.loads(notes[hold.FORMAT_KEY]), hold.FORMAT_VERSION)
            self._graph_text, self.training = notes[hold.GRAPH_KEY], notes.get(hold.TRAINING_KEY)
            described = json.loads(self._graph_text)
            self._require_version("operator vocabulary", described["vocabulary"], VOCABULARY_VERSION)
            layouts = json.loads(notes[hold.LAYOUTS_KEY])
            self._tensors = {key: self._tensor(key, entry, layouts[key]) for key, entry in entries.items()}
            self.metadata = {key: _text(each) for key, each in json.loads(notes[hold.METADATA_KEY]).items()}
            self.weights = {each["name"]: self._tensors[each["tensor"]] for each in described["weights"]}
            names = (size for each in described["inputs"] for size in each["shape"] if size and isinstance(size, str))
            self.graph = self._built(described, {name: sizes.symbol(_text(name)) for name in names})

    def graph_for(self, shapes: Mapping[str, Shape]) -> Graph:
        """With the sizes bound, as an empty batch needs them."""
        return self._bound(json.loads(self._graph_text), shapes)

    def training_graph(self, shapes: Mapping[str, Shape] | None = None) -> Graph:
        """With dropout and batch statistics. Without `shapes`, it takes the inputs that `graph` does."""
        declared = {name: value.type.shape for name, value in self.graph.inputs.items()}
        with self._reading():
            described = json.loads(self.training)
            self._require_version("operator vocabulary", described["vocabulary"], VOCABULARY_VERSION)
            graph = self._bound(described, declared)
            ours = {name: each.value.type for name, each in self.graph.parameters.items()} | {
                RANDOM_KEY.name: RANDOM_KEY.type
            }
            if (graph.inputs.keys(), graph.outputs.keys()) != (declared.keys(), self.graph.outputs.keys()) or any(
                each.value.type != ours[name] for name, each in graph.parameters.items()
            ):
                raise ValueError("its two graphs disagree")
        return self._bound(described, shapes) if shapes else graph

    def _bound(self, described: Any, shapes: Mapping[str, Shape]) -> Graph:
        bindings = {
            symbol: given
            for name, value in self.graph.inputs.items()
            for size, given in zip(value.type.shape, shapes[name], strict=True)
            if (symbol := sizes.symbol_name(size))
        }
        for condition in _conditions(described, {name: sizes.symbol(name) for name in bindings}):
            if not condition.holds({name: sizes.typical(size) for name, size in bindings.items()}):
                raise InputError(f"the file was written for sizes where {condition}")
        return self._built(described, bindings)

    def _error(self, problem: str) -> ModelError:
        return ModelError(f"{self.file.path!r} {problem}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise self._error(f"is damaged: its header lacks {str(error)[:200]}; make or copy it again") from error
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            reason = ascii(str(error))[1:-1][:300]
            raise self._error(f"is damaged ({reason}); make or copy it again") from error

    def _require_version(self, what: str, version: Any, newest: int) -> None:
        if type(version) is not int or version < 1:
            raise ValueError(f"its {what} has no version")
        if version > newest:
            raise self._error(f"has {what} {version}, and this Holdall reads up to {newest}; upgrade Holdall")

    def _tensor(self, key: str, entry: safetensors.Entry, layout: Any) -> Weight:
        if layout != hold.PLAIN_LAYOUT and layout not in hold.PANEL_LAYOUTS:
            raise self._error(f"stores {key!r} in the layout {layout!r}, which is unknown here; upgrade Holdall")
        if entry.dtype is None or entry.dtype not in DTYPES:
            raise self._error(f"stores {key!r} as {entry.code!r}, which Holdall does not support")
        value_type = _checked(ValueType(entry.dtype, entry.shape))
        if layout != hold.PLAIN_LAYOUT:
            if (panels := Panels.stored_as(value_type, bool(hold.PANEL_LAYOUTS.index(layout)))) is None:
                raise ValueError(f"{key!r} is {value_type}, which no tensor in the layout {layout!r} can be")
            return PanelWeight(self.file, entry.offset, panels)
        if value_type.nbytes == 0:
            return HeldWeight(np.empty(entry.shape, entry.dtype))
        return FileWeight(self.file, entry.offset, value_type)

    def _constant(self, key: str) -> Array:
        """One copy, however many nodes name it."""
        if (array := self._constants.get(key)) is None:
            array = self._constants[key] = np.array(self._tensors[key].array())
        return array

    def _built(self, described: Any, names: Mapping[str, Dim]) -> Graph:
        builder = GraphBuilder(each for each in _conditions(described, names) if not isinstance(each.difference, int))
        values: list[Tensor] = []
        with builder.active():
            for each in described["inputs"]:
                given = Attributes(each, names)
                if not all(type(size) in (int, str) for size in each["shape"]):
                    raise ValueError("the dimensions of an input are numbers or names")
                values.append(
                    builder.input(_text(each["name"]), _checked(ValueType(given.dtype(), given.sizes("shape"))))
                )
            for each in described["weights"]:
                value_type = self._tensors[each["tensor"]].type
                trainable = Attributes(each, names).flag("trainable") and value_type.dtype.kind == "f"
                values.append(builder.parameter(_text(each["name"]), value_type, trainable))
            if len(values) != len(builder.inputs) + len(builder.parameters):
                raise ValueError("two inputs or two weights have one name")
            self._add_nodes(described, values, {**names}, 0)
        for name, number in described["updates"].items():
            builder.updates[name] = _value(values, number)
            if builder.updates[name].type != builder.parameters[name].value.type:
                raise ValueError(f"the new value of {name!r} has another type")
        graph = builder.finish({_text(name): _value(values, number) for name, number in described["outputs"].items()})
        return replace(graph, parameters=builder.parameters)  # Only training reads some, and nothing reads others.

    def _add_nodes(self, described: Any, values: list[Tensor], names: MutableMapping[str, Dim], depth: int) -> None:
        builder = capturing()
        assert builder
        for each in described["nodes"]:
            with builder.named(_text(each["name"])):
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
                _checked(result.type)
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"node {name!r}, {op}: {error}") from error
        return results


def _conditions(described: Any, names: Mapping[str, Dim], key: str = "conditions") -> Iterator[Assumption]:
    for difference, relation in described[key]:
        if relation not in ("==", "!=", ">="):
            raise ValueError(f"{relation!r} is not a comparison")
        yield Assumption(decoded_size(difference, names), relation)


def _assume(described: Any, names: Mapping[str, Dim], key: str) -> None:
    """One that is false already stays, to be refused if a run comes that way."""
    conditions = _conditions(described, names, key) if key in described else ()
    sizes.assume(each for each in conditions if not (isinstance(each.difference, int) and each.holds({})))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    value.encode()  # JSON can spell half a surrogate pair, which nothing else can print or store.
    return value


def _value(values: Sequence[Tensor], number: Any) -> Tensor:
    if type(number) is not int or not 0 <= number < len(values):
        raise ValueError(f"value {number!r} is read before anything makes it")
    return values[number]


def _checked(value_type: ValueType) -> ValueType:
    numbers = [size for size in value_type.shape if isinstance(size, int) and size]
    if value_type.rank > _native.MAX_RANK or min(numbers, default=0) < 0 or math.prod(numbers) >= MOST_ELEMENTS:
        raise ValueError(f"no tensor can be {value_type}")
    return value_type
