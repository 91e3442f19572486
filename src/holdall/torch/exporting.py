"""`from_torch`: a PyTorch module as a `Model`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from holdall.api.model import Model, for_training, load
from holdall.base.errors import InputError, ModelError
from holdall.base.extras import require
from holdall.runtime.spill import default_folder

if TYPE_CHECKING:
    from holdall.formats.onnx.writer import ModelWriter


def from_torch(module: Any, example_inputs: Any) -> Model:
    """Converts a PyTorch module to a `Model` with a copy of its weights, under the names of its `state_dict`.

    It runs as `module.eval()` does, and trains as the module does in its present mode, with dropout and batch
    statistics if those are on. The batch and the sequence length are dynamic where the module allows.

    Args:
        example_inputs: A tensor, a tuple of arguments, or a dictionary of keyword arguments.
    """
    require_exporter("ha.from_torch")
    from holdall.torch.assembling import onnx_file
    from holdall.torch.calls import Call

    return reopened(onnx_file(Call.of(module, example_inputs)).writer, "the module")


def require_exporter(purpose: str, *others: str) -> None:
    for package in ("torch", "onnxscript", *others):
        require(package, "torch", purpose)


def reopened(writer: ModelWriter, what: str) -> Model:
    """Loads a written model through a nameless file, so that its weights can be streamed like any others."""
    import tempfile

    try:
        default_folder().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="export-", dir=default_folder())
    except OSError:  # There is no cache folder in some containers.
        scratch = tempfile.TemporaryDirectory(prefix="holdall-")
    with scratch as folder:
        path = os.path.join(folder, "model.onnx")
        writer.write(path)
        try:
            model = load(path)
            for_training(model)  # So that what only training needs is refused now, and not later.
        except (ModelError, InputError) as error:
            raise ModelError(str(error).replace(repr(path), what)) from None
    return model
