"""Continuing a text a token at a time, on plans that are all made before the first."""

from __future__ import annotations

import functools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from holdall import ops
from holdall.api.model import Model
from holdall.base.errors import DivergedError, InputError
from holdall.description import Kind, describe
from holdall.description.decoder import Cached, Decoder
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
SAMPLING_BYTES = 24  # For each word of the vocabulary.
_TOKENS, _LAST, _CACHE, _SCORES, _ENTRIES = "tokens", "last", "cache", "scores", "entries"
_LENGTH, _PAST = symbol("length"), symbol("past")


class Continuation(ABC):
    """One text. `feeds` are all that it needs plans for, while the model reads no more than `room` tokens."""

    session: Session
    feeds: list[dict[str, TensorType]]

    def __init__(self, decoder: Decoder, prompt: Sequence[int]) -> None:
        self._decoder, self._tokens = decoder, list(prompt)

    @abstractmethod
    def scores(self) -> Array:
        """Those of each word to come next. Call `append` before asking again."""

    def append(self, token: int) -> None:
        self._tokens.append(token)


def continuation(model: Model, prompt: Sequence[int], new_tokens: int, options: Options) -> Continuation:
    decoder = Decoder(model)
    if decoder.unknown or decoder.tokens not in model.inputs:
        taken = ", ".join(f"{name!r} {model.inputs[name]}" for name in decoder.unknown or model.inputs)
        raise InputError(f"generate needs a language model that takes tokens, but this one takes {taken or 'nothing'}")
    describe(model).require_causal(options, "generate", "name a model such as GPT-2 or Llama")
    kind = _Remembering if decoder.cache else _Rereading
    return kind(decoder, prompt, len(prompt) + new_tokens - 1, options)


def vocabulary_size(model: Model) -> int:
    name = _logits_name(model.outputs)
    shape = model.outputs[name].shape
    if len(shape) != 3 or not isinstance(shape[2], int) or model.outputs[name].dtype.kind != "f":
        raise InputError(
            f"generate needs scores of [batch, positions, words], but {name!r} is {model.outputs[name]}; "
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


class _Remembering(Continuation):
    """Reads the prompt at once, and then a token at a time. The cache is one array, with a row for each position."""

    def __init__(self, decoder: Decoder, prompt: Sequence[int], room: int, options: Options) -> None:
        super().__init__(decoder, prompt)
        widths = [math.prod(map(typical, each.shape(1, 1))) for each in decoder.cache.values()]
        self._widths, self._room, self._cached = widths, room, 0
        steps = [self._shapes(1, past) for past in (room - 1, len(prompt)) if room > len(prompt)]
        shapes = [*steps, self._shapes(len(prompt), 0)]
        self.feeds = [{_TOKENS: TensorType(INT64, x[_TOKENS]), _CACHE: TensorType(FLOAT32, x[_CACHE])} for x in shapes]
        graph = self._graph({_TOKENS: (1, _LENGTH), _CACHE: (_PAST, sum(widths))}, length=1)
        self.session = GrowingSession(graph, decoder.model.store, options, self._graph, shapes[0])

    def _shapes(self, length: int, past: int) -> Shapes:
        return {_TOKENS: (1, length), _CACHE: (past, sum(self._widths))}

    @functools.cached_property
    def _cache(self) -> Array:
        """Taken only once the budget is known to have room for it."""
        return np.empty((self._room, sum(self._widths)), FLOAT32)

    def scores(self) -> Array:
        start, end = self._cached, len(self._tokens)
        feed = {_TOKENS: np.array([self._tokens[start:]], INT64), _CACHE: self._cache[:start]}
        scores = self.session.run(feed, {_ENTRIES: self._cache[start:end]})[_SCORES]
        self._cached = end
        return scores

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
                _SCORES: outputs[_logits_name(outputs)][:, -1:].reshape(-1),
                _ENTRIES: ops.concatenate(entries, 1),
            }
        return builder.finish(results)


def _new_rows(present: Tensor, cached: Cached, past: Dim, length: Dim) -> Tensor:
    if not all(map(must_equal, present.shape, cached.shape(1, past + length))):
        raise InputError(f"{cached.present!r} is {present.type}, which is not the past with the new tokens after it")
    node = present.value.node
    if node and node.primitive == Concatenate(cached.axis) and node.inputs[-1].type.shape[cached.axis] == length:
        new = ops.moveaxis(Tensor(node.inputs[-1]), cached.axis, 0)  # A slice would keep the whole alive.
    else:
        new = ops.moveaxis(present, cached.axis, 0)[past:]
    return new.astype(FLOAT32).reshape(length, -1)


class _Rereading(Continuation):
    """Reads the whole text for each token, padded to one of a few lengths. No position sees what follows it."""

    def __init__(self, decoder: Decoder, prompt: Sequence[int], room: int, options: Options) -> None:
        super().__init__(decoder, prompt)
        fixed = decoder.model.inputs[decoder.tokens].shape[1]
        if isinstance(fixed, int) and fixed < room:
            raise InputError(f"the model takes exactly {fixed} tokens, and the text needs {room}; ask for fewer")
        doubled = (SHORTEST_WINDOW << step for step in range(room.bit_length()))
        self._windows = [fixed] if isinstance(fixed, int) else [*(x for x in doubled if len(prompt) <= x < room), room]
        self.feeds = [{_TOKENS: TensorType(INT64, (1, x)), _LAST: TensorType(INT64, (1,))} for x in self._windows[::-1]]
        try:
            graph = self._graph({_TOKENS: (1, _LENGTH)}, fixed if isinstance(fixed, int) else None)
        except InputError:  # The model needs a number for its length, as one with an LSTM does.
            graph = self._graph({_TOKENS: (1, _LENGTH)}, room)
        self.session = Session(graph, decoder.model.store, options, self._graph)

    def scores(self) -> Array:
        length = len(self._tokens)
        padding = [0] * next(each - length for each in self._windows if each >= length)
        return self.session.run({_TOKENS: [self._tokens + padding], _LAST: [length - 1]})[_SCORES]

    def _graph(self, shapes: Mapping[str, Shape], length: int | None = None) -> Graph:
        builder = GraphBuilder()
        with builder.active():
            tokens = _assuming(builder.input(_TOKENS, ValueType(INT64, shapes[_TOKENS])), length)
            last = builder.input(_LAST, ValueType(INT64, (1,)))
            outputs = self._decoder.include(builder, tokens)
            scores = _at_position(outputs[_logits_name(outputs)], last).reshape(-1)
        return builder.finish({_SCORES: scores})


def _assuming(tokens: Tensor, length: int | None) -> Tensor:
    """Another length breaks the assumption, and so gets a graph of its own."""
    return tokens.reshape(1, length) if length and must_equal(tokens.shape[1], length) else tokens


def _at_position(logits: Tensor, position: Tensor) -> Tensor:
    """Taken ahead of the last product, the largest of a small model. The rewriter does so only for a fixed position."""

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


def sampler(temperature: float, seed: int) -> Callable[[Array], int]:
    """Draws from the softmax of the scores over the temperature. At 0 that is the word with the highest."""
    draws = random.Random(seed)

    def choose(scores: Array) -> int:
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            raise DivergedError(f"the model gives a score of {scores[best]}; its weights may be damaged")
        if temperature == 0:
            return best
        with np.errstate(over="ignore"):
            totals = np.exp((scores - scores[best]).astype(np.float64) / temperature).cumsum()
        return int(totals.searchsorted(draws.random() * totals[-1], "right"))

    return choose
