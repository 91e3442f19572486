"""Turns the nodes of an ONNX file into a graph."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from holdall import _native, ops
from holdall.base.errors import InputError
from holdall.control.primitives import Unbuilt
from holdall.control.tracing import Inner, Site, Tracer
from holdall.formats.onnx.compressed import NIBBLES, as_parameter, decoded
from holdall.formats.onnx.file import OnnxFile
from holdall.formats.onnx.folding import SMALL, Folder, is_known, known, with_numbers
from holdall.formats.onnx.halves import declared_as, half_code, read_by, typed_results
from holdall.formats.onnx.node_limit import NodeCounter
from holdall.formats.onnx.operators import OPERATORS
from holdall.formats.onnx.operators.repeats import repeated
from holdall.formats.onnx.operators.table import ABSENT, Operator, Subgraph, TensorList
from holdall.formats.onnx.parameters import TRAINABLE_KEY, Trained
from holdall.formats.onnx.schema import DTYPES, MAX_NESTING, Undecided, Unsupported, as_dict, pb
from holdall.formats.onnx.standard import (
    OLDEST_OPSET,
    STANDARD_DOMAINS,
    function_body,
    has_body,
    require_recent,
    standard_opset,
)
from holdall.formats.onnx.structure import count_nodes, inputs_behind, names_read_in
from holdall.io.payloads import elements
from holdall.ir.graph import Graph, Node
from holdall.ir.sizes import MEASURED, Dim, Shape, must_equal, typical
from holdall.ir.types import FLOAT32, Array, ValueType
from holdall.ir.weights import HeldWeight, Weight
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import literal
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.interpreter import using
from holdall.ops.substitution import bound
from holdall.ops.tensor import Tensor

# None stands for a value that a node failed to make. Its readers are checked, but not built.
# An Unsupported stands for an optional output that is a problem only if something reads it.
Values: TypeAlias = MutableMapping[str, Tensor | TensorList | Unsupported | None]
Inputs: TypeAlias = Mapping[str, ValueType | Array | Unsupported | str]  # A text names an earlier input to repeat.

_NODES_PER_TRACE = 20  # What tracing a branch or body counts for. Each may be tried in several ways.
_PORTS_PER_NODE, _ENTRIES_PER_NODE = 16, 256  # Reading so many inputs, or entries of attributes, counts for a node.
_OMITTED = known([])  # An optional input that a function's caller left out.
_Attribute = pb.AttributeProto
_SCALAR_FIELDS = {_Attribute.INT: "i", _Attribute.FLOAT: "f", _Attribute.TENSOR: "t", _Attribute.GRAPH: "g"}
_LIST_FIELDS = {_Attribute.INTS: "ints", _Attribute.FLOATS: "floats"}


class _Scope(NamedTuple):
    """Where a list of nodes runs: in the model's graph, a branch, a body, or one call of a function.

    `prefix` starts the names of its nodes. `path` tells it from all other scopes, in the same way at each import.
    """

    values: Values
    opset: int
    prefix: str = ""
    path: str = ""
    attributes: Mapping[str, pb.AttributeProto] = {}
    depth: int = 0


class Importer:
    """Builds one graph. It raises InputError where the nodes do not fit these shapes, and other shapes might.

    Each import but the first has `numbers`, for the named sizes that a run has come to know.
    """

    def __init__(
        self,
        file: OnnxFile,
        model: pb.ModelProto,
        trained: Mapping[str, Trained],
        numbers: Mapping[str, int] | None = None,
    ) -> None:
        self.file, self.model, self.trained, self._numbers = file, model, trained, numbers
        self.functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.builder = GraphBuilder()
        self.folder = Folder(self.builder, numbers or {}, NodeCounter(file.path, count_nodes(model)))
        self.weights: dict[str, Weight] = {}
        self.unsupported: set[str] = set()
        self._misfit: InputError | None = None  # Of the first node that does not fit its inputs' types.
        self._may_fit_later = False  # Whether a size was measured before that node, for which it may want a number.
        self._decoding: set[Node] = set()  # The nodes between a stored weight and its initializer's value.
        self._copies: dict[bytes, Array] = {}  # Of large constants, which all calls of a function share.
        self._signatures: dict[Hashable, set[Hashable]] = {}  # For each function, those of its calls so far.
        self._nibbles: dict[int, Tensor] = {}  # The tensors of 4-bit integers, by identity.

    def build(self, inputs: Inputs, assumed: Mapping[str, Shape], defer: bool = False) -> Graph:
        """Imports the graph. Nodes see the inputs in `assumed` under those shapes, and an array as a constant.

        With `defer`, nodes that do not fit are left for a run to build, with its own sizes.
        """
        self._may_fit_later = defer
        scope = _Scope({}, standard_opset(self.model.opset_import, OLDEST_OPSET))
        numbers = self.folder.measurer.numbers
        with self.builder.active(), using(self.folder):
            for name, value_type in inputs.items():
                if isinstance(value_type, Unsupported):
                    self.unsupported.add(str(value_type))
                    scope.values[name] = None
                    continue
                if isinstance(value_type, str):
                    scope.values[name] = scope.values[value_type]
                    continue
                if not isinstance(value_type, ValueType):
                    scope.values[name] = known(value_type, value_type.dtype)
                    continue
                scope.values[name] = tensor = self.builder.input(name, bound(value_type, numbers))
                if name in assumed and all(map(must_equal, tensor.shape, shape := bound(assumed[name], numbers))):
                    scope.values[name] = ops.reshape(tensor, shape)
            _declare_inputs(scope.values, self.model.graph)
            first, stored = len(self.builder.nodes), dict[str, Tensor | TensorList | Unsupported | None]()
            self._add_parameters(stored)
            scope.values.update({name: value for name, value in stored.items() if name not in inputs})
            self._decoding.update(self.builder.nodes[first:])
            results = self._run_graph(self.model.graph, scope)
            for port in (*(each for each in self.model.graph.input if each.name in inputs), *self.model.graph.output):
                if port.type.tensor_type.elem_type in (pb.TensorProto.BFLOAT16, *NIBBLES):
                    self.unsupported.add(f"{port.name!r} as an input or output, since NumPy lacks its element type")
            if any(isinstance(result, TensorList) for result in results):
                self.unsupported.add("a sequence or an optional as an output")
            if self.unsupported:
                raise self.file.error(f"needs what Holdall does not support: {'; '.join(sorted(self.unsupported))}")
            if self._misfit and not self._may_fit_later:
                raise self._misfit
            placed = self._unbuilt() if self._misfit else [self.folder.placed(y) for y in results if y is not None]
        self.weights |= {name: HeldWeight(array) for name, array in self.builder.initial_weights.items()}
        graph = self.builder.finish({port.name: y for port, y in zip(self.model.graph.output, placed, strict=True)})
        return replace(graph, rebuild=partial(_rebuilt, self.file, self.model, self.trained, inputs, assumed, numbers))

    def _unbuilt(self) -> list[Tensor]:
        """Makes stand-ins for the declared outputs. The first import keeps every weight, for those that follow."""
        site, weights = Site(MEASURED), list[Tensor]()
        types = [
            _declared(port, lambda axis, name=port.name: site.size(f"{name}.{axis}"))  # type: ignore[misc]
            for port in self.model.graph.output
        ]
        if self._numbers is None:
            RANDOM_KEY.assign_add(1)
            weights = [Tensor(each.value) for each in self.builder.parameters.values()]
        refusal = f"this model is built only as it runs, since it needs numbers from its data ({self._misfit})"
        unbuilt = Unbuilt(tuple(types), site.sizes_in(types), no_gradient=f"{refusal}, so it has no gradient")
        return self.builder.apply(replace(unbuilt, reason=str(self._misfit)), weights)

    def _add_parameters(self, values: Values) -> None:
        tensors = {tensor.name: tensor for tensor in self.model.graph.initializer}
        for name, tensor in tensors.items():
            if name not in self.trained:
                values[name] = self._constant(tensor, name)
            elif self.trained[name].owner == name:
                values[name] = self._parameter(self.trained[name].parameter, self.file.weight(tensor), trainable=True)
        for name, twin in self.trained.items():
            if twin.owner != name:
                owner = values[twin.owner]
                assert isinstance(owner, Tensor)
                with self.builder.named(name):
                    values[name] = ops.transpose(owner) if twin.transposed else owner

    def _parameter(self, name: str, weight: Weight, trainable: bool) -> Tensor:
        if weight.type.rank > _native.MAX_RANK:
            raise self.file.error(f"has a tensor, {name!r}, of more than {_native.MAX_RANK} dimensions")
        self.weights[name] = weight
        return self.builder.parameter(name, weight.type, trainable)

    def _constant(self, tensor: pb.TensorProto, name: str) -> Tensor | None:
        try:
            weight = self.file.weight(tensor)
        except Unsupported as error:
            self.unsupported.add(str(error))
            return None
        dtype, shape = weight.type
        is_large = weight.nbytes > SMALL * dtype.itemsize
        if is_large and isinstance(self.builder, Inner):  # It is in a function, from where it could not be hoisted.
            if (key := tensor.SerializeToString()) not in self._copies:
                self._copies[key] = np.array(weight.array())
            stored = literal(self._copies[key])
        elif is_large or (TRAINABLE_KEY in as_dict(tensor.metadata_props) and not isinstance(self.builder, Inner)):
            stored = self._parameter(name, as_parameter(weight, tensor), trainable=False)
        else:
            stored = known(elements(weight, 0, SMALL).reshape([*map(typical, shape)]), dtype)
        with self.builder.named(f"{name}/decoded"):
            result = decoded(stored, tensor)
        if tensor.data_type in NIBBLES:
            self._nibbles[id(result)] = result
        return declared_as(result, tensor.data_type)

    def _run_graph(self, graph: pb.GraphProto, scope: _Scope, is_rebuilt: bool = False) -> list[Tensor | None]:
        if graph.sparse_initializer:
            self.unsupported.add("sparse initializers")
            scope.values.update({each.values.name: None for each in graph.sparse_initializer})
        return self._run_nodes(graph.node, [output.name for output in graph.output], scope, is_rebuilt)

    def _run_nodes(
        self, nodes: Sequence[pb.NodeProto], outputs: Sequence[str], scope: _Scope, is_rebuilt: bool = False
    ) -> list[Tensor | None]:
        if scope.depth > MAX_NESTING:
            raise self.file.error(f"nests its functions, branches and loops more than {MAX_NESTING} deep")
        for node in self.folder.counter.each(nodes, _kind, is_rebuilt):
            self.folder.counter.add((len(node.input) + len(node.output) + len(node.attribute)) // _PORTS_PER_NODE)
            results = self._attempt(node, f"{scope.prefix}{node.name or node.op_type}", scope)
            if results is None:
                results = [None] * len(node.output)
            unmade = (Unsupported(f"output {index} of {node.op_type}") for index in itertools.count(len(results)))
            scope.values.update(zip(node.output, itertools.chain(results, unmade), strict=False))
        return [self._lookup(name, scope) for name in outputs]

    def _attempt(self, node: pb.NodeProto, name: str, scope: _Scope) -> Sequence[Tensor | None] | None:
        """Imports a node, or notes its failure and goes on, so that one error can list all that is unsupported."""
        try:
            return self._run_node(node, name, scope)
        except Unsupported as error:
            self.unsupported.update(error.args)
        except InputError as error:
            if not self._misfit:
                has_guessed = isinstance(error, Undecided) or any(x.relation != "==" for x in self.builder.assumptions)
                # Named sizes are taken to be at least 1, so they never fit an empty tensor.
                has_guessed |= any(isinstance(x, Tensor) and 0 in x.shape for x in map(scope.values.get, node.input))
                self._misfit = (Undecided if has_guessed else InputError)(f"node {name!r} ({node.op_type}): {error}")
                self._may_fit_later |= any(each.primitive.measures for each in self.builder.nodes)
        return None

    def _lookup(self, name: str, scope: _Scope) -> Any:
        if name not in scope.values:
            raise self.file.error(f"is damaged: it reads {name!r}, which nothing has made by then")
        value = scope.values[name]
        if isinstance(value, Unsupported):
            self.unsupported.add(str(value))
            return None
        return value

    def _run_node(self, node: pb.NodeProto, name: str, scope: _Scope) -> Sequence[Tensor | None] | None:
        given = {key: self._lookup(key, scope) for key in node.input if key and scope.values.get(key) is not _OMITTED}
        inputs = read_by(node, [given.get(key) for key in node.input])
        attributes = {
            each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.attributes
        }
        path = scope.path + next(filter(None, node.output), "")
        inside = scope._replace(prefix=f"{name}/", path=f"{path}/")
        kind = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        function = self.functions.get((node.domain, node.op_type, node.overload))
        is_local = function is not None
        if function is None and kind not in OPERATORS:
            if not has_body(node, scope.opset):
                raise Unsupported(_printable(kind))
            if any(tensor is None for tensor in given.values()):
                return None
            function = function_body(node, attributes, inputs, scope.opset)
        if function is not None:
            arguments = [given.get(key, _OMITTED) for key in node.input]
            results = self._call(function, arguments, attributes, inside)
            return results if is_local else typed_results(node, inputs, results)
        require_recent(node, scope.opset)
        if not kind.endswith("DequantizeLinear") and any(id(tensor) in self._nibbles for tensor in inputs):
            raise Unsupported(f"{kind} on 4-bit integers")
        operator = OPERATORS[kind]
        settings = {key: _attribute_value(each) for key, each in attributes.items()}
        self.folder.counter.add(
            sum(len(x) for x in settings.values() if isinstance(x, tuple | str)) // _ENTRIES_PER_NODE
        )
        if unknown := sorted(settings.keys() - operator.attributes.keys(), key=str):
            raise Unsupported(f"{node.op_type} with {_printable(', '.join(map(str, unknown)))}")
        if any(tensor is None for tensor in given.values()):
            return None
        try:
            self.folder.measurer.visit(path, inputs)
            settings |= {key: _Subgraph(self, x, inside) for key, x in settings.items() if isinstance(x, pb.GraphProto)}
            with self.builder.named(name):
                return self._apply(operator, node, inputs, settings, scope)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise self.file.error(f"is damaged: node {name!r} is no valid {node.op_type}") from error

    def _apply(
        self,
        operator: Operator,
        node: pb.NodeProto,
        inputs: Sequence[Tensor | None],
        settings: dict[str, Any],
        scope: _Scope,
    ) -> Sequence[Tensor] | None:
        for key, setting in settings.items():
            if isinstance(setting, pb.TensorProto):
                settings[key] = self._constant(setting, self.builder.unique(f"{scope.prefix}{node.output[0]}"))
                if settings[key] is None:
                    return None
        return typed_results(node, inputs, operator(inputs, settings, opset=scope.opset, outputs=len(node.output)))

    def _call(
        self,
        function: pb.FunctionProto,
        arguments: Sequence[Tensor | None],
        attributes: Mapping[str, pb.AttributeProto],
        caller: _Scope,
    ) -> list[Tensor | None]:
        values: Values = dict.fromkeys(function.input, _OMITTED)
        values.update(zip(function.input, arguments, strict=False))
        defaults = {each.name: each for each in function.attribute_proto}
        opset = standard_opset(function.opset_import, caller.opset)
        scope = _Scope(values, opset, caller.prefix, caller.path, {**defaults, **attributes}, caller.depth + 1)
        earlier = self._signatures.setdefault((function.domain, function.name, function.overload), set())
        signature = _signature(arguments, attributes)
        is_rebuilt = bool(earlier) and signature not in earlier  # No earlier call says how large this one will be.
        earlier.add(signature)
        return self._run_nodes(function.node, function.output, scope, is_rebuilt)

    def _within(self, folder: Folder) -> Importer:
        """Makes the importer of a branch or a body, which notes its own failures."""
        inner = copy.copy(self)
        inner.builder, inner.folder, inner.unsupported, inner._misfit = folder.builder, folder, set(), None
        if folder is not self.folder:
            inner._decoding = set()
        return inner


class _Subgraph(Subgraph):
    """A node's branch or body, with the values that it reads from the scope around it."""

    def __init__(self, importer: Importer, graph: pb.GraphProto, scope: _Scope) -> None:
        around = {name: scope.values[name] for name in names_read_in(graph) if name in scope.values}
        self._importer, self._graph, self._scope = importer, graph, scope._replace(values=around, depth=scope.depth + 1)
        self._was_built = False

    def inlined(self, label: str, *inputs: Any) -> list[Any]:
        scope = self._scope._replace(path=self._scope.path + label)
        return self._run(self._importer._within(self._importer.folder), scope, *inputs)

    def again(self, label: str) -> Subgraph:
        self._importer.folder.measurer.visit(self._scope.path + label, ())
        other = copy.copy(self)
        other._scope = self._scope._replace(path=self._scope.path + label)
        return other

    def _run(self, importer: Importer, scope: _Scope, *inputs: Any) -> list[Any]:
        graph, builder = self._graph, importer.builder
        if len(inputs) != len(graph.input):
            raise TypeError(f"{len(inputs)} inputs for {len(graph.input)}")
        scope = scope._replace(values={**scope.values})
        with importer.folder.measurer.elsewhere():
            for tensor in graph.initializer:
                scope.values[tensor.name] = importer._constant(tensor, builder.unique(scope.prefix + tensor.name))
            scope.values.update(zip((each.name for each in graph.input), inputs, strict=True))
            _declare_inputs(scope.values, graph)
            is_rebuilt, self._was_built = self._was_built, True
            results = importer._run_graph(graph, scope, is_rebuilt)
        if importer._misfit and not importer.unsupported:
            raise importer._misfit
        if importer.unsupported or any(result is None for result in results):
            raise Unsupported(*sorted(importer.unsupported))
        return results

    def tracer(self, trace: Callable[..., Sequence[Any]], operands: Sequence[Tensor] = ()) -> Tracer:
        def traced(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
            importer = self._importer._within(self._importer.folder.inside(inner))
            importer.folder.counter.add(_NODES_PER_TRACE)
            with using(importer.folder):
                values = {name: self._moved_in(x, inner, importer) for name, x in self._scope.values.items()}
                run = partial(self._run, importer, self._scope._replace(values=values))
                results = trace(run, carried, [self._moved_in(x, inner, importer) for x in operands])
                if not all(isinstance(result, Tensor) for result in results):
                    raise InputError("a sequence cannot leave a graph that is decided on during a run")
                return [*map(importer.folder.placed, results)]

        return traced

    def _moved_in(self, value: Any, inner: Inner, importer: Importer) -> Any:
        """Brings a value into an inner graph. A weight is decoded inside, so that stages carry no copy of it."""
        if isinstance(value, TensorList) and value is not ABSENT:
            return TensorList(tuple(repeated(lambda each: self._moved_in(each, inner, importer), value.tensors)))
        if not isinstance(value, Tensor) or value is _OMITTED:
            return value
        if is_known(value):
            moved = with_numbers(value, inner.numbers)
        elif (node := value.value.node) and node in self._importer._decoding:
            inputs = [self._moved_in(Tensor(each), inner, importer) for each in node.inputs]
            moved = inner.apply(node.primitive, inputs)[node.outputs.index(value.value)]
            importer._decoding.add(inner.nodes[-1])
        else:
            moved = inner.taken(value)
        if id(value) in importer._nibbles:
            importer._nibbles[id(moved)] = moved
        return declared_as(moved, half_code(value))

    def input_rank(self, index: int) -> int:
        return len(self._graph.input[index].type.tensor_type.shape.dim)

    def inputs_behind(self, output: int) -> set[int]:
        return inputs_behind(self._graph, output)

    def empty_stacks(self, count: int) -> list[Tensor]:
        types = (_declared(output, lambda _: 0) for output in self._graph.output[len(self._graph.output) - count :])
        return [ops.zeros((0, *shape), dtype) for dtype, shape in types]


def _rebuilt(
    file: OnnxFile,
    model: pb.ModelProto,
    trained: Mapping[str, Trained],
    inputs: Inputs,
    assumed: Mapping[str, Shape],
    numbers: Mapping[str, int],
    more: Mapping[str, int],
) -> Graph:
    return Importer(file, model, trained, {**numbers, **more}).build(inputs, assumed)


def _declare_inputs(values: Values, graph: pb.GraphProto) -> None:
    for port in graph.input:
        if isinstance(tensor := values.get(port.name), Tensor) and (code := port.type.tensor_type.elem_type):
            values[port.name] = declared_as(tensor, code)


def _kind(node: pb.NodeProto) -> Hashable:
    """All that decides what a node becomes, but for its inputs."""
    return node.domain, node.op_type, node.overload, *(each.SerializeToString() for each in node.attribute)


def _signature(arguments: Sequence[Any], attributes: Mapping[str, pb.AttributeProto]) -> Hashable:
    """All that decides what a call of a function becomes."""

    def of_argument(x: Any) -> Any:
        if not isinstance(x, Tensor) or x is _OMITTED or (is_known(x) and x.array.size > SMALL):
            return id(x)
        return x.type, half_code(x), tuple(x.array.flat) if is_known(x) else None

    return *map(of_argument, arguments), *((name, each.SerializeToString()) for name, each in attributes.items())


def _declared(port: pb.ValueInfoProto, size_of_axis: Callable[[int], Dim]) -> ValueType:
    declared = port.type.tensor_type
    sizes = enumerate(declared.shape.dim[: _native.MAX_RANK])
    shape = tuple(size.dim_value if size.dim_value > 0 else size_of_axis(axis) for axis, size in sizes)
    return ValueType(DTYPES.get(declared.elem_type, FLOAT32), shape)


def _printable(text: str) -> str:
    return ascii(str(text))[1:-1]


def _attribute_value(attribute: pb.AttributeProto) -> Any:
    if attribute.type == _Attribute.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == _Attribute.STRINGS:
        return tuple(each.decode(errors="replace") for each in attribute.strings)
    if attribute.type in _LIST_FIELDS:
        return tuple(getattr(attribute, _LIST_FIELDS[attribute.type]))
    return getattr(attribute, _SCALAR_FIELDS[attribute.type]) if attribute.type in _SCALAR_FIELDS else None
