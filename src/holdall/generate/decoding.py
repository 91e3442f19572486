"""Continuing a text a token at a time, on plans that are all made before the first."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from holdall import ops
from holdall.api.model import Model, unmerged
from holdall.base.errors import InputError
from holdall.description import Kind, describe
from holdall.description.decoder import CacheEntry, Decoder, with_cache
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import Dim, Shape, must_equal, symbol, typical
from holdall.ir.types import FLOAT32, INT64, Array, TensorType, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import Cast, Function
from holdall.ops.products import Matmul
from holdall.ops.slicing import Concatenate
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape
from holdall.runtime import Options, Session
from holdall.runtime.feeds import Shapes
from holdall.runtime.growth import GrowingSession

SHORTEST_WINDOW = 16
_TOKENS, _LAST, _CACHE, _LOGITS, _ENTRIES = "tokens", "last", "cache", "logits", "entries"
_LENGTH, _PAST = symbol("length"), symbol("past")

Feeds: TypeAlias = list[dict[str, TensorType]]


class TextDecoder(ABC):
    """Runs a language model on a text that grows by a token at a time. One session serves all its texts."""

    def __init__(self, decoder: Decoder, options: Options) -> None:
        self._decoder, self._options = decoder, options
        self._tokens: list[int] = []
        self._session: Session | None = None

    @property
    def session(self) -> Session:
        assert self._session, "no text has been started"
        return self._session

    def start(self, prompt: Sequence[int], new_tokens: int) -> Feeds:
        """Begins a text, and returns all the feeds that it needs plans for."""
        if self._session:
            self._session.release_budget()  # What the last text left in memory would be counted twice.
        self._tokens = list(prompt)
        return self._prepare(len(prompt) + new_tokens - 1)

    @abstractmethod
    def _prepare(self, room: int) -> Feeds:
        """Makes ready for a text of which the model reads no more than `room` tokens."""

    @abstractmethod
    def logits(self) -> Array:
        """The logits of the next token. Call `append` before asking again."""

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def open_decoder(model: Model, options: Options) -> TextDecoder:
    """A decoder for a causal language model, which uses the model's key-value cache if it has one."""
    decoder = Decoder(unmerged(with_cache(model)))
    if decoder.unknown or decoder.tokens not in model.inputs:
        taken = ", ".join(f"{name!r} {model.inputs[name]}" for name in decoder.unknown or model.inputs)
        raise InputError(f"generate needs a language model that takes tokens, but this one takes {taken or 'nothing'}")
    describe(model).require_causal(options, "generate", "name a model such as GPT-2 or Llama")
    return (CachedDecoder if decoder.cache else UncachedDecoder)(decoder, options)


def vocabulary_size(model: Model) -> int:
    name = _logits_name(model.outputs)
    shape = model.outputs[name].shape
    if len(shape) != 3 or not isinstance(shape[2], int) or model.outputs[name].dtype.kind != "f":
        raise InputError(
            f"generate needs logits of [batch, positions, vocabulary], but {name!r} is {model.outputs[name]}; "
            "name a causal language model"
        )
    described = describe(model)
    if described.kind != Kind.LANGUAGE and (described.vocabulary_size or described.class_names):
        raise InputError(
            f"generate needs logits over the model's vocabulary, but {name!r} is {model.outputs[name]}, which holds "
            f"{described.kind}; name a causal language model"
        )
    return shape[2]


def _logits_name(outputs: Collection[str]) -> str:
    return "logits" if "logits" in outputs else next(iter(outputs))


