"""`Model`, and the two ways to get one: `load` and `capture`."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from holdall.base.errors import InputError
from holdall.formats.companions import Metadata, with_companions
from holdall.formats.locations import Location, locate_model
from holdall.io.atomic import refuse_replacing
from holdall.io.finite import require_finite_weights
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import Shape
from holdall.ir.types import Array, TensorType, ValueType, show_shapes
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile, Weights, open_model_file
from holdall.ops.builder import GraphBuilder
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.tensor import Operators, Tensor, TensorLike, as_shape, as_tensor, checked_dtype, constant
from holdall.runtime import Options, Session
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes

if TYPE_CHECKING:
    from holdall.formats.contract import Source, Writer
    from holdall.formats.onnx.source import OnnxSource


class _Arrays(Mapping[str, Array]):
    """A model's weights, each read or mapped only when it is asked for."""

    def __init__(self, model: Model) -> None:
        self._names, self._store = (model._optimized or model.graph).parameters, model._store

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._store[name].array()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Model:
    """A graph and the numbers of its weights. Get one from `load` or `capture`; it never changes."""

    def __init__(
        self,
        graph: Graph | Source,
        store: Weights,
        rebuild: Callable[[Mapping[str, Shape]], Graph] | None = None,
        source: OnnxSource | None = None,
        metadata: Mapping[str, str] | None = None,
        loaded_from: Iterable[OpenFile] = (),
        training: Callable[[Mapping[str, Shape] | None], Graph] | None = None,
    ) -> None:
        self._training = training
        self._graph, self._store, self._rebuild, self._source = graph, store, rebuild, source
        self._metadata, self._loaded_from = Metadata(metadata or {}), tuple(loaded_from)
        self._revision: str | None = None
        self._before_training: Weights = {}  # Of the weights that must be finite to be saved.

    @property
    def graph(self) -> Graph:
        """The nodes, inputs, weights and outputs. `print` shows it as text."""
        return self._graph if isinstance(self._graph, Graph) else self._graph.graph

    @property
    def _optimized(self) -> Graph | None:
        """From the model's file. It has the inputs, outputs and weights of `graph`, which takes time to build."""
        return None if isinstance(self._graph, Graph) else self._graph.optimized

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        """The type of each input, by name. A symbolic dimension is a string."""
        return dict(self._source.inputs) if self._source else _public_types((self._optimized or self.graph).inputs)

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        """The type of each output, by name."""
        return dict(self._source.outputs) if self._source else _public_types((self._optimized or self.graph).outputs)

    @property
    def weights(self) -> Mapping[str, Array]:
        """Each weight as a read-only array, by name."""
        return _Arrays(self)

    @property
    def metadata(self) -> Mapping[str, str]:
        """What the file says about the model, and the text of its config.json, tokenizer.json and the like."""
        return self._metadata

    def __call__(self, /, *args: Any, **named: TensorLike) -> dict[str, Tensor]:
        """Runs op by op on tensors, given in order, by name or as a dictionary, so that a tape can record it."""
        from holdall.eager.models import call_graph, checked_feed

        given = {**args[0], **named} if len(args) == 1 and isinstance(args[0], Mapping) else named
        if fed := self._defaults.keys() & given.keys():
            in_order = {} if given is not named else dict(zip(self.inputs, args, strict=False))
            return self._feeding(fed)({**in_order, **given})
        outputs = call_graph(self.graph, self._store, checked_feed(self.graph, args, named), self._graph_for)
        for file in self._files():
            file.require_unchanged()
        return outputs

    def with_graph(self, graph: Graph) -> Model:
        """A model that runs `graph` on this one's weights."""
        for name, parameter in graph.parameters.items():
            if name not in self._store or self._store[name].type != parameter.value.type:
                raise InputError(f"the graph needs a weight {parameter.value!r}, which this model does not have")
        return Model(graph, self._store, metadata=self._metadata)._trained_from(self._before_training)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .hold file, or the weights alone as .safetensors, if the name ends so, and otherwise ONNX.

        The file is whole or absent. Above 2 GB, the weights of an ONNX file go beside it, in `<path>.data`.

        Raises:
            DivergedError: Training has made a weight NaN or infinite.
        """
        writer = self._writer(path)
        trained = {name: weight for name, weight in self._store.items() if name in self._before_training}
        require_finite_weights(trained, self._before_training)
        writer.write(os.fspath(path))

    def _session(self, options: Options, like: Session | None = None, arena: Arena | None = None) -> Session:
        ready = self._optimized if options.rewriter is None else None
        graph = ready or self.graph
        return Session(graph, self._store, options, self._graph_for, is_optimized=bool(ready), like=like, arena=arena)

    @property
    def _defaults(self) -> Mapping[str, TensorType]:
        """The inputs that may be left out, since the model's ONNX file has an initializer for each."""
        return self._source.defaults if self._source and self._graph is self._source else {}

    def _feeding(self, names: Iterable[str]) -> Model:
        """The same model, with those of the names that are among its `_defaults` as inputs."""
        if not (self._source and (fed := self._defaults.keys() & names)):
            return self
        source = self._source.feeding(fed)
        return Model(source, {**source.weights, **self._store}, source.graph_for, source, self._metadata, self._files())

    def _check_save(self, path: str | os.PathLike[str]) -> None:
        """Raises what `save` would before it starts to write: for the name, the permission or the room."""
        self._writer(path).check(os.fspath(path))

    def _files(self) -> list[OpenFile]:
        """The file that the model was loaded from, and those that hold its weights."""
        weights = (weight.file for weight in self._store.values() if isinstance(weight, FileWeight))
        return list(dict.fromkeys([*self._loaded_from, *weights]))

    def _writer(self, path: str | os.PathLike[str]) -> Writer:
        refuse_replacing(os.fspath(path), self._files())
        name = os.fspath(path).lower()
        if name.endswith(".hold"):
            from holdall.formats.hold.writer import hold_writer

            training = self._for_training()
            return hold_writer(self.graph, training._store, self._metadata, training.graph if self._training else None)
        if name.endswith(".safetensors"):
            from holdall.formats.state import state_writer

            return state_writer({each: self._store[each] for each in self.weights}, self._metadata)
        if self._source:
            return self._source.rewritten(self._store, self._metadata)
        from holdall.formats.onnx.exporter import exported

        writer = exported(self.graph, self._store, self._metadata)
        if self._training:
            warnings.warn(
                f"{os.fspath(path)!r} gets the graph for running alone, so it would train without the model's dropout "
                "and batch statistics; to keep those, end the name in .hold",
                stacklevel=3,
            )
        return writer

    def _with_store(self, store: Weights) -> Model:
        """The same model with other numbers. Keys that name no parameter are ignored."""
        model = copy.copy(self)
        model._store = store
        return model

    def _trained_from(self, before: Weights) -> Model:
        """The same model, which `save` refuses if one of these weights has become NaN or infinite."""
        model = copy.copy(self)
        model._before_training = {**before, **self._before_training}
        return model

    def _for_training(self) -> Model:
        """The same weights under the graph that trains them: with dropout and batch statistics, if it has those."""
        graph = self._training(None) if self._training else self.graph.pruned()
        key = {name: HeldWeight(RANDOM_KEY.numpy()) for name in graph.parameters if name == RANDOM_KEY.name}
        model = self._with_store({**key, **self._store})
        model._graph, model._rebuild, model._training = graph, self._training or self._rebuild, None
        return model

    def _transformed(self, change: Callable[[Graph], Graph], added: Weights) -> Model:
        """With some more weights, and with `change` made to each of its graphs: at any shape, and for training."""
        model, rebuild, training = self._with_store({**self._store, **added}), self._rebuild, self._training
        model._graph = change(self.graph)
        model._rebuild = (lambda shapes: change(rebuild(shapes))) if rebuild else None
        model._training = (lambda shapes: change(training(shapes))) if training else None
        return model

    def _with_metadata(self, metadata: Metadata) -> Model:
        model = copy.copy(self)
        model._metadata = metadata
        return model

    def _graph_for(self, shapes: Shapes) -> Graph:
        """The graph with these input shapes and no symbolic size, for shapes that break `graph.assumptions`."""
        given = show_shapes(shapes)
        for name, declared in self.inputs.items():
            shape = shapes.get(name)
            if shape is None or len(shape) != len(declared.shape) or not all(map(_allows, declared.shape, shape)):
                raise InputError(f"input {name!r} must be {declared}, but the shapes are {given}")
        if all(value.type.shape == tuple(shapes[name]) for name, value in self.graph.inputs.items()):
            return self.graph
        if self._rebuild is None:
            raise InputError(f"this graph was built for other sizes than {given}; compile the model that it came from")
        try:
            graph = self._rebuild(shapes)
            for name, each in graph.parameters.items():
                if name not in self.graph.parameters or self.graph.parameters[name].value.type != each.value.type:
                    raise InputError(f"it would need a weight, {each.value!r}, that other shapes do not")
        except InputError as error:
            raise InputError(f"the model cannot run on {given}: {error}") from None
        return replace(graph, parameters={**self.graph.parameters, **graph.parameters})

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {each}" for name, each in types.items()) for types in (self.inputs, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs})>"


