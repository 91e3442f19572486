"""Puts a new output layer into an ONNX model, and leaves the rest of its nodes as they are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from holdall.formats.decomposition import lowered
from holdall.formats.onnx.exporter import Exporter, Setting, declare
from holdall.formats.onnx.parameters import TRAINABLE_KEY, Trained
from holdall.formats.onnx.schema import TYPE_CODES, as_dict, pb
from holdall.formats.onnx.standard import OLDEST_OPSET, standard_opset
from holdall.formats.onnx.structure import drop, namer, nested_nodes
from holdall.formats.onnx.training import PREFIX, training_info
from holdall.formats.onnx.writer import ModelWriter
from holdall.formats.source import Head
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import typical
from holdall.ir.types import Array, ValueType

# For the operators of a head that have changed: the opset before which these operands were attributes.
_WERE_ATTRIBUTES = {"ReduceSum": (13, ["axes"]), "Unsqueeze": (13, ["axes"]), "Slice": (10, ["starts", "ends", "axes"])}


def splice_head(model: pb.ModelProto, trained: Mapping[str, Trained], head: Head) -> dict[str, Trained] | None:
    """Edits a model to end in the head, both as it runs and as it trains, and returns the new initializers.

    It gives None, and leaves the model unusable, if the nodes do not show the old layer.
    """
    training = training_info(model)
    drop(model.training_info, lambda each: each != training)  # Any but our own would end in the old layer.
    modes = {"": model.graph} | ({PREFIX: training.algorithm} if training else {})
    updates = as_dict(training.update_binding) if training else {}
    features, needed = {}, set(updates)
    for prefix, graph in modes.items():
        if (found := _features(graph, prefix + head.old_output, head.old_matrix, trained)) is None:
            return None
        features[prefix] = found
        needed |= _keep_only(graph, found, updates.values())
    _drop_initializers(model.graph, needed)
    unique, [name] = namer(modes.values()), head.graph.outputs
    stored = {each: _initializer(model.graph, unique(each), x.type) for each, x in head.weights.items()}
    for prefix, graph in modes.items():
        if (renamed := unique(output := prefix + name)) != output:
            _rename(graph, output, renamed)
        source = renamed if features[prefix] == output else features[prefix]
        _HeadExporter(model, graph, prefix, unique).add_head(lowered(head.graph), source, stored, output)
        _keep_only(graph, output, updates.values())
        declare(graph.output.add(name=output), Value(output, head.type))
    return {each: Trained(parameter, each) for parameter, each in stored.items()}


class _HeadExporter(Exporter):
    """Exports into a graph of an existing model, in that model's opset."""

    def __init__(self, model: pb.ModelProto, target: pb.GraphProto, prefix: str, unique: Callable[[str], str]) -> None:
        super().__init__(ModelWriter(model))
        self.target, self.unique = target, lambda name: unique(prefix + name)
        self._opset = standard_opset(model.opset_import, OLDEST_OPSET)
        self._constants: dict[str, Array] = {}

    def add_head(self, graph: Graph, features: str, stored: Mapping[str, str], output: str) -> None:
        self.label = "head/input"
        for name, value in zip([features, *[*graph.inputs][1:]], graph.inputs.values(), strict=True):
            self.names[value] = self.cast(name, value.type.dtype)  # The file may compute in float16.
        self.names |= {each.value: stored[name] for name, each in graph.parameters.items()}
        self.note_axes(graph.inputs.values())
        self.add_nodes(graph)
        [logits] = graph.outputs.values()
        _rename(self.target, self.names[logits], output)

    def constant(self, array: Array) -> str:
        name = self.node("Constant")
        tensor = pb.TensorProto(data_type=TYPE_CODES[array.dtype], dims=array.shape, raw_data=array.tobytes())
        self.target.node[-1].attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=tensor)
        self._constants[name] = array
        return name

    def node(self, op: str, *inputs: str, **settings: Setting) -> str:
        if op == "Max" and self._opset < 8:  # It did not broadcast yet. This is exact for the counts that it meets.
            return self.node("Add", self.node("Relu", self.node("Sub", *inputs)), inputs[1])
        since, keys = _WERE_ATTRIBUTES.get(op, (0, []))
        if self._opset < since:
            settings |= {key: self._constants[x].tolist() for key, x in zip(keys, inputs[1:], strict=False)}
            inputs = inputs[:1]
        settings.pop("allowzero", None)  # Older opsets lack it, and a head's sizes keep their places.
        return super().node(op, *inputs, **settings)


def _features(graph: pb.GraphProto, output: str, replaced: str | None, trained: Mapping[str, Trained]) -> str | None:
    """Finds the name of what the `replaced` matrix multiplies on the way to `output`."""
    if replaced is None:
        return output
    holders = {name for name, held in trained.items() if held.parameter == replaced} | {replaced}
    needed, features = _needed(graph.node, [output]), None
    for node in graph.node:
        if node.op_type in ("Transpose", "Identity", "Cast") and node.input[0] in holders:
            holders.update(node.output)
        elif node.op_type in ("MatMul", "Gemm") and node.input[1] in holders and node.output[0] in needed:
            is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
            features = None if is_transposed else node.input[0]
    return features


def _needed(nodes: Sequence[pb.NodeProto], results: Iterable[str]) -> set[str]:
    needed = set(results)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(name for inner in nested_nodes([node]) for name in (*inner.input, *inner.output) if name)
    return needed


def _keep_only(graph: pb.GraphProto, features: str, outputs: Collection[str]) -> set[str]:
    """Drops all that neither `features` nor `outputs` need, and returns the names that they do."""
    needed = _needed(graph.node, [features, *outputs])
    drop(graph.node, lambda node: needed.isdisjoint(node.output))
    drop(graph.value_info, lambda each: each.name not in needed)
    drop(graph.output, lambda each: each.name not in outputs)
    return needed


def _drop_initializers(graph: pb.GraphProto, needed: set[str]) -> None:
    unread = {tensor.name for tensor in graph.initializer} - needed
    for entries in (graph.input, graph.initializer):
        drop(entries, lambda each: each.name in unread)


def _initializer(graph: pb.GraphProto, name: str, held: ValueType) -> str:
    """Adds a trainable initializer, whose numbers are attached when the model is saved."""
    tensor = graph.initializer.add(name=name, data_type=TYPE_CODES[held.dtype], dims=map(typical, held.shape))
    tensor.metadata_props.add(key=TRAINABLE_KEY, value="true")
    return name


def _rename(graph: pb.GraphProto, old: str, new: str) -> None:
    for names in (names for node in nested_nodes(graph.node) for names in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]
    for info in graph.value_info:
        info.name = new if info.name == old else info.name
