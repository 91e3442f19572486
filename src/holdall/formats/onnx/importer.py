"""Turns the nodes of an ONNX file into a graph."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from holdall import _native, ops
from holdall.errors import InputError
from holdall.formats.onnx.compressed import NIBBLES, decoded
from holdall.formats.onnx.file import OnnxFile
from holdall.formats.onnx.folding import SMALL, Folder, known
from holdall.formats.onnx.operators import OPERATORS
from holdall.formats.onnx.operators.table import DependsOnData, Operator, numbers
from holdall.formats.onnx.parameters import TRAINABLE_KEY, Trained
from holdall.formats.onnx.schema import MAX_NESTING, Unsupported, as_dict, pb
from holdall.formats.onnx.standard import OLDEST_OPSET, function_body, has_body, require_recent
from holdall.formats.payloads import elements
from holdall.ir.graph import Graph
from holdall.ir.sizes import Shape, must_equal, typical
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import HeldWeight, Weight
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import using
from holdall.ops.tensor import Tensor

# None stands for a value that a node failed to make. Its readers are checked, but not built.
# An Unsupported stands for an optional output that is a problem only if something reads it.
Values: TypeAlias = MutableMapping[str, Tensor | Unsupported | None]

_STANDARD_DOMAINS = ("", "ai.onnx")
_MAX_NODES = 1_000_000  # Functions that call each other can expand without bound.
_SUPPORTED = {*OPERATORS, "If"}
_OMITTED = known([])  # An optional input that a function's caller left out.
_Attribute = pb.AttributeProto
_SCALAR_FIELDS = {_Attribute.INT: "i", _Attribute.FLOAT: "f", _Attribute.TENSOR: "t", _Attribute.GRAPH: "g"}
_LIST_FIELDS = {_Attribute.INTS: "ints", _Attribute.FLOATS: "floats"}


class _Scope(NamedTuple):
    """Where a list of nodes runs: in the model's graph, a branch, or one call of a function."""

    values: Values
    opset: int
    prefix: str = ""
    attributes: Mapping[str, pb.AttributeProto] = {}
    depth: int = 0


def _standard_opset(imports: Sequence[pb.OperatorSetIdProto], default: int) -> int:
    return next((each.version for each in imports if each.domain in _STANDARD_DOMAINS), default)


