"""Decoding a model of one of our families, whose key-value cache is state that the plan changes in place.

A run reads some tokens at a position, which is data and no size. So one plan serves all chunks of a prompt, and
another all later tokens.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.description import describe
from holdall.description.decoder import Decoder
from holdall.generate.decoder import LENGTH, LOGITS, TOKENS, Feeds, TextDecoder, logits_name
from holdall.ir.encodings import HALF_BITS
from holdall.ir.graph import Graph, Node
from holdall.ir.sizes import Shape, symbol, typical
from holdall.ir.types import FLOAT32, INT64, Array, TensorType, ValueType
from holdall.ir.weights import Weights, ZeroWeight
from holdall.models.names import POSITIONS
from holdall.ops.attention import Attention
from holdall.ops.builder import GraphBuilder
from holdall.ops.cache import Entries, attend_cached, page_count, pages_type, stored
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier
from holdall.runtime import Options
from holdall.runtime.streaming import StreamingSession

CHUNK_TOKENS = 256  # Products are no faster for more rows, which take more memory.
START = "start"


class PagedDecoder(TextDecoder):
    """Reads a prompt in chunks, and then a token at a time. No logit's bits depend on where the text was cut.

    Layers with the same window have pages of their own and share a table, whose length says how many a text has.
    """

    def __init__(self, decoder: Decoder, options: Options, *, is_half: bool) -> None:
        super().__init__(decoder, options)
        self.chunk_tokens = CHUNK_TOKENS
        self._dtype = HALF_BITS if is_half else FLOAT32
        self._short_length = describe(decoder.model).short_rotation_length
        self.windows: dict[str, int | None] = {}  # By the name of the table.
        self._layers: dict[str, tuple[str, Shape]] = {}  # By the name of the pages: their table, and a page's shape.
        self._tables: dict[str, Array] = {}
        self._cached, self._texts = 0, 1

    def can_batch(self, room: int) -> bool:
        """Whether texts of this length may run together. A run has one rotation, so none may outgrow the short one."""
        return not self._short_length or room <= self._short_length

    def open_cache(self, texts: int, room: int, spare: int = 0) -> dict[str, int]:
        """Begins an empty cache for so many texts, and returns the length of each table.

        A sliding window keeps `spare` positions more than it sees.
        """
        if texts != self._texts:
            self.close()
        if self._session is None:
            self._texts = texts
            graph = self._graph({TOKENS: (symbol("texts") if texts > 1 else 1, LENGTH)})
            store = {**self._decoder.model.store, **self._empty_cache(dict.fromkeys(self.windows, 0))}
            self._session = StreamingSession(graph, store, self._options, self._graph)
        counts = {name: page_count(room, window and window + spare) for name, window in self.windows.items()}
        self._session.weights.restart(self._empty_cache(counts))
        return counts

    def _prepare(self, room: int) -> Feeds:
        counts = self.open_cache(1, room)
        self._tables, self._cached = {name: np.arange(count, dtype=INT64)[None] for name, count in counts.items()}, 0
        prompt, short = len(self._tokens), self._short_length
        lengths = [*[1] * (room > prompt), self._chunk_length(prompt)]
        lengths += [short + 1] if short and prompt <= short < room else []
        others = {START: TensorType(INT64, (1,))} | {name: TensorType(INT64, (1, n)) for name, n in counts.items()}
        return [{TOKENS: TensorType(INT64, (1, length)), **others} for length in dict.fromkeys(lengths)]

    def _empty_cache(self, counts: Mapping[str, int]) -> Weights:
        shapes = {x: (self._texts * counts[table], *map(typical, page)) for x, (table, page) in self._layers.items()}
        return {name: ZeroWeight(ValueType(self._dtype, shape)) for name, shape in shapes.items()}

    def _chunk_length(self, count: int) -> int:
        """The length of the equal chunks in which a text's first tokens are read.

        A run chooses its rotation by its own last position, so a text that has outgrown the short one is one chunk.
        """
        is_long = self._short_length and count > self._short_length
        return count if is_long else -(-count // -(-count // self.chunk_tokens))

    def logits(self) -> Array:
        end = len(self._tokens)
        if end - 1 == self._short_length:
            self._cached = 0  # The cached keys have the wrong rotation now.
        length = 1 if self._cached else self._chunk_length(end)
        # The last chunk ends with the text, so the first may begin with padding.
        *earlier, last = range(self._cached - (self._cached - end) % length, end, length)
        for start in earlier:
            self._read(start, length)
        return self._read(last, length)

    def _read(self, start: int, length: int) -> Array:
        """Puts so many tokens in the cache, and gives the logits after the last."""
        tokens = [0] * max(-start, 0) + self._tokens[max(start, 0) : start + length]
        feed = {TOKENS: np.array([tokens], INT64), START: np.array([start], INT64), **self._tables}
        logits = self.session.run(feed)[LOGITS]
        self._cached = start + length
        return logits

    def _graph(self, shapes: Mapping[str, Shape]) -> Graph:
        builder, source = GraphBuilder(), self._decoder.model.source
        assert source.rebuild
        with builder.active():
            tokens = builder.input(TOKENS, ValueType(INT64, shapes[TOKENS]))
            start = builder.input(START, ValueType(INT64, tokens.shape[:1]))
            feed = {self._decoder.tokens: tokens, POSITIONS: start[:, None] + ops.arange(tokens.shape[1])}
            made: dict[tuple[object, ...], Entries] = {}

            def with_cache(node: Node, copy: Copier) -> Sequence[Tensor] | None:
                if not isinstance(attention := node.primitive, Attention):
                    return None
                if not (attention.spans and attention.spans.causal and len(node.inputs) == 5):
                    raise InputError(f"generate cannot cache {node.name!r}, which is not plain causal attention")
                (query, key, value), window = map(copy, node.inputs[:3]), attention.spans.width
                if entries := made.get((*node.inputs[1:3], window)):  # A layer may reuse an earlier one's keys.
                    return attend_cached(query, entries, attention.scale, window)
                name, table_name = f"{node.name}/cache", "pages" + f"_of_{window}" * bool(window)
                if table_name not in builder.inputs:
                    shape = shapes.get(table_name, (tokens.shape[0], symbol(table_name)))
                    builder.input(table_name, ValueType(INT64, shape))
                table = Tensor(builder.inputs[table_name])
                count = self._texts * table.shape[1]
                pages = builder.parameter(name, pages_type(self._dtype, count, key.type, value.type), False)
                self.windows[table_name], self._layers[name] = window, (table_name, pages.shape[1:])
                entries = made[*node.inputs[1:3], window] = Entries(key, value, pages, table, start)
                builder.updates[name] = stored(entries)
                return attend_cached(query, entries, attention.scale, window)

            outputs = builder.include(source.rebuild(dict.fromkeys(feed, tokens.shape)), with_cache, feed)
            logits = outputs[logits_name(outputs)][:, -1:].reshape(-1)
        return builder.finish({LOGITS: logits})
