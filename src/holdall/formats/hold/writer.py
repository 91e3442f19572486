"""Writes a graph and its weights as a .hold file, a chunk at a time."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from holdall.base.errors import InputError
from holdall.formats import hold
from holdall.formats.decomposition import lowered
from holdall.formats.hold import control
from holdall.formats.hold.descriptions import Stored, described_as, stored
from holdall.formats.hold.sizes import encoded_size
from holdall.formats.hold.vocabulary import CONSTANT, oldest_vocabulary
from holdall.io import safetensors
from holdall.io.atomic import atomic_write, require_room
from holdall.io.payloads import Payload
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import EncodedWeight
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.panels import Panels
from holdall.ir.sizes import is_measured, typical
from holdall.ir.weights import HeldWeight, Weight, Weights
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Constant
from holdall.ops.products import Matmul
from holdall.ops.views import Transpose

_LEAST_PANEL_BYTES = 64 << 10  # A smaller matrix is packed from the cache, in next to no time.


class HoldWriter:
    """Writes a .hold file with these tensors, in their order. Those that have `panels` are stored so."""

    def __init__(self, tensors: Weights, panels: Mapping[str, Panels], notes: Mapping[str, str]) -> None:
        self._tensors, self._panels = tensors, panels
        types = {key: panels[key].stored_type if key in panels else each.type for key, each in tensors.items()}
        stored_as = {key: (each.dtype, tuple(map(typical, each.shape))) for key, each in types.items()}
        self._header = safetensors.header_bytes(stored_as, notes, hold.PAGE_BYTES)
        if len(self._header) > safetensors.MAX_HEADER_BYTES:
            raise InputError("the graph and metadata pass the 100 MB that a .hold file has for them; name a .onnx file")

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused."""
        require_room(path, len(self._header) + sum(each.nbytes for each in self._tensors.values()))

    def write(self, path: str) -> None:
        self.check(path)
        with atomic_write(path) as file:
            file.write(self._header)
            for key, weight in self._tensors.items():
                file.write_runs(self._panels[key].runs(weight) if key in self._panels else Payload(weight).runs())


def hold_writer(
    graph: Graph, weights: Weights, metadata: Mapping[str, str], training: Graph | None = None
) -> HoldWriter:
    describer = _Describer()
    graphs = {hold.GRAPH_KEY: graph, **({hold.TRAINING_KEY: training} if training else {})}
    described = {key: _json(describer.described(each, weights)) for key, each in graphs.items()}
    # The format allows no padding, so the sizes that keep the next tensor best aligned go first.
    tensors = dict(sorted(describer.tensors.items(), key=lambda pair: -_alignment(pair[1].nbytes)))
    panels = describer.panels()
    layouts = {key: hold.PANEL_LAYOUTS[each.transposed] for key, each in panels.items()} | describer.blocks
    has_halves = any(safetensors.CODES[each.type.dtype] in safetensors.ENCODINGS for each in tensors.values())
    notes = {
        hold.FORMAT_KEY: _json(hold.FIRST_WITH_ENCODINGS if has_halves or describer.blocks else 1),
        **described,
        hold.LAYOUTS_KEY: _json(dict.fromkeys(tensors, hold.PLAIN_LAYOUT) | layouts),
        hold.METADATA_KEY: _json(dict(metadata)),
    }
    return HoldWriter(tensors, panels, notes)


def _json(note: Any) -> str:
    return json.dumps(note, separators=(",", ":"), default=int)


