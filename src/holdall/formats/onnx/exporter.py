"""Writes a graph of ours as an ONNX model."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from holdall.base.errors import InputError
from holdall.control.branches import Cond
from holdall.control.loops import Loop
from holdall.control.primitives import Measure
from holdall.control.recurrence import Recur
from holdall.formats.decomposition import lowered
from holdall.formats.onnx import training
from holdall.formats.onnx.factors import fold_transposes
from holdall.formats.onnx.parameters import TRAINABLE_KEY
from holdall.formats.onnx.schema import TYPE_CODES, pb, subgraphs
from holdall.formats.onnx.structure import drop
from holdall.formats.onnx.writer import ModelWriter
from holdall.io.payloads import Payload
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.sizes import Atom, Dim, Size, symbol_name, typical
from holdall.ir.types import BOOL, INT64, Array, DType, ValueType
from holdall.ir.weights import HeldWeight, Weight, Weights
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Constant, Iota, Scalar
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.indexing import ScatterAdd, Take
from holdall.ops.normalization import RequireFinite, Softmax
from holdall.ops.pointwise import Bitcast, Cast, Copy, Function
from holdall.ops.products import Matmul
from holdall.ops.reductions import ArgExtreme, Cumsum, Reduce
from holdall.ops.selection import Scatter, TopK
from holdall.ops.slicing import Concatenate, Slice, Split
from holdall.ops.views import Broadcast, Reshape, StopGradient, Transpose
from holdall.ops.windows import Conv, Pool, Window

Setting: TypeAlias = int | str | Sequence[int]

_OPSET, _IR_VERSION = 20, 10
_BITCAST_OPSET, _BITCAST_IR_VERSION = 26, 13
_BEFORE_START = -(2**63)
_FUNCTIONS = {
    "negative": "Neg",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "logical_not": "Not",
    "logical_and": "And",
    "logical_or": "Or",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "arctan": "Atan",
    "bitwise_and": "BitwiseAnd",
}  # The others have ONNX's names, but for the capital.
_REDUCTIONS = {"replace": "none", "multiply": "mul", "maximum": "max", "minimum": "min"}


def exported(graph: Graph, weights: Weights, metadata: Mapping[str, str], trains: Graph | None = None) -> ModelWriter:
    """Prepares the file of a graph. `trains` is its form with dropout, on the same inputs and weights."""
    if assigned := sorted(graph.updates.keys() - {RANDOM_KEY.name}):
        raise InputError(
            f"the model assigns {assigned[0]!r}, which an ONNX file cannot; name a .hold file, or only read it"
        )
    model = pb.ModelProto(ir_version=_IR_VERSION, producer_name="holdall")
    writer = ModelWriter(model)
    model.opset_import.add(domain="", version=_OPSET)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    exporter = Exporter(writer)
    exporter.add_graph(plain := lowered(replace(graph, updates={})), weights)
    if trains and (trains.updates or any(isinstance(node.primitive, StopGradient) for node in trains.nodes)):
        exporter.add_training(lowered(replace(trains, updates={})), plain)
    _drop_unread(model.graph)
    return fold_transposes(writer)


class Exporter:
    """Appends the nodes of our graphs to `target`. `names` has the ONNX name of each value so far."""

    def __init__(self, writer: ModelWriter) -> None:
        self.target, self.writer = writer.model.graph, writer
        self.label, self.trains = "sizes", False
        self.unique: Callable[[str], str] = GraphBuilder().unique
        self.names: dict[Value, str] = {}
        self.axes: dict[str, tuple[str, int]] = {}  # For each named size, an input and an axis that have it.
        self.made: dict[object, str] = {}

    def add_graph(self, graph: Graph, weights: Weights) -> None:
        self.target.name = "main"
        for reserved in {**graph.inputs, **graph.outputs}:
            self.unique(reserved)
        for name, value in graph.inputs.items():
            self.names[value] = name
            declare(self.target.input.add(name=name), value)
        self.note_axes(graph.inputs.values())
        for name, parameter in graph.parameters.items():
            tensor = self.target.initializer.add(name=self.unique(name))
            tensor.metadata_props.add(key=TRAINABLE_KEY, value=str(parameter.trainable).lower())
            self.fill(tensor, weights[name])
            self.names[parameter.value] = tensor.name
        self.add_nodes(graph)
        for name, value in graph.outputs.items():
            if name in graph.inputs and value is not graph.inputs[name]:
                raise InputError(f"an ONNX file cannot call both an input and an output {name!r}; rename one")
            if name not in graph.inputs:
                self.target.node.add(op_type="Identity", input=[self.names[value]], output=[name])
            declare(self.target.output.add(name=name), value)

    def add_training(self, graph: Graph, inference: Graph) -> None:
        """Adds the graph that trains, as `training_info`, once the one for inference has been added."""
        self.writer.model.opset_import.add(domain=training.DOMAIN, version=1)
        self.target, self.made, self.trains = self.writer.model.training_info.add().algorithm, {}, True
        self.target.name = training.GRAPH_NAME
        self.names |= {value: name for name, value in graph.inputs.items()}
        for name, each in graph.parameters.items():  # ONNX's random operators take no key.
            is_key = name == RANDOM_KEY.name
            self.names[each.value] = self.size(0) if is_key else self.names[inference.parameters[name].value]
        self.add_nodes(graph)
        for name, value in graph.outputs.items():
            self.target.node.add(op_type="Identity", input=[self.names[value]], output=[training.PREFIX + name])
            declare(self.target.output.add(name=training.PREFIX + name), value)
        _drop_unread(self.target)

    def add_nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.label = node.name
            self.names.update(zip(node.outputs, self.translated(node), strict=True))
            self.note_axes(node.outputs if node.primitive.measures else ())

    def note_axes(self, values: Iterable[Value]) -> None:
        for value in values:
            for axis, size in enumerate(value.type.shape):
                self.axes.setdefault(symbol_name(size) or "", (self.names[value], axis))

    def control(self, node: Node, first: str, *operands: str) -> list[str]:
        primitive = node.primitive
        if isinstance(primitive, Measure):
            entries = self.cast(self.node("Reshape", first, self.sizes(-1)), INT64)
            self.made |= {str(x): self.node("Gather", entries, self.size(i)) for i, x in enumerate(primitive.measures)}
            return [first]
        count = primitive.carried if isinstance(primitive, Loop) else None
        name = self.node("If", first) if count is None else self.node("Loop", "", first, *operands[:count])
        outputs = [name, *self.more_outputs(len(node.outputs) - 1)]
        keys = ["then_branch", "else_branch"] if count is None else ["body"]
        for key, graph in zip(keys, primitive.graphs, strict=True):
            inner = copy.copy(self)  # What it makes is of no use outside.
            inner.made, inner.axes = {**self.made}, {**self.axes}
            inner.target = self.target.node[-1].attribute.add(name=key, type=pb.AttributeProto.GRAPH).g
            inner.add_inner(graph, operands, count)
        return outputs

    def add_inner(self, graph: Graph, operands: Sequence[str], carried: int | None) -> None:
        """Fills `target` with a branch, or with a loop body that carries so many values."""
        self.target.name, inputs = self.unique(self.label), [*graph.inputs.values()]
        self.names.update(zip(inputs, operands, strict=True))
        if carried is not None:
            for value in (Value("turn", ValueType(INT64, ())), Value("going", ValueType(BOOL, ())), *inputs[:carried]):
                self.names[value] = self.unique(value.name)
                declare(self.target.input.add(name=self.names[value]), value)
            self.note_axes(inputs[:carried])
        self.add_nodes(graph)
        for value in graph.outputs.values():
            declare(self.target.output.add(name=self.node("Identity", self.names[value])), value)

    def fill(self, tensor: pb.TensorProto, weight: Weight) -> None:
        tensor.data_type = TYPE_CODES[weight.type.dtype]
        tensor.dims.extend(map(typical, weight.type.shape))
        if self.trains:  # The writer does not look into that graph, which has only small constants.
            tensor.raw_data = weight.array().tobytes()
        else:
            self.writer.attach(tensor, Payload(weight))

    def node(self, op: str, *inputs: str, **settings: Setting) -> str:
        """Appends a node, and returns its name, which is also that of its one output."""
        name = self.unique(self.label)
        node = self.target.node.add(name=name, op_type=op, input=inputs, output=[name])
        for key, setting in settings.items():
            if isinstance(setting, int):
                node.attribute.add(name=key, type=pb.AttributeProto.INT, i=int(setting))
            elif isinstance(setting, str):
                node.attribute.add(name=key, type=pb.AttributeProto.STRING, s=setting.encode())
            else:
                node.attribute.add(name=key, type=pb.AttributeProto.INTS, ints=setting)
        return name

    def constant(self, array: Array) -> str:
        name = self.unique(f"{self.label}/constant")
        node = self.target.node.add(op_type="Constant", output=[name])
        self.fill(node.attribute.add(name="value", type=pb.AttributeProto.TENSOR).t, HeldWeight(array))
        return name

    def cast(self, name: str, dtype: DType) -> str:
        return self.node("Cast", name, to=TYPE_CODES[dtype])

    def size(self, size: Dim) -> str:
        """An int64 scalar that holds a size when the model runs."""
        if size not in self.made:
            if isinstance(size, int):
                self.made[size] = self.constant(np.array(size, INT64))
            else:
                terms = (
                    self.chain("Mul", [*map(self.atom, atoms), *([] if factor == 1 and atoms else [self.size(factor)])])
                    for atoms, factor in size.terms.items()
                )
                self.made[size] = self.chain("Add", list(terms))
        return self.made[size]

    def chain(self, op: str, operands: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self.node, op), operands)

    def atom(self, atom: Atom) -> str:
        if atom not in self.made:
            if isinstance(atom, str):
                name, axis = self.axes[atom]
                self.made[atom] = self.node("Gather", self.node("Shape", name), self.size(axis))
            else:  # Div truncates, so the remainder goes first to make it round down.
                a, b = self.size(atom.numerator), self.size(atom.denominator)
                self.made[atom] = self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
        return self.made[atom]

    def sizes(self, *sizes: Dim) -> str:
        if sizes not in self.made:
            if not any(isinstance(size, Size) for size in sizes):
                self.made[sizes] = self.constant(np.array(sizes, INT64))
            else:
                entries = [self.node("Unsqueeze", self.size(size), self.sizes(0)) for size in sizes]
                self.made[sizes] = self.node("Concat", *entries, axis=0)
        return self.made[sizes]

    def more_outputs(self, count: int) -> list[str]:
        """Adds so many outputs to the latest node, and returns their names."""
        names = [self.unique(self.label) for _ in range(count)]
        self.target.node[-1].output.extend(names)
        return names

    def translated(self, node: Node) -> list[str]:
        if isinstance(node.primitive, Measure | Cond | Loop):
            return self.control(node, *(self.names[value] for value in node.inputs))
        if isinstance(node.primitive, Recur):
            return self.recurrence(node.primitive, node.inputs)
        if isinstance(node.primitive, Split):
            split = node.primitive
            first = self.node("Split", self.names[node.inputs[0]], self.sizes(*split.counts), axis=split.axis)
            return [first, *self.more_outputs(len(node.outputs) - 1)]
        return [self.single(node, *(self.names[value] for value in node.inputs))]

    def single(self, node: Node, *inputs: str) -> str:
        match node.primitive:
            case Scalar(number, dtype):
                return self.size(number) if isinstance(number, Size) else self.constant(np.array(number, dtype))
            case Constant(array):
                return self.constant(array)
            case Iota(count, dtype):
                return self.cast(self.node("Range", self.size(0), self.size(count), self.size(1)), dtype)
            case StopGradient() if self.trains:
                name = self.node(training.STOP_GRADIENT, *inputs)
                self.target.node[-1].domain = training.DOMAIN
                return name
            case Copy() | StopGradient() | RequireFinite():
                return inputs[0]
            case Cast(dtype):
                return self.cast(inputs[0], dtype)
            case Function("fmod"):
                return self.node("Mod", *inputs, fmod=1)
            case Function("uniform"):
                return self.node("RandomUniformLike", inputs[0], dtype=pb.TensorProto.FLOAT)
            case Function(op):
                return self.node(_FUNCTIONS.get(op, op.capitalize()), *inputs)
            case Reshape(shape):
                return self.node("Reshape", *inputs, self.sizes(*shape), allowzero=1)
            case Broadcast(shape):
                return self.node("Expand", *inputs, self.sizes(*shape))
            case Transpose(axes):
                return self.node("Transpose", *inputs, perm=axes)
            case Slice():
                return self.slice(node.primitive, *inputs)
            case Concatenate(axis):
                return self.node("Concat", *inputs, axis=axis)
            case Take():
                return self.node("Gather", *inputs[:2])
            case ScatterAdd():
                return self.scatter("add", *inputs[:3])
            case Scatter(update):
                return self.scatter(_REDUCTIONS[update], *inputs[:3])
            case TopK(count, smallest):
                self.node("TopK", *inputs, self.sizes(count), largest=not smallest)
                return self.more_outputs(1)[0]
            case Bitcast(dtype):
                self.writer.model.opset_import[0].version = _BITCAST_OPSET
                self.writer.model.ir_version = _BITCAST_IR_VERSION
                return self.node("BitCast", *inputs, to=TYPE_CODES[dtype])
            case Reduce(kind, axes):
                return self.node(f"Reduce{kind.capitalize()}", *inputs, self.sizes(*axes))
            case ArgExtreme(smallest, last):
                op = "ArgMin" if smallest else "ArgMax"
                return self.node(op, *inputs, axis=-1, keepdims=0, select_last_index=last)
            case Cumsum():
                return self.node("CumSum", *inputs, self.size(-1))
            case Softmax():
                return self.node("Softmax", *inputs)
            case Matmul():
                return self.node("MatMul", *inputs)
            case Conv(window, groups):
                return self.node("Conv", *inputs, group=groups, **_window_settings(window))
            case Pool("max", kernel, window):
                return self.node("MaxPool", *inputs, kernel_shape=kernel, **_window_settings(window))
            case Pool("sum", kernel, window):
                settings = _window_settings(window)
                means = self.node("AveragePool", *inputs, kernel_shape=kernel, count_include_pad=1, **settings)
                return self.node("Mul", means, self.constant(np.array(math.prod(kernel), node.inputs[0].type.dtype)))
        raise InputError(f"node {node.name!r} ({node.op}) has no form in ONNX")

    def scatter(self, reduction: str, table: str, rows: str, updates: str) -> str:
        points = self.node("Unsqueeze", self.cast(rows, INT64), self.sizes(-1))
        return self.node("ScatterND", table, points, updates, reduction=reduction)

    def recurrence(self, recur: Recur, inputs: Sequence[Value]) -> list[str]:
        """Exports an LSTM or GRU. Its input has met its weight already, so ONNX's operator gets the identity."""
        projected, weight, bias, *states = (self.names[value] for value in inputs)
        gates, units = inputs[1].type.shape
        identity = self.node("EyeLike", self.node("ConstantOfShape", self.sizes(gates, gates)))
        biases = self.node("Pad", bias, self.sizes(gates, 0))
        stacked = [self.node("Unsqueeze", each, self.sizes(0)) for each in (identity, weight, biases, *states)]
        settings = {"hidden_size": typical(units)} | ({"linear_before_reset": 1} if recur.cell == "gru" else {})
        hiddens = self.node(recur.cell.upper(), projected, *stacked[:3], "", *stacked[3:], **settings)
        finals = self.more_outputs(len(states))
        memory = [self.node("Squeeze", each, self.sizes(0)) for each in finals[1:]]
        return [self.node("Squeeze", hiddens, self.sizes(1)), "", *memory]

    def slice(self, cut: Slice, x: str) -> str:
        if cut.step < 0:  # A negative end would count from the back, so take all that lies before, and then cut.
            x = self.node("Slice", x, *map(self.sizes, (cut.start, _BEFORE_START, cut.axis, cut.step)))
            cut = Slice(cut.axis, 0, cut.count, 1)
        return self.node(
            "Slice", x, *map(self.sizes, (cut.start, cut.start + cut.count * cut.step, cut.axis, cut.step))
        )


def _drop_unread(graph: pb.GraphProto) -> set[str]:
    """Drops what no output needs, and returns the names that are read.

    Our primitives have operands, such as a table's row numbers, that ONNX's operators do without.
    """
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input, *map(_drop_unread, subgraphs(graph.node[index].attribute)))
    drop(graph.initializer, lambda tensor: tensor.name not in needed)
    return needed


def _window_settings(window: Window) -> dict[str, Setting]:
    pads = [*map(typical, window.before + window.after)]
    return {"strides": window.strides, "dilations": window.dilations, "pads": pads}


def declare(info: pb.ValueInfoProto, value: Value) -> None:
    declared, (dtype, shape) = info.type.tensor_type, value.type.public()
    declared.elem_type = TYPE_CODES[dtype]
    declared.shape.SetInParent()
    for size in shape:
        declared.shape.dim.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})