class Importer:
    """Builds one graph. It raises InputError where the nodes do not fit these shapes, and other shapes might."""

    def __init__(self, file: OnnxFile, model: pb.ModelProto, trained: Mapping[str, Trained]) -> None:
        self.file, self.model, self.trained = file, model, trained
        self.functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.builder = GraphBuilder()
        self.folder = Folder(self.builder)
        self.weights: dict[str, Weight] = {}
        self.unsupported: set[str] = set()
        self._misfit = ""  # The first node that does not fit its inputs' types.
        self._visited = 0
        self._nibbles: dict[int, Tensor] = {}  # The tensors of 4-bit integers, by identity.

    def build(self, inputs: Mapping[str, ValueType | Array | Unsupported], assumed: Mapping[str, Shape]) -> Graph:
        """The inputs keep their types, but the nodes see those in `assumed` under these shapes. An array is fixed."""
        scope = _Scope({}, _standard_opset(self.model.opset_import, OLDEST_OPSET))
        with self.builder.active(), using(self.folder):
            for name, value_type in inputs.items():
                if isinstance(value_type, Unsupported):
                    self.unsupported.add(str(value_type))
                    scope.values[name] = None
                    continue
                if not isinstance(value_type, ValueType):
                    scope.values[name] = known(value_type, value_type.dtype)
                    continue
                scope.values[name] = tensor = self.builder.input(name, value_type)
                if name in assumed and all(map(must_equal, tensor.shape, assumed[name])):
                    scope.values[name] = ops.reshape(tensor, assumed[name])
            self._add_parameters(scope.values)
            results = self._run_graph(self.model.graph, scope)
            for port in (*(each for each in self.model.graph.input if each.name in inputs), *self.model.graph.output):
                if port.type.tensor_type.elem_type in (pb.TensorProto.BFLOAT16, *NIBBLES):
                    self.unsupported.add(f"{port.name!r} as an input or output, since NumPy lacks its element type")
            if self.unsupported:
                raise self.file.error(f"needs what Holdall does not support: {'; '.join(sorted(self.unsupported))}")
            if self._misfit:
                raise InputError(self._misfit)
            names = (output.name for output in self.model.graph.output)
            outputs = {name: self.folder.placed(y) for name, y in zip(names, results, strict=True) if y is not None}
        self.weights |= {name: HeldWeight(array) for name, array in self.builder.initial_weights.items()}
        return self.builder.finish(outputs)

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
        if weight.nbytes > SMALL * dtype.itemsize or TRAINABLE_KEY in as_dict(tensor.metadata_props):
            stored = self._parameter(name, weight, trainable=False)
        else:
            stored = known(elements(weight, 0, SMALL).reshape([*map(typical, shape)]), dtype)
        with self.builder.named(f"{name}/decoded"):
            result = decoded(stored, tensor)
        if tensor.data_type in NIBBLES:
            self._nibbles[id(result)] = result
        return result

    def _run_graph(self, graph: pb.GraphProto, scope: _Scope) -> list[Tensor | None]:
        if graph.sparse_initializer:
            self.unsupported.add("sparse initializers")
            scope.values.update({each.values.name: None for each in graph.sparse_initializer})
        return self._run_nodes(graph.node, [output.name for output in graph.output], scope)

    def _run_nodes(self, nodes: Sequence[pb.NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Tensor | None]:
        self._visited += len(nodes) + 1
        if scope.depth > MAX_NESTING or self._visited > _MAX_NODES:
            raise self.file.error("is damaged: its functions call one another without end")
        for node in nodes:
            results = self._attempt(node, f"{scope.prefix}{node.name or node.op_type}", scope)
            if results is None:
                results = [None] * len(node.output)
            unmade = (Unsupported(f"output {index} of {node.op_type}") for index in itertools.count(len(results)))
            scope.values.update(zip(node.output, itertools.chain(results, unmade), strict=False))
        return [self._lookup(name, scope) for name in outputs]

    def _attempt(self, node: pb.NodeProto, name: str, scope: _Scope) -> Sequence[Tensor | None] | None:
        """Notes a failure and goes on, so that one error can list all that is unsupported."""
        try:
            return self._run_node(node, name, scope)
        except Unsupported as error:
            self.unsupported.add(str(error))
        except DependsOnData:
            self.unsupported.add(f"{node.op_type} on a shape, setting or condition that depends on data")
        except InputError as error:
            self._misfit = self._misfit or f"node {name!r} ({node.op_type}): {error}"
        return None

    def _lookup(self, name: str, scope: _Scope) -> Tensor | None:
        if name not in scope.values:
            raise self.file.error(f"is damaged: it reads {name!r}, which nothing has made by then")
        value = scope.values[name]
        if isinstance(value, Unsupported):
            self.unsupported.add(str(value))
            return None
        return value

    def _run_node(self, node: pb.NodeProto, name: str, scope: _Scope) -> Sequence[Tensor | None] | None:
        given = {key: self._lookup(key, scope) for key in node.input if key and scope.values.get(key) is not _OMITTED}
        inputs = [given.get(key) for key in node.input]
        attributes = {
            each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.attributes
        }
        kind = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        function = self.functions.get((node.domain, node.op_type, node.overload))
        if function is None and kind not in _SUPPORTED:
            if not has_body(node, scope.opset):
                raise Unsupported(_printable(kind))
            if any(tensor is None for tensor in given.values()):
                return None
            function = function_body(node, attributes, inputs, scope.opset)
        if function is not None:
            arguments = [given.get(key, _OMITTED) for key in node.input]
            return self._call(function, arguments, attributes, scope._replace(prefix=f"{name}/"))
        require_recent(node, scope.opset)
        if not kind.endswith("DequantizeLinear") and any(id(tensor) in self._nibbles for tensor in inputs):
            raise Unsupported(f"{kind} on 4-bit integers")
        operator = OPERATORS.get(kind)
        settings = {key: _attribute_value(each) for key, each in attributes.items()}
        if operator and (unknown := sorted(settings.keys() - operator.attributes.keys(), key=str)):
            raise Unsupported(f"{node.op_type} with {_printable(', '.join(map(str, unknown)))}")
        if any(tensor is None for tensor in given.values()):
            return None
        try:
            if operator is None:
                return self._branch(inputs[0], settings, scope._replace(prefix=f"{name}/"))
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
        return operator(inputs, settings, opset=scope.opset, outputs=len(node.output))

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
        opset = _standard_opset(function.opset_import, caller.opset)
        scope = _Scope(values, opset, caller.prefix, {**defaults, **attributes}, caller.depth + 1)
        return self._run_nodes(function.node, function.output, scope)

    def _branch(self, condition: Any, branches: Mapping[str, Any], outer: _Scope) -> list[Tensor | None]:
        graph = branches["then_branch" if numbers(condition)[0] else "else_branch"]
        scope = outer._replace(values=ChainMap({}, outer.values), depth=outer.depth + 1)
        for tensor in graph.initializer:
            scope.values[tensor.name] = self._constant(tensor, self.builder.unique(scope.prefix + tensor.name))
        return self._run_graph(graph, scope)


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
