"""A checkpoint folder: one safetensors file that is replaced whole, and a lock. docs/checkpoints.md has the format."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from holdall.api.model import Model
from holdall.api.saving import files_of
from holdall.base.errors import InputError, ModelError
from holdall.io import safetensors
from holdall.io.atomic import atomic_write, remove_abandoned, require_room
from holdall.io.finite import first_not_finite, require_finite_weights
from holdall.io.locks import try_lock
from holdall.io.payloads import elements
from holdall.ir.encodings import EncodedWeight, stored_form
from holdall.ir.stacks import Joined
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, OpenFile, Weight, Weights, ZeroWeight, open_model_file
from holdall.train.step import STEP_COUNT

Folder: TypeAlias = str | os.PathLike[str]

NAMES = FILE_NAME, LOCK_NAME = "checkpoint.safetensors", "lock"
VERSIONS = _PLAIN, _WITH_HALVES, _WITH_BEST = 1, 2, 3  # A file states the first that will do.
_NOTES_KEY, _BEST = "holdall.checkpoint", "checkpoint/best/"
_CHECKSUM, _CHECKSUM_TYPE = "checkpoint/crc32", np.dtype("<u4")  # The last tensor. It covers all bytes before it.
_START_AGAIN = "name another folder, or delete this one to start again"
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_IDENTITY = {"model": "another model", "data": "other data, or another batch size or order of it"}
_UNSTATED = {"dtype": "float32"}  # What a checkpoint that is older than a setting was made with.


class Checkpoint(NamedTuple):
    """The state of a training. `identity` must be the same for a run to go on from it, and `notes` hold the rest."""

    weights: Weights
    identity: Mapping[str, object]
    notes: Mapping[str, Any]
    before_training: Weights = MappingProxyType({})  # The infinities that these had may be saved.
    best: Weights = MappingProxyType({})  # The model's weights at its best evaluation so far.

    def _writer(self) -> safetensors.WeightWriter:
        """The writer of the checkpoint's file, with zeros in place of the checksum."""
        version = _WITH_HALVES if any(isinstance(each, EncodedWeight) for each in self.weights.values()) else _PLAIN
        version = _WITH_BEST if self.best else version
        described = json.dumps({"version": version, "identity": self.identity, "notes": self.notes})
        stored = {name: safetensors.as_stored(each) for name, each in self.weights.items()}
        stored |= {_BEST + name: safetensors.as_stored(each) for name, each in self.best.items()}
        weights = {**safetensors.widest_first(stored), _CHECKSUM: ZeroWeight(ValueType(_CHECKSUM_TYPE, ()))}
        return safetensors.WeightWriter(weights, {_NOTES_KEY: described})

    @property
    def nbytes(self) -> int:
        return self._writer().nbytes

    @property
    def steps_done(self) -> int:
        return int(elements(self.weights[STEP_COUNT], 0, 1)[0])

    def first_not_finite(self) -> str | None:
        """The name of a weight, or of a part of the optimizer's state, that training has made NaN or infinite."""
        return first_not_finite(self.weights, self.before_training)

    def write(self, folder: Folder) -> None:
        """Replaces the folder's checkpoint, unless this one is not finite. The caller holds the folder's lock."""
        require_finite_weights(self.weights, self.before_training)
        require_room(Path(folder, FILE_NAME), self.nbytes)
        with atomic_write(Path(folder, FILE_NAME)) as file:
            checksum = before_last = 0
            for chunk in self._writer().chunks():
                file.write(chunk)
                before_last, checksum = checksum, zlib.crc32(chunk, checksum)
            file.seek(-_CHECKSUM_TYPE.itemsize, os.SEEK_END)
            file.write(np.array(before_last, _CHECKSUM_TYPE).tobytes())

    def require_identity(self, identity: Mapping[str, object], folder: Folder) -> None:
        for key, own in identity.items():
            if (saved := self.identity.get(key, _UNSTATED.get(key))) != own:
                made_with = _IDENTITY.get(key, f"{key} {saved}, not {own}")
                if key == "model" and (revision := self.notes.get("revision")):
                    made_with += f", which came from the hub's revision {revision} (owner/name@{revision})"
                raise InputError(f"the checkpoint in {os.fspath(folder)!r} was made with {made_with}; {_START_AGAIN}")


