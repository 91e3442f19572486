"""From what the user names, be it a file, a folder or a model on the hub, to files on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from holdall.errors import ModelError, abridged
from holdall.formats.hold import FOLDER_MODEL

MODEL_SUFFIXES = (".hold", ".onnx")
_HUB_NAME = r"(?a)(\w[\w.-]*/\w[\w.-]*)(?::(.+))?"
_FILE_SUFFIXES = (*MODEL_SUFFIXES, ".json", ".txt")
_USUAL_FILES = (FOLDER_MODEL, "model.hold", "model.onnx", "onnx/model.onnx")
_SHOWN_FILES = 6


class Location(NamedTuple):
    path: str
    folders: tuple[str, ...]  # Where its companions may be, the nearest first.
    revision: str | None = None  # The commit, for a model from the hub.


def hub_name(name: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """The repository and perhaps a file in it, for `owner/name` or `owner/name:FILE` that is nothing on this disk."""
    match = re.fullmatch(_HUB_NAME, name) if isinstance(name, str) and not os.path.lexists(name) else None
    return (match[1], match[2]) if match and not match[1].lower().endswith(_FILE_SUFFIXES) else None


def locate_model(name: str | os.PathLike[str]) -> Location:
    if on_hub := hub_name(name):
        from holdall.formats.hub import fetch_model

        root, inside = fetch_model(*on_hub)
        path = os.path.join(root, inside)
        return Location(path, (os.path.dirname(path), root))
    path = os.fspath(name)
    if os.path.isdir(path):
        files = [*_files_in(path), *(f"onnx/{each}" for each in _files_in(Path(path, "onnx")))]
        path = os.path.join(path, choose_model(path, files))
    folder = os.path.dirname(os.path.abspath(path))
    return Location(path, (folder, os.path.dirname(folder)))


def choose_model(place: str, files: Collection[str]) -> str:
    """The usual file of a folder or repository, or else its only model."""
    models = sorted(name for name in files if name.lower().endswith(MODEL_SUFFIXES))
    if usual := next((name for name in _USUAL_FILES if name in files), None):
        return usual
    if len(models) == 1:
        return models[0]
    if models:
        listed = abridged(models, _SHOWN_FILES)
        example = os.path.join(place, models[0]) if os.path.isdir(place) else f"{place}:{models[0]}"
        raise ModelError(f"{place!r} has {len(models)} models ({listed}); name one, as in {example}")
    if "config.json" in files:
        raise ModelError(f"{place!r} has no ONNX file; make one with `holdall convert {place} model.onnx`")
    raise ModelError(f"{place!r} is a folder with no .onnx or .hold file; name the model file")


def model_stem(name: str) -> str:
    """What a model is called, to name another after it."""
    if on_hub := hub_name(name):
        return on_hub[0].partition("/")[2]
    return Path(os.path.abspath(name)).name if os.path.isdir(name) else Path(name).stem


def _files_in(folder: str | Path) -> list[str]:
    try:
        return [each.name for each in os.scandir(folder) if each.is_file() and not each.name.startswith(".")]
    except OSError:
        return []
