"""What `holdall.lite` and `holdall.ort` share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO, TypeAlias

from holdall.api.model import Model, load
from holdall.base.errors import InputError, ModelError
from holdall.formats.locations import hub_name

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Model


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
