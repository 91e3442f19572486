"""An open .hold file. Nothing in it is trusted, and its weights stay on disk."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from holdall.base.errors import InputError, ModelError
from holdall.formats import hold
from holdall.formats.hold.graphs import DAMAGE, GraphReader, checked, conditions, text
from holdall.formats.hold.vocabulary import VOCABULARY_VERSION
from holdall.formats.source import Loaded, Source
from holdall.io import safetensors
from holdall.ir import sizes
from holdall.ir.blocks import BLOCK_BYTES, BLOCKS
from holdall.ir.encodings import EncodedWeight
from holdall.ir.graph import Graph
from holdall.ir.panels import Panels, PanelWeight
from holdall.ir.sizes import Shape
from holdall.ir.types import FLOAT32, ValueType
from holdall.ir.weights import HeldWeight, OpenFile, Weight
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.tensor import DTYPES


class HoldModel:
    """The model in a .hold file. Entries that it does not know, such as `holdall.optimized`, are passed over."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        with self._reading():
            notes, entries = safetensors.read_header(file)
            if hold.FORMAT_KEY not in notes:
                way_out = "name its folder if that has a config.json, or else export the model to ONNX"
                raise self._error(f"is a safetensors file with weights but no graph; {way_out}")
            self._format = json.loads(notes[hold.FORMAT_KEY])
            self._require_version("format", self._format, hold.FORMAT_VERSION)
            self._graph_text, self._training_text = notes[hold.GRAPH_KEY], notes.get(hold.TRAINING_KEY, "")
            layouts = json.loads(notes[hold.LAYOUTS_KEY])
            tensors = {key: self._tensor(key, entry, layouts[key]) for key, entry in entries.items()}
            self.metadata = {key: text(each) for key, each in json.loads(notes[hold.METADATA_KEY]).items()}
            self._reader, described = GraphReader(tensors), self._described(self._graph_text)
            self.weights = {each["name"]: tensors[each["tensor"]] for each in described["weights"]}
            self.graph = self._reader.symbolic(described)

    def loaded(self) -> Loaded:
        source = Source(self.graph, self.graph_for, self.training_graph if self._training_text else None, (self.file,))
        return Loaded(source, self.weights, self.metadata)

    def graph_for(self, shapes: Mapping[str, Shape]) -> Graph:
        """Builds the graph with its sizes bound, as an empty batch needs them."""
        return self._bound(json.loads(self._graph_text), shapes)

    def training_graph(self, shapes: Mapping[str, Shape] | None = None) -> Graph:
        """Builds the graph that trains. Without `shapes`, it takes the inputs that `graph` does."""
        declared = {name: value.type.shape for name, value in self.graph.inputs.items()}
        with self._reading():
            described = self._described(self._training_text)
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
        for condition in conditions(described, {name: sizes.symbol(name) for name in bindings}):
            if not condition.holds({name: sizes.typical(size) for name, size in bindings.items()}):
                raise InputError(f"the file was written for sizes where {condition}")
        return self._reader.built(described, bindings)

    def _described(self, note: str) -> Any:
        described = json.loads(note)
        self._require_version("operator vocabulary", described["vocabulary"], VOCABULARY_VERSION)
        return described

    def _error(self, problem: str) -> ModelError:
        return ModelError(f"{self.file.path!r} {problem}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise self._error(f"is damaged: its header lacks {str(error)[:200]}; make or copy it again") from error
        except DAMAGE as error:
            reason = ascii(str(error))[1:-1][:300]
            raise self._error(f"is damaged ({reason}); make or copy it again") from error

    def _require_version(self, what: str, version: Any, newest: int) -> None:
        if type(version) is not int or version < 1:
            raise ValueError(f"its {what} has no version")
        if version > newest:
            raise self._error(f"has {what} {version}, and this Holdall reads up to {newest}; upgrade Holdall")

    def _tensor(self, key: str, entry: safetensors.Entry, layout: Any) -> Weight:
        if layout not in (hold.PLAIN_LAYOUT, *hold.PANEL_LAYOUTS, *BLOCKS):
            raise self._error(f"stores {key!r} in the layout {layout!r}, which is unknown here; upgrade Holdall")
        is_half = entry.code in safetensors.ENCODINGS and self._format >= hold.FIRST_WITH_ENCODINGS
        if entry.dtype is None or not (is_half or entry.dtype in DTYPES):
            raise self._error(f"stores {key!r} as {entry.code!r}, which Holdall does not support")
        value_type = checked(ValueType(entry.dtype, entry.shape))
        if layout in BLOCKS:
            has_rows = entry.dtype == BLOCK_BYTES and len(entry.shape) > 0 and value_type.nbytes != 0
            if not has_rows or entry.shape[-1] % BLOCKS[layout].nbytes:
                raise ValueError(f"{key!r} is {value_type}, which is no rows of whole {layout!r} blocks")
            return EncodedWeight(safetensors.weight_at(self.file, entry), layout)
        if layout != hold.PLAIN_LAYOUT:
            if (panels := Panels.stored_as(value_type, bool(hold.PANEL_LAYOUTS.index(layout)))) is None:
                raise ValueError(f"{key!r} is {value_type}, which no tensor in the layout {layout!r} can be")
            return PanelWeight(self.file, entry.offset, panels)
        if value_type.nbytes == 0:
            return HeldWeight(np.empty(entry.shape, FLOAT32 if is_half else entry.dtype))
        return safetensors.weight_at(self.file, entry)
