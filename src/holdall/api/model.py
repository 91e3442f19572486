"""`Model`, the two ways to get one, `load` and `capture`, and what the rest of the package does with one."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from holdall.base.errors import InputError
from holdall.formats.dispatch import family_of, locate_model, model_writer, names_file, read_model
from holdall.formats.gguf import names_gguf, require_quantize
from holdall.formats.locations import HubName, Location, hub_name
from holdall.formats.merging import Adapter, adapted_among, taken_apart
from holdall.formats.metadata import Entry, Metadata
from holdall.formats.peft import ADAPTER_FILES
from holdall.formats.source import Origin, Source, Writer
from holdall.formats.transformers.companions import with_companions
from holdall.io.atomic import refuse_replacing
from holdall.io.finite import require_finite_weights
from holdall.ir.encodings import stored_form
from holdall.ir.graph import Graph
from holdall.ir.sizes import Shape
from holdall.ir.types import Array, TensorType, ValueType, show_shapes
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile, Weights
from holdall.ops.builder import GraphBuilder
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.tensor import Operators, Tensor, TensorLike, as_shape, as_tensor, checked_dtype, constant
from holdall.rewrite.adapters import adaptable, adapted
from holdall.runtime import Options, Session
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes

if TYPE_CHECKING:
    from holdall.formats.gguf.adapters import GgufAdapter, GgufAdapterWriter
    from holdall.formats.gguf.writer import GgufWriter
    from holdall.formats.peft.reader import PeftAdapter
    from holdall.formats.transformers.writer import TransformersWriter
    from holdall.io.folders import FolderWriter


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A graph and the numbers of its weights. Get one from `load` or `capture`; it never changes.

    Attributes:
        source: For Holdall's own use: the model's graphs, and the files that they came from.
        store: For Holdall's own use: where the numbers of each weight are. `weights` gives them as arrays.
        metadata: What the file says about the model, and the text of its config.json, tokenizer.json and the like.
        adapter: For Holdall's own use: what is known of the model's adapter, if it has one that is not merged.
        origin: For Holdall's own use: the name and revision of a model that came as safetensors.
    """

    source: Source
    store: Weights
    metadata: Metadata = field(default_factory=lambda: Metadata({}))
    adapter: Adapter | None = None
    origin: Origin | None = None
    _before_training: Weights = field(default_factory=dict)  # The earlier numbers of weights that must stay finite.

    @property
    def graph(self) -> Graph:
        """The nodes, inputs, weights and outputs. `print` shows it as text."""
        return self.source.graph

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        """The type of each input, by name. A symbolic dimension is a string."""
        return self.source.inputs

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        """The type of each output, by name."""
        return self.source.outputs

    @property
    def weights(self) -> Mapping[str, Array]:
        """Each weight as a read-only array, by name, with any adapter merged in."""
        return _Arrays(self.graph.parameters, self.store)

    def __call__(self, /, *args: Any, **named: TensorLike) -> dict[str, Tensor]:
        """Runs op by op on tensors, given in order, by name or as a dictionary, so that a tape can record it."""
        from holdall.eager.models import call_graph, checked_feed

        given = {**args[0], **named} if len(args) == 1 and isinstance(args[0], Mapping) else named
        in_order = {} if given is not named else dict(zip(self.inputs, args, strict=False))
        if (fed := feeding(self, [*in_order, *given])) is not self and fed.inputs.keys() != self.inputs.keys():
            return fed({**in_order, **given})
        run = unmerged(self)
        outputs = call_graph(run.graph, run.store, checked_feed(run.graph, args, named), partial(bound_graph, run))
        for file in files_of(self):
            file.require_unchanged()
        return outputs

    def with_graph(self, graph: Graph) -> Model:
        """A model that runs `graph` on this one's weights."""
        for name, parameter in graph.parameters.items():
            if name not in self.store or self.store[name].type != parameter.value.type:
                raise InputError(f"the graph needs a weight {parameter.value!r}, which this model does not have")
        return replace(self, source=Source(graph), origin=None)

    def save(self, path: str | os.PathLike[str], *, merge: bool | None = None, quantize: str | None = None) -> None:
        """Writes a .hold, .onnx or .gguf file, or the weights alone as .safetensors, if the name ends so.

        Any other name is a folder for a model that came as safetensors or GGUF, and otherwise ONNX. What is written is
        whole or absent. Above 2 GB, the weights of an ONNX file go beside it, in `<path>.data`.

        Args:
            merge: Whether a folder or a GGUF file gets the whole model, or its adapter alone. By default an adapter
                that has just been trained is written alone, and one that `load` has opened is merged.
            quantize: For GGUF: "f16", "bf16", "q8_0", "q4_0" or "q4_k_m". By default each weight keeps its type, or
                gets a wider one if that would lose much of its training.

        Raises:
            DivergedError: Training has made a weight NaN or infinite.
        """
        name, model = os.fspath(path), self if merge is None else to_be_merged(self, merge)
        if merge is not None and not merge and not _saves_adapter(model, name):
            raise InputError(
                "merge=False writes the adapter of a model that came as safetensors or GGUF to a folder or a .gguf "
                f"file, but {name!r} would get a whole model; leave it out"
            )
        writer = writer_for(model, name, quantize)
        trained = {each: weight for each, weight in self.store.items() if each in self._before_training}
        if _saves_adapter(model, name):  # That spares reading all of the base.
            adapted = adapted_among(trained)
            trained = {each: trained[each] for each in trained if each not in adapted} | taken_apart(adapted)[1]
        require_finite_weights(trained, self._before_training)
        write_model(writer, name)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {each}" for name, each in types.items()) for types in (self.inputs, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs})>"


