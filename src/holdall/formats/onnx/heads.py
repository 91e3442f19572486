"""Puts a new output layer into an ONNX model, and leaves the rest of its nodes as they are."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple

from holdall.formats.onnx.exporter import add_node, declare
from holdall.formats.onnx.parameters import TRAINABLE_KEY, Trained
from holdall.formats.onnx.schema import TYPE_CODES, pb, subgraphs
from holdall.formats.onnx.source import OnnxSource
from holdall.ir.graph import Value
from holdall.ir.sizes import typical
from holdall.ir.types import ValueType
from holdall.ir.weights import Weights
from holdall.ops.builder import GraphBuilder


class Graft(NamedTuple):
    output: str
    replaced: str | None  # The features are what this matrix multiplies, or else `output` itself.
    pool: str | None  # The "mean" over positions or over "pixels", or "cls" for the first position.
    mask: str | None  # The input that says which positions count.
    weights: Weights  # A matrix of [classes, width], and a bias.


def grafted(source: OnnxSource, graft: Graft, name: str, logits: ValueType) -> OnnxSource | None:
    """A source whose only output is the new layer's. None, if the file's nodes do not show the old layer."""
    result = copy.copy(source)
    result._model = copy.deepcopy(source._model)
    graph, result.training = result._model.graph, None
    del result._model.training_info[:]  # Its nodes end in the old layer.
    features = graft.output if graft.replaced is None else _multiplied_by(graph, graft, source)
    if features is None:
        return None
    _keep_only(graph, features)
    head = _Head(graph, TYPE_CODES[logits.dtype])
    if (renamed := head.unique(name)) != name:
        _rename(graph, name, renamed)
        features = renamed if features == name else features
    stored = {head.initializer(each, weight.type): each for each, weight in graft.weights.items()}
    matrix, bias = stored
    product = head.node("MatMul", head.pooled(features, graft), head.node("Transpose", matrix))
    add_node(graph, head.unique("head/Add"), "Add", [product, bias], {}).output[0] = name
    declare(graph.output.add(name=name), Value(name, logits))
    result.trained = {**source.trained, **{each: Trained(parameter, each) for each, parameter in stored.items()}}
    result.weights, result.outputs = {**source.weights, **graft.weights}, {name: logits.public()}
    return result


def _multiplied_by(graph: pb.GraphProto, graft: Graft, source: OnnxSource) -> str | None:
    holders = {name for name, held in source.trained.items() if held.parameter == graft.replaced} | {graft.replaced}
    needed, features = _needed(graph.node, graft.output), None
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


def _needed(nodes: Sequence[pb.NodeProto], result: str) -> set[str]:
    needed = {result}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(name for inner in _nested([node]) for name in (*inner.input, *inner.output) if name)
    return needed


def _keep_only(graph: pb.GraphProto, result: str) -> None:
    def drop(entries: MutableSequence[Any], unwanted: Sequence[bool]) -> None:
        for index in reversed(range(len(entries))):
            if unwanted[index]:
                del entries[index]

    needed, stored = _needed(graph.node, result), {tensor.name for tensor in graph.initializer}
    drop(graph.node, [needed.isdisjoint(node.output) for node in graph.node])
    drop(graph.input, [each.name in stored and each.name not in needed for each in graph.input])
    for entries in (graph.initializer, graph.value_info):
        drop(entries, [each.name not in needed for each in entries])
    del graph.output[:]


def _rename(graph: pb.GraphProto, old: str, new: str) -> None:
    for names in (names for node in _nested(graph.node) for names in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]
    for info in graph.value_info:
        info.name = new if info.name == old else info.name


class _Head:
    """Its operators mean the same in every opset that Holdall reads."""

    def __init__(self, graph: pb.GraphProto, float_code: int) -> None:
        self._graph, self._float_code, self.unique = graph, float_code, GraphBuilder().unique
        values = (name for node in _nested(graph.node) for name in (node.name, *node.output))
        for name in {*values, *(each.name for each in (*graph.input, *graph.initializer))}:
            self.unique(name)

    def node(self, op: str, *inputs: str, **settings: int | Sequence[int]) -> str:
        return add_node(self._graph, self.unique(f"head/{op}"), op, inputs, settings).name

    def initializer(self, name: str, held: ValueType) -> str:
        """Its numbers are attached when the model is saved."""
        tensor = self._graph.initializer.add(name=self.unique(name), data_type=self._float_code)
        tensor.dims.extend(map(typical, held.shape))
        tensor.metadata_props.add(key=TRAINABLE_KEY, value="true")
        return str(tensor.name)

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
        if graft.pool == "pixels" or graft.mask is None:
            channels_first = x if graft.pool == "pixels" else self.node("Transpose", x, perm=[0, 2, 1])
            return self.node("Flatten", self.node("GlobalAveragePool", channels_first))
        counted = self.node("Cast", graft.mask, to=self._float_code)
        row = self.node("Reshape", counted, self._constant(pb.TensorProto.INT64, int64_data=[0, 1, -1]))
        count = self.node("MatMul", row, self.node("Transpose", row, perm=[0, 2, 1]))
        one = self.node("Cast", self._constant(pb.TensorProto.FLOAT, float_data=[1]), to=self._float_code)
        return self.node("Flatten", self.node("Div", self.node("MatMul", row, x), self.node("Max", count, one)))
