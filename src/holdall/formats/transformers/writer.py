"""Writes a family's model as a folder that Transformers opens, a chunk at a time and in the type of its own files."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from holdall.formats.merging import Merged
from holdall.formats.metadata import TUNING_KEY, Metadata
from holdall.formats.transformers.companions import CONFIG, WEIGHT_INDEX, WEIGHTS, is_companion, other_tokenizer_forms
from holdall.formats.transformers.experts import unstacked
from holdall.formats.transformers.rounding import MOST_LOST, lost_share
from holdall.io import safetensors
from holdall.io.folders import FILES_KEY, Content, FolderWriter
from holdall.ir.encodings import ENCODINGS, EncodedWeight, encoded
from holdall.ir.weights import OpenFile, Weight, Weights

if TYPE_CHECKING:
    from holdall.formats.transformers.reader import TransformersModel

SHARD_BYTES = 5_000_000_000
_WIDE = "float32"
_TYPE_KEYS = ("dtype", "torch_dtype")  # The second is the name before Transformers 4.56.


class TransformersWriter:
    """Writes a Transformers folder. Its type is settled only in `write`, which has to read the trained weights for it.

    Attributes:
        notes: After `write`, what the user should hear of it.
    """

    def __init__(
        self, model: TransformersModel, store: Weights, metadata: Metadata, inputs: Sequence[OpenFile]
    ) -> None:
        self._model, self._metadata, self._inputs, self.notes = model, metadata, inputs, list[str]()
        self._weights = {name: store[name] for name in model.weights}
        self._places, tensors = model.places_in_files(), model.stored.tensors
        self._before = {name: tensors[place] for name, place in self._places.items()}
        sizes = Counter[str]()
        for weight in self._before.values():
            sizes[_type_of(weight)] += weight.nbytes
        [(self._type, _)] = sizes.most_common(1)
        in_files = {*tensors.values()}
        self._changed = {name: each for name, each in self._weights.items() if each not in in_files}

    def _own_type(self, name: str) -> str:
        return _type_of(self._before[name]) if name in self._before else self._type

    def _learned(self) -> dict[str, tuple[Weight, Weight, str]]:
        """The narrow weights that have changed: before, after, and their type."""
        changes = {}
        for name, after in self._changed.items():
            before = self._before.get(name) or (after.base if isinstance(after, Merged) else None)
            if before and before.type == after.type and self._own_type(name) != _WIDE:
                changes[name] = before, after, self._own_type(name)
        return changes

    @property
    def nbytes(self) -> int:
        """The most that the folder may take."""
        return self._folder(is_wide=bool(self._learned())).nbytes

    def check(self, path: str) -> None:
        self._folder(is_wide=bool(self._learned())).check(path)

    def write(self, path: str) -> None:
        self._folder(is_wide=False).check(path)
        learned, head = self._learned(), {*self._model.head}
        # A new head is far from the one that it replaces, which would hide what the body loses.
        lost = max(lost_share(learned[name] for name in learned if (name in head) == part) for part in (False, True))
        self._folder(is_wide=lost > MOST_LOST).write(path)
        if lost > MOST_LOST:
            harm = "overflow" if lost == np.inf else f"add errors of {lost:.0%} of what the training changed"
            self.notes.append(f"{path} is in float32, since rounding to the model's own {self._type} would {harm}")

    def _folder(self, is_wide: bool) -> FolderWriter:
        model, metadata = self._model, self._metadata
        names = {name: self._places.get(name, name) for name in self._weights}
        if model.architecture.task != model.stored.task or len({*names.values()}) < len(names):
            names = {name: model.architecture.family.stored_name(name) for name in names}
        listed = [(name, name, each, _type_of(each)) for name, each in model.unread.items()]
        for name, weight in self._weights.items():
            kind = _WIDE if is_wide else self._own_type(name)
            listed.append((names[name], self._places.get(name, name), weight, kind))
        tensors: dict[str, Weight] = {}
        for name, place, weight, kind in listed:
            parts = unstacked(name, weight) if place in model.stored.by_expert else {name: weight}
            tensors |= {part: _stored_as(each, kind) for part, each in parts.items()}
        for further, first in model.state_ties().items():
            if further in model.unread:  # The copy would be out of date, and Transformers would prefer it.
                tensors[further] = tensors[names[first]]
        files = companion_files(metadata, filter(is_companion, metadata))
        if self._changed:
            files[CONFIG] = json_file(_with_type(metadata.settings(CONFIG), _WIDE if is_wide else self._type))
        shards = _sharded(tensors)
        if len(shards) > 1:
            places = {name: shard for shard, held in shards.items() for name in held}
            total = sum(each.nbytes for each in tensors.values())
            files[WEIGHT_INDEX] = json_file({"metadata": {"total_size": total}, "weight_map": places})
        return FolderWriter(files | weight_files(shards, files, metadata, {}), self._inputs)


def _type_of(weight: Weight) -> str:
    """The type that holds a weight exactly, which for blocks is float32."""
    return weight.encoding if isinstance(weight, EncodedWeight) and weight.encoding in ENCODINGS else _WIDE


def _stored_as(weight: Weight, kind: str) -> Weight:
    return weight if kind == _WIDE else safetensors.as_stored(encoded(weight, kind))


def _with_type(settings: Mapping[str, Any], kind: str, is_top: bool = True) -> dict[str, Any]:
    """Settings that declare this type, also for each part of the model. Transformers rounds the weights to it."""
    inner = {key: each for key, each in settings.items() if key.endswith("_config") and isinstance(each, dict)}
    parts = {key: _with_type(each, kind, is_top=False) for key, each in inner.items()}
    keys = [key for key in _TYPE_KEYS if key in settings] or _TYPE_KEYS[:is_top]
    return {**settings, **parts, **dict.fromkeys(keys, kind)}


def _sharded(tensors: Weights) -> dict[str, Weights]:
    """The tensors of each file, under Transformers' names for those. One that is larger than a shard has its own."""
    shards: list[dict[str, Weight]] = []
    room = 0
    for name, weight in tensors.items():
        if weight.nbytes > room or not shards:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name], room = weight, room - weight.nbytes
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}


def json_file(settings: Mapping[str, Any]) -> Content:
    return Content.of(f"{json.dumps(settings, indent=2)}\n".encode())


def companion_files(metadata: Metadata, names: Iterable[str]) -> dict[str, Content]:
    """These small files of a model, which has its tokenizer among them, and any further forms of that."""
    files = metadata.changed(others := other_tokenizer_forms(metadata))
    return {name: Content(files.file_size(name), partial(files.file_chunks, name)) for name in (*names, *others)}


def weight_files(
    shards: Mapping[str, Weights], others: Collection[str], metadata: Metadata, notes: Mapping[str, str]
) -> dict[str, Content]:
    """Safetensors files whose headers have the record of tuning, and list the folder, which may then be replaced."""
    notes = {"format": "pt", FILES_KEY: json.dumps(sorted([*shards, *others])), **notes}
    notes |= {key: metadata[key] for key in metadata if key == TUNING_KEY}
    writers = {name: safetensors.WeightWriter(safetensors.widest_first(held), notes) for name, held in shards.items()}
    return {name: Content(each.nbytes, each.chunks) for name, each in writers.items()}
