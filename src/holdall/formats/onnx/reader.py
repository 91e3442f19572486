"""A loaded ONNX model: the graph that it gives for symbolic sizes, and for bound ones."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from holdall import _native
from holdall.base.errors import InputError
from holdall.formats.onnx.compressed import as_initializer
from holdall.formats.onnx.factors import fold_transposes, unfold_transposes, unmark
from holdall.formats.onnx.file import OnnxFile
from holdall.formats.onnx.hoisting import hoist_weights
from holdall.formats.onnx.importer import Importer, Inputs
from holdall.formats.onnx.parameters import TRAINABLE_KEY, Trained, find_parameters, tied_names
from holdall.formats.onnx.schema import TRANSPOSE_KEY, Undecided, Unsupported, as_dict, dtype_of, pb, tensors
from holdall.formats.onnx.training import drop_stale_training, in_training_mode, training_info, with_updates
from holdall.formats.onnx.writer import ModelWriter
from holdall.formats.source import Head, Loaded, Source
from holdall.io.payloads import Payload
from holdall.ir.graph import Graph
from holdall.ir.sizes import TYPICAL_SIZE, Assumption, Dim, Shape, Size, symbol, symbol_name
from holdall.ir.types import Array, TensorType, ValueType
from holdall.ir.weights import Weight, Weights

_TRIAL_SIZES = (TYPICAL_SIZE, 224, 256, 384, 512, 1024, 32, 8, 2, 1)
_FIRST_WITH_DEFAULTS = 4  # In older versions of the format, every initializer had to be listed as an input.
_MOST_SPENT_NODES = 30_000  # After imports that expand by so many, no other sizes are tried.


class OnnxModel:
    """An ONNX model, imported. It is the `Original` of its source.

    `graph` serves every shape that keeps its assumptions, and `graph_for` the rest.

    Where the nodes need a number for a symbolic size, `graph` assumes the first trial size that works. If none
    does, but others might, each run builds the graph for its own sizes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.file = OnnxFile(path)
        self._model = self.file.parse()
        unfold_transposes(self._model)
        drop_stale_training(self._model)
        hoist_weights(self._model.graph)
        self.trained, self._copies, self.buffers = find_parameters(self.file, self._model)
        self.metadata: Mapping[str, str] = as_dict(self._model.metadata_props)
        self.training = training_info(self._model)
        self._open(fed=())

    def _open(self, fed: Collection[str]) -> None:
        """Imports the graph. The initializers in `fed` are inputs of it."""
        stored = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self.weights: dict[str, Weight] = {}
        self._declared: dict[str, ValueType | Unsupported] = {}
        self.defaults: dict[str, TensorType] = {}  # The inputs that an initializer stands in for unless they are fed.
        for port in self._model.graph.input:
            declared = _input_type(port, stored.get(port.name))
            if port.name not in stored or port.name in fed:
                self._declared[port.name] = declared
            elif self._model.ir_version >= _FIRST_WITH_DEFAULTS and isinstance(declared, ValueType):
                self.defaults[port.name] = _as_declared(declared.public(), port)
        self._aliases = {name: original for name, original in self._copies.items() if original in fed}
        self._types = {name: each for name, each in self._declared.items() if isinstance(each, ValueType)}
        self._required: dict[str, int] = {}  # The named sizes that an import has found to allow only one number.
        self._spent_nodes = 0  # By all imports, beyond what the length of the file accounts for.
        try:
            self.graph, pinned = self._unified(), False
        except InputError as error:
            self.graph, pinned = self._pinned(error), True
        self.inputs: Mapping[str, TensorType] = {
            value.name: _as_declared(self.graph.inputs[value.name].type.public(), value)
            for value in self._model.graph.input
            if value.name in self.graph.inputs
        }
        self.outputs: Mapping[str, TensorType] = {
            value.name: _as_declared(_output_type(value, self.graph.outputs[value.name].type, pinned), value)
            for value in self._model.graph.output
        }

    def loaded(self) -> Loaded:
        training, files = self.training_graph if self.training else None, tuple(self.file.files.values())
        source = Source(self.graph, self.graph_for, training, files, defaults=self.defaults, original=self)
        return Loaded(source, self.weights, self.metadata)

    def feeding(self, names: Collection[str]) -> Loaded:
        fed = copy.copy(self)
        fed._open(fed={*names, *self._declared})
        loaded = fed.loaded()
        return loaded._replace(source=replace(loaded.source, training=None))

    def with_head(self, head: Head) -> OnnxModel | None:
        from holdall.formats.onnx.heads import splice_head  # It imports the exporter, which running does not need.

        headed = copy.copy(self)
        headed._model = copy.deepcopy(self._model)
        if (added := splice_head(headed._model, self.trained, head)) is None:
            return None
        headed.training = training_info(headed._model)
        headed.outputs = dict.fromkeys(head.graph.outputs, head.type.public())
        headed.trained, headed.weights = {**self.trained, **added}, {**self.weights, **head.weights}
        return headed

    def header(self) -> tuple[str, str, str, str, str, int]:
        model, graph = self._model, self._model.graph
        return model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, model.model_version

    def tied_names(self) -> dict[str, list[str]]:
        return tied_names(self._model.graph, self.trained)

    def graph_for(self, shapes: Mapping[str, Shape], fixed: Mapping[str, Array] | None = None) -> Graph:
        inputs: Inputs = {**self._typed(shapes), **(fixed or {}), **self._aliases}
        return Importer(self.file, self._model, self.trained, numbers={}).build(inputs, {})

    def training_graph(self, shapes: Mapping[str, Shape] | None = None) -> Graph:
        """Builds the graph that trains. Without `shapes`, it takes the inputs that `graph` does."""
        assert self.training
        importer = Importer(self.file, in_training_mode(self._model, self.training), self.trained)
        graph = importer.build(self._typed(shapes), {}) if shapes else importer.build(self._declared, self._assumed)
        try:
            return with_updates(graph, self.training, self.graph)
        except KeyError as error:
            raise self.file.error(f"is damaged: its training graph does not fit {error}") from None

    def _typed(self, shapes: Mapping[str, Shape]) -> dict[str, ValueType]:
        return {name: ValueType(each.dtype, tuple(shapes[name])) for name, each in self._types.items()}

    def writer(self, store: Weights, metadata: Mapping[str, str]) -> ModelWriter:
        model = pb.ModelProto()
        model.CopyFrom(self._model)
        del model.metadata_props[:]
        for key, value in metadata.items():
            model.metadata_props.add(key=key, value=value)
        writer = ModelWriter(model, self.file.files.values())
        for tensor in tensors(model):
            if tensor.data_location == pb.TensorProto.EXTERNAL or TRANSPOSE_KEY in as_dict(tensor.metadata_props):
                writer.attach(tensor, Payload(self.file.weight(tensor)))
        for tensor in model.graph.initializer:
            holds = self.trained.get(tensor.name) or Trained(tensor.name, tensor.name)
            if holds.parameter in self.weights:
                writer.attach(tensor, Payload(as_initializer(store[holds.parameter], tensor), holds.transposed))
            unmark(tensor)
        return fold_transposes(writer)

    def _import(self, assumed: Mapping[str, Dim], defer: bool = False) -> Graph:
        """The graph for inputs whose named sizes are what `assumed` says."""
        importer = Importer(self.file, self._model, self.trained)
        self._assumed = {name: _with_sizes(x, assumed) for name, x in self._types.items()}
        try:
            graph = importer.build({**self._declared, **self._aliases}, self._assumed, defer)
        finally:
            self._required = dict(filter(None, map(_solved, importer.builder.assumptions))) | self._required
            self._spent_nodes += max(importer.folder.counter.excess, 0)
        # What is marked as a weight stays one, though only training reads it, or nothing does.
        marked = {x.name for x in self._model.graph.initializer if TRAINABLE_KEY in as_dict(x.metadata_props)}
        marked -= self._declared.keys()
        kept = {
            name: x for name, x in importer.builder.parameters.items() if name in marked or name in graph.parameters
        }
        graph = replace(graph, parameters=kept)
        self.weights = {name: importer.weights[name] for name in graph.parameters}
        return graph

    def _unified(self) -> Graph:
        """Imports again, under one name, for as long as two named sizes have to be equal."""
        names = _names(self._types)
        groups = {name: name for name in names}
        while True:
            graph, before = self._import({name: symbol(group) for name, group in groups.items()}), groups
            for assumption in graph.assumptions:
                if assumption.relation == "==" and (pair := _equated(assumption.difference)) and {*pair} <= {*names}:
                    kept, dropped = sorted((groups[name] for name in pair), key=names.index)
                    groups = {name: kept if group == dropped else group for name, group in groups.items()}
            if groups == before or self._spent_nodes > _MOST_SPENT_NODES:
                return graph

    def _pinned(self, symbolic_error: InputError) -> Graph:
        for trial in itertools.chain(self._trials(), self._informed_trials()):
            if self._spent_nodes > _MOST_SPENT_NODES:
                break
            with contextlib.suppress(InputError):
                return self._import(trial)
        if isinstance(symbolic_error, Undecided) and _names(self._types):
            return self._import({}, defer=True)
        raise self.file.error(f"cannot be used: {symbolic_error}")

    def _informed_trials(self) -> Iterator[dict[str, Dim]]:
        """Yields trials with the sizes that allow only one number. Each of those may bring another to light."""
        required: dict[str, Dim] = {}
        while required != self._required:
            required = {**self._required}
            yield required
        if required and set(_names(self._types)) - required.keys():
            yield from (trial | required for trial in self._trials())

    def _trials(self) -> Iterator[dict[str, Dim]]:
        """Sizes to assume, keeping the batch symbolic if that can be done."""
        names = _names(self._types)
        batches = {symbol_name(each.shape[0]) for each in self._types.values() if each.shape}
        if set(names) - batches:
            for size in _TRIAL_SIZES:
                yield {name: size for name in names if name not in batches}
        for size in _TRIAL_SIZES if set(names) - batches else ():
            yield {name: 1 if name in batches else size for name in names}
        for size in _TRIAL_SIZES if names else ():
            yield dict.fromkeys(names, size)


