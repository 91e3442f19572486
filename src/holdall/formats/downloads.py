"""Chooses which files of a repository on the hub a model needs, and fetches them."""

from __future__ import annotations

import functools
import glob
import os
import posixpath
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from holdall.base.errors import ModelError, printable
from holdall.formats.gguf import is_gguf, part_names
from holdall.formats.locations import HubName, Location, choose_model, companion_folders
from holdall.formats.peft import ADAPTER_FILES
from holdall.formats.transformers import companions
from holdall.formats.transformers.companions import WEIGHT_INDEX, WEIGHTS
from holdall.formats.transformers.shards import shard_of_each
from holdall.io.hub import Repository, in_own_process
from holdall.io.safetensors import is_safetensors
from holdall.ir.weights import open_model_file

CHECKPOINT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


def fetch_model(name: HubName) -> Location:
    """Downloads a model, the files that it keeps its weights in, and its companions."""
    root, model = in_own_process(_fetch, str(name), name, True)
    folders = tuple(os.path.join(root, each) for each in companion_folders(model))
    return Location(os.path.normpath(os.path.join(root, model)), folders, os.path.basename(root))


def fetch_companions(name: HubName) -> str:
    """Downloads the tokenizer and configuration at the top, or beside the named file, and returns their folder."""
    root, _ = in_own_process(_fetch, str(name), name, False)
    return os.path.join(root, posixpath.dirname(name.file or ""))


def fetch_checkpoint(name: HubName) -> str:
    """Downloads the companions and any weights in Transformers' safetensors files, and returns their folder."""
    return str(in_own_process(_fetch, str(name), name, False, CHECKPOINT_FILES)[0])


def _fetch(parts: HubName, needs_model: bool, patterns: Collection[str] = ()) -> tuple[str, str]:
    """Returns the folder of the commit, and the model's path inside it if one is needed."""
    name = HubName(*parts)
    repository = Repository(name.repository, name.revision, str(name))
    try:
        files = repository.files()
    except ModelError:
        if cached := _cached(repository, name, needs_model):
            return cached
        raise

    @functools.cache
    def small_files(model: str = "") -> Path:
        wanted = [file for file in files if _is_companion(file, model or name.file or "")]
        wanted += [WEIGHT_INDEX] * (needs_model and not model and WEIGHTS not in files)
        return repository.download([*map(glob.escape, wanted), *patterns], is_large=bool(patterns))

    model = _model_among(files, name, needs_model, small_files)
    folder = small_files(model) if model else small_files()
    if model:
        _fetch_large(repository, name, folder, {model})
    if needs_model and (weights := _weight_files(folder, model, files)):
        if absent := sorted(weights.difference(files)):
            raise ModelError(f"{str(name)!r} lacks {absent[0]!r}, which holds some of its weights; name another model")
        _fetch_large(repository, name, folder, weights)
    return str(folder), model


def _fetch_large(repository: Repository, name: HubName, folder: Path, files: Collection[str]) -> None:
    """Downloads those of the files that a commit's folder lacks, and says so."""
    missing = [file for file in sorted(files) if not (folder / file).exists()]
    for number, file in enumerate(missing, 1):
        count = f" ({number} of {len(missing)})" * (len(missing) > 1)
        print(printable(f"downloading {file} of {name.repository}{count}"), file=sys.stderr, flush=True)
        # By the commit, so that a push in between cannot give the graph another model's weights.
        repository.download([glob.escape(file)], commit=folder.name, is_large=True)


def _model_among(files: Collection[str], name: HubName, needs_model: bool, small_files: Callable[[], Path]) -> str:
    place = str(name._replace(file=None))
    if name.file is not None and name.file not in files:
        raise ModelError(f"{place!r} has no file {name.file!r}; check the name")
    return (name.file or choose_model(place, files, lambda: str(small_files()))) if needs_model else ""


def _is_companion(file: str, model: str) -> bool:
    starts = [posixpath.join(folder, "") for folder in companion_folders(model)]
    return any(file.startswith(start) and companions.is_companion(file.removeprefix(start)) for start in starts)


def _cached(repository: Repository, name: HubName, needs_model: bool) -> tuple[str, str] | None:
    """Finds what an earlier download left in the cache, if that is all that is needed."""
    if not (folder := repository.cached()):
        return None
    try:
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        model = _model_among(files, name, needs_model, lambda: folder)
    except (ModelError, OSError):
        return None
    wanted = [posixpath.join(glob.escape(x), each) for x in companion_folders(model) for each in companions.NAMES]
    return (str(folder), model) if repository.cached(wanted) else None


def _weight_files(folder: Path, model: str, files: Collection[str]) -> set[str]:
    """Lists the further files of the repository that a model keeps its weights in."""
    if not model:
        return {WEIGHTS} if WEIGHTS in files else set(shard_of_each(folder / WEIGHT_INDEX).values())
    if posixpath.basename(model) in ADAPTER_FILES:
        return {posixpath.join(posixpath.dirname(model), each) for each in ADAPTER_FILES}
    if is_safetensors(file := open_model_file(str(folder / model))):
        return set()
    if is_gguf(file):
        return set(part_names(model))
    from holdall.formats.onnx.file import OnnxFile

    paths = map(posixpath.normpath, OnnxFile(folder / model).external_files())
    # One that leads out of the model's folder is not fetched, and is refused when the model is opened.
    return {posixpath.join(posixpath.dirname(model), path) for path in paths if path.split("/")[0] not in ("", "..")}
