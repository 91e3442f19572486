"""Checks that an output can be written, before the work that it will hold."""

import os
from collections.abc import Iterable

from holdall.api.model import Model
from holdall.api.saving import files_of
from holdall.base.errors import InputError
from holdall.formats.metadata import Metadata
from holdall.io.atomic import require_room


def require_output(path: str, nbytes: int, inputs: Iterable[str], flag: str = "--output") -> None:
    for source in inputs if os.path.exists(path) else ():
        if os.path.exists(source) and os.path.samefile(path, source):
            raise InputError(f"the output {path!r} would replace the input {source!r}; give {flag} another name")
    require_room(path, nbytes)


def require_new(path: str, flag: str) -> None:
    """Refuses a default name that is taken, since only a file that the user has named may be replaced."""
    if os.path.lexists(path):
        raise InputError(f"{path!r} exists already; give {flag} another name, or `{flag} {path}` to replace it")


def require_single_array(path: str | None, arrays: int) -> None:
    if path is not None and path.lower().endswith(".npy") and arrays != 1:
        raise InputError(f"{path!r} can hold one array, but the model has {arrays}; name a .npz file")


def model_files(model: Model) -> list[str]:
    """The file that a model was loaded from, and those that hold its weights."""
    return [file.path for file in files_of(model)]


def embedded_lines(metadata: Metadata) -> list[str]:
    """Names the files that saving a model copies into it, if there are any."""
    if not (paths := metadata.paths):
        return []
    folder = os.path.commonpath([path.parent for path in paths])
    return [f"embedded from {folder}: {', '.join(os.path.relpath(path, folder) for path in paths)}"]
