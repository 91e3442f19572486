"""Chooses the format that reads a file or writes a name.

Each format is imported only once it is chosen, since every import counts against the user's budget.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from holdall.formats.gguf import is_gguf
from holdall.formats.locations import MODEL_SUFFIXES, Location, hub_name, locate_on_disk
from holdall.formats.metadata import Metadata
from holdall.formats.source import Loaded, Source, Writer
from holdall.formats.transformers.state_dict import TIES_KEY, state_writer
from holdall.io.safetensors import is_safetensors
from holdall.ir.weights import HeldWeight, Weights, open_model_file
from holdall.ops.functional import RANDOM_KEY

if TYPE_CHECKING:
    from holdall.formats.transformers.reader import TransformersModel


def locate_model(name: str | os.PathLike[str]) -> Location:
    """Finds the model that a file, a folder or a hub name stands for, and downloads it if need be."""
    if on_hub := hub_name(name):
        from holdall.formats.downloads import fetch_model

        return fetch_model(on_hub)
    return locate_on_disk(name)


def read_model(path: str) -> Loaded:
    """Opens a model's file, whose format is told by its first bytes, or a folder of safetensors.

    One that cannot be used raises ModelError. If it is sound, and only no family defines it, that is UnsupportedModel.
    """
    if os.path.isdir(path):
        from holdall.formats.transformers.reader import open_folder

        return open_folder(path).loaded()
    file = open_model_file(path)
    if is_safetensors(file):
        from holdall.formats.hold.reader import HoldModel

        return HoldModel(file).loaded()
    if is_gguf(file):
        from holdall.formats.gguf.reader import open_gguf

        return open_gguf(file).loaded()
    from holdall.formats.onnx.reader import OnnxModel

    return OnnxModel(file.path).loaded()  # Last, since ONNX has no first bytes to be told by.


def family_of(source: Source) -> TransformersModel | None:
    """The family's own form of a model, if it has one."""
    original = source.original
    return cast("TransformersModel", original) if hasattr(original, "architecture") else None  # Spares ONNX an import.


def names_file(path: str) -> bool:
    """Whether a name ends so that it is a file's, whichever model is saved under it."""
    return path.lower().endswith((*MODEL_SUFFIXES, ".safetensors", ".gguf"))


def model_writer(path: str, source: Source, store: Weights, metadata: Mapping[str, str]) -> Writer:
    """Prepares to write a model in the format that the end of `path` names, or else in its original one, or ONNX."""
    family = family_of(source)
    if family and (ties := family.state_ties()) and names_file(path):
        metadata = Metadata(metadata).changed({TIES_KEY: json.dumps(ties)})
    if path.lower().endswith(".hold"):
        from holdall.formats.hold.writer import hold_writer

        store = {str(RANDOM_KEY.name): HeldWeight(RANDOM_KEY.numpy()), **store}  # Dropout reads it.
        return hold_writer(source.graph, store, metadata, source.training(None) if source.training else None)
    if path.lower().endswith(".safetensors"):
        return state_writer({name: store[name] for name in source.graph.parameters}, metadata)
    if source.original and not (family and names_file(path)):
        return source.original.writer(store, metadata)
    from holdall.formats.onnx.exporter import exported

    if family and source.training:
        return exported(source.graph, store, metadata, source.training(None))
    writer = exported(source.graph, store, metadata)
    if source.training:
        warnings.warn(
            f"{path!r} gets the graph for running alone, so it would train without the model's dropout "
            "and batch statistics; to keep those, end the name in .hold",
            stacklevel=5,  # The caller of `Model.save`.
        )
    return writer
