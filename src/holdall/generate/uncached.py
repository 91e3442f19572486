"""Decoding with a model that has no key-value cache."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from holdall import ops
from holdall.base.errors import InputError
from holdall.generate.decoder import LENGTH, LOGITS, TOKENS, Feeds, TextDecoder, assuming, logits_name
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import Shape
from holdall.ir.types import INT64, Array, TensorType, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import Cast, Function
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape
from holdall.runtime.streaming import StreamingSession

SHORTEST_WINDOW = 16
_LAST = "last"


class UncachedDecoder(TextDecoder):
    """Reads the whole text for each token, padded to one of a few lengths. No position sees what follows it."""

    def _prepare(self, room: int) -> Feeds:
        model, length = self._decoder.model, len(self._tokens)
        fixed = model.inputs[self._decoder.tokens].shape[1]
        if isinstance(fixed, int) and fixed < room:
            raise InputError(f"the model takes exactly {fixed} tokens, and the text needs {room}; ask for fewer")
        doubled = (SHORTEST_WINDOW << step for step in range(room.bit_length()))
        self._windows = [fixed] if isinstance(fixed, int) else [*(x for x in doubled if length <= x < room), room]
        if self._session is None:
            try:
                graph = self._graph({TOKENS: (1, LENGTH)}, fixed if isinstance(fixed, int) else None)
            except InputError:  # The model needs a number for its length, as one with an LSTM does.
                graph = self._graph({TOKENS: (1, LENGTH)}, room)
            self._session = StreamingSession(graph, model.store, self._options, self._graph)
        return [{TOKENS: TensorType(INT64, (1, x)), _LAST: TensorType(INT64, (1,))} for x in self._windows[::-1]]

    def logits(self) -> Array:
        length = len(self._tokens)
        padding = [0] * next(each - length for each in self._windows if each >= length)
        return self.session.run({TOKENS: [self._tokens + padding], _LAST: [length - 1]})[LOGITS]

    def _graph(self, shapes: Mapping[str, Shape], length: int | None = None) -> Graph:
        builder = GraphBuilder()
        with builder.active():
            tokens = assuming(builder.input(TOKENS, ValueType(INT64, shapes[TOKENS])), length)
            last = builder.input(_LAST, ValueType(INT64, (1,)))
            outputs = self._decoder.include(builder, tokens)
            logits = _at_position(outputs[logits_name(outputs)], last).reshape(-1)
        return builder.finish({LOGITS: logits})


def _at_position(logits: Tensor, position: Tensor) -> Tensor:
    """One position's logits, picked ahead of the last product. The rewriter does so only for a fixed position."""

    @functools.cache
    def picked(value: Value) -> Tensor:
        node, shape = value.node, value.type.shape
        if len(shape) < 2 or shape[-2] == 1:  # The same for all positions.
            return Tensor(value)
        if node and isinstance(node.primitive, Function | Cast):
            return apply(node.primitive, *map(picked, node.inputs))
        if node and isinstance(node.primitive, Reshape) and node.inputs[0].type == value.type:
            return picked(node.inputs[0])
        if node and node.primitive == Matmul(0, 2, 1):
            return apply(node.primitive, ops.take(Tensor(node.inputs[0]), position, 1), Tensor(node.inputs[1]))
        return ops.take(Tensor(value), position, -2)

    return picked(logits.value)
