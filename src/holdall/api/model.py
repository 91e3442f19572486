"""`Model`, `load`, and what the rest of the package does with a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from holdall.api.saving import files_of, save
from holdall.base.errors import InputError
from holdall.formats.dispatch import family_of, locate_model, read_model
from holdall.formats.gguf import names_gguf
from holdall.formats.locations import HubName, Location, hub_name
from holdall.formats.merging import Adapter, adapted_among, taken_apart
from holdall.formats.metadata import Entry, Metadata
from holdall.formats.peft import ADAPTER_FILES
from holdall.formats.source import Origin, Source
from holdall.formats.transformers.companions import with_companions
from holdall.ir.graph import Graph
from holdall.ir.types import Array, TensorType, show_shapes
from holdall.ir.weights import HeldWeight, Weights
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.tensor import Tensor, TensorLike
from holdall.rewrite.adapters import adaptable, adapted
from holdall.runtime import Options, Session
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes

if TYPE_CHECKING:
    from holdall.formats.gguf.adapters import GgufAdapter
    from holdall.formats.peft.reader import PeftAdapter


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
        save(self, os.fspath(path), merge, quantize, self._before_training)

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


def with_metadata(model: Model, entries: Mapping[str, Entry], dropped: Iterable[str] = ()) -> Model:
    """The same model, with these entries in its metadata and without the `dropped` ones."""
    return replace(model, metadata=model.metadata.changed(entries, dropped))


def feeding(model: Model, names: Iterable[str]) -> Model:
    """The same model, which takes those of its optional inputs that are named, and no others."""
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
    """Opens an ONNX, GGUF or .hold file or a Transformers folder, on disk or under a hub name such as "owner/name".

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
