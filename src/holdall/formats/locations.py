"""Finds a model's file and its companions, from the name of a file, a folder or a repository on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from holdall.base.errors import ModelError, abridged
from holdall.formats.hold import FOLDER_MODEL
from holdall.formats.peft import ADAPTER_CONFIG
from holdall.formats.transformers.companions import CONFIG, WEIGHT_INDEX, WEIGHTS

MODEL_SUFFIXES = (".hold", ".onnx")
_HUB_NAME = r"(?a)(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w+-]*(?:[./][\w+-]+)*))?(?::(.+))?"
_FILE_SUFFIXES = (*MODEL_SUFFIXES, ".gguf", ".safetensors", ".json", ".txt")
_PRECISION = r"(fp|bf|u?int|q)\d+(f16)?|quantized|optimized"
_EXPORT_FOLDER = rf"(?i)onnx([-_.]({_PRECISION}))*"
_TOP_FILES, _USUAL_COPY = (FOLDER_MODEL, "model.hold", "model.onnx"), "onnx/model.onnx"
_WHOLE_GGUF = r"(?i)(?!.*(mmproj|-(?!00001)\d{5}-of-\d{5}\.gguf$)).*\.gguf"  # No later part, and no vision tower.
_SHOWN_FILES = 6


class Location(NamedTuple):
    """Where a model's file and its companions are on this machine."""

    path: str  # A folder, for a model in safetensors.
    folders: tuple[str, ...]  # Where its companions may be, the nearest first.
    revision: str | None = None  # The commit, for a model from the hub.


class HubName(NamedTuple):
    """The parts of `owner/name@REVISION:FILE`, which `str` puts together again."""

    repository: str
    revision: str | None = None  # A branch, a tag or a commit.
    file: str | None = None

    def __str__(self) -> str:
        return self.repository + (f"@{self.revision}" if self.revision else "") + (f":{self.file}" if self.file else "")


def hub_name(name: str | os.PathLike[str]) -> HubName | None:
    """The parts of a name on the hub, or None for a path. A name whose first part is on this disk is a path."""
    parts = _hub_parts(name)
    return parts if parts and not os.path.lexists(parts.repository.partition("/")[0]) else None


def _hub_parts(name: str | os.PathLike[str]) -> HubName | None:
    match = re.fullmatch(_HUB_NAME, name) if isinstance(name, str) else None
    if not match or match[0].partition(":")[0].lower().endswith(_FILE_SUFFIXES):
        return None
    return HubName(*match.groups())


def at_revision(name: str, revision: str | None) -> str:
    """The name of the same model at a commit of its repository. A path, or a name with no commit, stays as it is."""
    on_hub = hub_name(name)
    return str(on_hub._replace(revision=revision)) if on_hub and revision else name


def locate_on_disk(name: str | os.PathLike[str]) -> Location:
    """Finds the model that a path names, be it a file or a folder."""
    path = os.fspath(name)
    if _hub_parts(name) and not os.path.lexists(path):
        raise ModelError(
            f"cannot open {path!r}: No such file or directory; it is a path, and no name on the hub, since this "
            f"folder has {path.partition('/')[0]!r}"
        )
    if os.path.isdir(path):
        files = [*_files_in(path), *(f"onnx/{each}" for each in _files_in(Path(path, "onnx")))]
        model = choose_model(path, files, lambda: path)
        if not model:
            return Location(path, (path,))
        path = os.path.join(path, model)
    folder = os.path.dirname(os.path.abspath(path))
    above, last = os.path.split(folder)
    return Location(path, (folder, above) if re.fullmatch(_EXPORT_FOLDER, last) else (folder,))


def companion_folders(model: str) -> list[str]:
    """The folders of a repository whose small files describe the model at this path in it, the nearest first."""
    folders = [os.path.dirname(model)]
    if re.fullmatch(f"{_EXPORT_FOLDER}|{_PRECISION}", os.path.basename(folders[0])):
        folders.append(os.path.dirname(folders[0]))
    if re.fullmatch(_EXPORT_FOLDER, folders[0].partition("/")[0]):
        folders.append("")
    return list(dict.fromkeys(folders))


def choose_model(place: str, files: Collection[str], small_files: Callable[[], str]) -> str:
    """The usual file of a folder or repository, or else its only model. For its safetensors, that is "".

    Those win if a family of ours defines them, which is told from the folder that `small_files` gives.
    """
    if top := next((name for name in _TOP_FILES if name in files), None):
        return top
    models = sorted(name for name in files if name.lower().endswith(MODEL_SUFFIXES))
    models = [_USUAL_COPY] if _USUAL_COPY in models else models
    if CONFIG in files and (WEIGHTS in files or WEIGHT_INDEX in files):
        from holdall.formats.transformers.reader import lacking

        if not (error := lacking(small_files(), place)):
            return ""
        if not models:
            raise error
    models = models or sorted(name for name in files if re.fullmatch(_WHOLE_GGUF, name))
    if len(models) == 1:
        return models[0]
    if models:
        listed = abridged(models, _SHOWN_FILES)
        example = os.path.join(place, models[0]) if os.path.isdir(place) else f"{place}:{models[0]}"
        raise ModelError(f"{place!r} has {len(models)} models ({listed}); name one, as in {example}")
    if any(re.fullmatch(r"model-\d+-of-\d+\.safetensors", name) for name in files) and WEIGHT_INDEX not in files:
        raise ModelError(f"{place!r} has shards, but no {WEIGHT_INDEX} to list them; fetch or copy that too")
    if ADAPTER_CONFIG in files:
        return ADAPTER_CONFIG
    if CONFIG in files:
        raise ModelError(
            f"{place!r} has a {CONFIG}, but no {WEIGHTS} or ONNX file; write one with `save_pretrained` "
            "(weights in a .bin file are pickled, and are never read)"
        )
    if WEIGHTS in files or WEIGHT_INDEX in files:
        raise ModelError(f"{place!r} has weights, but no {CONFIG} to say what they are; fetch or copy that too")
    raise ModelError(f"{place!r} is a folder with no .onnx or .hold file, and no GGUF or safetensors; name the model")


def model_stem(name: str) -> str:
    """What a model is called, to name another after it."""
    if on_hub := hub_name(name):
        return on_hub.repository.partition("/")[2]
    return Path(os.path.abspath(name)).name if os.path.isdir(name) else Path(name).stem


def _files_in(folder: str | Path) -> list[str]:
    try:
        return [each.name for each in os.scandir(folder) if each.is_file() and not each.name.startswith(".")]
    except OSError:
        return []