def _allows(declared: int | str, size: int) -> bool:
    return size >= 0 if isinstance(declared, str) else size == declared


def _public_types(values: Mapping[str, Value]) -> dict[str, TensorType]:
    return {name: value.type.public() for name, value in values.items()}


def load(path: str | os.PathLike[str]) -> Model:
    """Opens an ONNX or .hold file, told by content, or the one in a folder or under a hub name such as "owner/name".

    The weights stay on disk until something needs them, and the file is never written to.
    """
    from holdall.io.safetensors import is_safetensors

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load takes the path of a model file, but got a {type(path).__name__}")
    location = locate_model(path)
    file = open_model_file(location.path)
    if is_safetensors(file):
        from holdall.formats.hold.reader import HoldSource

        return _loaded(HoldSource(file), [file], location)
    from holdall.formats.onnx.source import OnnxSource

    source = OnnxSource(file.path)  # Last, since ONNX has no first bytes to be told by.
    return _loaded(source, source.file.files.values(), location, original=source)


def _loaded(source: Source, files: Iterable[OpenFile], location: Location, original: OnnxSource | None = None) -> Model:
    """`files` are never saved over. With an `original`, saving as ONNX keeps that file's own nodes."""
    metadata = with_companions(source.metadata, *location.folders)
    training = source.training_graph if source.training else None
    model = Model(source, source.weights, source.graph_for, original, metadata, files, training)
    model._revision = location.revision
    return model


