"""A Transformers folder as a model: its family's graph over the tensors of its safetensors files."""

from __future__ import annotations

import copy
import json
import os
import zlib
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from holdall.base.errors import InputError, ModelError
from holdall.formats.metadata import TUNING_KEY, Metadata
from holdall.formats.source import Head, Loaded, Source
from holdall.formats.transformers.architecture import Architecture, architecture_of, config_for
from holdall.formats.transformers.binding import Binding, Fresh
from holdall.formats.transformers.companions import CONFIG, with_companions
from holdall.formats.transformers.experts import stacked
from holdall.formats.transformers.shards import notes_of, open_shards
from holdall.ir.graph import Graph
from holdall.ir.sizes import Shape, typical
from holdall.ir.types import FLOAT32, INT64, Array, TensorType, ValueType
from holdall.ir.weights import HeldWeight, OpenFile, Weight, Weights, ZeroWeight, open_model_file
from holdall.models.config import Config, UnsupportedModel
from holdall.models.names import GENERATION, MASK, PAST, PIXELS, POSITIONS, SEGMENTS, STATES, TOKENS

if TYPE_CHECKING:
    from holdall.formats.layouts import Relayout
    from holdall.formats.transformers.writer import TransformersWriter

_ROWS = TensorType(INT64, ("batch", "sequence"))


class Stored(NamedTuple):
    """The tensors of a folder, by their names there, and the task that it declares."""

    task: str
    tensors: Weights
    by_expert: frozenset[str] = frozenset()  # The stacks that the files have as a tensor for each expert.