class _Arrays(Mapping[str, Array]):
    """A model's weights, each read or mapped only when it is asked for."""

    def __init__(self, names: Collection[str], store: Weights) -> None:
        self._names, self._store = names, store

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


def compile_session(model: Model, options: Options, like: Session | None = None, arena: Arena | None = None) -> Session:
    """Compiles a model into a session. `like` and `arena` are as for `Session`."""
    model = unmerged(model)
    return Session(model.graph, model.store, options, partial(bound_graph, model), like=like, arena=arena)


def unmerged(model: Model) -> Model:
    """The model as it is run: with each adapter as nodes beside its layer, whose weight stays where it lies."""
    weights = adapted_among(model.store)
    layers = adaptable(model.graph) if weights else {}
    if not (weights := {name: each for name, each in weights.items() if name in layers}):
        return model
    adapters, factors = taken_apart(weights)
    bases = {name: each.base for name, each in weights.items()}
    return transformed(model, partial(adapted, adapters=adapters, factors=factors), bases | factors)


def files_of(model: Model) -> list[OpenFile]:
    """The files that a model was loaded from, and those that hold its weights."""
    weights = (weight.file for weight in map(stored_form, model.store.values()) if isinstance(weight, FileWeight))
    return list(dict.fromkeys([*model.source.files, *weights]))


def check_save(model: Model, path: str | os.PathLike[str]) -> None:
    """Raises what `save` would before it starts to write: for the name, the permission or the room."""
    writer_for(model, os.fspath(path)).check(os.fspath(path))


def saves_folder(model: Model, path: str) -> bool:
    """Whether saving a model under this name makes a folder."""
    return model.origin is not None and not names_file(path)


def _saves_adapter(model: Model, path: str) -> bool:
    may_be_alone = saves_folder(model, path) or names_gguf(path)
    return may_be_alone and model.adapter is not None and model.adapter.is_saved_alone


def to_be_merged(model: Model, merge: bool) -> Model:
    """The same model, whose folder or GGUF file gets the whole of it or its adapter alone."""
    return replace(model, adapter=model.adapter and model.adapter._replace(is_saved_alone=not merge))


