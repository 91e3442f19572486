"""Decoding with a cache that a model declares as inputs and outputs, as ONNX files do."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.description import describe
from holdall.description.decoder import CacheEntry
from holdall.generate.decoder import LENGTH, LOGITS, TOKENS, Feeds, TextDecoder, assuming, logits_name
from holdall.ir.graph import Graph
from holdall.ir.sizes import Dim, Shape, must_equal, symbol, typical
from holdall.ir.types import FLOAT32, INT64, Array, TensorType, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.slicing import Concatenate
from holdall.ops.tensor import Tensor
from holdall.runtime.feeds import Shapes
from holdall.runtime.growth import GrowingSession

_CACHE, _ENTRIES = "cache", "entries"
_PAST = symbol("past")


class ExportedDecoder(TextDecoder):
    """Reads the prompt at once, and then a token at a time. The cache is one array, with a row for each position.

    Each state is an array of its own, which a run gives back anew.
    """

    def _prepare(self, room: int) -> Feeds:
        self._widths = [math.prod(map(typical, each.shape(1, 1))) for each in self._decoder.cache.values()]
        self._state_shapes = {name: (1, *map(typical, shape)) for name, shape in self._decoder.states.items()}
        self._states: dict[str, Array] = {}
        self._room, self._cached, length = room, 0, len(self._tokens)
        vars(self).pop("_cache", None)
        shapes = [*(self._shapes(1, past) for past in (room - 1, length) if room > length), self._shapes(length, 0)]
        self._short_length = describe(self._decoder.model).short_rotation_length
        if self._short_length and length <= self._short_length < room:
            shapes.append(self._shapes(self._short_length + 1, 0))
        if isinstance(self._session, GrowingSession):
            self._session.largest = shapes[0]
        else:
            graph = self._graph({TOKENS: (1, LENGTH), _CACHE: (_PAST, sum(self._widths))}, length=1)
            self._session = GrowingSession(graph, self._decoder.model.store, self._options, self._graph, shapes[0])
        return [{x: TensorType(INT64 if x == TOKENS else FLOAT32, each[x]) for x in each} for each in shapes]

    def close(self) -> None:
        vars(self).pop("_cache", None)
        super().close()

    def _shapes(self, length: int, past: int) -> Shapes:
        return {TOKENS: (1, length), _CACHE: (past, sum(self._widths)), **self._state_shapes}

    @functools.cached_property
    def _cache(self) -> Array:
        """The keys and values, allocated only once the budget is known to have room for them."""
        return np.empty((self._room, sum(self._widths)), FLOAT32)

    def logits(self) -> Array:
        end = len(self._tokens)
        start = 0 if end - 1 == self._short_length else self._cached  # The cached keys have the wrong rotation now.
        if start == 0:
            self._states = {name: np.zeros(shape, FLOAT32) for name, shape in self._state_shapes.items()}
        feed = {TOKENS: np.array([self._tokens[start:]], INT64), _CACHE: self._cache[:start], **self._states}
        results = self.session.run(feed, {_ENTRIES: self._cache[start:end]})
        self._cached, self._states = end, {name: results[self._decoder.presents[name]] for name in self._states}
        return results[LOGITS]

    def _graph(self, shapes: Mapping[str, Shape], length: int | None = None) -> Graph:
        builder, cached, presents = GraphBuilder(), self._decoder.cache, self._decoder.presents
        with builder.active():
            tokens = assuming(builder.input(TOKENS, ValueType(INT64, shapes[TOKENS])), length)
            rows = builder.input(_CACHE, ValueType(FLOAT32, shapes[_CACHE]))
            past = {name: builder.input(name, ValueType(FLOAT32, x)) for name, x in self._state_shapes.items()}
            ends = np.cumsum(self._widths).tolist()
            for (name, each), width, end in zip(cached.items(), self._widths, ends, strict=True):
                others = [size for axis, size in enumerate(each.shape(1, 1)) if axis != each.axis]
                past[name] = ops.moveaxis(rows[:, end - width : end].reshape(rows.shape[0], *others), 0, each.axis)
            outputs = self._decoder.include(builder, tokens, past=past if rows.shape[0] != 0 else None)
            entries = [_new_rows(x, outputs[presents[x]], cached[x], rows.shape[0], tokens.shape[1]) for x in cached]
            results = {
                LOGITS: outputs[logits_name(outputs)][:, -1:].reshape(-1),
                _ENTRIES: ops.concatenate(entries, 1),
                **{presents[name]: outputs[presents[name]].astype(FLOAT32) for name in self._state_shapes},
            }
        return builder.finish(results)


def _new_rows(name: str, present: Tensor, cached: CacheEntry, past: Dim, length: Dim) -> Tensor:
    if not all(map(must_equal, present.shape, cached.shape(1, past + length))):
        raise InputError(f"{name!r} becomes {present.type}, which is not the past with the new tokens after it")
    node = present.value.node
    if node and node.primitive == Concatenate(cached.axis) and node.inputs[-1].type.shape[cached.axis] == length:
        new = ops.moveaxis(Tensor(node.inputs[-1]), cached.axis, 0)  # A slice would keep the whole alive.
    else:
        new = ops.moveaxis(present, cached.axis, 0)[past:]
    return new.astype(FLOAT32).reshape(length, -1)