class TransformersModel:
    """A model that one of our families defines. Its weights have the names and layouts of Transformers' `state_dict`.

    Attributes:
        architecture: Its family, task and settings.
        file_names: The name that each weight has in the files. One that a new head brought has none.
        tied: For each further name of a weight, its first.
        unread: The tensors of the files that no graph reads, such as a vision tower, by their names there.
        head: The weights of its head, with any that are new, which an adapter must hold whole.
        defaults: The inputs that may be given or left out.
        stored: What its folder holds, whichever head or adapter it has been given since.
    """

    def __init__(
        self,
        architecture: Architecture,
        tensors: Weights,
        files: tuple[OpenFile, ...],
        place: str,
        fresh: Fresh | None = None,
    ) -> None:
        self.architecture, self.files, self._tensors, self._place = architecture, files, tensors, place
        family, task, config = architecture
        self.metadata: Mapping[str, str] = {}
        self.buffers: set[str] = set()
        self.stored = Stored(task, tensors)
        self._binding = binding = Binding(family, task, tensors, place, fresh)
        has_types = "type_vocab_size" in family.defaults
        self.inputs: Mapping[str, TensorType] = _usual_inputs(architecture)
        self.graph, text = family.build(config, task, _value_types(self.inputs), binding, False)
        self.weights, self.file_names, self.tied = binding.weights, binding.file_names, binding.tied
        self.unread, body = binding.unread(), family.body_prefix(task)
        self.head = [name for name in self.weights if not name.startswith(body) or name not in self.file_names]
        self.defaults = dict.fromkeys(() if family.picture else [MASK, POSITIONS, *[SEGMENTS] * has_types], _ROWS)
        for name, (heads, features) in text.cache_shapes.items() if task == GENERATION else ():
            self.defaults[name] = TensorType(FLOAT32, ("batch", typical(heads), "past_sequence", typical(features)))
        for name, shape in text.state_shapes.items() if task == GENERATION else ():
            self.defaults[name] = TensorType(FLOAT32, ("batch", *map(typical, shape)))

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        return {name: value.type.public() for name, value in self.graph.outputs.items()}

    def loaded(self) -> Loaded:
        training = partial(self._built, is_training=True)
        source = Source(self.graph, self.graph_for, training, self.files, defaults=self.defaults, original=self)
        return Loaded(source, self.weights, self.metadata)

    def graph_for(self, shapes: Mapping[str, Shape], fixed: Mapping[str, Array] | None = None) -> Graph:
        return self._built(shapes, is_training=False)

    def _built(self, shapes: Mapping[str, Shape] | None, is_training: bool) -> Graph:
        types = _value_types(self.inputs)
        types = {name: x._replace(shape=tuple(shapes[name])) for name, x in types.items()} if shapes else types
        family, task, config = self.architecture
        return family.build(config, task, types, self._binding, is_training)[0]

    def feeding(self, names: Collection[str]) -> Loaded:
        """The model with these of its defaults as inputs, and no others. Any part of the cache brings all of it."""
        has_past = any(name.startswith(PAST) for name in names)
        brought = (PAST, *STATES) if has_past else ()
        given = {x: each for x, each in self.defaults.items() if x in names or x.startswith(brought)}
        if has_past and MASK in given:
            given[MASK] = TensorType(INT64, ("batch", "total_sequence"))
        fed = copy.copy(self)
        fed.inputs = {TOKENS: _ROWS, **given}
        fed.graph = fed._built(None, is_training=False)
        return fed.loaded()

    def for_task(self, task: str, settings: Mapping[str, Any], store: Weights, key: int) -> TransformersModel:
        """The same body, with the numbers of `store`, under the head for a task and the classes of `settings`.

        The layer for the classes is new, as is any other of the head that the files lack.
        """
        family = self.architecture.family
        if task not in family.heads:
            raise InputError(f"a {family.name} has no head for {task}, only for {', '.join(family.heads)}")
        own = self._in_full(self.architecture.task, {name: store[name] for name in self.weights})
        return self._remade(task, settings, own, partial(_fresh, key), keeps_unread=False)

    def with_weights(self, task: str, settings: Mapping[str, Any], weights: Weights) -> TransformersModel:
        """The model for a task and these settings, in which `weights` take the place of its own or add to them."""
        own = {**self._in_full(self.architecture.task, self.weights), **self._in_full(task, weights)}
        return self._remade(task, settings, own, None, keeps_unread=task == self.architecture.task)

    def _in_full(self, task: str, weights: Weights) -> Weights:
        """The weights of a model for a task, under the names that they have in any model with a head."""
        family = self.architecture.family
        body = family.body_prefix(task)
        return {f"{family.base}.{x.removeprefix(body)}" if x.startswith(body) else x: y for x, y in weights.items()}

    def _remade(
        self, task: str, settings: Mapping[str, Any], own: Weights, fresh: Fresh | None, *, keeps_unread: bool
    ) -> TransformersModel:
        family, _, config = self.architecture
        others = {name: each for name, each in self._tensors.items() if name in self.unread}
        architecture = Architecture(family, task, config_for(family, settings, config.where, config.layout))
        headed = copy.copy(self)  # A format's subclass keeps what it knows of its file.
        TransformersModel.__init__(headed, architecture, {**others, **own}, self.files, self._place, fresh)
        headed.stored = self.stored
        if not (keeps_unread or family.section):
            headed.unread = {}  # They are the heads of other tasks.
        return headed

    def relaid(self, relayout: Relayout) -> TransformersModel:
        """The same model in Transformers' own layout, which `relayout` moves its weights to."""
        family, task, config = self.architecture
        weights, stored = ({x: relayout(x, y) for x, y in each.items()} for each in (self.weights, self.stored.tensors))
        architecture = Architecture(family, task, Config(config.given, family.defaults, config.where))
        plain = TransformersModel(architecture, weights, self.files, self._place)
        plain.stored = self.stored._replace(tensors=stored)
        return plain

    def places_in_files(self) -> dict[str, str]:
        """For each weight of which `stored` has a version, the name of that."""
        binding = Binding(*self.architecture[:2], self.stored.tensors, self._place, None)
        return {name: place for name in self.weights if (place := binding.place_of(name))}

    def state_ties(self) -> dict[str, str]:
        """All the further names in Transformers' `state_dict`: `tied`, and that of a tied output layer's bias."""
        heads = [name.removesuffix("decoder.weight") for name in self.tied if name.endswith(".decoder.weight")]
        return self.tied | {f"{head}decoder.bias": f"{head}bias" for head in heads if f"{head}bias" in self.weights}

    def declared_in(self, settings: Mapping[str, Any]) -> str:
        """The text of a config.json with these settings, which names the class that this model is in Transformers."""
        family, task, _ = self.architecture
        return json.dumps({**settings, "architectures": [family.class_name(task)]}, indent=2)

    def header(self) -> tuple[str, str, str, str, str, int]:
        return "transformers", self.architecture.family.name, "", "", "", 0

    def tied_names(self) -> Mapping[str, list[str]]:
        return {first: [name for name in self.tied if self.tied[name] == first] for first in self.tied.values()}

    def with_head(self, head: Head) -> None:
        """Gives None, since no class of Transformers has a head of Holdall's own. `for_task` gives one of theirs."""

    def writer(self, store: Weights, metadata: Mapping[str, str]) -> TransformersWriter:
        from holdall.formats.transformers.writer import TransformersWriter

        return TransformersWriter(self, store, Metadata(metadata), self.files)


