"""What can be told of a Transformers model from its files, before PyTorch is imported."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

from holdall.base.errors import InputError, ModelError
from holdall.base.units import MIB
from holdall.formats.downloads import CHECKPOINT_FILES, fetch_checkpoint
from holdall.formats.locations import MODEL_SUFFIXES, hub_name
from holdall.formats.metadata import Metadata
from holdall.formats.peft import ADAPTER_CONFIG
from holdall.formats.transformers.companions import CONFIG, with_companions
from holdall.io import safetensors
from holdall.ir.weights import open_model_file

GENERATION, FEATURES = "text-generation", "feature-extraction"
# For each task, how the names of its classes end in Transformers. The first follows "AutoModel" too.
TASKS = {
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "fill-mask": ("ForMaskedLM",),
    GENERATION: ("ForCausalLM", "LMHeadModel"),
    "image-classification": ("ForImageClassification",),
    FEATURES: ("",),
}
_EXPORTER_BYTES = 600 * MIB


class PretrainedFiles(NamedTuple):
    """A Transformers model's folder, with its task, its companions and the files of its weights."""

    folder: str
    task: str
    metadata: Metadata
    files: list[Path]
    float_bytes: int

    def has_family(self, task: str | None) -> bool:
        """Whether a family of ours defines the model, with a head for this task or for its own."""
        from holdall.formats.transformers.architecture import architecture_of
        from holdall.formats.transformers.reader import lacking

        if lacking(self.folder, self.folder):
            return False
        return task is None or task in architecture_of(self.metadata).family.heads

    @property
    def converting_bytes(self) -> int:
        """The memory that converting takes. Narrow weights are held as stored, too, while they are widened."""
        stored_bytes = sum(file.stat().st_size for file in self.files)
        return _EXPORTER_BYTES + self.float_bytes + stored_bytes * (stored_bytes < self.float_bytes)


def find_checkpoint(name: str, task: str | None) -> PretrainedFiles | None:
    """Finds a Transformers model's files. A model file, or a place with no such weights, gives None."""
    if task not in (None, *TASKS):
        raise InputError(f"there is no task {task!r}; choose from {', '.join(TASKS)}")
    on_hub = hub_name(name)
    folder = fetch_checkpoint(on_hub) if on_hub and not on_hub.file else name
    patterns = CHECKPOINT_FILES if os.path.isfile(Path(folder, CONFIG)) else ()
    files = [path for each in patterns for path in Path(folder).glob(each) if path.suffix == ".safetensors"]
    if not files:
        if task and Path(folder, ADAPTER_CONFIG).is_file():
            raise InputError(
                f"{name!r} is an adapter; to choose a task, name its base model, and give it with --adapter"
            )
        if task or (patterns and not on_hub and not _has_model_file(folder)):
            raise InputError(
                f"{name!r} has no {CONFIG} with a model.safetensors beside it; write those with `save_pretrained` "
                "(weights in a .bin file are pickled, and are never read)"
            )
        return None
    metadata = with_companions({}, folder)
    return PretrainedFiles(folder, task or _own_task(metadata), metadata, files, 4 * sum(map(_element_count, files)))


def _has_model_file(folder: str) -> bool:
    paths = (path for each in ("*", "onnx/*") for path in Path(folder).glob(each))
    return any(path.suffix.lower() in MODEL_SUFFIXES or path.name == ADAPTER_CONFIG for path in paths)


def _own_task(metadata: Metadata) -> str:
    classes = metadata.settings(CONFIG).get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    return next(task for task, endings in TASKS.items() if name.endswith(endings))


def _element_count(path: Path) -> int:
    try:
        return sum(math.prod(entry.shape) for entry in safetensors.read_header(open_model_file(str(path)))[1].values())
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelError(f"{str(path)!r} is no safetensors file; fetch or copy it again") from None
