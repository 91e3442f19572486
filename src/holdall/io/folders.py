"""Writing a model's folder so that it is whole or absent, and replaces nothing but a folder that was written so."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from holdall.base.errors import HoldallError, InputError, ModelError
from holdall.io import safetensors
from holdall.io.atomic import SyncedFile, require_file_size, require_room, sync_folder
from holdall.io.locks import SHORT_NAME_CHARACTERS, is_still_at, try_lock
from holdall.ir.weights import OpenFile, open_model_file

FILES_KEY = "holdall.files"  # In the metadata of a folder's safetensors files: all that was written with them.
_LISTING = ".holdall-files"  # The same, in a folder that has no such file.
_LITTER = (".DS_Store", "Thumbs.db")  # What a file manager leaves in any folder that it shows.
_LOCK = ".lock"


class Content(NamedTuple):
    """One file of a folder, which is not read or made until it is written."""

    nbytes: int
    chunks: Callable[[], Iterable[bytes | memoryview]]

    @classmethod
    def of(cls, raw: bytes) -> Content:
        return cls(len(raw), lambda: [raw])


def listed(files: Mapping[str, Content]) -> dict[str, Content]:
    """The files with one that names them all, so that their folder can be replaced though it has no safetensors."""
    return {**files, _LISTING: Content.of(json.dumps([*files, _LISTING]).encode())}


def require_replaceable(path: str, inputs: Iterable[OpenFile] = ()) -> None:
    """Refuses a name that is taken by anything but an empty folder, or one with only what Holdall wrote there."""
    if not path:
        raise InputError("cannot write '': name a folder")
    if not os.path.lexists(path.rstrip(os.sep) or path):
        return
    if not os.path.isdir(path):
        raise InputError(f"cannot write the folder {path!r}: a file has that name; name another, or remove the file")
    real = Path(os.path.realpath(path))
    for file in inputs:
        twin = real / os.path.basename(file.path)
        if os.path.exists(twin) and os.path.samestat(twin.stat(), os.fstat(file.descriptor)):
            raise InputError(f"{path!r} holds {twin.name!r}, which is an input; save under another name")
    if os.path.ismount(real) or any(real == x for x in (Path.cwd(), *Path.cwd().parents)):
        raise InputError(
            f"cannot write {path!r} as a whole, since it is a mount point or the current folder; "
            f"name a folder inside it, such as {os.path.join(path, 'tuned')!r}"
        )
    written = _written_in(real)
    if stray := next((name for name in _files_under(real) if name not in written), None):
        raise InputError(
            f"the folder {path!r} holds {stray!r}, which Holdall did not write there, so it is not replaced; "
            "name a new folder"
        )


def _files_under(folder: Path) -> Iterator[str]:
    try:
        for each in sorted(folder.iterdir()):
            if each.is_dir() and not each.is_symlink():
                yield from (f"{each.name}/{name}" for name in _files_under(each))
            elif each.name not in _LITTER:
                yield each.name
    except OSError as error:
        raise InputError(f"cannot read the folder {str(folder)!r}: {error.strerror}") from None


def _written_in(folder: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        if (folder / _LISTING).is_file():
            return set(json.loads((folder / _LISTING).read_bytes()))
    for path in sorted(folder.glob("*.safetensors"))[:1]:
        with contextlib.suppress(ModelError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
            if safetensors.is_safetensors(file := open_model_file(str(path))):
                return set(json.loads(safetensors.read_header(file)[0][FILES_KEY]))
    return set()


class FolderWriter:
    """Writes a folder of these files. One that holds any of the `inputs` is never replaced."""

    notes: Sequence[str] = ()

    def __init__(self, files: Mapping[str, Content], inputs: Sequence[OpenFile]) -> None:
        self._files, self._inputs = files, inputs
        self.nbytes = sum(each.nbytes for each in files.values())

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused."""
        require_replaceable(path, self._inputs)
        require_room(path, self.nbytes, is_folder=True)
        for name, each in self._files.items():
            require_file_size(os.path.join(path, name), each.nbytes)

    def write(self, path: str) -> None:
        self.check(path)
        _write_folder(path, self._files)


def _write_folder(path: str, files: Mapping[str, Content]) -> None:
    """Writes the files in a hidden folder, which then takes the place of `path`."""
    real = os.path.realpath(path)
    try:
        with _hidden_beside(real) as hidden:
            new, old = Path(hidden, "new"), Path(hidden, "old")
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                with SyncedFile(new / name, "x") as file:
                    for chunk in content.chunks():
                        file.write(chunk)
                    file.sync()
            for folder in {(new / name).parent for name in files}:
                sync_folder(str(folder))
            require_replaceable(path)  # Again, since writing may have taken minutes.
            _swap(new, real, old)
        sync_folder(os.path.dirname(real))
    except OSError as error:
        raise HoldallError(f"cannot write {path!r}: {error.strerror or error}") from error


def _swap(new: Path, place: str, old: Path) -> None:
    try:
        if os.path.exists(place):
            new.chmod(stat.S_IMODE(os.stat(place).st_mode))
            os.rename(place, old)
        os.rename(new, place)
    finally:
        if old.exists() and new.exists():
            os.rename(old, place)


@contextlib.contextmanager
def _hidden_beside(path: str) -> Iterator[str]:
    """A folder that lasts for the block. Its lock tells it from one that a killed process left, which is removed."""
    parent, name = os.path.split(path)
    start = f".{name[:SHORT_NAME_CHARACTERS]}."
    for each in os.listdir(parent):
        if re.fullmatch(rf"{re.escape(start)}[0-9a-f]{{12}}\.unfinished", each):
            with contextlib.suppress(OSError), open(os.path.join(parent, each, _LOCK), "r+b") as abandoned:
                if try_lock(abandoned.fileno()):
                    shutil.rmtree(os.path.join(parent, each))
    while True:
        os.mkdir(hidden := os.path.join(parent, f"{start}{os.urandom(6).hex()}.unfinished"))
        try:
            with open(os.path.join(hidden, _LOCK), "xb") as lock:
                if try_lock(lock.fileno()) and is_still_at(lock.name, lock.fileno()):
                    yield hidden
                    return
        finally:
            shutil.rmtree(hidden, ignore_errors=True)
