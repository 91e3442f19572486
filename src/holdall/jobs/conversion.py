"""Converting a model: opening it for a task, and writing it in another format inside the budget of the process."""

from __future__ import annotations

import math

from holdall.api.model import Model, feeding, with_metadata
from holdall.api.saving import saves_folder, write_model, writer_for
from holdall.base.errors import BudgetError, InputError
from holdall.base.units import MIB, format_size
from holdall.description.family import for_task
from holdall.formats.dispatch import family_of, names_file
from holdall.formats.gguf import names_gguf
from holdall.formats.metadata import TUNING_KEY
from holdall.formats.transformers.companions import is_of_pipeline
from holdall.models.names import FEATURES, GENERATION, SEGMENTS
from holdall.system.limits import auto_budget, current_resident_bytes, peak_resident_bytes

WRITING_BYTES = 12 * MIB  # The chunks that are read, merged, transposed and rounded at one time, and the kernels' code.
_SPARE_BYTES = 2 * MIB  # How far the same work differs in size from one process to the next.
_HEAD_KEY = 1 << 40


def headed_for(model: Model, task: str | None) -> tuple[Model, list[str]]:
    """A family's model with the head for a task, and the names of the weights that are new."""
    own = family_of(model.source)
    if not own or task in (None, own.architecture.task):
        return model, []
    stale = [name for name in model.metadata if name == TUNING_KEY or (is_of_pipeline(name) and task != FEATURES)]
    headed = for_task(with_metadata(model, {}, stale), str(task), _HEAD_KEY)
    made = family_of(headed.source)
    assert made
    return headed, sorted(made.weights.keys() - made.file_names.keys())


def require_format(model: Model | None, output: str) -> None:
    """Refuses a name that tells no format. `model` is None for one that is yet to come from PyTorch."""
    if model is None and names_gguf(output):
        raise InputError(f"cannot write {output!r}: Holdall does not define this architecture; end the name in .onnx")
    if not names_file(output) and not (model and saves_folder(model, output)):
        raise InputError(
            f"cannot tell which format {output!r} is to have; end its name in .hold or .onnx, .gguf or .safetensors "
            "(a folder is for a model in safetensors or GGUF that Holdall opens by itself)"
        )


def require_budget(budget: int | str, needed_bytes: int, what: str) -> None:
    """Refuses a budget that is a size, and is below what some work takes."""
    if isinstance(budget, int) and needed_bytes > budget:
        minimum = math.ceil((needed_bytes + _SPARE_BYTES) / MIB)
        problem = f"{format_size(budget)} is too little for {what}"
        raise BudgetError(f"{problem}; --budget {minimum}MiB works", minimum * MIB)


def write_converted(model: Model, output: str, budget: int | str, quantize: str | None = None) -> Model:
    """Writes a model, and returns it as written: in a file, a decoder has the inputs that those on the hub do."""
    require_format(model, output)
    own = family_of(model.source)
    if own and own.architecture.task == GENERATION and names_file(output) and not names_gguf(output):
        model = feeding(model, model.source.defaults.keys() - {SEGMENTS})
    writer = writer_for(model, output, quantize)
    writer.check(output)  # It builds all that `write` does but the chunks, so the peak so far is that of the rest.
    limit = current_resident_bytes() + auto_budget() if budget == "auto" else budget
    require_budget(limit, peak_resident_bytes() + WRITING_BYTES, "this model's graph and tokenizer")
    write_model(writer, output)
    return model
