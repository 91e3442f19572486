"""Moves weights between Transformers' layout and GGUF's, as they are read and without rounding any."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

import numpy as np

from holdall.formats.merging import Merged
from holdall.io.payloads import elements
from holdall.ir.encodings import ENCODINGS, EncodedWeight
from holdall.ir.sizes import typical
from holdall.ir.types import Array
from holdall.ir.weights import CHUNK_BYTES, FileWeight, TransposedWeight, Weight
from holdall.models.config import INTERLEAVED, TRANSPOSED, Config
from holdall.rewrite.adapters import Rows

_ROTATED = tuple(f".{module}.{part}" for module in ("q_proj", "k_proj") for part in ("weight", "bias"))
_BY_COLUMNS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


class _View(Weight):
    def array(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        self.read_into(raw)
        return self.shaped(raw)


class _Shuffled(_View):
    """A weight whose rows, within each head, are those that `order` lists of another's."""

    def __init__(self, source: Weight, order: list[int]) -> None:
        self.type, self._source, self._order = source.type, source, order

    def read_into(self, target: Array, start: int = 0) -> None:
        row_bytes, done = self.nbytes // typical(self.type.shape[0]), 0
        while done < len(target):
            row, skipped = divmod(start + done, row_bytes)
            head, place = divmod(row, len(self._order))
            part = target[done : done + row_bytes - skipped]
            self._source.read_into(part, (head * len(self._order) + self._order[place]) * row_bytes + skipped)
            done += len(part)


class _Transposed(_View):
    """The transpose of any matrix. Each band of its rows takes a pass over all of that."""

    def __init__(self, source: Weight) -> None:
        self.type, self.source = source.type._replace(shape=source.type.shape[::-1]), source

    def read_into(self, target: Array, start: int = 0) -> None:
        row_bytes, done = self.nbytes // typical(self.type.shape[0]), 0
        height = max(2 * CHUNK_BYTES // row_bytes, 1)
        while done < len(target):
            number, skipped = divmod(start + done, height * row_bytes)
            part = _band(self.source, number * height, height)[skipped:][: len(target) - done]
            target[done : done + len(part)] = part
            done += len(part)


@lru_cache(1)
def _band(matrix: Weight, left: int, width: int) -> Array:
    """The bytes of some columns of a matrix, one after another."""
    rows, columns = map(typical, matrix.type.shape)
    band = np.empty((min(width, columns - left), rows), matrix.type.dtype)
    step = max(CHUNK_BYTES // 16 // columns, 1)
    for top in range(0, rows, step):
        part = elements(matrix, top * columns, step * columns).reshape(-1, columns)
        band[:, top : top + step] = part[:, left : left + width].T
    return band.reshape(-1).view(np.uint8)


def transposed(weight: Weight) -> Weight:
    """The transpose of a matrix. It keeps any encoding but blocks, which run along the rows."""
    if isinstance(weight, EncodedWeight) and weight.encoding in ENCODINGS:
        return EncodedWeight(transposed(weight.stored), weight.encoding)
    if isinstance(weight, TransposedWeight | _Transposed):
        return weight.stored if isinstance(weight, TransposedWeight) else weight.source
    return TransposedWeight(weight) if type(weight) is FileWeight else _Transposed(weight)


def _shuffled(weight: Weight, order: list[int]) -> Weight:
    if isinstance(weight, EncodedWeight) and weight.type.rank == 2:
        return EncodedWeight(_Shuffled(weight.stored, order), weight.encoding)
    return _Shuffled(weight, order)


class Relayout:
    """Gives the weights of a family's model, which have one layout, in another. A weight always gets the same view."""

    def __init__(self, config: Config, had: Collection[str], wanted: Collection[str]) -> None:
        changes = {*had} ^ {*wanted}
        self._transposes, self._order, self._views = TRANSPOSED in changes, list[int](), dict[Weight, Weight]()
        if INTERLEAVED in changes:
            features = config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))
            self._order = np.arange(features).reshape((2, -1) if INTERLEAVED in wanted else (-1, 2)).T.ravel().tolist()

    def __call__(self, name: str, weight: Weight) -> Weight:
        is_shuffled = bool(self._order) and name.endswith(_ROTATED) and weight.type.rank > 0
        if not is_shuffled and not (self._transposes and name.endswith(_BY_COLUMNS) and weight.type.rank == 2):
            return weight
        if isinstance(weight, Merged):
            kind, base = type(weight), self(name, weight.base)
            if is_shuffled:
                return kind(base, _shuffled(weight.left, self._order), weight.right, weight.scale, weight.rows)
            rows = Rows.INPUTS if weight.rows == Rows.OUTPUTS else Rows.OUTPUTS
            return kind(base, transposed(weight.right), transposed(weight.left), weight.scale, rows)
        if weight not in self._views:
            self._views[weight] = _shuffled(weight, self._order) if is_shuffled else transposed(weight)
        return self._views[weight]
