"""Decoding a model of one of our families, whose key-value cache is state that the plan changes in place.

A run reads some tokens at a position, which is data and no size. So one plan serves all chunks of a prompt, and
another all later tokens. A layer that has a state in place of keys and values keeps a pool of them, in which a run is
told the row to read and the row to write.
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
from holdall.ir.sizes import Shape, product, symbol, typical
from holdall.ir.types import FLOAT32, INT64, Array, TensorType, ValueType
from holdall.ir.weights import Weights, ZeroWeight
from holdall.models.names import POSITIONS
from holdall.ops.attention import Attention
from holdall.ops.builder import GraphBuilder
from holdall.ops.cache import Entries, attend_cached, page_count, pages_type, stored
from holdall.ops.experts import ExpertMatmul
from holdall.ops.interpreter import apply
from holdall.ops.states import NO_ROW, StateLoad, StateStore
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier
from holdall.runtime import Options
from holdall.runtime.streaming import StreamingSession

CHUNK_TOKENS = 256  # Products are no faster for more rows, which take more memory.
EXPERT_CHUNK_TOKENS = 1024  # A chunk reads nearly all experts, and each gets only a few of its rows.
START, OLD_ROW, NEW_ROW = "start", "old_row", "new_row"


class PagedDecoder(TextDecoder):
    """Reads a prompt in chunks, and then a token at a time. No logit's bits depend on where the text was cut.

    Layers with the same window have pages of their own and share a table, whose length says how many a text has.
    """

    def __init__(self, decoder: Decoder, options: Options, *, is_half: bool) -> None:
        super().__init__(decoder, options)
        has_experts = any(isinstance(node.primitive, ExpertMatmul) for node in decoder.model.graph.nodes)
        self.chunk_tokens = EXPERT_CHUNK_TOKENS if has_experts else CHUNK_TOKENS
        self._dtype = HALF_BITS if is_half else FLOAT32
        self._short_length = describe(decoder.model).short_rotation_length
        self.windows: dict[str, int | None] = {}  # By the name of the table.
        self._layers: dict[str, tuple[str, Shape]] = {}  # By the name of the pages: their table, and a page's shape.
        self._tables: dict[str, Array] = {}
        self._cached, self._texts, self._state_rows = 0, 1, 1
        self.has_states = bool(decoder.states)
        self.row_inputs = (START, OLD_ROW, NEW_ROW) if self.has_states else (START,)  # With a number for each text.

    def can_batch(self, room: int) -> bool:
        """Whether texts of this length may run together. A run has one rotation, so none may outgrow the short one."""
        return not self._short_length or room <= self._short_length

    def open_cache(self, texts: int, room: int, spare: int = 0, state_rows: int = 1) -> dict[str, int]:
        """Begins an empty cache for so many texts, and returns the length of each table.

        A sliding window keeps `spare` positions more than it sees, and a layer with a state has room for `state_rows`.
        """
        if (texts, state_rows) != (self._texts, self._state_rows):
            self.close()
        if self._session is None:
            self._texts, self._state_rows = texts, state_rows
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
        return [self.feed_types(1, length, counts) for length in dict.fromkeys(lengths)]

    def feed_types(self, height: int, length: int, counts: Mapping[str, int]) -> dict[str, TensorType]:
        """The inputs of a run on so many texts and tokens, with tables of these lengths."""
        shapes = {TOKENS: (length,), **dict.fromkeys(self.row_inputs, ()), **{x: (n,) for x, n in counts.items()}}
        return {name: TensorType(INT64, (height, *shape)) for name, shape in shapes.items()}

    def _empty_cache(self, counts: Mapping[str, int]) -> Weights:
        shapes = {x: (self._texts * counts[table], *map(typical, page)) for x, (table, page) in self._layers.items()}
        types = {name: ValueType(self._dtype, shape) for name, shape in shapes.items()} | self._pools()
        return {name: ZeroWeight(each) for name, each in types.items()}

    def _pools(self) -> dict[str, ValueType]:
        return {name: ValueType(FLOAT32, (self._state_rows, product(x))) for name, x in self._decoder.states.items()}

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
        numbers = {START: start, OLD_ROW: 0 if start > 0 else NO_ROW, NEW_ROW: 0}
        feed = {name: np.array([numbers[name]], INT64) for name in self.row_inputs}
        logits = self.session.run({TOKENS: np.array([tokens], INT64), **feed, **self._tables})[LOGITS]
        self._cached = start + length
        return logits

    def _graph(self, shapes: Mapping[str, Shape]) -> Graph:
        builder, source = GraphBuilder(), self._decoder.model.source
        assert source.rebuild
        with builder.active():
            tokens = builder.input(TOKENS, ValueType(INT64, shapes[TOKENS]))
            start, *rows = (builder.input(name, ValueType(INT64, tokens.shape[:1])) for name in self.row_inputs)
            feed = {self._decoder.tokens: tokens, POSITIONS: start[:, None] + ops.arange(tokens.shape[1])}
            pools = {name: builder.parameter(name, each, False) for name, each in self._pools().items()}
            for name, shape in self._decoder.states.items():
                feed[name] = apply(StateLoad(), pools[name], rows[0]).reshape(tokens.shape[0], *shape)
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

            fed_shapes = {name: x.shape for name, x in feed.items()}
            outputs = builder.include(source.rebuild(fed_shapes), with_cache, feed)
            for name, pool in pools.items():
                states = outputs[self._decoder.presents[name]].reshape(tokens.shape[0], pool.shape[1])
                builder.updates[name] = apply(StateStore(), pool, rows[1], states)
            logits = outputs[logits_name(outputs)][:, -1:].reshape(-1)
        return builder.finish({LOGITS: logits})