def _names(types: Mapping[str, ValueType]) -> list[str]:
    return list(dict.fromkeys(name for each in types.values() for size in each.shape if (name := symbol_name(size))))


def _with_sizes(value_type: ValueType, sizes: Mapping[str, Dim]) -> Shape:
    return tuple(sizes.get(symbol_name(size) or "", size) for size in value_type.shape)


def _equated(difference: Dim) -> tuple[str, str] | None:
    """The two names, if `difference` is zero exactly when they are equal, as `k*c*(a - b)` is."""
    if not isinstance(difference, Size) or len(difference.terms) != 2 or sum(difference.terms.values()) != 0:
        return None
    left, right = map(Counter, difference.terms)
    match list((left - right).elements()), list((right - left).elements()):
        case [str(first)], [str(second)]:
            return first, second
    return None


def _solved(assumption: Assumption) -> tuple[str, int] | None:
    """The name and its number, if the assumption is of the form `k*name == c`."""
    if assumption.relation != "==" or not isinstance(assumption.difference, Size):
        return None
    match sorted(assumption.difference.terms.items(), key=lambda term: len(term[0])):
        case [((), constant), ((str(name),), factor)] if constant % factor == 0 and constant // factor < 0:
            return name, -constant // factor
    return None


def _input_type(value: pb.ValueInfoProto, default: pb.TensorProto | None) -> ValueType | Unsupported:
    declared = value.type.tensor_type
    if default is not None and not declared.HasField("shape"):
        shape_of_rank = pb.TensorShapeProto(dim=[pb.TensorShapeProto.Dimension() for _ in default.dims])
        declared = pb.TypeProto.Tensor(elem_type=default.data_type, shape=shape_of_rank)
    if not declared.HasField("shape") or len(declared.shape.dim) > _native.MAX_RANK:
        return Unsupported(f"input {value.name!r}, which is no tensor of a stated rank up to {_native.MAX_RANK}")
    shape = [_declared_size(size, f"{value.name}_{axis}") for axis, size in enumerate(declared.shape.dim)]
    try:
        return ValueType.of(TensorType(dtype_of(declared.elem_type), tuple(shape)))
    except Unsupported as error:
        return error


def _declared_size(size: pb.TensorShapeProto.Dimension, unnamed: int | str) -> int | str:
    if size.HasField("dim_value") and size.dim_value >= 0:
        return size.dim_value
    return unnamed if size.dim_param in ("", "?") else str(size.dim_param)


def _as_declared(built: TensorType, value: pb.ValueInfoProto) -> TensorType:
    """Gives a type float16 where the file declares that, although the graph computes in float32."""
    is_half = value.type.tensor_type.elem_type == pb.TensorProto.FLOAT16 and built.dtype == np.float32
    return built._replace(dtype=np.dtype("float16")) if is_half else built


def _output_type(value: pb.ValueInfoProto, built: ValueType, pinned: bool) -> TensorType:
    """The file's names for the sizes that vary, and numbers for those that do not."""
    declared, (dtype, shape) = value.type.tensor_type.shape.dim, built.public()
    if len(declared) != len(shape):
        return built.public()
    return TensorType(
        dtype,
        tuple(
            size if not named.dim_param or (isinstance(size, int) and not pinned) else _declared_size(named, size)
            for named, size in zip(declared, shape, strict=True)
        ),
    )
