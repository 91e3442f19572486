"""What `holdall.lite` and `holdall.ort` share."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from holdall.api.model import Model, load
from holdall.base.errors import InputError, ModelError
from holdall.formats.locations import hub_name
from holdall.ir.types import Array, DType
from holdall.runtime import Options

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Model
BUDGET_VARIABLE = "HOLDALL_BUDGET"
_msync, _MS_ASYNC = ctypes.CDLL(None).msync, 1  # With this flag it only checks its range.


def budget_or_default(budget: int | str | None) -> int | str | None:
    """The budget that was given, or else the environment's, which reaches code that makes its own sessions."""
    if budget is not None:
        return budget
    text = os.environ.get(BUDGET_VARIABLE, "").strip() or None
    try:
        Options(text).budget_bytes()
    except InputError as error:
        raise InputError(f"{BUDGET_VARIABLE}: {error}") from None
    return text


def array_at(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """An array over memory that the caller owns and keeps alive, as the C interfaces of both libraries allow."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    if not isinstance(address, int | np.integer) or isinstance(address, bool) or address <= 0:
        raise InputError(f"an address is a whole number above 0, such as array.ctypes.data, but got {address!r}")
    if not _is_mapped(int(address), nbytes):
        raise InputError(f"this process has no {nbytes:,} bytes at the address {address:#x}; check it, and the shape")
    return np.frombuffer(memoryview((ctypes.c_byte * nbytes).from_address(int(address))), dtype).reshape(shape)


def _is_mapped(address: int, nbytes: int) -> bool:
    """Whether all the pages exist, which catches a number that was never an address. It cannot tell whose they are."""
    first = address - address % mmap.PAGESIZE
    span = ctypes.c_void_p(first), ctypes.c_size_t(address + nbytes - first)
    return address + nbytes <= sys.maxsize and not _msync(*span, _MS_ASYNC)


def opened(source: ModelLike) -> Model:
    """Opens a model from a path, a stream or bytes. Those two go to a nameless file, to be mapped and streamed."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        return load(Path(source) if hub_name(source) else source)  # A `Path` is never looked for on the hub.
    import io
    import shutil
    import tempfile

    if not isinstance(source, bytes | bytearray | memoryview) and (
        isinstance(source, io.TextIOBase) or not hasattr(source, "read")
    ):
        raise InputError(f"a model is a path, bytes or a file opened with 'rb', but got a {type(source).__name__}")
    # The folder holds nothing else, so a model that names external data can reach no file.
    with tempfile.TemporaryDirectory(prefix="holdall-") as folder:
        path = os.path.join(folder, "model")
        with open(path, "wb") as file:
            if isinstance(source, bytes | bytearray | memoryview):
                file.write(source)
            else:
                shutil.copyfileobj(source, file)
        try:
            return load(path)
        except ModelError as error:
            raise ModelError(str(error).replace(repr(path), "the model given as bytes")) from None