def writer_for(model: Model, path: str, quantize: str | None = None) -> Writer:
    """Prepares to save a model. One that the name's format cannot hold raises InputError."""
    require_quantize(quantize, path)
    if saves_folder(model, path):
        return folder_writer(model, path)
    refuse_replacing(path, files_of(model))
    if names_gguf(path):
        return gguf_writer(model, path, quantize)
    model = _in_transformers_layout(model)
    return model_writer(path, model.source, model.store, model.metadata)


def _in_transformers_layout(model: Model) -> Model:
    """A model that came as GGUF, with its weights laid out as every other format, and every PEFT adapter, expects."""
    family = family_of(model.source)
    if not family or not (config := family.architecture.config).layout:
        return model
    from holdall.formats.layouts import Relayout

    relayout = Relayout(config, config.layout, ())
    source = replace(family.relaid(relayout).feeding(model.inputs).source, files=tuple(files_of(model)))
    return replace(model, source=source, store={name: relayout(name, each) for name, each in model.store.items()})


def gguf_writer(model: Model, path: str, quantize: str | None) -> GgufWriter | GgufAdapterWriter:
    """Prepares to write a language model, or its adapter, for llama.cpp."""
    from holdall.formats.gguf.adapters import GgufAdapterWriter
    from holdall.formats.gguf.writer import GgufWriter

    if not (family := family_of(model.source)) or not model.origin:
        raise InputError(
            f"cannot write {path!r}: Holdall writes GGUF for a language model that came as safetensors or GGUF; "
            "end the name in .hold or .onnx"
        )
    mix = quantize and quantize.lower()
    if _saves_adapter(model, path):
        return GgufAdapterWriter(family, model.store, model.metadata, mix)
    return GgufWriter(family, model.store, model.metadata, os.path.basename(model.origin.name), mix)


def folder_writer(model: Model, path: str) -> FolderWriter | TransformersWriter:
    """Prepares to write a model that came as safetensors or GGUF for Transformers, or its adapter for PEFT."""
    from holdall.formats.peft.writer import adapter_writer
    from holdall.formats.transformers.writer import TransformersWriter

    model = _in_transformers_layout(model)
    if not (family := family_of(model.source)) or not model.origin:
        raise InputError(
            f"{path!r} would be a folder for Transformers, which has no class for the head that --pool gives; "
            "leave that out, or end the name in .hold or .onnx"
        )
    if model.adapter and model.adapter.is_saved_alone:
        return adapter_writer(family, model.store, model.metadata, model.adapter, model.origin, files_of(model))
    return TransformersWriter(family, model.store, model.metadata, files_of(model))


def write_model(writer: Writer, path: str) -> None:
    """Writes a prepared model, and tells of a type that differs from its own."""
    writer.write(path)
    for note in getattr(writer, "notes", ()):
        from holdall.report.terminal import say

        say(note)


def with_metadata(model: Model, entries: Mapping[str, Entry], dropped: Iterable[str] = ()) -> Model:
    """The same model, with these entries in its metadata and without the `dropped` ones."""
    return replace(model, metadata=model.metadata.changed(entries, dropped))


def feeding(model: Model, names: Iterable[str]) -> Model:
    """The same model, of whose source's `defaults` just those among the names are inputs."""
    optional = model.source.defaults.keys()
    if not model.source.original or (fed := optional & names) == optional & model.inputs.keys():
        return model
    source, weights, _ = model.source.original.feeding(fed)
    source = replace(source, files=tuple(files_of(model)), revision=model.source.revision)
    return replace(model, source=source, store={**weights, **model.store})


def transformed(model: Model, change: Callable[[Graph], Graph], added: Weights | None = None) -> Model:
    """The model with `change` made to each of its graphs, and with the weights that the change adds."""
    return replace(model, source=model.source.transformed(change), store={**model.store, **(added or {})})


def for_training(model: Model) -> Model:
    """The same weights under the graph that trains them: with dropout and batch statistics, if it has those."""
    source = model.source.for_training()
    key = {name: HeldWeight(RANDOM_KEY.numpy()) for name in source.graph.parameters if name == RANDOM_KEY.name}
    return replace(model, source=source, store={**key, **model.store})