class _Describer:
    """Describes graphs as JSON, and gathers the tensors that they name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Weight] = {}
        self.blocks: dict[str, str] = {}  # The encoding of each tensor that holds blocks.
        self._weight_keys: dict[str, str] = {}
        self._readings: defaultdict[str, set[bool | None]] = defaultdict(set)
        self._unique = GraphBuilder().unique
        self._unique(safetensors.METADATA)

    def _tensor(self, name: str, weight: Weight) -> str:
        key = self._unique(name)
        if isinstance(weight, EncodedWeight) and weight.encoding in BLOCKS:
            self.blocks[key], weight = weight.encoding, weight.stored
        self.tensors[key] = safetensors.as_stored(weight)
        return key

    def described(self, graph: Graph, weights: Weights) -> dict[str, Any]:
        plain = lowered(graph, lambda *node: described_as(*node) is not None)
        graph = replace(plain, parameters={**graph.parameters, **plain.parameters})
        self._weight_keys |= {x: self._tensor(x, weights[x]) for x in graph.parameters if x not in self._weight_keys}
        readings = _readings(graph)
        for name, each in graph.parameters.items():
            self._readings[self._weight_keys[name]] |= {None} if name in graph.updates else readings[each.value]
        described = self._whole(graph)
        return {"vocabulary": oldest_vocabulary(node["op"] for node in described["nodes"]), **described}

    def _whole(self, graph: Graph) -> dict[str, Any]:
        parameters = [
            {"name": name, "tensor": self._weight_keys[name], "trainable": bool(each.trainable)}
            for name, each in graph.parameters.items()
        ]
        described, numbers = self._nodes_and_conditions(graph)
        return {
            "inputs": [
                {"name": name, "dtype": x.type.dtype.name, "shape": [*map(encoded_size, x.type.shape)]}
                for name, x in graph.inputs.items()
            ],
            "weights": parameters,
            **described,
            "outputs": {name: numbers[value] for name, value in graph.outputs.items()},
            "updates": {name: numbers[value] for name, value in graph.updates.items()},
        }

    def panels(self) -> dict[str, Panels]:
        """Chooses panels for the large matrices that only products read, as right factor and the same way round."""
        return {
            key: panels
            for key, readings in self._readings.items()
            if readings in ({False}, {True})
            and self.tensors[key].nbytes >= _LEAST_PANEL_BYTES
            and (panels := Panels.of(self.tensors[key].type, transposed=True in readings))
        }

    def _inner(self, graph: Graph) -> dict[str, Any]:
        described, numbers = self._nodes_and_conditions(graph)
        return {**described, "outputs": [numbers[value] for value in graph.outputs.values()]}

    def _nodes_and_conditions(self, graph: Graph) -> tuple[dict[str, Any], dict[Value, int]]:
        """Describes a graph's nodes and conditions, and returns that with the number of each value."""
        nodes = self._needed_nodes(graph)
        values = [*graph.inputs.values(), *(each.value for each in graph.parameters.values())]
        values += [value for _, node in nodes for value in node.outputs]
        numbers = {value: number for number, value in enumerate(values)}
        described: dict[str, Any] = {"conditions": []}
        for each in graph.assumptions:
            key = hold.MEASURED_CONDITIONS if is_measured(each.difference) else "conditions"
            described.setdefault(key, []).append([encoded_size(each.difference), each.relation])
        described["nodes"] = [
            {"name": name, "op": x.op, "inputs": [numbers[y] for y in x.inputs], **x.attributes} for name, x in nodes
        ]
        return described, numbers

    def _needed_nodes(self, graph: Graph) -> list[tuple[str, Stored]]:
        """Lists the nodes to store, without those that only make operands which the vocabulary leaves out."""
        needed: set[Value] = set(graph.results)
        nodes = []
        for node in reversed(graph.nodes):
            if not needed.isdisjoint(node.outputs) or node.primitive.measures:
                nodes.append((node.name, self._stored(node)))
                needed.update(nodes[-1][1].inputs)
        return nodes[::-1]

    def _stored(self, node: Node) -> Stored:
        if isinstance(node.primitive, Constant):
            key = self._tensor(node.name, HeldWeight(node.primitive.array))
            return Stored(CONSTANT, {"tensor": key}, (), node.outputs)
        return control.stored(node, self._inner) if node.primitive.ends_stage else stored(node)


def _readings(graph: Graph) -> defaultdict[Value, set[bool | None]]:
    """For each value: False if it is a product's right factor, True if its transpose is, and None for any other use."""
    readings: defaultdict[Value, set[bool | None]] = defaultdict(set, {value: {None} for value in graph.results})
    for node in reversed(graph.nodes):
        inner = [([*each.inputs.values()], _readings(each)) for each in node.primitive.graphs]
        for index, value in enumerate(node.inputs):
            match node.primitive:
                case Matmul(batch=0, terms=1) if index == 1:
                    readings[value].add(False)
                case Transpose(axes=(1, 0)):
                    readings[value].update(None if each is None else not each for each in readings[node.outputs[0]])
                case _ if inner and index > 0:
                    readings[value].update(*(found[inputs[index - 1]] for inputs, found in inner))
                case _:
                    readings[value].add(None)
    return readings


def _alignment(nbytes: int) -> int:
    return min(nbytes & -nbytes, hold.PAGE_BYTES)
