"""Puts a new output layer into an ONNX model, and leaves the rest of its nodes as they are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple

from holdall.formats.onnx.exporter import add_node, declare
from holdall.formats.onnx.parameters import TRAINABLE_KEY, Trained
from holdall.formats.onnx.reader import OnnxModel
from holdall.formats.onnx.schema import TYPE_CODES, as_dict, pb, subgraphs
from holdall.formats.onnx.training import PREFIX
from holdall.ir.graph import Value
from holdall.ir.sizes import typical
from holdall.ir.types import ValueType
from holdall.ir.weights import Weights
from holdall.ops.builder import GraphBuilder


class Graft(NamedTuple):
    output: str
    replaced: str | None  # The features are what this matrix multiplies, or else `output` itself.
    pool: str | None  # The "mean" over positions or over "pixels", or "cls" for the first position.
    padding: tuple[str, int] | None  # A mean leaves out the positions where this input holds this number.
    weights: Weights  # A matrix of [classes, width], and a bias.


def grafted(source: OnnxModel, graft: Graft, name: str, logits: ValueType) -> OnnxModel | None:
    """A source whose only output is the new layer's. None, if the file's nodes do not show the old layer."""
    result = copy.copy(source)
    model = result._model = copy.deepcopy(source._model)
    del model.training_info[:]  # Any but our own would end in the old layer.
    modes, updates = {"": model.graph}, dict[str, str]()
    if source.training:
        result.training = model.training_info.add()
        result.training.CopyFrom(source.training)
        modes[PREFIX], updates = result.training.algorithm, as_dict(result.training.update_binding)
    features, needed = {}, set(updates)
    for prefix, graph in modes.items():
        if (found := _features(graph, prefix + graft.output, graft.replaced, source)) is None:
            return None
        features[prefix] = found
        needed |= _keep_only(graph, found, updates.values())
    _drop_initializers(model.graph, needed)
    unique, code = _namer(modes.values()), TYPE_CODES[logits.dtype]
    stored = {_initializer(model.graph, unique(each), x.type): each for each, x in graft.weights.items()}
    for prefix, graph in modes.items():
        if (renamed := unique(output := prefix + name)) != output:
            _rename(graph, output, renamed)
        head = _Head(graph, f"{prefix}head", unique, code)
        head.linear(head.pooled(renamed if features[prefix] == output else features[prefix], graft), stored, output)
        declare(graph.output.add(name=output), Value(output, logits))
    result.trained = {**source.trained, **{each: Trained(parameter, each) for each, parameter in stored.items()}}
    result.weights, result.outputs = {**source.weights, **graft.weights}, {name: logits.public()}
    return result


def _features(graph: pb.GraphProto, output: str, replaced: str | None, source: OnnxModel) -> str | None:
    if replaced is None:
        return output
    holders = {name for name, held in source.trained.items() if held.parameter == replaced} | {replaced}
    needed, features = _needed(graph.node, [output]), None
    for node in graph.node:
        if node.op_type in ("Transpose", "Identity", "Cast") and node.input[0] in holders:
            holders.update(node.output)
        elif node.op_type in ("MatMul", "Gemm") and node.input[1] in holders and node.output[0] in needed:
            is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
            features = None if is_transposed else node.input[0]
    return features


def _nested(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node.attribute):
            yield from _nested(graph.node)


def _needed(nodes: Sequence[pb.NodeProto], results: Iterable[str]) -> set[str]:
    needed = set(results)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(name for inner in _nested([node]) for name in (*inner.input, *inner.output) if name)
    return needed


def _drop(entries: MutableSequence[Any], is_unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(entries))):
        if is_unwanted(entries[index]):
            del entries[index]


def _keep_only(graph: pb.GraphProto, features: str, outputs: Collection[str]) -> set[str]:
    """Returns the names that these need."""
    needed = _needed(graph.node, [features, *outputs])
    _drop(graph.node, lambda node: needed.isdisjoint(node.output))
    _drop(graph.value_info, lambda each: each.name not in needed)
    _drop(graph.output, lambda each: each.name not in outputs)
    return needed


def _drop_initializers(graph: pb.GraphProto, needed: set[str]) -> None:
    unread = {tensor.name for tensor in graph.initializer} - needed
    for entries in (graph.input, graph.initializer):
        _drop(entries, lambda each: each.name in unread)


def _namer(graphs: Iterable[pb.GraphProto]) -> Callable[[str], str]:
    """Gives names that none of the graphs has."""
    unique, taken = GraphBuilder().unique, set[str]()
    for graph in graphs:
        taken.update(name for node in _nested(graph.node) for name in (node.name, *node.output))
        taken.update(each.name for each in (*graph.input, *graph.initializer))
    for name in taken:
        unique(name)
    return unique


def _initializer(graph: pb.GraphProto, name: str, held: ValueType) -> str:
    """Its numbers are attached when the model is saved."""
    tensor = graph.initializer.add(name=name, data_type=TYPE_CODES[held.dtype], dims=map(typical, held.shape))
    tensor.metadata_props.add(key=TRAINABLE_KEY, value="true")
    return name


def _rename(graph: pb.GraphProto, old: str, new: str) -> None:
    for names in (names for node in _nested(graph.node) for names in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]
    for info in graph.value_info:
        info.name = new if info.name == old else info.name


class _Head:
    """Its operators mean the same in every opset that Holdall reads."""

    def __init__(self, graph: pb.GraphProto, scope: str, unique: Callable[[str], str], float_code: int) -> None:
        self._graph, self._scope, self._unique, self._float_code = graph, scope, unique, float_code

    def node(self, op: str, *inputs: str, **settings: int | Sequence[int]) -> str:
        return add_node(self._graph, self._unique(f"{self._scope}/{op}"), op, inputs, settings).name

    def linear(self, x: str, weights: Iterable[str], output: str) -> None:
        matrix, bias = weights
        self.node("Add", self.node("MatMul", x, self.node("Transpose", matrix)), bias)
        self._graph.node[-1].output[0] = output

    def _constant(self, code: int, **numbers: Sequence[float]) -> str:
        name, [values] = self.node("Constant"), numbers.values()
        tensor = pb.TensorProto(data_type=code, dims=[len(values)], **numbers)  # type: ignore[arg-type]
        self._graph.node[-1].attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=tensor)
        return name

    def pooled(self, features: str, graft: Graft) -> str:
        x = self.node("Cast", features, to=self._float_code)
        if graft.pool is None:
            return x
        if graft.pool == "cls":
            first = self._constant(pb.TensorProto.INT64, int64_data=[0])
            return self.node("Flatten", self.node("Gather", x, first, axis=1))
        if graft.pool == "pixels" or graft.padding is None:
            channels_first = x if graft.pool == "pixels" else self.node("Transpose", x, perm=[0, 2, 1])
            return self.node("Flatten", self.node("GlobalAveragePool", channels_first))
        numbers = self.node("Cast", graft.padding[0], to=pb.TensorProto.INT64)
        is_padding = self.node("Equal", numbers, self._constant(pb.TensorProto.INT64, int64_data=[graft.padding[1]]))
        counted = self.node("Cast", self.node("Not", is_padding), to=self._float_code)
        row = self.node("Reshape", counted, self._constant(pb.TensorProto.INT64, int64_data=[0, 1, -1]))
        count = self.node("MatMul", row, self.node("Transpose", row, perm=[0, 2, 1]))
        one = self.node("Cast", self._constant(pb.TensorProto.FLOAT, float_data=[1]), to=self._float_code)
        return self.node("Flatten", self.node("Div", self.node("MatMul", row, x), self.node("Max", count, one)))
