"""The tensors of a Transformers folder, in one safetensors file or in several. They stay on disk."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from holdall.base.errors import ModelError
from holdall.formats.metadata import Metadata
from holdall.formats.transformers.companions import WEIGHT_INDEX, WEIGHTS
from holdall.io import safetensors
from holdall.io.file_signatures import what_it_is
from holdall.ir.encodings import stored_form
from holdall.ir.weights import OpenFile, Weight, open_model_file

_AGAIN = "fetch or copy the folder again"


class Shards(NamedTuple):
    """The open files, and their tensors by name. A half is float32 to its readers."""

    files: tuple[OpenFile, ...]
    tensors: dict[str, Weight]


def shard_of_each(index: Path) -> dict[str, str]:
    """The file that an index names for each tensor. All lie beside it."""
    places = Metadata({WEIGHT_INDEX: index}).settings(WEIGHT_INDEX).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(each, str) for each in places.values()):
        raise ModelError(f"{str(index)!r} has no weight_map from tensors to files; {_AGAIN}")
    for name in places.values():
        if os.path.basename(name) != name or not name.endswith(".safetensors"):
            raise ModelError(f"{str(index)!r} names {name[:200]!r}, which is no .safetensors file beside it; {_AGAIN}")
    return places


def open_shards(folder: str) -> Shards:
    """Opens a folder's weights, and checks that each shard holds what the index says. A single file wins over those."""
    if os.path.lexists(Path(folder, WEIGHTS)):
        file = open_model_file(os.path.join(folder, WEIGHTS))
        return Shards((file,), tensors_of(file))
    places = shard_of_each(Path(folder, WEIGHT_INDEX))
    files = {name: open_model_file(os.path.join(folder, name)) for name in sorted(set(places.values()))}
    tensors: dict[str, Weight] = {}
    for shard, file in files.items():
        held = tensors_of(file)
        if absent := next((name for name, place in places.items() if place == shard and name not in held), None):
            raise ModelError(f"{file.path!r} lacks {absent[:200]!r}, which {WEIGHT_INDEX} says that it holds; {_AGAIN}")
        if stray := next((name for name in held if places.get(name, shard) != shard or name in tensors), None):
            raise ModelError(f"{file.path!r} holds {stray[:200]!r}, which belongs in another shard; {_AGAIN}")
        tensors |= held
    return Shards(tuple(files.values()), tensors)


def notes_of(file: OpenFile) -> dict[str, str]:
    """The texts in the header of a file that `tensors_of` has accepted."""
    notes = safetensors.read_header(file)[0]
    return {key: each for key, each in notes.items() if isinstance(each, str)} if isinstance(notes, dict) else {}


def tensors_of(file: OpenFile) -> dict[str, Weight]:
    """The tensors of one file, whose header is checked against its size."""
    if not safetensors.is_safetensors(file):
        raise ModelError(f"{file.path!r} {what_it_is(file, 'no safetensors file', _AGAIN)}")
    try:
        entries = safetensors.read_header(file)[1]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelError(f"{file.path!r} has a damaged header; {_AGAIN}") from None
    tensors = {name: _weight(file, name, entry) for name, entry in entries.items()}
    end = 8 + int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    for offset, nbytes in sorted((entries[name].offset, stored_form(x).nbytes) for name, x in tensors.items()):
        end = offset + nbytes if offset == end else -1
    if end != file.size:  # The format allows no gap or overlap, and a download that was resumed wrongly leaves one.
        raise ModelError(f"the tensors of {file.path!r} do not fill its {file.size:,} bytes exactly; {_AGAIN}")
    return tensors


def _weight(file: OpenFile, name: str, entry: safetensors.Entry) -> Weight:
    if entry.dtype is None:
        way_out = "name a copy in float32, float16 or bfloat16"
        raise ModelError(f"{file.path!r} stores {name[:200]!r} as {str(entry.code)[:20]}; {way_out}")
    return safetensors.weight_at(file, entry)
