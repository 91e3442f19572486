"""A layer's key-value cache in pages: attention over it and the new keys, and storing those.

The pages are [pages, heads, PAGE_KEYS * (key features + value features)], in float32 or as the uint16 bits of float16.
`native/kernels/cache_pages.h` says how a page is laid out. Each text of a batch has a row in a table of page numbers,
which starts over where it ends. So texts can share pages, and a sliding window goes round a few.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from holdall import _native
from holdall.ir.encodings import HALF_BITS
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, KernelCall, Labels, Primitive, real, same_shape
from holdall.ir.sizes import Dim
from holdall.ir.types import FLOAT32, INT64, DType, ValueType
from holdall.ops.attention import HEADS_INSIDE, by_sharers, spans_around
from holdall.ops.creation import arange
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.tensor import Tensor
from holdall.ops.views import broadcast_to

PAGE_KEYS = _native.PAGE_KEYS


class Entries(NamedTuple):
    """New keys and values, and the cache that they follow."""

    key: Tensor  # These two are [batch, heads, positions, features].
    value: Tensor
    pages: Tensor
    table: Tensor  # int64 [batch, count].
    start: Tensor  # int64 [batch]: the position of the first new key. Those that fall before 0 are padding.


def pages_type(dtype: DType, count: Dim, key: ValueType, value: ValueType) -> ValueType:
    return ValueType(dtype, (count, key.shape[1], PAGE_KEYS * (key.shape[3] + value.shape[3])))


def page_count(positions: int, window: int | None) -> int:
    """How many pages a text needs, of which each query sees at most `window` positions, its own included."""
    whole = -(-positions // PAGE_KEYS)
    return whole if window is None else min(whole, -(-(window - 1) // PAGE_KEYS) + 1)


class _CachePrimitive(Primitive):
    def _require_entries(self, inputs: Sequence[ValueType]) -> None:
        key, value, pages, table, start = inputs
        fits = key.dtype == value.dtype == FLOAT32 and key.rank == 4 and same_shape(key.shape[:3], value.shape[:-1])
        fits = fits and pages in (pages_type(each, pages.shape[0], key, value) for each in (FLOAT32, HALF_BITS))
        fits = fits and start == (INT64, key.shape[:1]) and (table.dtype, table.shape[:-1]) == start
        self.require(fits, "needs float32 keys and values, pages of their size, a table and a start", inputs)


@dataclass(frozen=True)
class CachedAttention(_CachePrimitive):
    """Attends as `Attention` does, given a query, `Entries`, and each query's first and end position.

    It rounds the new keys and values as the pages do, so no bit of the result shows where a text was cut.
    """

    scale: float

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self._require_entries(inputs[1:6])
        return [ValueType(FLOAT32, (*inputs[0].shape[:3], last)) for last in (inputs[2].shape[3], 2)]

    def accepts(self, index: int, layout: Layout) -> bool:
        return index != 3 or layout == Layout.dense(layout.type)

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], HEADS_INSIDE), Layout.dense(outputs[1])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        (batch, heads, queries, depth), (_, shared, _, width) = inputs[0].shape, inputs[2].shape
        query, *spans, out, stats = (by_sharers(each, shared) for each in (inputs[0], *inputs[6:], *outputs))
        each_query = [WHOLE, WHOLE, WHOLE, "queries"]
        rows = [*each_query, WHOLE]
        axes: list[Labels] = [rows, *([WHOLE] * x.rank for x in inputs[1:6]), each_query, each_query, rows, rows]
        attrs = real(self.scale), 1, 1, real(-math.inf), real(0)
        flops = 2 * (depth + width) * batch * heads * queries * inputs[4].shape[1] * PAGE_KEYS
        return KernelCall(self.name, [query, *inputs[1:6], *spans], [out, stats], attrs, axes, flops=flops)


@dataclass(frozen=True)
class CacheStore(_CachePrimitive):
    """Takes `Entries`, and gives the pages with the new keys and values in them."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self._require_entries(inputs)
        return [inputs[2]]

    def accepts(self, index: int, layout: Layout) -> bool:
        return index != 2 or layout == Layout.dense(layout.type)

    def overwrites(self, output: int, index: int) -> bool:
        return index == 2

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return KernelCall(self.name, inputs, outputs)


def attend_cached(query: Tensor, entries: Entries, scale: float, window: int | None) -> list[Tensor]:
    """Causal attention at the new positions, and its statistics. A query sees at most `window` keys."""
    positions = entries.start[:, None, None] + arange(query.shape[2])
    _, limits = spans_around(positions, 0, None if window is None else window - 1, 0)
    bounds = (broadcast_to(each, query.shape[:3]) for each in limits if each is not None)
    return apply_all(CachedAttention(scale), query, *entries, *bounds)


def stored(entries: Entries) -> Tensor:
    return apply(CacheStore(), *entries)