def open_folder(folder: str) -> TransformersModel:
    """Opens the config.json and the safetensors of a folder."""
    architecture, shards = _declared(folder), open_shards(folder)
    files = (open_model_file(os.path.join(folder, CONFIG)), *shards.files)
    tensors = stacked(shards.tensors, repr(folder))
    model = TransformersModel(architecture, tensors, files, repr(folder))
    model.stored = model.stored._replace(by_expert=frozenset(tensors.keys() - shards.tensors.keys()))
    model.metadata = {key: each for key, each in notes_of(shards.files[0]).items() if key == TUNING_KEY}
    return model


def lacking(folder: str, place: str) -> ModelError | None:
    """The error for a folder's config.json if no family defines it, which is told without its weights."""
    try:
        family, task, config = architecture = _declared(folder)
        family.build(config, task, _value_types(_usual_inputs(architecture)), _AnyWeights(), False)
    except UnsupportedModel as error:
        return UnsupportedModel(f"{error}; `holdall convert {place} model.onnx` makes a usable copy, with PyTorch")
    return None


class _AnyWeights:
    def require(self, name: str, shape: tuple[int, ...], is_for_classes: bool) -> None: ...

    def has(self, name: str) -> bool:
        return False

    def ties(self, name: str, first: str) -> bool:
        return False


def _declared(folder: str) -> Architecture:
    return architecture_of(with_companions({}, folder).changed({CONFIG: Path(folder, CONFIG)}))


def _usual_inputs(architecture: Architecture) -> dict[str, TensorType]:
    family, task, config = architecture
    if family.picture:
        return {PIXELS: TensorType(FLOAT32, ("batch", *family.picture(config)))}
    has_types = "type_vocab_size" in family.defaults and config.count("type_vocab_size") > 1
    return dict.fromkeys([TOKENS] if task == GENERATION else [TOKENS, MASK, *[SEGMENTS] * has_types], _ROWS)


def _value_types(types: Mapping[str, TensorType]) -> dict[str, ValueType]:
    return {name: ValueType.of(each) for name, each in types.items()}


def _fresh(key: int, name: str, shape: tuple[int, ...]) -> Weight:
    """The first value of a weight of a new head: a random matrix, a norm's ones, or a bias of zeros."""
    from holdall.models.fresh import fresh_weight

    if len(shape) == 2:
        return fresh_weight((shape[0], shape[1]), FLOAT32, shape[1], key - zlib.crc32(name.encode()))
    return ZeroWeight(ValueType(FLOAT32, shape)) if name.endswith("bias") else HeldWeight(np.ones(shape, FLOAT32))