def require_same_weights(saved: Weights, own: Weights) -> None:
    for name in {**own, **saved}:
        types = [str(each[name].type) if name in each else "absent" for each in (saved, own)]
        if types[0] != types[1]:
            raise InputError(
                f"the checkpoint trained other weights: {name!r} is {types[0]} there "
                f"and {types[1]} here; give the same head, freeze, train-only and optimizer, or {_START_AGAIN}"
            )


def exists(folder: Folder) -> bool:
    return Path(folder, FILE_NAME).exists()


def read(folder: Folder) -> Checkpoint:
    """Opens a folder's checkpoint. It checks every byte, and leaves the weights on disk."""
    if not exists(folder):
        raise InputError(f"there is no checkpoint in {os.fspath(folder)!r}")
    file = _opened(folder)
    try:
        return _parsed(file)
    except _DAMAGE as error:
        raise ModelError(f"{file.path!r} is damaged or no checkpoint ({error}); {_START_AGAIN}") from None


def notes_in(folder: Folder) -> Mapping[str, Any]:
    """The notes of a folder's checkpoint, from its header alone, or none if it has no checkpoint that can be read."""
    try:
        file = _opened(folder)
        metadata = safetensors.read_header(file)[0] if safetensors.is_safetensors(file) else {}
        return dict(json.loads(metadata[_NOTES_KEY])["notes"])
    except (ModelError, *_DAMAGE):
        return {}


def _opened(folder: Folder) -> OpenFile:
    return open_model_file(str(Path(folder, FILE_NAME)))


def _parsed(file: OpenFile) -> Checkpoint:
    if not safetensors.is_safetensors(file):
        raise ValueError("it has no header")
    metadata, entries = safetensors.read_header(file)
    described = json.loads(metadata[_NOTES_KEY])
    if described["version"] not in VERSIONS:
        raise ModelError(
            f"{file.path!r} is a checkpoint of version {described['version']}, but this Holdall reads up to "
            f"{VERSIONS[-1]}; resume with the Holdall that wrote it"
        )
    end = entries.pop(_CHECKSUM).offset
    if os.pread(file.descriptor, 5, end) != np.array(_checksum([_bytes_of(file, end)]), _CHECKSUM_TYPE).tobytes():
        raise ValueError("its checksum is wrong")
    weights = {name: safetensors.weight_at(file, entry) for name, entry in entries.items()}
    best = {name.removeprefix(_BEST): weights.pop(name) for name in list(weights) if name.startswith(_BEST)}
    return Checkpoint(weights, dict(described["identity"]), dict(described["notes"]), best=best)


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Makes the folder and keeps other jobs out of it. The system lets go of the lock however the process ends."""
    with ExitStack() as stack:
        try:
            os.makedirs(folder, exist_ok=True)
            lock = stack.enter_context(open(Path(folder, LOCK_NAME), "ab"))
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot keep checkpoints in {os.fspath(folder)!r}: {reason}") from None
        if not try_lock(lock.fileno()):
            raise InputError(
                f"another job is using the checkpoint folder {os.fspath(folder)!r}; let it end, or name another folder"
            )
        remove_abandoned(Path(folder, FILE_NAME))
        yield


def is_locked(folder: Folder) -> bool:
    try:
        with open(Path(folder, LOCK_NAME), "r+b") as lock:
            return not try_lock(lock.fileno())
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def model_fingerprint(model: Model) -> int:
    """A checksum of a model's files, and of whatever does not come from them. No name or date counts."""
    files = [_bytes_of(file, file.size) for file in files_of(model)]
    others = [each for each in map(stored_form, model.store.values()) if not isinstance(each, FileWeight | Joined)]
    ops = "" if model.source.files else " ".join(node.op for node in model.graph.nodes)
    return _checksum([*files, *others], zlib.crc32(ops.encode()))


def _bytes_of(file: OpenFile, count: int) -> Weight:
    return FileWeight(file, 0, ValueType(np.dtype("uint8"), (count,)))


def _checksum(weights: Iterable[Weight], checksum: int = 0) -> int:
    for weight in weights:
        for chunk in weight.chunks():
            checksum = zlib.crc32(chunk, checksum)
    return checksum
