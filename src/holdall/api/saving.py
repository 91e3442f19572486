"""Saving a model: which format a name stands for, and whether an adapter is written alone or merged."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from holdall.base.errors import InputError
from holdall.formats.dispatch import family_of, model_writer, names_file
from holdall.formats.gguf import names_gguf, require_quantize
from holdall.formats.merging import adapted_among, taken_apart
from holdall.formats.source import Writer
from holdall.io.atomic import refuse_replacing
from holdall.io.finite import require_finite_weights
from holdall.ir.encodings import stored_form
from holdall.ir.weights import FileWeight, OpenFile, Weights

if TYPE_CHECKING:
    from holdall.api.model import Model
    from holdall.formats.gguf.adapters import GgufAdapterWriter
    from holdall.formats.gguf.writer import GgufWriter
    from holdall.formats.transformers.writer import TransformersWriter
    from holdall.io.folders import FolderWriter


def save(model: Model, path: str, merge: bool | None, quantize: str | None, before: Weights) -> None:
    """Does the work of `Model.save`. The weights that were as in `before` until they trained must still be finite."""
    model = model if merge is None else to_be_merged(model, merge)
    if merge is not None and not merge and not _saves_adapter(model, path):
        raise InputError(
            "merge=False writes the adapter of a model that came as safetensors or GGUF to a folder or a .gguf "
            f"file, but {path!r} would get a whole model; leave it out"
        )
    writer = writer_for(model, path, quantize)
    trained = {name: weight for name, weight in model.store.items() if name in before}
    if _saves_adapter(model, path):  # That spares reading all of the base.
        adapted = adapted_among(trained)
        trained = {each: trained[each] for each in trained if each not in adapted} | taken_apart(adapted)[1]
    require_finite_weights(trained, before)
    write_model(writer, path)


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