def trained_from(model: Model, before: Weights) -> Model:
    """The same model, which `save` refuses if one of these weights has become NaN or infinite."""
    return replace(model, _before_training={**before, **model._before_training})


def bound_graph(model: Model, shapes: Shapes) -> Graph:
    """A model's graph with these input shapes and no symbolic size, for shapes that break `graph.assumptions`."""
    given, own = show_shapes(shapes), model.graph
    for name, declared in model.inputs.items():
        shape = shapes.get(name)
        if shape is None or len(shape) != len(declared.shape) or not all(map(_allows, declared.shape, shape)):
            raise InputError(f"input {name!r} must be {declared}, but the shapes are {given}")
    if all(value.type.shape == tuple(shapes[name]) for name, value in own.inputs.items()):
        return own
    if model.source.rebuild is None:
        raise InputError(f"this graph was built for other sizes than {given}; compile the model that it came from")
    try:
        graph = model.source.rebuild(shapes)
        for name, each in graph.parameters.items():
            if name not in own.parameters or own.parameters[name].value.type != each.value.type:
                raise InputError(f"it would need a weight, {each.value!r}, that other shapes do not")
    except InputError as error:
        raise InputError(f"the model cannot run on {given}: {error}") from None
    return replace(graph, parameters={**own.parameters, **graph.parameters})


def _allows(declared: int | str, size: int) -> bool:
    return size >= 0 if isinstance(declared, str) else size == declared


def load(path: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None) -> Model:
    """Opens an ONNX or .hold file, a Transformers folder, or any of those under a hub name such as "owner/name".

    The weights stay on disk until something needs them, and the file is never written to.

    Args:
        path: It may also be the folder or hub name of a PEFT adapter, which opens its base model with the adapter.
        adapter: Such an adapter, or one in GGUF, for the model of `path`. It stays apart from the weights in a run.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load takes the path of a model file, but got a {type(path).__name__}")
    if adapter is not None:
        from holdall.formats.peft.locating import open_adapter, pinned

        opened = open_adapter(adapter)
        return with_adapter(load_located(locate_model(pinned(path, opened)), path), opened)
    location = locate_model(path)
    if os.path.basename(location.path) not in ADAPTER_FILES:
        return load_located(location, path)
    from holdall.formats.peft.locating import locate_base
    from holdall.formats.peft.reader import PeftAdapter

    opened = PeftAdapter(os.path.dirname(location.path) or os.curdir)
    base = load_located(*locate_base(opened))
    opened.require_own_base(base.source)
    model = with_adapter(base, opened)
    return replace(model, source=replace(model.source, revision=location.revision))


def load_located(location: Location, name: str | os.PathLike[str] | HubName) -> Model:
    """Opens the model that a name has been found to stand for."""
    if os.path.basename(location.path) in ADAPTER_FILES:
        raise InputError(f"{str(name)!r} is an adapter, and cannot take another; first merge it with `holdall convert`")
    source, weights, metadata = read_model(location.path)
    on_hub = name if isinstance(name, HubName) else hub_name(name)
    origin = Origin(on_hub.repository if on_hub else os.path.abspath(location.path), location.revision)
    if on_hub and on_hub.file and names_gguf(location.path):  # Its repository has other quantizations too.
        origin = origin._replace(name=f"{on_hub.repository}:{on_hub.file}")
    source, metadata = replace(source, revision=location.revision), with_companions(metadata, *location.folders)
    return Model(source, weights, metadata, origin=origin if family_of(source) else None)


def with_adapter(model: Model, adapter: PeftAdapter | GgufAdapter) -> Model:
    """A model that has no adapter yet, with this one."""
    if model.adapter:
        raise InputError("the model is an adapter, and cannot take another; first merge it with `holdall convert`")
    source, store, metadata, known = adapter.added_to(model.source, model.store, model.metadata)
    return replace(model, source=source, store=store, metadata=metadata, adapter=known)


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
    return trained_from(Model(Source(graph, rebuild), store), trainable)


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