class CachedDecoder(TextDecoder):
    """Reads the prompt at once, and then a token at a time. The cache is one array, with a row for each position."""

    def _prepare(self, room: int) -> Feeds:
        self._widths = [math.prod(map(typical, each.shape(1, 1))) for each in self._decoder.cache.values()]
        self._room, self._cached, length = room, 0, len(self._tokens)
        vars(self).pop("_cache", None)
        shapes = [*(self._shapes(1, past) for past in (room - 1, length) if room > length), self._shapes(length, 0)]
        self._short_length = describe(self._decoder.model).short_rotation_length
        if self._short_length and length <= self._short_length < room:
            shapes.append(self._shapes(self._short_length + 1, 0))
        if isinstance(self._session, GrowingSession):
            self._session.largest = shapes[0]
        else:
            graph = self._graph({_TOKENS: (1, _LENGTH), _CACHE: (_PAST, sum(self._widths))}, length=1)
            self._session = GrowingSession(graph, self._decoder.model.store, self._options, self._graph, shapes[0])
        return [{_TOKENS: TensorType(INT64, x[_TOKENS]), _CACHE: TensorType(FLOAT32, x[_CACHE])} for x in shapes]

    def close(self) -> None:
        vars(self).pop("_cache", None)
        super().close()

    def _shapes(self, length: int, past: int) -> Shapes:
        return {_TOKENS: (1, length), _CACHE: (past, sum(self._widths))}

    @functools.cached_property
    def _cache(self) -> Array:
        """The keys and values, allocated only once the budget is known to have room for them."""
        return np.empty((self._room, sum(self._widths)), FLOAT32)

    def logits(self) -> Array:
        end = len(self._tokens)
        start = 0 if end - 1 == self._short_length else self._cached  # The cached keys have the wrong rotation now.
        feed = {_TOKENS: np.array([self._tokens[start:]], INT64), _CACHE: self._cache[:start]}
        logits = self.session.run(feed, {_ENTRIES: self._cache[start:end]})[_LOGITS]
        self._cached = end
        return logits

    def _graph(self, shapes: Mapping[str, Shape], length: int | None = None) -> Graph:
        builder, cached = GraphBuilder(), self._decoder.cache
        with builder.active():
            tokens = _assuming(builder.input(_TOKENS, ValueType(INT64, shapes[_TOKENS])), length)
            rows = builder.input(_CACHE, ValueType(FLOAT32, shapes[_CACHE]))
            past, ends = {}, np.cumsum(self._widths).tolist()
            for (name, each), width, end in zip(cached.items(), self._widths, ends, strict=True):
                others = [size for axis, size in enumerate(each.shape(1, 1)) if axis != each.axis]
                past[name] = ops.moveaxis(rows[:, end - width : end].reshape(rows.shape[0], *others), 0, each.axis)
            outputs = self._decoder.include(builder, tokens, past=past if rows.shape[0] != 0 else None)
            entries = [_new_rows(outputs[x.present], x, rows.shape[0], tokens.shape[1]) for x in cached.values()]
            results = {
                _LOGITS: outputs[_logits_name(outputs)][:, -1:].reshape(-1),
                _ENTRIES: ops.concatenate(entries, 1),
            }
        return builder.finish(results)


def _new_rows(present: Tensor, cached: CacheEntry, past: Dim, length: Dim) -> Tensor:
    if not all(map(must_equal, present.shape, cached.shape(1, past + length))):
        raise InputError(f"{cached.present!r} is {present.type}, which is not the past with the new tokens after it")
    node = present.value.node
    if node and node.primitive == Concatenate(cached.axis) and node.inputs[-1].type.shape[cached.axis] == length:
        new = ops.moveaxis(Tensor(node.inputs[-1]), cached.axis, 0)  # A slice would keep the whole alive.
    else:
        new = ops.moveaxis(present, cached.axis, 0)[past:]
    return new.astype(FLOAT32).reshape(length, -1)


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
                graph = self._graph({_TOKENS: (1, _LENGTH)}, fixed if isinstance(fixed, int) else None)
            except InputError:  # The model needs a number for its length, as one with an LSTM does.
                graph = self._graph({_TOKENS: (1, _LENGTH)}, room)
            self._session = Session(graph, model.store, self._options, self._graph)
        return [{_TOKENS: TensorType(INT64, (1, x)), _LAST: TensorType(INT64, (1,))} for x in self._windows[::-1]]

    def logits(self) -> Array:
        length = len(self._tokens)
        padding = [0] * next(each - length for each in self._windows if each >= length)
        return self.session.run({_TOKENS: [self._tokens + padding], _LAST: [length - 1]})[_LOGITS]

    def _graph(self, shapes: Mapping[str, Shape], length: int | None = None) -> Graph:
        builder = GraphBuilder()
        with builder.active():
            tokens = _assuming(builder.input(_TOKENS, ValueType(INT64, shapes[_TOKENS])), length)
            last = builder.input(_LAST, ValueType(INT64, (1,)))
            outputs = self._decoder.include(builder, tokens)
            logits = _at_position(outputs[_logits_name(outputs)], last).reshape(-1)
        return builder.finish({_LOGITS: logits})


def _assuming(tokens: Tensor, length: int | None) -> Tensor:
    """The tokens, assumed to have this length. Another breaks the assumption, and so gets a graph of its own."""
    return tokens.reshape(1, length) if length and must_equal(tokens.shape[1], length) else tokens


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