def capture(fn: Callable[..., Any], *examples: TensorLike | TensorType) -> Model:
    """Records what `fn` does to arguments like the examples. The variables that it reads or assigns are the weights.

    An example is a tensor, an array, or a `TensorType`, whose dimensions may be names. The inputs are named after
    the parameters of `fn`, and the outputs after the keys of the dictionary that it returns, or else `output`
    (`output_0`, `output_1` and so on, for a sequence).
    """
    types = dict(zip(_argument_names(fn, len(examples)), map(_example_type, examples), strict=True))
    graph, arrays = _trace(fn, types)

    def rebuild(shapes: Mapping[str, Shape]) -> Graph:
        return _trace(fn, {name: ValueType(each.dtype, tuple(shapes[name])) for name, each in types.items()})[0]

    store = {name: HeldWeight(arrays[name]) for name in graph.parameters}
    trainable = {name: store[name] for name, each in graph.parameters.items() if each.trainable}
    return Model(graph, store, rebuild)._trained_from(trainable)


def _trace(fn: Callable[..., Any], types: Mapping[str, ValueType]) -> tuple[Graph, Mapping[str, Array]]:
    builder = GraphBuilder()
    with builder.active():
        outputs = _named_outputs(fn(*(builder.input(name, each) for name, each in types.items())))
    return builder.finish(outputs), builder.initial_weights


def _named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Mapping):
        return {str(name): as_tensor(each) for name, each in result.items()}
    if isinstance(result, list | tuple):
        return {f"output_{index}": as_tensor(each) for index, each in enumerate(result)}
    return {} if result is None else {"output": as_tensor(result)}


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        arguments = inspect.signature(fn).bind(*range(count)).arguments
    except TypeError as error:
        raise InputError(f"capture cannot call {fn!r} with {count} example(s): {error}") from None
    except ValueError:  # A built-in has no signature.
        arguments = {"input": tuple(range(count))}
    names = []
    for name, given in arguments.items():
        names += [f"{name}_{index}" for index in range(len(given))] if isinstance(given, tuple) else [name]
    return names


def _example_type(example: TensorLike | TensorType) -> ValueType:
    if isinstance(example, TensorType):
        if not all(isinstance(size, str) or (hasattr(size, "__index__") and size >= 0) for size in example.shape):
            raise InputError(f"a dimension is a name or a number from 0 on, but got {example}")
        return ValueType.of(TensorType(checked_dtype(example.dtype), example.shape))
    if isinstance(example, Operators | np.ndarray):
        return ValueType(checked_dtype(example.dtype), as_shape(example.shape))
    return constant(example).type
