"""The arrays of a file as examples, which lie along their first axis."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import BatchType, Examples, digest
from holdall.description import describe
from holdall.description.signature import LABELS, tokens_name
from holdall.io.arrays import ArraySource
from holdall.ir.types import Array, TensorType
from holdall.models.names import POSITIONS
from holdall.ops.functional import IGNORED_LABEL

SAMPLED_EXAMPLES = 32


class ArrayExamples(Examples):
    """The examples of named arrays, one for each place on their first axis."""

    def __init__(self, arrays: Mapping[str, ArraySource], loss: str | None) -> None:
        counts = {name: source.shape[0] if source.shape else 0 for name, source in arrays.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise InputError(
                f"every array needs the same number of examples on its first axis, at least one, but {found}"
            )
        self._arrays, self.count, self.loss = arrays, max(counts.values()), loss

    def types(self, size: int) -> list[BatchType]:
        return [{name: TensorType(source.dtype, (size, *source.shape[1:])) for name, source in self._arrays.items()}]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return {name: source.rows(rows) for name, source in self._arrays.items()}

    def labels(self, rows: Sequence[int]) -> Array:
        return self._arrays[LABELS].rows(rows).reshape(-1)

    def unchecked(self, name: str, rows: Sequence[int]) -> tuple[Sequence[int], Array] | None:
        source = self._arrays.get(name)
        return (rows, source.rows(rows)) if source is not None and source.dtype.kind in "iu" else None

    def fingerprint(self) -> str:
        checksums = {}
        for name, source in self._arrays.items():
            checksum = 0
            for chunk in source.chunks():
                checksum = zlib.crc32(chunk, checksum)
            checksums[name] = (source.dtype.name, source.shape, checksum)
        return digest(sorted(checksums.items()))


def implied_loss(model: Model, arrays: Mapping[str, ArraySource]) -> str:
    graph, labels = model.graph, arrays.get(LABELS)
    if labels is not None and describe(model).is_multi_label and (labels.dtype.kind == "f" or labels.shape[1:] > (1,)):
        return "bce"
    if labels is not None and labels.dtype.kind == "f":
        return "mse"
    if describe(model).is_language_model and (labels is None or _repeats(labels, arrays[tokens_name(graph)])):
        return "causal_lm"
    return "cross_entropy"


def require_plain_positions(path: str, positions: ArraySource, mask: ArraySource | None) -> None:
    """Refuses positions that differ from those that a model counts itself, with or without the padding."""
    for start in range(0, positions.shape[0] if positions.shape else 0, SAMPLED_EXAMPLES):
        rows = range(start, min(start + SAMPLED_EXAMPLES, positions.shape[0]))
        given = positions.rows(rows).reshape(len(rows), -1)
        has_mask = mask is not None and mask.shape == positions.shape
        is_real = mask.rows(rows).reshape(given.shape) != 0 if mask and has_mask else np.ones(given.shape, bool)
        ways = (np.arange(given.shape[1]), is_real.cumsum(1) - 1)
        if not (is_plain := np.any([((given == each) | ~is_real).all(1) for each in ways], 0)).all():
            raise InputError(
                f"{POSITIONS!r} does not count up from 0 in example {rows[int(is_plain.argmin())]} of {path!r}, "
                "as this model does; give each text a row of its own, or remove that array to read a row as one text"
            )


def _repeats(labels: ArraySource, tokens: ArraySource) -> bool:
    """Whether the labels are the tokens themselves, and so neither shifted already nor those of masked words."""
    if labels.shape != tokens.shape or not labels.shape:
        return False
    for start in range(0, min(labels.shape[0], tokens.shape[0]), SAMPLED_EXAMPLES):
        rows = range(start, min(start + SAMPLED_EXAMPLES, labels.shape[0], tokens.shape[0]))
        if (counted := (sample := labels.rows(rows)) != IGNORED_LABEL).any():
            return bool((sample == tokens.rows(rows))[counted].all())
    return True
