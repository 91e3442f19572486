"""Moves weights between Transformers' layout and GGUF's, as they are read and without rounding any."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache

import numpy as np

from holdall.formats.merging import Merged
from holdall.io.payloads import elements
from holdall.ir.encodings import ENCODINGS, EncodedWeight
from holdall.ir.sizes import typical
from holdall.ir.stacks import Pieced
from holdall.ir.types import Array
from holdall.ir.weights import CHUNK_BYTES, FileWeight, TransposedWeight, Weight
from holdall.models.config import INTERLEAVED, TILED, TRANSPOSED, Config
from holdall.rewrite.adapters import Rows

_ROTATED = tuple(f".{module}.{part}" for module in ("q_proj", "k_proj") for part in ("weight", "bias"))
_BY_COLUMNS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


class _Shuffled(Pieced):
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


class _ShuffledColumns(Pieced):
    """A matrix whose rows each consist of equal runs, which are those that `order` lists of another's."""

    def __init__(self, source: Weight, order: list[int]) -> None:
        self.type, self._source, self._order = source.type, source, order

    def read_into(self, target: Array, start: int = 0) -> None:
        width, done = typical(self.type.shape[1]), 0
        row_bytes = width * self.type.dtype.itemsize
        while done < len(target):
            top, skipped = divmod(start + done, row_bytes)
            height = -(-min(skipped + len(target) - done, CHUNK_BYTES // 4) // row_bytes)
            rows = elements(self._source, top * width, height * width).reshape(height, len(self._order), -1)
            part = rows.take(self._order, 1).reshape(-1).view(np.uint8)[skipped:][: len(target) - done]
            target[done : done + len(part)] = part
            done += len(part)


class Transposed(Pieced):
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
    if isinstance(weight, TransposedWeight | Transposed):
        return weight.stored if isinstance(weight, TransposedWeight) else weight.source
    return TransposedWeight(weight) if type(weight) is FileWeight else Transposed(weight)


def _shuffled(weight: Weight, order: list[int]) -> Weight:
    if isinstance(weight, EncodedWeight) and weight.type.rank == 2:
        return EncodedWeight(_Shuffled(weight.stored, order), weight.encoding)
    return _Shuffled(weight, order)


def _shuffled_columns(weight: Weight, order: list[int]) -> Weight:
    """It keeps any encoding but blocks, which may be longer than a run."""
    if isinstance(weight, EncodedWeight) and weight.encoding in ENCODINGS:
        return EncodedWeight(_ShuffledColumns(weight.stored, order), weight.encoding)
    return _ShuffledColumns(weight, order)


def _value_head_orders(config: Config, tiles: bool) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """The orders of the rows and of the columns of linear attention's weights, by how their names end."""
    heads, depth, width = (config.count(f"linear_{x}") for x in ("num_key_heads", "key_head_dim", "value_head_dim"))
    if (count := config.count("linear_num_value_heads")) == heads:
        return {}, {}
    order, keys = np.arange(count).reshape((heads, -1) if tiles else (-1, heads)).T.ravel(), 2 * heads * depth
    values = (order[:, None] * width + np.arange(width)).ravel()
    rows = dict.fromkeys((".in_proj_a.weight", ".in_proj_b.weight", ".A_log", ".dt_bias"), order.tolist())
    rows[".in_proj_qkv.weight"] = rows[".conv1d.weight"] = [*range(keys), *(keys + values).tolist()]
    return rows | {".in_proj_z.weight": values.tolist()}, {".out_proj.weight": order.tolist()}


class Relayout:
    """Gives the weights of a family's model, which have one layout, in another. A weight always gets the same view."""

    def __init__(self, config: Config, had: Collection[str], wanted: Collection[str]) -> None:
        changes = {*had} ^ {*wanted}
        self._transposes, self._views = TRANSPOSED in changes, dict[Weight, Weight]()
        self._rows, self._columns = _value_head_orders(config, TILED in wanted) if TILED in changes else ({}, {})
        if INTERLEAVED in changes:
            features = config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))
            order = np.arange(features).reshape((2, -1) if INTERLEAVED in wanted else (-1, 2)).T.ravel().tolist()
            self._rows |= dict.fromkeys(_ROTATED, order)

    def factors(self, name: str, left: Weight, right: Weight) -> tuple[Weight, Weight]:
        """The factors of an adapter, with the rows of the first and the columns of the second as their weight's."""
        rows, columns = (_order_for(name, each) for each in (self._rows, self._columns))
        return _shuffled(left, rows) if rows else left, _shuffled_columns(right, columns) if columns else right

    def __call__(self, name: str, weight: Weight) -> Weight:
        rows = weight.type.rank > 0 and _order_for(name, self._rows)
        columns = weight.type.rank == 2 and _order_for(name, self._columns)
        if not (rows or columns or (self._transposes and name.endswith(_BY_COLUMNS) and weight.type.rank == 2)):
            return weight
        if isinstance(weight, Merged):
            kind, base = type(weight), self(name, weight.base)
            if rows or columns:
                return kind(base, *self.factors(name, weight.left, weight.right), weight.scale, weight.rows)
            other = Rows.INPUTS if weight.rows == Rows.OUTPUTS else Rows.OUTPUTS
            return kind(base, transposed(weight.right), transposed(weight.left), weight.scale, other)
        if weight not in self._views:
            moved = _shuffled_columns(weight, columns) if columns else _shuffled(weight, rows) if rows else None
            self._views[weight] = moved or transposed(weight)
        return self._views[weight]


def _order_for(name: str, orders: Mapping[str, list[int]]) -> list[int]:
    return next((order for ending, order in orders.items() if name.endswith(ending)), [])
